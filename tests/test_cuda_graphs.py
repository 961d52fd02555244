"""Graphs that a user captures, and those that Octavo makes for itself."""

import gc
import threading
import time

import numpy as np
import pytest

import octavo as ov
from octavo.core.device import device_named
from octavo.core.plans import eager_plans
from octavo.transformer.args import RMS
from octavo.transformer.norms import Norm
from tests import oracles
from tests.compare import assert_same_bits, assert_within
from tests.test_cuda_streams import reuse_freed_memory

pytestmark = pytest.mark.cuda

GLOBAL, RELAXED = 0, 2  # modes of capture: PyTorch's default, and CuPy's
WIDTH = 128


@pytest.fixture
def gpu(cuda):
    return device_named("test", cuda.device)


@pytest.fixture
def draw(cuda, rng):
    return lambda *shape: cuda.put(rng.standard_normal(shape, np.float32))


def capture(stream, function, mode=RELAXED):
    with stream:
        stream.begin_capture(mode)
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return graph, result


def collect_until(condition):
    """CUDA says on a thread of its own that a graph is gone."""
    for _ in range(100):
        gc.collect()
        if condition():
            return True
        time.sleep(0.02)
    return False


@pytest.mark.parametrize("mode", [GLOBAL, RELAXED])
def test_a_capture_needs_no_call_before_it(cuda, gpu, draw, monkeypatch, mode):
    """Kernels are loaded during it, the pool grows, and the product, which splits k, needs scratch."""
    qw, x, stream = ov.quantize(draw(20, 4200)), draw(1, 4200), cuda.new_stream()
    gpu.release()
    monkeypatch.setattr(gpu, "_functions", {})
    graph, y = capture(stream, lambda: ov.linear(ov.rms_norm(x, None), qw), mode)
    with stream:
        for _ in range(2):
            x[...] = draw(1, 4200)
            graph.launch()
            assert_same_bits(cuda.get(y), cuda.get(ov.linear(ov.rms_norm(x, None), qw)))


def test_a_graph_keeps_what_it_uses_until_it_is_gone(cuda, gpu, draw):
    pool = cuda.cupy.get_default_memory_pool()
    stream = cuda.new_stream()
    weights = [ov.quantize(draw(WIDTH, WIDTH))]
    collect_until(lambda: gpu.release() or True)
    before = pool.used_bytes() - weights[0].nbytes
    inputs = [draw(4, WIDTH)]
    want = cuda.get(inputs[0] @ weights[0].T @ weights[0].T)
    graph, y = capture(stream, lambda: inputs[0] @ weights[0].T @ weights[0].T)
    del weights[0], inputs[0]
    gpu.release()
    junk = reuse_freed_memory(cuda, [WIDTH * WIDTH, 16 * WIDTH])
    with stream:
        beside = cuda.cupy.zeros((8, 4, WIDTH), np.float32)
        graph.launch()
        assert_same_bits(cuda.get(y), want)
        assert not cuda.get(beside).any()
    del graph, y, junk, beside
    assert collect_until(lambda: pool.used_bytes() <= before)


def test_a_graph_shares_no_scratch_with_eager_calls_or_another_graph(cuda, gpu):
    def counters():
        with gpu.current():
            return eager_plans(gpu).lane().workspace.counters(1)

    stream = cuda.new_stream()
    with stream:
        eager = counters()
    graphs = [capture(stream, lambda: (counters(), counters()), GLOBAL) for _ in range(2)]
    assert len({eager.data.ptr, *(array.data.ptr for _, arrays in graphs for array in arrays)}) == 3
    graph, (zeros, _) = graphs[0]
    with stream:
        graph.launch()
        assert not cuda.get(zeros).any()


def test_a_replayed_call_is_captured_afresh(cuda, gpu, draw):
    qw, x, stream = ov.quantize(draw(20, 4200)), draw(1, 4200), cuda.new_stream()
    with stream:
        want = [cuda.get(ov.linear(x, qw)) for _ in range(2)][1]
    graph, y = capture(stream, lambda: ov.linear(x, qw), GLOBAL)
    gpu.release()  # of the eager plan and its scratch
    with stream:
        graph.launch()
        assert_same_bits(cuda.get(y), want)


def test_a_weight_is_not_laid_out_during_a_capture(cuda, draw):
    qw, x = ov.quantize(draw(8, WIDTH)), draw(1, WIDTH)
    plain = ov.permute(qw, "plain")
    with pytest.raises(RuntimeError, match=r"cannot be captured.*make one call before"):
        capture(cuda.new_stream(), lambda: (ov.rms_norm(x, None), ov.linear(x, plain)))
    assert_same_bits(cuda.get(ov.linear(x, plain)), cuda.get(ov.linear(x, qw)))


def two_norms(gpu, x):
    between, out = (gpu.empty(x.shape, x.dtype) for _ in range(2))
    norm = Norm(RMS, 1e-5)
    return gpu.program(norm.steps(gpu, x, between) + norm.steps(gpu, between, out)), out


def test_a_program_becomes_a_graph_without_a_capture(cuda, gpu, draw, monkeypatch):
    """So a wait for the whole GPU is legal at any time, on any thread."""
    from octavo.core.cuda.driver import ReadyLaunch

    node = ReadyLaunch.node
    waits = []
    monkeypatch.setattr(
        ReadyLaunch,
        "node",
        lambda self: waits.append(cuda.cupy.cuda.runtime.deviceSynchronize()) or node(self),
    )
    x = draw(2, WIDTH)
    program, out = two_norms(gpu, x)
    for _ in range(3):
        x[...] = draw(2, WIDTH)
        program.run()
        assert_within(cuda.get(out), oracles.norm(oracles.norm(cuda.get(x))), 1e-5)
    assert len(waits) == 2


def test_work_on_another_thread_breaks_no_capture(cuda, gpu, draw, rng):
    x, w, results = draw(2, WIDTH), rng.standard_normal((8, WIDTH)), []
    host_weight = ov.quantize(w)

    def serve():
        host_weight.to(cuda.device)
        program, out = two_norms(gpu, x)
        for _ in range(3):
            program.run()
        results.append(gpu.download(out))
        gpu.release()

    def during():
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
        return ov.rms_norm(ov.rms_norm(x, None), None)

    stream = cuda.new_stream()
    graph, y = capture(stream, during, GLOBAL)
    with stream:
        graph.launch()
        assert_same_bits(cuda.get(y), results[0])
