"""The mock driver can say no; and over it, the code for PyTorch's CUDA tensors runs without a GPU."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch

import octavo as ov
from octavo import formats
from octavo.core.cuda import driver
from octavo.core.device import device_named
from tests import emulator, test_cuda_graphs, test_cuda_streams
from tests.compare import BF16, assert_same_bits
from tests.emulator import CudaError, KernelFault, streams
from tests.emulator.tensors import Torch
from tests.keys import count_replays

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_the_mock(cuda):
    if not cuda.small:
        pytest.skip("a real GPU is in use")


@pytest.fixture
def case(cuda, rng):
    return test_cuda_streams.make_case(cuda, rng)


@pytest.fixture
def pytorch(cuda, monkeypatch):
    return Torch(cuda.cupy, monkeypatch)


def nothing(*arguments):
    return 0


def only_addresses(keeper, stream, arrays):
    return [array.data.ptr for array in arrays]


# What to break, with what, and the test that must notice, with its parameters.
PLANTED = {
    "no wait for a new weight": (
        "device.Cuda.synchronize",
        nothing,
        test_cuda_streams.test_a_new_weight_is_complete_for_every_stream,
        {"maker": "quantize"},
    ),
    "a weight freed early": (
        "memory.Keeper.lend",
        only_addresses,
        test_cuda_streams.test_a_dropped_weight_outlasts_the_work_of_other_streams,
        {"use": "replay"},
    ),
    "a rope table freed early": (
        "memory.Keeper.lend",
        only_addresses,
        test_cuda_streams.test_a_rope_table_that_grows_or_goes_outlasts_the_work_of_other_streams,
        {},
    ),
    "pinned memory freed early": (
        "memory.Keeper.hold",
        nothing,
        test_cuda_streams.test_host_memory_may_change_as_soon_as_a_write_returns,
        {"size": 1 << 15},
    ),
    "no order on the way in": (
        "streams.order",
        nothing,
        test_cuda_streams.test_another_librarys_stream_is_ordered_both_ways,
        {"wrap": test_cuda_streams.Interfaced, "foreign_x": True},
    ),
    "no order on the way out": (
        "scope.Scope._hand_back",
        nothing,
        test_cuda_streams.test_another_librarys_stream_is_ordered_both_ways,
        {"wrap": test_cuda_streams.Packed, "foreign_x": False},
    ),
    "an allocation during a capture": (
        "driver.relaxed_capture",
        nullcontext,
        test_cuda_graphs.test_a_capture_needs_no_call_before_it,
        {"mode": test_cuda_graphs.GLOBAL},
    ),
    "a graph's memory freed early": (
        "memory.Capture.keep",
        nothing,
        test_cuda_graphs.test_a_graph_keeps_what_it_uses_until_it_is_gone,
        {},
    ),
    "a graph without edges": (
        "driver._connect",
        nothing,
        test_cuda_graphs.test_a_program_becomes_a_graph_without_a_capture,
        {},
    ),
}


@pytest.fixture
def gpu(cuda):
    return device_named("test", cuda.device)


@pytest.fixture
def draw(cuda, rng):
    return lambda *shape: cuda.put(rng.standard_normal(shape, np.float32))


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_turns_a_test_red(request, monkeypatch, name):
    target, broken, test, given = PLANTED[name]
    parameters = test.__code__.co_varnames[: test.__code__.co_argcount]
    arguments = {p: given[p] if p in given else request.getfixturevalue(p) for p in parameters}
    monkeypatch.setattr(f"octavo.core.cuda.{target}", broken)
    with pytest.raises((AssertionError, CudaError, KernelFault)):
        test(**arguments) or emulator.settle()
    with suppress(CudaError):
        emulator.settle()


def test_a_stream_holds_its_work_until_something_waits(cuda):
    first, second = cuda.new_stream(), cuda.new_stream()
    array = cuda.put(np.zeros(1, np.int32))
    with first:
        array[...] = 1
    assert array.get(second) == 0
    second.wait_event(first.record())
    assert array.get(second) == 1


def test_freeing_what_another_stream_will_read_is_a_fault(cuda):
    array = cuda.put(np.zeros(1, np.int32))
    with cuda.new_stream():
        array[...] = 1
    del array
    with pytest.raises(CudaError, match="freed while another stream had work for it"):
        emulator.settle()


@pytest.mark.parametrize(
    ("mode", "call", "message"),
    [
        (streams.RELAXED, lambda cuda: cuda.runtime.deviceSynchronize(), "wait for the whole GPU"),
        (streams.RELAXED, lambda cuda: cuda.get_current_stream().synchronize(), "being captured"),
        (streams.RELAXED, lambda cuda: cuda.get_current_stream().record().done, "captured event"),
        (streams.RELAXED, lambda cuda: cuda.Stream.null.record(), "legacy stream"),
        (streams.GLOBAL, lambda cuda: cuda.Memory(1), "cudaMalloc during a capture"),
    ],
)
def test_the_rules_of_capture_are_enforced(cuda, mode, call, message):
    with cuda.cupy.cuda.Stream() as stream:
        stream.begin_capture(mode)
        with pytest.raises(CudaError, match=message):
            call(cuda.cupy.cuda)
        with pytest.raises(CudaError, match="the capture was broken"):
            stream.end_capture()
    streams.faults.clear()


@pytest.mark.parametrize("side_stream", [False, True])
def test_nothing_is_queued_between_the_kernels_of_eager_calls(cuda, draw, monkeypatch, side_stream):
    """An event or a memset would keep a kernel from starting early. The weights are the default stream's."""
    qw, rows = ov.quantize(draw(20, 4200)), draw(3, 4200)
    with cuda.new_stream() if side_stream else cuda.cupy.cuda.Stream.null as stream:
        cuda.get(ov.linear(rows[:1], qw))
        monkeypatch.setattr(streams.Event, "record", lambda *_: pytest.fail("an event was recorded"))
        queue = streams.named(stream.ptr)
        before = queue.after[queue]
        streams.log.clear()
        for m in (1, 1, 2, 3, 3):  # replays, and calls that are planned
            ov.linear(ov.rms_norm(rows[:m], None), qw)
        assert queue.after[queue] - before == len(streams.log) >= 10
        stream.synchronize()


