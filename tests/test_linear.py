import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo as ov
from tests import oracles
from tests.compare import DTYPES, assert_same, assert_same_bits, assert_within, rounding

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh"]
PRECISIONS = ["fast", "exact"]


def make_weight(backend, rng, n, k, bits=8, group_size=64):
    """A weight with codes of the full range and scales of both signs, and the matrix that it means."""
    codes = rng.integers(-(1 << bits - 1), 1 << bits - 1, (n, k)).astype(np.int8)
    scales = (
        rng.standard_normal((n, -(-k // group_size) if group_size else 1))
        / (1 << bits - 1)
        / max(k, 1) ** 0.5
    )
    scales = scales.astype(np.float32)
    qw = ov.QuantizedWeight.from_codes(
        backend.put(codes), backend.put(scales), bits=bits, group_size=group_size
    )
    return qw, oracles.dense(codes, scales, group_size)


def sum_bound(x, w, precision):
    """Float32 rounding of the sums; and for "fast", half a step of int16 on each activation."""
    x = abs(oracles.f64(x))
    bound = 3e-6 * x @ abs(w).T
    return bound + (precision == "fast") * x.max(-1, keepdims=True, initial=0) / 65534 * abs(w).sum(1)


def check(
    backend,
    rng,
    m,
    n,
    k,
    bits=8,
    group_size=64,
    dtype=np.float32,
    precision="fast",
    activation=None,
    fused=False,
):
    qw, w = make_weight(backend, rng, n, k, bits, group_size)
    x = rng.standard_normal((m, k)).astype(dtype)
    bias = rng.standard_normal(n).astype(dtype) * fused
    before = oracles.f64(x) @ w.T + oracles.f64(bias)
    want = oracles.activate(before, activation)
    residual = rng.standard_normal(want.shape).astype(np.float32) * fused
    extras = {"bias": backend.put(bias), "residual": backend.put(residual)} if fused else {}
    got = backend.get(ov.linear(backend.put(x), qw, activation=activation, precision=precision, **extras))
    assert got.dtype == dtype
    bound = sum_bound(x, w, precision) + 5e-7 * abs(before)
    if want.shape != before.shape:  # an error in either half is scaled by the other
        (gate, up), (gate_error, up_error) = np.split(abs(before), 2, -1), np.split(bound, 2, -1)
        bound = gate_error * (up + up_error) + up_error * gate
    assert_within(got, want + residual, 1.2 * bound + rounding(dtype) * abs(want + residual) + 1e-7)


@settings(max_examples=120)
@given(st.data())
def test_random_combinations(backend, data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    activation = draw(*ACTIVATIONS)
    check(
        backend,
        np.random.default_rng(data.draw(st.integers(0, 2**32 - 1))),
        m=draw(1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 63, 65, 130),
        n=draw(1, 15, 16, 17, 32, 33, 48, 130) * (2 if "glu" in str(activation) else 1),
        k=draw(1, 7, 8, 31, 32, 33, 64, 72, 129, 200, 330),
        bits=draw(8, 4),
        group_size=draw(None, 32, 64, 128),
        dtype=draw(*DTYPES, np.dtype(np.float64)),
        precision=draw("fast", "fast", "exact"),
        activation=activation,
        fused=draw(False, True),
    )


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("m", [1, 12, 40, 200])
def test_every_kernel(backend, rng, m, dtype, bits):
    check(backend, rng, m, 160, 264, bits, 128, dtype, activation="swiglu", fused=True)
    check(backend, rng, m, 40, 264, bits, 32, dtype)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 20, 32768), (3, 32, 4200), (20, 40, 1100), (70, 64, 1100), (300, 600, 40)]
)
@pytest.mark.parametrize("activation", [None, "geglu"])
def test_long_axes_are_split_into_blocks(backend, rng, m, n, k, activation):
    check(backend, rng, m, n, k, dtype=np.float16, activation=activation, fused=True)


@pytest.mark.parametrize("m", [1, 16, 512])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_full_size(backend, rng, m, dtype):
    if backend.small:
        pytest.skip("full sizes need a real GPU")
    check(backend, rng, m, 4096, 4096, dtype=dtype)


@pytest.mark.parametrize(("precision", "limit"), [("fast", 1e-4), ("exact", 1e-5)])
@pytest.mark.parametrize("group_size", [None, 64])
def test_relative_error_on_gaussian_input(backend, rng, precision, limit, group_size):
    w, x = rng.standard_normal((48, 4096), np.float32), rng.standard_normal((7, 4096), np.float32)
    qw = ov.quantize(backend.put(w), 8, group_size)
    want = oracles.f64(x) @ oracles.f64(backend.get(ov.dequantize(qw))).T
    got = backend.get(ov.linear(backend.put(x), qw, precision=precision))
    assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)
    assert_within(got, want, 5 * limit * want.std())


