"""The CUDA kernels' own seams: how they divide work among blocks, and what they fuse."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import octavo as ov
from octavo.attention import cuda as attention_kernels
from octavo.core.cuda.launch import Launch
from octavo.core.device import Workspace, device_named
from octavo.core.dtypes import BITS, CODES, I4, I5, I6, I8
from octavo.core.records import NO_MATRIX, matrix
from octavo.quant import cuda as quant_kernels
from octavo.quant.args import IDENTITY, Epilogue, Packed, Routing
from octavo.quant.cuda.args import ProductArgs
from octavo.quant.format import Format
from octavo.quant.linear import linear_steps
from octavo.quant.scaling import describe
from octavo.quant.stored import dense_weight
from octavo.transformer.args import LAYER, RMS
from octavo.transformer.norms import Norm
from tests import oracles
from tests.attending import attention, normal, tolerance
from tests.compare import DTYPES, assert_same_bits, assert_within, rounding
from tests.emulator import build, streams
from tests.formats import FORMATS
from tests.test_linear import check, make_weight
from tests.test_transformer import make_layers

pytestmark = pytest.mark.cuda

F32, F16, BF16 = DTYPES


@pytest.mark.parametrize("group_size", [None, 32, 128])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("m", [2, 7, 13, 30, 64, 129])
def test_products_that_split_k(cuda, rng, m, bits, group_size):
    check(cuda, rng, m, 64, 4168, bits, group_size, F16, activation="swiglu", fused=True)


@pytest.mark.parametrize("m", [3, 16, 140])
def test_a_block_takes_several_pieces_in_turn(cuda, rng, m):
    n, k = (1000, 136) if cuda.small else (40000, 1160)
    check(cuda, rng, m, n, k, dtype=F16, fused=True)


@pytest.mark.parametrize("m", [1, 12, 40, 200])
def test_a_split_product_gives_the_same_bits_every_time(cuda, rng, m):
    qw, _ = make_weight(cuda, rng, 24, 4200)
    x = cuda.put(normal(rng, m, 4200, dtype=F16))
    first, *others = (cuda.get(ov.linear(x, qw)) for _ in range(3))  # the emulator's order of blocks varies
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(("m", "k"), [(1, 4360), (2, 72), (3, 1096), (7, 584)])
@pytest.mark.parametrize(("kind", "dtype"), [(RMS, F16), (LAYER, BF16)])
def test_a_fused_norm(cuda, rng, m, k, kind, dtype):
    gpu = device_named("test", cuda.device)
    qw, w = make_weight(cuda, rng, 40, k)
    x, gain, bias = 30 * normal(rng, m, k) + 5, normal(rng, k), normal(rng, k, dtype=dtype) * (kind == LAYER)
    norm = Norm(kind, 1e-2, cuda.put(gain), cuda.put(bias) if kind == LAYER else None)
    normed, out = cuda.put(np.zeros((m, k), dtype)), cuda.put(np.zeros((m, 40), F32))
    steps = norm.before(gpu, cuda.put(x), normed, linear_steps(Workspace(gpu), normed, qw, out))
    assert len(steps) == 1
    gpu.run(steps)
    want = oracles.norm(x, gain, bias, 1e-2, kind == LAYER)
    rounded = oracles.f64(want.astype(dtype))
    # Float32 may tip a few normalised values over to the next 16-bit one.
    bound = 3e-6 * abs(want) @ abs(w).T + 6 * rounding(dtype) * abs(want).max() * abs(w).max()
    assert_within(cuda.get(out), rounded @ w.T, bound)


@pytest.mark.parametrize("m", [4, 5, 8])
def test_a_fused_norm_before_float16_weights(cuda, rng, m):
    """Their kernel has fewer warps, and so takes the norm of fewer rows."""
    gpu = device_named("test", cuda.device)
    x, w = normal(rng, m, 128), normal(rng, 32, 128, dtype=F16)
    normed, out = cuda.put(np.zeros((m, 128), F16)), cuda.put(np.zeros((m, 32), F32))
    product = linear_steps(Workspace(gpu), normed, dense_weight(gpu, cuda.put(w)), out)
    gpu.run(Norm(RMS, 1e-5).before(gpu, cuda.put(x), normed, product))
    want = oracles.norm(x, eps=1e-5)
    assert_within(cuda.get(out), want @ oracles.f64(w).T, rounding(F16) * abs(want) @ abs(oracles.f64(w)).T)


@pytest.mark.parametrize(
    "options", [{}, {"window": 70}, {"softcap": 2.0}, {"scale": -0.1}], ids=lambda options: "-".join(options)
)
@pytest.mark.parametrize("page_size", [None, 16, 24])
def test_a_ragged_batch_of_decoding_rows_and_a_prompt(cuda, rng, page_size, options):
    held, counts = [900, 0, 5, 0, 130, 64, 200], [1, 0, 3, 1, 150, 10, 1]
    cache = ov.KVCache(len(held), 2, 64, 1000, page_size=page_size, device=cuda.device)
    for row, length in enumerate(held):
        cache.append(*map(cuda.put, normal(rng, 2, 1, length, 2, 64, dtype=F16)), rows=[row])
    for lengths in (counts, np.minimum(counts, 2)):  # with the prompt, and then decoding alone
        starts = [0, *np.cumsum(lengths).tolist()]
        q, (k, v) = normal(rng, starts[-1], 6, 64, dtype=F16), normal(rng, 2, starts[-1], 2, 64, dtype=F16)
        got = attention(cuda, q, k, v, cache=cache, cu_seqlens=starts, **options)
        for row, tokens in enumerate(map(slice, starts, starts[1:])):
            keys, values = map(cuda.get, cache.read(row))
            assert_same_bits(keys[len(keys) - lengths[row] :], k[tokens])
            want, _ = oracles.attend(q[tokens], keys, values, causal=True, **options)
            assert_within(got[tokens], want, tolerance(cuda, F16) / 3)


def test_a_ragged_batch_of_more_sequences_than_a_warp_has_lanes(cuda, rng):
    lengths = rng.integers(0, 40, 70) * (rng.random(70) < 0.7)
    lengths[45] = 700
    q, (k, v) = normal(rng, 70, 1, 2, 64, dtype=F16), normal(rng, 2, 70, 700, 1, 64, dtype=F16)
    got = attention(cuda, q, k, v, kv_lengths=lengths.tolist())
    for row, length in enumerate(lengths):
        want, _ = oracles.attend(q[row], k[row, :length], v[row, :length])
        assert_within(got[row], want, tolerance(cuda, F16) / 3)


@pytest.mark.parametrize(
    ("batch", "rotate", "launches"),
    [(1, False, 5), (8, False, 5), (20, False, 7), (1, True, 5), (20, True, 9)],
)
def test_the_launches_of_a_decode_layer(cuda, rng, batch, rotate, launches):
    if not cuda.small:
        pytest.skip("a real GPU keeps no log")
    counts = []
    for count in (1, 2):
        layers, _ = make_layers(cuda, rng, count, heads=(4, 2, 16), width=64, inner=32)
        if rotate:
            for layer, name in itertools.product(layers, ("qkv", "out", "up", "down")):
                layer[name] = ov.quantize(ov.dequantize(layer[name]), rotate=True)
        stack = ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, rope=ov.Rotary(16))
        cache = stack.new_cache(batch, 4096)
        streams.log.clear()
        stack(cuda.put(normal(rng, batch, 1, 64)), cache=cache)
        counts.append(len(streams.log))
    assert counts[1] - counts[0] == launches


COUNT_KEYS = """WorkList list(p);
for (Task task; list.take(p, task);)
  if (threadIdx.x == 0) p.counters[blockIdx.x] += (task.stop_tile - task.first_tile) * TILE_KEYS;
}"""


def test_a_ragged_batch_is_shared_evenly(cuda, rewrite, monkeypatch):
    """One row of 32,768 keys among 63 of 512, on an H100's grid. The kernel only counts its keys."""

    def counting(kernel):
        files = build.sources(kernel)
        opening, _, _ = files["attend_decode.cu"].partition("  Shared& shared = *(Shared*)")
        return files | {"attend_decode.cu": opening + COUNT_KEYS}

    def on_an_h100(*arguments):
        (launch,) = attend(*arguments)
        return [Launch(launch.kernel, len(counts), launch.args._replace(counters=counts))]

    rewrite(counting)
    attend, counts = attention_kernels.attend, cuda.put(np.zeros(2 * 132, np.int32))
    monkeypatch.setattr(attention_kernels, "attend", on_an_h100)
    lengths = [512] * 20 + [32768] + [512] * 43
    pages, table = cuda.put(np.zeros((2, 1, 512, 8, 128), F16)), np.zeros((64, 64), np.int32)
    cache = ov.KVCache.wrap(pages[0], pages[1], lengths, block_table=table)
    ov.fused_attention(cuda.put(np.zeros((64, 1, 32, 128), F16)), cache=cache)
    keys = np.sort(cuda.get(counts))
    assert keys.sum() == 8 * sum(lengths)
    assert keys[-2:].sum() <= 1.25 * keys.sum() / 132  # even if the two busiest blocks share a multiprocessor