def test_kernels_start_early_only_on_chips_that_can(gpu, draw, monkeypatch):
    def requests():
        emulator.api.early_starts.clear()
        program, _ = test_cuda_graphs.two_norms(gpu, draw(1, 8))
        program.run()
        program.run()
        return list(emulator.api.early_starts)

    assert requests() == []
    monkeypatch.setattr(driver, "EARLY_START", gpu.arch)
    assert requests() == [(6, 1), (6, 1), bytes([1, 0, 1, 0, 0, 0, 0, 0])]


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BF16], ids=str)
def test_a_tensor_brings_its_stream_and_its_allocator(cuda, pytorch, case, monkeypatch, dtype):
    x = case.x.astype(dtype)
    want = cuda.get(ov.linear(x, case.qw))
    replays = count_replays(monkeypatch)
    with pytorch.stream(pytorch.new_stream()):
        streams.log.clear()
        for _ in range(3):
            y = ov.linear(pytorch.put(x), case.qw)
            assert y.data_ptr() in pytorch.allocations
            assert_same_bits(pytorch.get(y), want)
        assert {handle for _, handle in streams.log} == {pytorch.current.ptr}
    assert replays
    assert cuda.cupy.cuda.get_current_stream().ptr == 0


def test_a_strided_tensor_is_replayed(cuda, pytorch, case, monkeypatch):
    replays = count_replays(monkeypatch)
    for _ in range(3):
        wide = pytorch.put(cuda.put(np.tile(cuda.get(case.x), (2, 1, 2))))
        x = wide[..., : case.x.size].as_subclass(type(wide))
        assert_same_bits(pytorch.get(ov.linear(x, case.qw))[1], case.want)
    assert len(replays) >= 1