@pytest.mark.parametrize("activation", ACTIVATIONS[1:5])
def test_activations_over_their_range(backend, activation):
    x = np.concatenate([np.linspace(-12, 12, 300), [-1e30, -200, -1e-30, 0, 1e-30, 200, 1e30]]).astype(
        np.float32
    )
    nothing = ov.quantize(backend.put(np.zeros((len(x), 8), np.float32)))
    got = backend.get(
        ov.linear(backend.put(np.ones(8, np.float32)), nothing, backend.put(x), activation=activation)
    )
    want = oracles.activate(oracles.f64(x), activation)
    assert_within(got, want, 1e-7 * abs(x).clip(0, 1) + 4e-7 * abs(want))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("bits", [8, 4])
def test_a_rows_bits_do_not_depend_on_its_batch_or_the_threads(backend, rng, threads, precision, bits):
    rows = 20 if backend.small else 260
    qw, _ = make_weight(backend, rng, 70 if backend.small else 700, 1100, bits)
    x = backend.put(rng.standard_normal((rows, 1100), np.float32))
    whole = backend.get(ov.linear(x, qw, activation="swiglu", precision=precision))
    for count, m in zip((1, 2, 3, 7, 16, 2, 1, 4), (1, 2, 3, 5, 6, 9, 13, rows - 1), strict=True):
        threads(count)
        assert_same(
            backend,
            backend.get(ov.linear(x[-m:], qw, activation="swiglu", precision=precision)),
            whole[-m:],
            1e-5,
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides_and_leading_axes(backend, rng, dtype):
    qw, _ = make_weight(backend, rng, 24, 128)
    x, bias, residual = (rng.standard_normal(shape).astype(dtype) for shape in ((3, 2, 256), 48, (24, 3, 2)))
    want = backend.get(
        ov.linear(
            backend.put(x[..., ::2]),
            qw,
            backend.put(bias[::-2]),
            residual=backend.put(residual.transpose(1, 2, 0)),
        )
    )
    args = backend.put(x)[..., ::2], qw, backend.put(bias)[::-2]
    parent = backend.put(np.zeros((3, 5, 50), dtype))
    out = parent[:, 1:3, 2::2]
    assert ov.linear(*args, residual=backend.put(residual).transpose(1, 2, 0), out=out) is out
    assert_same_bits(backend.get(parent)[:, 1:3, 2::2].copy(), want)
    assert np.count_nonzero(backend.get(parent)) == np.count_nonzero(want)
    shifted = backend.put(x)[0, :, 1:129]  # its rows are not aligned
    assert_same_bits(backend.get(shifted @ qw.T), backend.get(ov.linear(backend.put(x[0, :, 1:129]), qw)))
    assert (shifted[0] @ qw.T).shape == (24,)


def test_out_may_be_the_residual_and_nothing_else(backend, rng):
    qw, w = make_weight(backend, rng, 64, 64)
    x, before = rng.standard_normal((2, 4, 64), np.float32)
    given_x, memory = backend.put(x), backend.put(np.concatenate([before, before]))
    for repeat in (1, 2, 3):  # later calls replay the first
        y = memory[:4]
        ov.linear(given_x, qw, residual=y, out=y)
        assert_within(backend.get(y), before + repeat * x @ w.T, 1e-3)
    kept = backend.get(memory).copy()
    for message, options in {
        "out overlaps residual": {"residual": memory[1:5], "out": memory[:4]},
        "out overlaps x": {"residual": given_x, "out": given_x},
        "out overlaps bias": {"bias": memory[0], "out": memory[:4]},
    }.items():
        with pytest.raises(ValueError, match=message):
            ov.linear(given_x, qw, **options)
    assert_same_bits(backend.get(memory), kept)
    halves = backend.put(np.concatenate([x, x], axis=1))  # interleaved in memory, yet disjoint
    ov.linear(halves[:, :64], qw, out=halves[:, 64:])
    assert_within(backend.get(halves)[:, 64:], x @ w.T, 1e-3)


def test_a_repeated_call_uses_its_own_arrays(rng):
    """A small CPU call is planned once. The plan must hold nothing of an earlier call."""
    for _ in range(3):
        w, x, bias, residual = (
            rng.standard_normal(shape, np.float32) for shape in ((40, 64), (2, 3, 64), 40, (2, 3, 40))
        )
        qw = ov.quantize(w)
        want = oracles.f64(x) @ ov.dequantize(qw).T + bias + residual
        assert_within(ov.linear(x, qw, bias, residual=residual), want, 2e-3)
        assert_within(ov.linear(x, qw, bias, residual=residual, out=np.empty_like(residual)), want, 2e-3)
    frozen = np.empty_like(residual)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        ov.linear(x, qw, bias, residual=residual, out=frozen)


@pytest.mark.parametrize("layout", ["plain", "cpu", "cuda", "paddle-sm70", "paddle-sm80"])
def test_any_layout_computes(backend, rng, layout):
    qw = ov.permute(ov.quantize(rng.standard_normal((64, 128))), layout)
    moved = ov.permute(qw.to(backend.device), layout)
    for _ in range(2):
        got = ov.linear(backend.put(np.eye(128, dtype=np.float32)), moved, precision="exact")
        assert_within(backend.get(got), ov.dequantize(qw).T, 0)


def test_a_zero_row_gives_the_bias(backend, rng):
    w, bias = rng.standard_normal((8, 128), np.float32), rng.standard_normal(8, np.float32)
    w[3] = 0
    x = rng.standard_normal((4, 128), np.float32)
    x[2] = 0
    for bits in (8, 4):
        y = backend.get(ov.linear(backend.put(x), ov.quantize(backend.put(w), bits), backend.put(bias)))
        assert np.isfinite(y).all()
        assert (y[:, 3] == bias[3]).all()
        assert (y[2] == bias).all()


def test_ragged_and_empty_sizes(backend):
    qw = ov.quantize(backend.put(np.full((5, 131), 7, np.float32)), 4, 64)
    assert_within(backend.get(backend.put(np.ones((2, 131), np.float32)) @ qw.T), np.full((2, 5), 917), 1e-3)
    assert (backend.put(np.ones((0, 131), np.float32)) @ qw.T).shape == (0, 5)
    assert (backend.put(np.ones((2, 8))) @ ov.quantize(backend.put(np.ones((0, 8)))).T).shape == (2, 0)
    for m, dtype in ((2, np.float32), (40, np.float16)):
        no_inputs = ov.quantize(backend.put(np.ones((3, 0))), 8, 32)
        y = ov.linear(backend.put(np.ones((m, 0), dtype)), no_inputs, backend.put(np.arange(3.0)))
        assert_within(backend.get(y), np.tile(np.arange(3), (m, 1)), 0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_intermediates_do_not_overflow(backend, precision):
    def product(x, w, **options):
        return backend.get(
            ov.linear(backend.put(x), ov.quantize(backend.put(w), **options), precision=precision)
        )

    assert_within(
        product(np.full((1, 4096), 64, np.float16), np.repeat([[1.0, -1.0]], 2048, axis=1)), [[0]], 0.02
    )
    assert_within(product(np.ones((1, 256), np.float32), np.ones((4, 256))), np.full((1, 4), 256), 1e-4)
    lowest = ov.QuantizedWeight.from_codes(backend.put(np.full((1, 4096), -128)), backend.put(np.ones(1)))
    y = ov.linear(backend.put(np.full((1, 4096), -1, np.float32)), lowest, precision=precision)
    assert_within(backend.get(y), [[128 * 4096]], 0.1)
    extremes = np.array([[65504], [6e-8]], np.float16)
    assert_same_bits(product(extremes, np.ones((1, 1))), extremes)


@pytest.mark.parametrize("size", [1e-42, 1e-35, 1e-20, 1e30])
def test_extreme_activations_keep_their_sign_and_size(backend, size):
    x = np.full((1, 64), -size, np.float32)
    y = backend.get(backend.put(x) @ ov.quantize(backend.put(np.ones((2, 64)))).T)
    assert_within(y, np.full((1, 2), 64 * float(x[0, 0])), 64 * size * 1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_nan_stays_in_its_row(backend, rng, bad, precision, dtype):
    qw, _ = make_weight(backend, rng, 20, 200)
    x = rng.standard_normal((3, 200)).astype(dtype)
    x[0, 170] = bad
    y = backend.get(
        ov.linear(backend.put(x), qw, activation="relu" if np.isnan(bad) else None, precision=precision)
    )
    assert not np.isfinite(y[0]).any()
    assert np.isfinite(y[1:]).all()


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((1, 32), {}, ValueError, r"x must have shape \(\.\.\., 96\)"),
        ((4, 32), {}, ValueError, r"x must have shape \(\.\.\., 96\)"),
        ((), {}, ValueError, "x must have shape"),
        ((2, 96), {"bias": np.ones(96)}, ValueError, r"bias must have shape \(31,\)"),
        ((2, 96), {"residual": np.ones(31)}, ValueError, r"residual must have shape \(2, 31\)"),
        ((2, 96), {"out": np.ones((2, 31), np.float16)}, TypeError, "out must be float32"),
        ((2, 96), {"bias": np.ones(31, int)}, TypeError, "bias must be float32"),
        ((2, 96), {"activation": "tanh"}, ValueError, "activation must be one of"),
        ((2, 96), {"activation": "swiglu"}, ValueError, "swiglu needs an even number of outputs; got 31"),
        ((2, 96), {"precision": "high"}, ValueError, "precision must be one of"),
    ],
)
def test_bad_input_is_named(backend, shape, options, error, message):
    qw = ov.quantize(backend.put(np.ones((31, 96))))
    options = {
        name: backend.put(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }
    with pytest.raises(error, match=f"linear: {message}"):
        ov.linear(backend.put(np.ones(shape, np.float32)), qw, **options)


def test_out_with_aliased_elements_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(8), (3, 8), (0, 8))
    with pytest.raises(ValueError, match="elements of out share memory"):
        ov.linear(np.ones((3, 8)), ov.quantize(np.ones((8, 8))), out=out)
