"""Every kind of format, through every operation on a weight."""

import pickle

import numpy as np
import pytest
from safetensors import safe_open

import octavo as ov
from octavo.core.cpu.device import CPU
from octavo.core.device import Workspace, device_named
from octavo.quant.format import Format
from octavo.quant.joined import join_rows
from octavo.quant.linear import linear_steps
from octavo.quant.parts import assemble, parts_of, take
from octavo.quant.stored import contents
from tests import oracles
from tests.compare import assert_same, assert_same_bits, assert_within
from tests.formats import FORMATS, meaning, product_bound, random_parts, rotation, stored_matrix, weight_on
from tests.models import DATA

every_format = pytest.mark.parametrize("name", FORMATS)


def assert_means(backend, qw, want):
    """Exactly, but for the rounding of a rotation."""
    got = backend.get(ov.dequantize(qw))
    assert_within(got, want, 1e-6 * abs(want).max(initial=0))


@every_format
def test_dequantize_and_embedding_give_the_meaning(backend, name):
    rng = np.random.default_rng(0)
    for n, k, reordered in ((37, 333, False), (5, 130, True), (1, 1, False), (0, 40, False), (3, 0, False)):
        parts = random_parts(rng, FORMATS[name], n, k, reordered)
        qw = weight_on(backend, parts)
        assert_means(backend, qw, meaning(parts))
        dense = backend.get(ov.dequantize(qw))
        assert_same_bits(backend.get(ov.dequantize(ov.permute(qw, "plain"))), dense)
        assert_same_bits(ov.dequantize(qw.to("cpu")), dense)
        if n:
            assert_same_bits(backend.get(ov.embedding([n - 1, 0], qw)), dense[[n - 1, 0]])
        for got, want in zip(parts_of(qw)[1:], parts[1:], strict=True):
            assert want is None if got is None else got.tobytes() == want.tobytes()


@every_format
def test_codes_scales_and_offsets_give_the_stored_elements(backend, name):
    parts = random_parts(np.random.default_rng(1), FORMATS[name], 19, 300)
    qw = weight_on(backend, parts)
    groups = np.arange(300) // (qw.group_size or 300)
    got = backend.get(qw.codes()) * oracles.f64(backend.get(qw.scales()))[:, groups]
    if (offsets := qw.offsets()) is not None:
        got += oracles.f64(backend.get(offsets))[:, groups]
    want, terms = stored_matrix(parts)
    assert_within(got, want, 2e-7 * terms)


@every_format
@pytest.mark.parametrize("precision", ["int8", "fast", "exact"])
def test_products_keep_their_bound_and_their_bits_in_any_batch(backend, name, precision):
    rng = np.random.default_rng(2)
    for n, k, reordered in (
        ((70, 333, False), (33, 200, True)) if backend.small else ((70, 1290, False), (33, 200, True))
    ):
        parts = random_parts(rng, FORMATS[name], n, k, reordered)
        qw = weight_on(backend, parts)
        x = (rng.standard_normal((21, k)) + 0.5).astype(np.float32)
        bound = product_bound(x, parts, precision)
        whole = backend.get(ov.linear(backend.put(x), qw, precision=precision))
        assert_within(whole, x @ meaning(parts).T, bound)
        for m in (1, 2, 3, 7) if backend.exact else (1,):
            few = backend.get(ov.linear(backend.put(x[-m:]), qw, precision=precision))
            assert_same(backend, few, whole[-m:], 2 * bound[-m:])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_loops_for_common_formats_give_one_row_the_bits_of_a_batch(rng, bits):
    """They serve only rows of whole groups. The last two formats just miss them."""
    for format in (
        Format(bits, 64, "float16"),
        Format(bits, 32, "float16"),
        Format(bits, 32, "int8", "uint8", unsigned=True),
        Format(bits, 16, "int8"),
        Format(bits, 32, "int8", "uint8", zero_points=True, unsigned=True),
        Format(bits, 32, "float16", "uint8", unsigned=True),
    ):
        parts = random_parts(rng, format, 70, 1344)
        qw = assemble("test", CPU, parts)
        x = rng.standard_normal((9, 1344), np.float32) + 0.5
        one = ov.linear(x[:1], qw, precision="int8")
        assert_within(one, x[:1] @ meaning(parts).T, product_bound(x[:1], parts, "int8"))
        assert_same_bits(one, ov.linear(x, qw, precision="int8")[:1])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [16, None])
