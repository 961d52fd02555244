"""`quantize(..., inputs=)`: rounding that keeps the outputs close."""

import numpy as np
import pytest

import octavo as ov
from octavo.core.cpu.device import CPU
from octavo.quant import calibration
from octavo.quant.convert import quantize_calibrated
from octavo.quant.format import Format
from tests.compare import BF16, assert_same_bits


def correlated(rng, tokens, k):
    """Inputs that mostly lie in a few directions, as a layer's do."""
    mixing = rng.standard_normal((8, k))
    return (rng.standard_normal((tokens, 8)) @ mixing + 0.5 * rng.standard_normal((tokens, k))).astype("f4")


def row_errors(x, w, values):
    return np.square(x.astype("f8") @ (w.astype("f8") - values).T).sum(axis=0)


def both_errors(x, w, *format, **options):
    """For each row, with calibration and without."""
    pair = (ov.quantize(w, *format, **options, inputs=x), ov.quantize(w, *format, **options))
    return [row_errors(x, w, ov.dequantize(qw)) for qw in pair]


@pytest.mark.parametrize(
    ("bits", "group_size", "scale_dtype", "rotate"),
    [
        (4, 64, "float16", True),
        (4, 16, "float32", False),
        (8, 128, "bfloat16", True),
        (8, None, "float32", False),
    ],
)
def test_outputs_are_closer_on_inputs_that_it_has_not_seen(
    backend, rng, bits, group_size, scale_dtype, rotate
):
    x, unseen = np.split(correlated(rng, 1200, 300), [1000])
    w = rng.standard_normal((21, 300), np.float32)
    options = {"scale_dtype": scale_dtype, "rotate": rotate}
    plain = ov.quantize(w, bits, group_size, **options)
    qw = ov.quantize(backend.put(w), bits, group_size, **options, inputs=backend.put(x))
    assert (qw.device, qw.format) == (backend.device, plain.format)
    ours = row_errors(unseen, w, backend.get(ov.dequantize(qw)))
    assert (ours < 0.3 * row_errors(unseen, w, ov.dequantize(plain))).all()


def test_the_codes_are_those_of_gptq_as_its_paper_has_it(rng, monkeypatch):
    """That is through the inverse of the Hessian, a column at a time. Rows then go in several chunks."""
    monkeypatch.setattr(calibration, "CHUNK_ROWS", 64)
    x, w = correlated(rng, 900, 290).astype("f8"), rng.standard_normal((70, 290), np.float32)
    qw = ov.quantize(w, 4, 32, inputs=x)
    h = x.T @ x
    power = h.diagonal().copy()
    h += np.diag(1e-5 * power + (0.02 + 0.1 * 290 / 900) * np.median(power))
    order = sorted(range(290), key=lambda j: (-power[j // 32 * 32 :][:32].mean(), -power[j]))
    upper = np.linalg.cholesky(np.linalg.inv(h[np.ix_(order, order)])).T
    left, codes, scales = w[:, order].astype("f8"), qw.codes(), qw.scales()
    for step, column in enumerate(order):
        scale = scales[:, column // 32]
        assert (np.abs(np.clip(left[:, step] / scale, -8, 7) - codes[:, column]) <= 0.501).all()
        error = (left[:, step] - codes[:, column] * scale) / upper[step, step]
        left[:, step:] -= np.outer(error, upper[step, step:])


def awkward_inputs(rng, k):
    x = correlated(rng, 300, k)
    return {
        "one token": x[:1],
        "fewer tokens than columns": x[:40],
        "one token again and again": x[:1].repeat(50, axis=0),
        "a dead channel": x * (np.arange(k) != 5),
        "mostly dead channels": x * (np.arange(k) % 9 == 0),
        "twin channels": x[:, np.arange(k) // 2],
        "a massive channel": x + 1e6 * (np.arange(k) == 70),
        "a massive token": x * np.where(np.arange(300) == 0, 1e6, 1)[:, None],
        "huge": x * np.float32(1e36),
        "tiny": x * np.float32(1e-36),
        "float16 near its limit": (x / np.abs(x).max() * 6e4).astype("f2"),
        "bfloat16": x.astype(BF16),
    }


@pytest.mark.parametrize("rotate", [False, True])
def test_awkward_inputs_still_gain_and_no_row_loses(rng, rotate):
    w = rng.standard_normal((33, 200), np.float32)
    for case, x in awkward_inputs(rng, 200).items():
        before = x.copy()
        ours, plain = both_errors(x, w, 4, 64, rotate=rotate)
        assert (ours <= plain * (1 + 1e-4)).all(), case
        assert ours.sum() < 0.8 * plain.sum(), case
        assert_same_bits(x, before)


def test_a_weight_that_plain_rounding_holds_exactly_stays_exact(rng):
    w = rng.integers(-127, 128, (8, 96)).astype("f4")
    w[:, ::32] = 127
    w[3] = 0
    assert (ov.dequantize(ov.quantize(w, 8, 32, inputs=correlated(rng, 200, 96))) == w).all()


@pytest.mark.parametrize("size", [1e-30, 1e30, 8e37])
def test_weights_of_any_size_lose_nothing(rng, size):
    w = (rng.uniform(-4, 4, (8, 96)) * size).astype("f4")
    ours, plain = both_errors(correlated(rng, 200, 96), w, 8, 32)
    assert (ours <= plain).all()
    assert size > 1e30 or ours.sum() < 0.3 * plain.sum()


def test_inputs_that_say_nothing_give_plain_rounding(rng):
    w = rng.standard_normal((8, 64), np.float32)
    for x in (np.zeros((5, 64)), np.zeros((0, 64))):
        assert_same_bits(ov.dequantize(ov.quantize(w, 4, inputs=x)), ov.dequantize(ov.quantize(w, 4)))
    for n, k in ((0, 64), (8, 0)):
        assert ov.quantize(w[:n, :k], 4, inputs=np.ones((3, k))).shape == (n, k)


def test_only_the_values_of_the_inputs_matter(rng, threads):
    x, w = correlated(rng, 60, 96), rng.standard_normal((8, 96), np.float32)
    want = ov.dequantize(ov.quantize(w, 4, 32, inputs=x))
    threads(1)
    for same in (x.reshape(3, 20, 96), x.astype("f8") * 2.0**600, x.repeat(2, axis=1)[:, ::2]):
        assert_same_bits(ov.dequantize(ov.quantize(w, 4, 32, inputs=same)), want)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.ones((3, 63)), r"inputs must have shape \(tokens, 64\); got \(3, 63\)"),
        (np.ones(()), "inputs must have shape"),
        (np.ones((3, 64), int), "inputs"),
        ("text", "inputs"),
        (np.where(np.eye(3, 64, -2), np.nan, 1), "token 2 has NaN"),
        (np.where(np.eye(3, 64, -1), -np.inf, 1).astype("f2"), "token 1 has NaN or infinity"),
    ],
)
def test_bad_inputs_are_named(inputs, cause):
    with pytest.raises((ValueError, TypeError), match=f"quantize: .*{cause}"):
        ov.quantize(np.ones((2, 64), "f4"), inputs=inputs)


def test_a_hessian_that_no_inputs_could_have_is_refused():
    w = np.ones((2, 64), "f4")
    for hessian, cause in [(2 - np.eye(64), "positive semidefinite"), (np.full((64, 64), np.inf), "finite")]:
        with pytest.raises(ValueError, match=cause):
            quantize_calibrated("test", CPU, w, hessian.astype("f4"), Format(4))
