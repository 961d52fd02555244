"""Paddle's weight-only operators, against recorded calls and the byte positions written out as formulas."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo import paddle
from octavo.paddle import weight_only
from tests.compare import BF16, DTYPES, assert_same_bits, assert_within, rounding
from tests.formats import FORMATS, random_parts, weight_on

GOLDEN = dict(np.load(Path(__file__).parent / "data" / "paddle_weight_quantize.npz"))
ALGOS = {8: "weight_only_int8", 4: "weight_only_int4"}


def golden(key):
    return GOLDEN[key].view(BF16) if GOLDEN[key].dtype == np.uint16 else GOLDEN[key]


def paddle_bytes(q, bits, arch):
    """Signed (k, n) codes as Paddle stores them."""
    (K, N), (k, n) = q.shape, np.indices(q.shape)
    if arch == 70 and bits == 8:
        p = k * N + 4 * (n // 4) + 2 * (n % 2) + n % 4 // 2
    elif arch == 70:
        p = k * N + 8 * (n // 8) + 4 * (n % 2) + n % 8 // 2
    elif bits == 8:
        p = (
            2 * K * (n // 2)
            + 128 * (k // 64)
            + 64 * (n % 2)
            + 16 * (k % 64 // 16)
            + 2 * (k % 8)
            + k % 16 // 8
        )
    else:
        p = 4 * K * (n // 4) + 256 * (k // 64) + 64 * (n % 4) + 32 * (k % 64 // 32)
        p += 8 * (k % 8 // 2) + 4 * (k % 2) + k % 32 // 8
    flat = np.empty(K * N, np.uint8)
    flat[p] = q + 2 ** (bits - 1)
    return (flat if bits == 8 else flat[::2] + 16 * flat[1::2]).view(np.int8).reshape(-1, K)


def random_weight(rng, bits, arch, group, dtype, k=192, n=32):
    """Paddle's bytes and scale, the codes, and the float64 (k, n) matrix that they mean."""
    q = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (k, n))
    scale = rng.uniform(-0.1, 0.1, (n,) if group == -1 else (-(-k // group), n)).astype(dtype)
    each = scale if group == -1 else scale[np.arange(k) // group]
    return paddle_bytes(q, bits, arch), scale, q, q * each.astype(np.float64)


def assert_product(got, x, w, bias=0):
    x = x.astype(np.float64)
    want = x @ w + np.asarray(bias).astype(np.float64)
    step = 2.0**-19 if got.dtype == np.float32 else rounding(got.dtype)
    assert_within(got, want, step * (np.abs(x) @ np.abs(w) + np.abs(want)))


@pytest.mark.parametrize("matrix", ["random", "ragged", "edge"])
def test_weight_quantize_gives_paddles_bits(backend, matrix):
    assert len(GOLDEN["cases"]) == 288
    cases = [case for case in GOLDEN["cases"].tolist() if case[0] == matrix]
    assert cases
    for _, _, algo, arch, group, x, out, scale in cases:
        got = paddle.weight_quantize(backend.put(golden(x)), algo, int(arch), int(group))
        assert_same_bits(backend.get(got[0]), golden(out))
        assert_same_bits(backend.get(got[1]), golden(scale))


def test_the_default_arch_is_80_and_strides_do_not_matter(backend, rng):
    w = rng.standard_normal((32, 128)).astype(np.float16)
    got, want = (
        paddle.weight_quantize(backend.put(w).T[::2]),
        paddle.weight_quantize(backend.put(w.T[::2]), arch=80),
    )
    for a, b in zip(got, want, strict=True):
        assert_same_bits(backend.get(a), backend.get(b))


@pytest.mark.parametrize(("k", "n"), [(0, 16), (64, 0)])
@pytest.mark.parametrize("group", [-1, 64])
def test_empty_weights(backend, k, n, group):
    out, scale = paddle.weight_quantize(backend.put(np.zeros((k, n), np.float16)), group_size=group)
    assert (out.shape, scale.shape) == ((n, k), (n,) if group == -1 else (k // 64, n))
    assert paddle.weight_dequantize(out, scale, group_size=group).shape == (k, n)
    y = paddle.weight_only_linear(
        backend.put(np.ones((2, k), np.float16)), out, None, scale, group_size=group
    )
    assert_same_bits(backend.get(y), np.zeros((2, n), np.float16))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("arch", [70, 80])
@pytest.mark.parametrize(("group", "dtype"), list(zip([-1, 64, 128], DTYPES, strict=True)))
def test_every_reader_of_paddles_bytes(backend, rng, bits, arch, group, dtype):
    data, scale, q, w = random_weight(rng, bits, arch, group, dtype)
    pair = backend.put(data), backend.put(scale)
    dense = paddle.weight_dequantize(*pair, ALGOS[bits], group_size=group, arch=arch)
    assert_within(backend.get(dense), w.astype(np.float32).astype(dtype), 0)
    assert dense.dtype == dtype

    x, bias = rng.standard_normal((2, 3, 192)).astype(dtype), rng.standard_normal(32).astype(dtype)
    y = paddle.weight_only_linear(
        backend.put(x), pair[0], backend.put(bias), pair[1], f"int{bits}", arch, group
    )
    assert y.dtype == dtype
    assert_product(backend.get(y), x, w, bias)

    qw = paddle.to_weight(*pair, ALGOS[bits], arch, group)
    assert_same_bits(backend.get(qw.codes()), q.T.astype(np.int8))
    for target in (70, 80):
        out, again = paddle.from_weight(qw, arch=target)
        assert_same_bits(backend.get(out), paddle_bytes(q, bits, target))
        assert_same_bits(backend.get(again), scale)


def test_llm_int8_is_plain_on_every_arch(backend, rng):
    w = rng.standard_normal((70, 16)).astype(np.float16)
    out, scale = paddle.weight_quantize(backend.put(w), "llm.int8", 70)
    dense = backend.get(paddle.weight_dequantize(out, scale, "llm.int8"))
    assert_within(dense, w, backend.get(scale) * 0.5001)
    again, _ = paddle.from_weight(paddle.to_weight(out, scale, "llm.int8"), "llm.int8")
    assert_same_bits(backend.get(again), backend.get(out))


def test_conversions_share_no_memory(backend, rng):
    data, scale, q, _ = random_weight(rng, 8, 80, -1, np.float32)
    given = backend.put(data), backend.put(scale)
    qw = ov.permute(paddle.to_weight(*given), "paddle-sm80")
    for array in (*given, *paddle.from_weight(qw)):
        array[...] = 0
    assert_same_bits(backend.get(qw.codes()), q.T.astype(np.int8))
    assert_same_bits(backend.get(qw.scales())[:, 0], scale)


def test_a_loop_permutes_once_and_never_goes_stale(backend, rng, monkeypatch):
    built, build = [], weight_only.from_bytes

    def counted(*args):
        built.append(weakref.ref(qw := build(*args)))
        return qw

    monkeypatch.setattr(weight_only, "from_bytes", counted)
    data, scale, q, _ = random_weight(rng, 8, 80, -1, np.float32)
    x, arrays = rng.standard_normal((1, 192)).astype(np.float32), [backend.put(data), backend.put(scale)]

    def check(times):
        y = paddle.weight_only_linear(backend.put(x), arrays[0], weight_scale=arrays[1])
        assert_product(backend.get(y), x, q * scale.astype(np.float64))
        assert len(built) == times

    check(1)
    check(1)
    q[100, 7] = ~q[100, 7]
    arrays[0][...] = backend.put(paddle_bytes(q, 8, 80))
    check(2)
    scale[3] = 2
    arrays[1][...] = backend.put(scale)
    check(3)
    arrays.clear()
    gc.collect()
    assert [ref() for ref in built] == [None] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_apply_per_channel_scale(backend, rng, dtype):
    x, scales = rng.standard_normal((3, 13)).astype(dtype), rng.standard_normal(13).astype(dtype)
    got = paddle.apply_per_channel_scale(backend.put(x), backend.put(scales))
    assert_same_bits(backend.get(got), (x.astype(np.float64) * scales.astype(np.float64)).astype(dtype))


def test_torch_tensors_come_back_as_tensors(rng):
    torch = pytest.importorskip("torch")
    w = torch.tensor(rng.standard_normal((64, 16))).bfloat16()
    out, scale = paddle.weight_quantize(w)
    y = paddle.weight_only_linear(torch.eye(64).bfloat16(), out, weight_scale=scale)
    assert (out.dtype, scale.dtype, y.dtype) == (torch.int8, torch.bfloat16, torch.bfloat16)
    assert_within(y.float(), w.float(), 1.5 * scale.float().numpy())


HALF = np.ones((64, 16), np.float16)
BYTES, SCALE = np.ones((16, 64), np.int8), np.ones(16, np.float16)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("weight_quantize", (HALF.astype(np.float32),), TypeError, "float16 or bfloat16; got float32"),
        ("weight_quantize", (HALF[:, :8],), ValueError, "multiple of 16"),
        ("weight_quantize", (HALF[:32],), ValueError, "k a multiple of 64"),
        ("weight_quantize", (HALF, "w4a8"), ValueError, "algo .* 'w4a8'"),
        ("weight_quantize", (HALF, "llm.int8", 87), ValueError, "arch .* 87"),
        ("weight_quantize", (HALF, "llm.int8", 80, 32), ValueError, "group_size .* 32"),
        ("weight_quantize", (HALF * np.inf,), ValueError, "finite"),
        ("weight_dequantize", (BYTES, SCALE, "weight_only_int4"), ValueError, r"shape \(32,\)"),
        ("weight_dequantize", (HALF, SCALE), TypeError, "int8; got float16"),
        ("weight_only_linear", (HALF.T, BYTES), TypeError, "weight_scale"),
        ("weight_only_linear", (HALF, BYTES, None, SCALE), ValueError, r"\(..., 64\)"),
        ("weight_only_linear", (HALF.T, BYTES, SCALE[:3], SCALE), ValueError, "bias"),
        ("weight_only_linear", (HALF.T, BYTES, None, SCALE, "int8", 80, 64), ValueError, r"\(1, 16\)"),
        ("apply_per_channel_scale", (HALF, SCALE[:1]), ValueError, "scales"),
        ("to_weight", (BYTES, SCALE * np.nan), ValueError, "finite"),
    ],
)
def test_bad_input(backend, name, args, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(paddle, name)(*(backend.put(a) if isinstance(a, np.ndarray) else a for a in args))


def test_from_weight_refuses_what_paddle_cannot_hold(backend):
    w = backend.put(HALF.T)
    with pytest.raises(ValueError, match=r"from_weight: group_size .* 32"):
        paddle.from_weight(ov.quantize(w, 8, 32))
    with pytest.raises(ValueError, match=r"from_weight: llm\.int8 holds int8 codes; got int4"):
        paddle.from_weight(ov.quantize(w, 4), "llm.int8")
    with pytest.raises(ValueError, match=r"from_weight: .* k a multiple of 64"):
        paddle.from_weight(ov.quantize(w[:, :40]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("rotated8", "a rotation"), ("zeros4", "zero points"), ("table", "a table"), ("levels6", "bits")],
)
def test_a_weight_that_paddle_cannot_hold_is_refused(backend, name, cause):
    qw = weight_on(backend, random_parts(np.random.default_rng(0), FORMATS[name], 64, 128))
    with pytest.raises(ValueError, match=cause):
        paddle.from_weight(qw)