def test_integer_sums_are_exact_at_their_extremes(backend, bits, group_size):
    """These activations round to themselves, and the largest sums would show any saturation or wrapping."""
    rng = np.random.default_rng(3)
    half = 1 << bits - 1
    codes = np.stack([np.full(256, -half), np.full(256, half - 1), rng.integers(-half, half, 256)])
    x = np.stack([np.full(256, 127), np.full(256, -127), rng.choice([-127, 127], 256)]).astype(np.float32)
    scales = np.ones((3, 256 // (group_size or 256)), np.float32)
    qw = ov.QuantizedWeight.from_codes(
        backend.put(codes), backend.put(scales), bits=bits, group_size=group_size
    )
    want = x.astype(np.float64) @ codes.T
    assert_within(backend.get(ov.linear(backend.put(x), qw, precision="int8")), want, 3e-7 * 127 * 256 * half)


def test_eight_bit_activations_keep_zeros_tiny_values_and_non_finite_ones(backend):
    parts = random_parts(np.random.default_rng(4), FORMATS["levels4"], 8, 96)
    x = np.random.default_rng(5).standard_normal((5, 96)).astype(np.float32)
    x[0] = 0
    x[1] *= 1e-37
    x[2, 40] = np.inf
    x[3, 95] = np.nan
    got = backend.get(ov.linear(backend.put(x), weight_on(backend, parts), precision="int8"))
    assert not np.isfinite(got[2:4]).any()
    finite = x[[0, 1, 4]]
    assert_within(got[[0, 1, 4]], finite @ meaning(parts).T, product_bound(finite, parts, "int8") + 1e-42)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("rotate", [False, True])
def test_quantize_packs_every_width_and_agrees_with_the_cpu(backend, bits, rotate):
    w = np.random.default_rng(6).standard_normal((32, 320)).astype(np.float32)
    qw = ov.quantize(backend.put(w), bits, 16, scale_dtype="float16", rotate=rotate)
    assert qw.nbytes == 32 * 320 * (bits + 1) // 8 == qw.format.nbytes(32, 320)
    stored = backend.get(qw.codes()) * oracles.f64(backend.get(qw.scales())).repeat(16, axis=1)
    basis = rotation(320) if rotate else np.eye(320)
    assert_means(backend, qw, stored @ basis)
    groups = (w @ basis.T).reshape(32, 20, 16)
    step = abs(groups).max(-1, keepdims=True) / ((1 << bits - 1) - 1)
    plainly_rounded = np.square(np.round(groups / step) * step - groups).sum()
    assert np.square(stored - w @ basis.T).sum() < plainly_rounded * (1.02 if bits == 8 else 0.85)
    on_cpu = ov.quantize(w, bits, 16, scale_dtype="float16", rotate=rotate)
    assert_same_bits(backend.get(qw.codes()), on_cpu.codes())


def test_rotation_lets_eight_bits_hold_activations_with_outliers():
    rng = np.random.default_rng(7)
    w = rng.standard_normal((64, 256)).astype(np.float32)
    x = rng.standard_normal((16, 256)).astype(np.float32)
    x[:, ::64] *= 100
    errors = []
    for rotate in (False, True):
        qw = ov.quantize(w, 4, 64, rotate=rotate)
        errors.append(np.linalg.norm(ov.linear(x, qw, precision="int8") - x @ ov.dequantize(qw).T))
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("low", [-16, 0])
def test_from_codes_takes_offsets_with_signed_or_unsigned_codes(backend, low):
    rng = np.random.default_rng(8)
    codes = rng.integers(low, low + 32, (7, 48))
    scales, offsets = rng.standard_normal((2, 7, 3)).astype(np.float16)
    qw = ov.QuantizedWeight.from_codes(
        backend.put(codes), backend.put(scales), bits=5, group_size=16, offsets=backend.put(offsets)
    )
    want = codes.astype(np.float32) * scales.repeat(16, axis=1) + offsets.repeat(16, axis=1)
    assert_same_bits(backend.get(ov.dequantize(qw)), want)
    assert (backend.get(qw.codes()) == codes).all()
    assert_same_bits(backend.get(qw.offsets()), offsets)


def test_parts_that_do_not_fit_their_format_are_refused(backend):
    parts = random_parts(np.random.default_rng(9), FORMATS["levels4"], 4, 64, reordered=True)
    for change, message in (
        ({"codes": parts.codes + np.uint8(1)}, "int4 codes must be from 0 to 15; got 16"),
        ({"offsets": None}, r"offsets must be uint8 of shape \(4, 2\); got none"),
        ({"block_scales": parts.block_scales * np.float16(np.inf)}, "block_scales must be finite"),
        ({"columns": parts.columns // 2}, "must name each input exactly once"),
    ):
        with pytest.raises(ValueError, match=message):
            weight_on(backend, parts._replace(**change))
    with pytest.raises(ValueError, match="int4 codes must be from 0 to 15; got -1"):
        ov.QuantizedWeight.from_codes(np.array([[-1, 8]]), np.ones(1), bits=4, offsets=np.ones(1))
    with pytest.raises(ValueError, match="holds 4 or 8 bits; got 5"):
        ov.permute(ov.quantize(np.ones((64, 64)), 5), "paddle-sm80")


@every_format
def test_files_and_pickles_keep_every_format(backend, name, tmp_path):
    rng = np.random.default_rng(10)
    weights = {str(i): weight_on(backend, random_parts(rng, FORMATS[name], 35, 301, bool(i))) for i in (0, 1)}
    ov.save(tmp_path / "w", weights)
    with safe_open(tmp_path / "w", "np") as file:
        assert file.metadata()["octavo.version"] == "2"
    for copies in (ov.load(tmp_path / "w", backend.device), pickle.loads(pickle.dumps(weights))):
        for key, qw in weights.items():
            assert (copies[key].format, copies[key].nbytes) == (qw.format, qw.nbytes)
            assert_same_bits(backend.get(ov.dequantize(copies[key])), backend.get(ov.dequantize(qw)))


@every_format
def test_any_block_of_a_weight_keeps_its_elements(backend, name):
    rng = np.random.default_rng(11)
    for reordered in (False, True):
        parts = random_parts(rng, FORMATS[name], 70, 600, reordered)
        qw = weight_on(backend, parts)
        for rows, cols in ((range(32, 70), range(600)), (range(3, 9), range(280, 590)), ([4, 1], range(0))):
            block = take(qw, rows, cols)
            want = meaning(parts)[rows][:, cols]
            assert_means(backend, block, want)
            x = rng.standard_normal((2, len(cols))).astype(np.float32)
            assert_within(backend.get(ov.linear(backend.put(x), block, precision="exact")), x @ want.T, 2e-5)
        assert (contents(take(qw, range(5), range(256, 512))).columns is None) != reordered


@pytest.mark.parametrize("activation", ["silu", "swiglu"])
def test_joined_weights_may_mix_formats(backend, activation):
    rng = np.random.default_rng(12)
    shapes = (("levels4", 32), ("levels4", 7), ("levels4", 3), ("levels6", 18))
    parts = [random_parts(rng, FORMATS[name], n, 96) for name, n in shapes]
    joined = join_rows([weight_on(backend, one) for one in parts])
    assert [piece.shape[0] for piece in joined.pieces] == [42, 18]
    joined = pickle.loads(pickle.dumps(joined))
    w = np.concatenate([meaning(one) for one in parts])
    x, bias = (rng.standard_normal(shape).astype(np.float32) for shape in ((3, 96), (60,)))
    want = oracles.activate(x @ w.T + bias, activation)
    out = backend.put(np.ones(want.shape, np.float32))
    device = device_named("test", backend.device)
    options = {"bias": backend.put(bias), "residual": out, "activation": activation, "precision": "exact"}
    with device.current():
        device.run(linear_steps(Workspace(device), backend.put(x), joined, out, **options))
    assert_within(backend.get(out), want + 1, 2e-5)


def test_a_format_that_makes_no_sense_is_refused():
    for options, message in (
        ({"bits": 3}, "bits must be one of"),
        ({"zero_points": True}, "need an offset_dtype"),
        ({"scale_dtype": "int8"}, "need a group_size"),
        ({"table": (0,) * 16}, "for 4 bits"),
    ):
        with pytest.raises(ValueError, match=message):
            Format(**options)


def test_a_file_of_version_2_keeps_its_meaning(backend):
    """It has every kind of format. Each weight's float64 meaning lies beside it, so never make it again."""
    tensors = ov.load(DATA / "version-2.safetensors", backend.device)
    assert {name for name in tensors if not name.endswith("means")} == set(FORMATS)
    for name in FORMATS:
        assert_means(backend, tensors[name], backend.get(tensors[f"{name} means"]))
