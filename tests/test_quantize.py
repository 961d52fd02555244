import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octavo as ov
from tests import oracles
from tests.compare import BF16, DTYPES, assert_same_bits, assert_within

LAYOUTS = ["plain", "cpu", "cuda", "paddle-sm70", "paddle-sm80"]
GROUPS = [None, 32, 64, 128]
seeds = st.integers(0, 2**32 - 1)


def random_codes(rng, n, k, bits, group_size):
    codes = rng.integers(-(1 << bits - 1), 1 << bits - 1, (n, k)).astype(np.int8)
    return codes, rng.standard_normal((n, -(-k // group_size) if group_size else 1)).astype(np.float32)


@given(
    seeds,
    st.integers(1, 40),
    st.integers(1, 300),
    st.sampled_from(GROUPS),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
)
def test_int8_follows_the_formula(backend, seed, n, k, group_size, dtype, scale_dtype):
    w = np.random.default_rng(seed).standard_normal((n, k)).astype(dtype)
    qw = ov.quantize(backend.put(w), 8, group_size, scale_dtype=scale_dtype.name)
    w, size = w.astype(np.float32), group_size or k
    peaks = np.stack([abs(w[:, i : i + size]).max(1) for i in range(0, k, size)], 1)
    scales = (peaks / np.float32(127)).astype(scale_dtype)
    ratio = oracles.f64(w / np.repeat(scales.astype(np.float32), size, 1)[:, :k])
    codes = np.trunc(ratio + np.copysign(0.5, ratio)).clip(-127, 127).astype(np.int8)
    assert_same_bits(backend.get(qw.scales()), scales)
    assert_same_bits(backend.get(qw.codes()), codes)
    assert_same_bits(
        backend.get(ov.dequantize(qw)), oracles.dense(codes, scales, group_size).astype(np.float32)
    )
    assert (qw.shape, qw.bits, qw.group_size, qw.device) == ((n, k), 8, group_size, backend.device)
    assert qw.layout == backend.device.partition(":")[0]


@pytest.mark.parametrize(("group_size", "gain"), [(32, 0.9), (128, 0.88), (None, 0.85)])
def test_int4_search_beats_plain_rounding_in_every_group(backend, rng, group_size, gain):
    w = rng.standard_normal((8, 512), np.float32)
    groups = oracles.f64(w).reshape(8, -1, group_size or 512)
    step = abs(groups).max(-1, keepdims=True) / 7
    plain = np.linalg.norm(groups - np.rint(groups / step) * step, axis=-1)
    ours = np.linalg.norm(
        groups - backend.get(ov.dequantize(ov.quantize(backend.put(w), 4, group_size))).reshape(groups.shape),
        axis=-1,
    )
    assert (ours <= plain * (1 + 1e-6)).all()
    assert np.linalg.norm(ours) < gain * np.linalg.norm(plain)


@pytest.mark.cuda
@given(seeds, st.sampled_from([8, 4]), st.sampled_from(GROUPS), st.integers(1, 200), st.sampled_from(DTYPES))
def test_cuda_gives_the_cpus_codes_and_scales(cuda, seed, bits, group_size, k, scale_dtype):
    rng = np.random.default_rng(seed)
    w = (rng.standard_t(3, (7, k)) * 10.0 ** rng.integers(-8, 2, (7, 1))).astype(np.float32)
    w[3] = 0
    here, there = (ov.quantize(x, bits, group_size, scale_dtype=scale_dtype) for x in (w, cuda.put(w)))
    assert_same_bits(cuda.get(there.codes()), here.codes())
    assert_same_bits(cuda.get(there.scales()), here.scales())
    assert_same_bits(there.to("cpu").codes(), here.codes())
    assert_same_bits(cuda.get(here.to(cuda.device).codes()), here.codes())


@given(seeds, st.sampled_from([8, 4]), st.sampled_from(GROUPS), st.integers(1, 5), st.integers(1, 2))
def test_every_pair_of_layouts_is_lossless(backend, seed, bits, group_size, n, k):
    codes, scales = random_codes(np.random.default_rng(seed), 8 * n, 64 * k, bits, group_size)
    qw = ov.QuantizedWeight.from_codes(
        backend.put(codes), backend.put(scales), bits=bits, group_size=group_size
    )
    for first, second in itertools.product(LAYOUTS, LAYOUTS):
        moved = ov.permute(ov.permute(qw, first), second)
        assert moved.layout == second
        assert_same_bits(backend.get(moved.codes()), codes)
        assert_same_bits(backend.get(moved.scales()), scales)


@given(seeds, st.sampled_from([8, 4]), st.sampled_from(GROUPS), st.integers(0, 70), st.integers(0, 150))
def test_ragged_shapes_survive_permutation(backend, seed, bits, group_size, n, k):
    codes, scales = random_codes(np.random.default_rng(seed), n, k, bits, group_size)
    qw = ov.QuantizedWeight.from_codes(
        backend.put(codes), backend.put(scales), bits=bits, group_size=group_size
    )
    for layout in ("cuda", "cpu", "plain", "cuda", "plain", "cpu"):
        qw = ov.permute(qw, layout)
        assert_within(
            backend.get(ov.dequantize(qw)), oracles.dense(codes, scales, group_size).astype(np.float32), 0
        )


@pytest.mark.parametrize(
    ("layout", "bits", "shape"),
    [
        ("paddle-sm80", 8, (32, 96)),
        ("paddle-sm80", 4, (6, 64)),
        ("paddle-sm70", 8, (6, 64)),
        ("paddle-sm70", 4, (12, 64)),
    ],
)
def test_a_shape_that_a_layout_cannot_hold_is_refused(backend, layout, bits, shape):
    with pytest.raises(ValueError, match=f"permute: the {layout} layout"):
        ov.permute(ov.quantize(backend.put(np.ones(shape)), bits), layout)


@pytest.mark.parametrize("bits", [8, 4])
def test_strides_do_not_change_the_codes(backend, rng, bits):
    big = rng.standard_normal((140, 24), np.float32)
    view, copy = backend.put(big)[::-2, 1::2].T, backend.put(big[::-2, 1::2].T)
    assert_same_bits(*(backend.get(ov.dequantize(ov.quantize(w, bits, 32))) for w in (view, copy)))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_longer_than_a_kernels_window(backend, rng, bits):
    w = rng.uniform(-1, 1, (2, 40001)).astype(np.float32)
    w[1, -1] = 1.5
    qw = ov.quantize(backend.put(w), bits)
    step = abs(backend.get(qw.scales()))
    assert_within(backend.get(ov.dequantize(qw))[:, :-1], w[:, :-1], step * (0.501 if bits == 8 else 1.5))
    if bits == 8:
        assert backend.get(qw.codes())[1, -1] == 127


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_weight_that_is_not_finite_is_refused(backend, bad, bits):
    w = np.ones((5, 70))
    w[3, 69] = bad
    with pytest.raises(ValueError, match="output 3 has NaN or infinity"):
        ov.quantize(backend.put(w), bits, 32)


def test_a_scale_that_overflows_its_dtype_is_refused(backend):
    with pytest.raises(ValueError, match="overflows float16"):
        ov.quantize(backend.put(np.full((2, 8), 1e8, np.float32)), scale_dtype="float16")


def test_every_16_bit_float_is_read_and_written_exactly(backend):
    """Through a cache, which converts and stores and does nothing else."""
    for dtype in (np.dtype(np.float16), BF16):
        values = np.arange(0, 1 << 16, 7 if backend.small else 1).astype(np.uint16).view(dtype)
        exact = np.resize(values[np.isfinite(values.astype(np.float32))], (1, len(values) // 256, 1, 256))
        with np.errstate(over="ignore"):
            wide = exact.astype(np.float32)
            ties = (wide.view(np.uint32) + (0x1000 if dtype == np.float16 else 0x8000)).view(np.float32)
            cases = [
                (exact, np.float32),
                *((x, dtype) for x in (wide, ties, np.nextafter(ties, 0), wide * 1.0003)),
            ]
            for source, target in cases:
                cache = ov.KVCache(1, 1, 256, source.shape[1], dtype=target, device=backend.device)
                cache.append(backend.put(source), backend.put(source))
                keys, stored = map(backend.get, cache.read(0))
                want = source[0].astype(target)
                assert_same_bits(stored, want)
                held = np.isfinite(want.astype(np.float32))
                assert_same_bits(keys[held], want[held])
                assert np.isnan(keys[~held].astype(np.float32)).all()  # a key is never infinite


@pytest.mark.parametrize("bits", [8, 4])
def test_embedding_decodes_rows(backend, rng, bits):
    codes, scales = random_codes(rng, 50, 77, bits, 32)
    qw = ov.QuantizedWeight.from_codes(backend.put(codes), backend.put(scales), bits=bits, group_size=32)
    want = oracles.dense(codes, scales, 32).astype(np.float32)
    ids = rng.integers(0, 50, (2, 3))
    for given_ids in (ids.tolist(), backend.put(ids.astype(np.uint8)), backend.put(ids)):
        assert_same_bits(backend.get(ov.embedding(given_ids, qw)), want[ids])
    assert_same_bits(backend.get(ov.embedding(49, qw)), want[49])
    assert ov.embedding([], qw).shape == (0, 77)
    for bad in (-1, 50):
        with pytest.raises(ValueError, match=f"ids must be from 0 to 49; got {bad}"):
            ov.embedding([0, bad], qw)
    with pytest.raises(TypeError, match="ids must hold integers"):
        ov.embedding([1.0], qw)


def test_a_weight_shares_no_memory_with_its_inputs_or_outputs(backend, rng):
    codes, scales = random_codes(rng, 16, 32, 8, None)
    given_codes, given_scales = backend.put(codes), backend.put(scales[:, 0])
    qw = ov.permute(ov.QuantizedWeight.from_codes(given_codes, given_scales), "plain")
    for array in (given_codes, given_scales, qw.codes(), qw.scales()):
        array[...] = 0
    assert_same_bits(backend.get(ov.dequantize(qw)), codes * scales)


def test_a_weight_can_be_pickled(rng):
    qw, x = ov.quantize(rng.standard_normal((20, 70)), 4, 32), rng.standard_normal((3, 70))
    assert_same_bits(x @ pickle.loads(pickle.dumps(qw)).T, x @ qw.T)


ONES = np.ones((4, 64), np.float32)
CODES = np.ones((4, 64), np.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ov.quantize(ONES, group_size=48),
            ValueError,
            "group_size must be one of None, 16, 32, 64, 128; got 48",
        ),
        (lambda: ov.quantize(ONES, group_size=512), ValueError, "group_size"),
        (lambda: ov.quantize(ONES, bits=3), ValueError, "bits must be one of 8, 6, 5, 4"),
        (lambda: ov.quantize(ONES, scale_dtype="int8"), ValueError, "scale_dtype"),
        (lambda: ov.quantize(ONES[0]), ValueError, r"w must have shape \(n, k\)"),
        (lambda: ov.quantize(CODES), TypeError, "w must be float32"),
        (lambda: ov.quantize(ONES.astype(">f4")), TypeError, "w must be float32"),
        (lambda: ov.quantize(ONES.tolist()), TypeError, "w must be a NumPy, CuPy or DLPack array"),
        (lambda: ov.quantize(np.ma.masked_array(ONES)), TypeError, "MaskedArray"),
        (lambda: ov.permute(ov.quantize(ONES), "gpu"), ValueError, "layout must be one of"),
        (lambda: ov.dequantize(ONES), TypeError, "qw must be a QuantizedWeight"),
        (lambda: ov.quantize(ONES).to("tpu"), ValueError, "device must be"),
        (
            lambda: ov.QuantizedWeight.from_codes(CODES * 8, ONES[:, 0], bits=4),
            ValueError,
            "from -8 to 7; got 8",
        ),
        (lambda: ov.QuantizedWeight.from_codes(CODES.astype(int) * 128, ONES[:, 0]), ValueError, "got 128"),
        (lambda: ov.QuantizedWeight.from_codes(ONES, ONES[:, 0]), TypeError, "codes must be integers"),
        (
            lambda: ov.QuantizedWeight.from_codes(CODES, ONES[:, 0], group_size=32),
            ValueError,
            r"shape \(4, 2\)",
        ),
        (
            lambda: ov.QuantizedWeight.from_codes(CODES, ONES[:, 0] * np.inf),
            ValueError,
            "scales must be finite",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