def plan_on_an_h100(m, n, k, code, format=None, dtype=F16, grouped=False):
    """The launches of a product, by default in groups of 64. Nothing runs, so host arrays stand in."""
    gpu = SimpleNamespace(
        arch=90,
        multiprocessors=132,
        scratch=lambda size: np.empty(size, np.uint8),
        zeros=np.zeros,
        address=lambda array: 0,
    )
    format = format or Format(BITS[code], 64)
    x, out = np.empty((m, k), dtype), np.empty((m, n), dtype)
    group = format.group_size or k
    weight = Packed(
        None, describe(None, format, k), n, k, group, k // group, 2 * k * BITS[code], rotated=format.rotated
    )
    epilogue = Epilogue(matrix(out), NO_MATRIX, NO_MATRIX, 1.0, IDENTITY, n)
    if grouped:
        routing = Routing(None, 4, None, m, 1)
        return quant_kernels.grouped(Workspace(gpu), x, weight, code, routing, epilogue, "fast")
    return quant_kernels.linear(Workspace(gpu), x, weight, code, epilogue, "fast")


def test_compiling_ahead_builds_the_products_that_are_planned_and_no_others():
    others = [Format(bits, size, "float16") for bits in (8, 6, 5, 4) for size in (16, 64)]
    weights = [(format.code, format) for format in (*FORMATS.values(), *others)]
    weights += [(CODES[dtype], Format()) for dtype in DTYPES]
    cases = itertools.product(weights, (1, 12, 30, 64, 128, 224), DTYPES, (False, True))
    planned = {
        launch.kernel
        for (code, format), m, dtype, grouped in cases
        for launch in plan_on_an_h100(m, 32, 256, code, format, dtype, grouped)
        if launch.kernel.record is ProductArgs
    }
    assert planned == {kernel for kernel in quant_kernels.KERNELS if kernel.record is ProductArgs}


@pytest.mark.parametrize("code", [I8, I6, I5, I4])
def test_one_row_keeps_32_kib_in_flight_on_every_multiprocessor(code):
    ((kernel, blocks, _),) = plan_on_an_h100(1, 4096, 4096, code)
    shape = SimpleNamespace(**dict(kernel.defines))
    assert blocks == 132
    assert shape.STAGES >= 3
    assert (shape.STAGES - 1) * shape.PANELS * shape.STAGE_TILES * 16 * 64 * BITS[code] // 8 >= 32 << 10


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)])
@pytest.mark.parametrize("code", [I8, I4])
def test_a_small_batch_is_one_launch_that_reads_little_of_x(code, n, k):
    for m in range(2, 65):
        ((kernel, blocks, args),) = plan_on_an_h100(m, n, k, code)
        resident = dict(kernel.defines)["RESIDENT_BYTES"]
        reads_of_x = min(blocks, args.column_blocks * args.splits) if resident else args.column_blocks
        most = 1 if code == I4 and m > 32 else 0.5
        assert reads_of_x * 2 * m * k <= most * n * k * BITS[code] / 8, m
