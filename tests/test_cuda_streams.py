"""Work on several streams: what Octavo makes is complete, stays alive, and is ordered with other libraries'.

The mock driver holds every stream's work back. On a real GPU, `stall` does so for a while.
"""

import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import octavo as ov
from octavo.core.device import device_named
from octavo.core.plans import eager_plans
from tests import emulator
from tests.compare import assert_same_bits

pytestmark = pytest.mark.cuda

N, K = 32, 128


def make_case(cuda, rng):
    w = rng.standard_normal((N, K), np.float32)
    x = cuda.put(rng.standard_normal((1, K), np.float32))
    qw = ov.quantize(cuda.put(w), 8, 64)
    return SimpleNamespace(w=w, x=x, qw=qw, want=cuda.get(ov.linear(x, qw)))


@pytest.fixture
def case(cuda, rng):
    return make_case(cuda, rng)


def reuse_freed_memory(cuda, sizes):
    """Overwrite whatever the default stream's pool has to spare in these sizes."""
    junk = [cuda.cupy.zeros(size, np.uint8) for size in sizes for _ in range(8)]
    cuda.cupy.cuda.Stream.null.synchronize()
    return junk


MAKERS = {
    "quantize": lambda cuda, case: ov.quantize(cuda.put(case.w), 8, 64),
    "from_codes": lambda cuda, case: type(case.qw).from_codes(
        case.qw.codes(), case.qw.scales(), group_size=64
    ),
    "to": lambda cuda, case: case.qw.to("cpu").to(cuda.device),
    "permute": lambda cuda, case: ov.permute(case.qw, "plain"),
    "pickle": lambda cuda, case: pickle.loads(pickle.dumps(case.qw)),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_new_weight_is_complete_for_every_stream(cuda, case, maker):
    with cuda.new_stream() as first:
        qw = MAKERS[maker](cuda, case)
        assert first.done
    with cuda.new_stream():
        assert_same_bits(cuda.get(ov.linear(case.x, qw)), case.want)


@pytest.mark.parametrize("use", ["first call", "replay", "dequantize", "scales"])
def test_a_dropped_weight_outlasts_the_work_of_other_streams(cuda, case, use):
    call = {"dequantize": ov.dequantize, "scales": ov.QuantizedWeight.scales}.get(
        use, lambda qw: case.x @ qw.T
    )
    want = cuda.get(call(case.qw))
    qw = ov.quantize(cuda.put(case.w), 8, 64)
    with cuda.new_stream() as stream:
        if use == "replay":
            cuda.get(call(case.qw))
        cuda.stall(stream)
        got = call(qw)
    del qw
    reuse_freed_memory(cuda, [N * K, N * 8])
    with stream:
        assert_same_bits(cuda.get(got), want)


def test_a_dropped_weight_is_given_back_once_that_work_is_done(cuda, case):
    pool = cuda.cupy.get_default_memory_pool()
    qw = ov.quantize(cuda.put(np.tile(case.w, (16, 1))), 8, 64)
    with cuda.new_stream() as stream:
        cuda.stall(stream)
        y = ov.linear(case.x, qw)
    size = qw.nbytes
    before = pool.used_bytes()
    del qw
    stream.synchronize()
    gc.collect()
    assert pool.used_bytes() <= before - size
    assert y.shape == (1, 16 * N)


def test_a_rope_table_that_grows_or_goes_outlasts_the_work_of_other_streams(cuda, rng):
    rope = ov.Rotary(16)
    q, long = (cuda.put(rng.standard_normal((1, n, 1, 16), np.float32)) for n in (8, 300))
    want = cuda.get(ov.fused_attention(q, q, q, rope=rope, causal=True))
    with cuda.new_stream() as stream:
        cuda.stall(stream)
        got = ov.fused_attention(q, q, q, rope=rope, causal=True)
    ov.fused_attention(long[:, :1], long, long, rope=rope, causal=True)
    del rope
    device_named("test", cuda.device).release()  # of the plans that keep its tables
    reuse_freed_memory(cuda, [256 * 2 * 16 * 4])
    with stream:
        assert_same_bits(cuda.get(got), want)


def test_a_dropped_cache_outlasts_the_work_of_other_streams(cuda, rng):
    q = cuda.put(rng.standard_normal((1, 1, 1, 16), np.float32))
    cache = ov.KVCache(1, 1, 16, 32, dtype="float32", device=cuda.device)
    with cuda.new_stream() as stream:
        cuda.stall(stream)
        got = ov.fused_attention(q, q, q, cache=cache)
    del cache
    gc.collect()
    reuse_freed_memory(cuda, [32 * 16 * 4])
    with stream:
        assert_same_bits(cuda.get(got), cuda.get(q))  # one key takes all the weight


def test_streams_do_not_share_scratch(cuda):
    gpu = device_named("test", cuda.device)
    addresses = set()
    for stream in (
        cuda.new_stream(),
        cuda.new_stream(),
        cuda.cupy.cuda.Stream.ptds,
        cuda.cupy.cuda.Stream.null,
    ):
        with stream, gpu.current():
            addresses.add(gpu.address(eager_plans(gpu).lane().workspace.counters(1)))
    assert len(addresses) == 4


def test_a_stream_chosen_with_use_stays_current(cuda, case):
    cache = ov.KVCache(1, 2, 16, 32, device=cuda.device)
    k = cuda.put(np.zeros((1, 4, 2, 16), np.float16))
    strided = cuda.put(np.zeros(4, np.int32))[::2]
    calls = [lambda: cache.append(k, k), lambda: cache.read(0), lambda: ov.embedding(strided, case.qw)]
    with cuda.new_stream(), cuda.new_stream() as entered:
        chosen = cuda.new_stream().use()
        for call in calls:
            call()
            assert cuda.cupy.cuda.get_current_stream() is chosen
        chosen.synchronize()
    assert entered.done


class Interfaced:
    """An array of a library that has only `__cuda_array_interface__`, and works on `stream`."""

    def __init__(self, array, stream=None, read_only=False):
        self.array = array
        self.__cuda_array_interface__ = {
            **array.__cuda_array_interface__,
            "data": (array.data.ptr, read_only),
            "stream": stream and stream.ptr,
        }


class Packed:
    """An array of a library that has only DLPack, and works on `stream`."""

    def __init__(self, array, stream):
        self.array = array
        self.stream = stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


@pytest.mark.parametrize("wrap", [Interfaced, Packed])
@pytest.mark.parametrize("foreign_x", [False, True])
def test_another_librarys_stream_is_ordered_both_ways(cuda, case, wrap, foreign_x):
    mine, theirs = cuda.new_stream(), cuda.new_stream()
    x, out, residual = (cuda.put(np.zeros((1, width), np.float32)) for width in (K, N, N))
    with theirs:
        cuda.stall(theirs)
        residual[...] = 1
        if foreign_x:
            x[...] = case.x
    with mine:
        cuda.stall(mine)
        cuda.stall(mine)
        given = wrap(x, theirs) if foreign_x else case.x
        ov.linear(given, case.qw, residual=wrap(residual, theirs), out=wrap(out, theirs))
    with theirs:
        x[...] = residual[0, 0] = 0
        assert_same_bits(cuda.get(out), case.want + 1)


def test_an_array_with_only_the_cuda_array_interface(cuda, case):
    wide = cuda.put(np.repeat(cuda.get(case.x), 2, axis=1))
    assert_same_bits(cuda.get(ov.linear(Interfaced(wide[:, ::2]), case.qw)), case.want)
    assert ov.linear(Interfaced(case.x[:0]), case.qw).shape == (0, N)
    ids = Interfaced(cuda.put(np.array([3])))
    assert_same_bits(cuda.get(ov.embedding(ids, case.qw)), cuda.get(ov.dequantize(case.qw))[[3]])
    with pytest.raises(ValueError, match="out is read-only"):
        ov.linear(case.x, case.qw, out=Interfaced(cuda.put(case.want), read_only=True))
    host = SimpleNamespace(__cuda_array_interface__=case.w.__array_interface__)
    with pytest.raises(ValueError, match="x has a __cuda_array_interface__, but is not on a GPU"):
        ov.linear(host, case.qw)


@pytest.mark.parametrize("size", [5, 1 << 15])
def test_host_memory_may_change_as_soon_as_a_write_returns(cuda, size):
    gpu = device_named("test", cuda.device)
    host = np.zeros(size, np.int32)
    with cuda.new_stream() as stream:
        arrays = [gpu.empty(host.shape, host.dtype) for _ in range(3)]
        cuda.stall(stream)
        for value, array in enumerate(arrays):
            host[...] = value
            gpu.write(array, host)
        copies = [gpu.start_download(array) for array in arrays]
        gpu.write(arrays[0], host)
        assert [set(finish().tolist()) for finish in copies] == [{0}, {1}, {2}]


def test_release_gives_back_pinned_memory(cuda):
    gpu = device_named("test", cuda.device)
    gpu.release()
    before = emulator.memory.pinned_bytes()
    gpu.upload(np.zeros(1 << 20, np.uint8))
    gpu.release()
    assert cuda.cupy.get_default_pinned_memory_pool().n_free_blocks() == 0
    assert emulator.memory.pinned_bytes() == before