@pytest.mark.parametrize("tensor_first", [False, True])
def test_tensors_and_cupy_arrays_are_ordered_both_ways(cuda, pytorch, case, tensor_first):
    with cuda.new_stream(), pytorch.stream(pytorch.new_stream()):
        x = pytorch.put(case.x) if tensor_first else case.x.copy()
        ones = cuda.put(np.ones_like(case.want))
        out = ones.copy() if tensor_first else pytorch.put(ones)
        ov.linear(x, case.qw, residual=out, out=out)
        assert_same_bits((cuda if tensor_first else pytorch).get(out), case.want + 1)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_weight_may_outlive_a_stream_that_pytorch_only_wraps(cuda, pytorch, case, earlier_calls):
    qw = ov.quantize(cuda.put(case.w), 8, 64)
    with pytorch.stream(cuda.new_stream()):
        x = pytorch.put(case.x)
        for _ in range(earlier_calls):
            pytorch.get(ov.linear(x, case.qw))
        y = ov.linear(x, qw)
        done = pytorch.current.record()
    del qw  # after the stream has been destroyed, but before its work has run
    done.synchronize()
    assert_same_bits(pytorch.get(y), case.want)


def test_a_method_without_arrays_follows_pytorchs_stream(cuda, pytorch, rng):
    cache = ov.KVCache(1, 1, 16, 8, device=cuda.device)
    k = cuda.put(rng.standard_normal((1, 4, 1, 16)).astype(np.float16))
    with pytorch.stream(pytorch.new_stream()):
        tensor = pytorch.put(k)
        cache.append(tensor, tensor)
        assert_same_bits(cuda.get(cache.read(0)[0]), cuda.get(k)[0])


def test_a_graph_of_pytorchs_keeps_weights_but_not_activations(cuda, gpu, pytorch, case, monkeypatch):
    weights = [ov.quantize(pytorch.put(cuda.put(case.w)), 8, 64)]
    x = pytorch.put(case.x)
    want = cuda.get(ov.linear(ov.rms_norm(case.x, None), case.qw))
    gpu.release()
    monkeypatch.setattr(gpu, "_functions", {})
    activations = []

    def step():
        normed = ov.rms_norm(x, None)
        activations.append(torch.multiprocessing.reductions.StorageWeakRef(normed.untyped_storage()))
        return ov.linear(normed, weights.pop())

    replay, y = pytorch.graph(step)
    gpu.release()
    assert activations[0].expired()
    replay()
    assert_same_bits(pytorch.get(y), want)


def test_a_weight_becomes_tensors_in_pytorchs_memory(cuda, pytorch, case):
    qw = ov.quantize(cuda.put(case.w))
    with pytorch.stream(pytorch.new_stream()):
        codes, scales = formats.to_torch_int8(qw)
        assert {codes.data_ptr(), scales.data_ptr()} <= set(pytorch.allocations)
        assert_same_bits(pytorch.get(codes), cuda.get(qw.codes()))
        assert_same_bits(pytorch.get(scales), cuda.get(qw.scales())[:, 0])


def test_each_pool_yields_to_the_other(cuda, pytorch, case, monkeypatch):
    pool = cuda.cupy.get_default_memory_pool()
    x = pytorch.put(case.x)
    pool.malloc(pool.total_bytes() + 1)  # a block of its own, which is spare at once

    def empty_unless_cupy_hoards(*arguments, **options):
        if pool.total_bytes() >= total:
            raise torch.cuda.OutOfMemoryError
        return pytorch.empty(*arguments, **options)

    total = pool.total_bytes()
    monkeypatch.setattr(torch, "empty", empty_unless_cupy_hoards)
    assert_same_bits(pytorch.get(ov.linear(x, case.qw)), case.want)

    emptied = []

    def allocate_unless_pytorch_hoards(size):
        if not emptied:
            raise MemoryError
        return emulator.memory.allocate(size)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with cuda.cupy.cuda.using_allocator(allocate_unless_pytorch_hoards):
        y = ov.linear(case.x, case.qw)
    assert_same_bits(cuda.get(y), case.want)
