"""PyTorch's CUDA tensors, with its streams, allocator and graphs. These tests need a real GPU."""

import gc
from functools import partial

import numpy as np
import pytest
import torch

import octavo as ov
from octavo.core.device import device_named
from octavo.torch import quantize_linears
from tests.keys import count_replays
from tests.test_cuda_graphs import collect_until

pytestmark = pytest.mark.cuda

N, K = 256, 4224


@pytest.fixture(autouse=True)
def _needs_a_gpu(cuda):
    if cuda.small or not torch.cuda.is_available():
        pytest.skip("this needs a real GPU, and PyTorch built for it")
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.cuda.synchronize()


def draw(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def stall():
    """Hold the current stream's later work back for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tensors_give_tensors(dtype, monkeypatch):
    replays = count_replays(monkeypatch)
    qw = ov.quantize(draw(N, K, dtype=dtype), 8, 64)
    w = torch.from_dlpack(ov.dequantize(qw)).double()
    for _ in range(3):
        x, bias = draw(2, 1, 2 * K, dtype=dtype)[..., :K], draw(N, dtype=dtype)
        y = ov.linear(x, qw, bias)
        assert (type(y), y.dtype, y.device, y.shape) == (torch.Tensor, dtype, x.device, (2, 1, N))
        assert y.is_contiguous()
        bound = (torch.finfo(dtype).eps + 1e-5) * (x.double().abs() @ w.abs().T)
        assert ((y - (x.double() @ w.T + bias)).abs() <= bound).all()
    assert len(replays) == 2
    assert ov.linear(x[:0], qw).shape == (0, 1, N)


def test_odd_tensors_are_read_rightly_or_refused():
    x = draw(2, 64, dtype=torch.float32)
    for _ in range(2):
        assert torch.equal(ov.rms_norm(torch._neg_view(x), None), -ov.rms_norm(x, None))
    with pytest.raises(ValueError, match="needs a gradient"):
        ov.rms_norm(x.clone().requires_grad_(), None)
    for odd in (x.to_sparse(), x.to(torch.complex64)):
        with pytest.raises(TypeError, match="rms_norm: x"):
            ov.rms_norm(odd, None)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_call_runs_on_pytorchs_stream(earlier_calls):
    qw, source = ov.quantize(draw(N, K)), draw(1, K)
    want = ov.linear(source, qw)
    with torch.cuda.stream(side_stream()):
        x = torch.zeros_like(source)
        for _ in range(earlier_calls):
            ov.linear(x, qw)
        stall()
        x.copy_(source)
        y = ov.linear(x, qw)
        x.zero_()
        assert torch.equal(y, want)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_results_are_pytorchs_memory_and_obey_record_stream(earlier_calls):
    x, stream = draw(64, K), side_stream()
    for _ in range(earlier_calls):
        ov.rms_norm(x, None)
    gc.collect()
    before = torch.cuda.memory_allocated()
    y = ov.rms_norm(x, None)
    assert torch.cuda.memory_allocated() - before >= y.nbytes
    want = y.cpu()
    with torch.cuda.stream(stream):
        stall()
        late = y.clone()
    y.record_stream(stream)
    del y
    junk = [ov.rms_norm(-x, None) for _ in range(4)]
    stream.synchronize()
    assert torch.equal(late.cpu(), want)
    assert torch.equal(junk[0].cpu(), -want)


def test_a_dropped_weight_outlasts_a_side_stream():
    w, x = draw(N, K), draw(1, K)
    want = ov.linear(x, ov.quantize(w))
    qw = ov.quantize(w)
    with torch.cuda.stream(stream := side_stream()):
        stall()
        y = ov.linear(x, qw)
    del qw
    junk = [torch.zeros(N * K, dtype=torch.uint8, device="cuda") for _ in range(8)]
    stream.synchronize()
    assert torch.equal(y, want)
    assert not junk[0].any()


def test_a_weight_may_outlive_a_stream_that_pytorch_only_wraps(cuda):
    from octavo.core.cuda import streams

    w, x = draw(N, K), draw(1, K)
    want = ov.linear(x, ov.quantize(w))
    torch.cuda.synchronize()
    qw, stream = ov.quantize(w), cuda.new_stream()
    out = torch.empty_like(want)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stall()
        ov.linear(x, qw, out=out)
        assert streams.may_vanish(streams.of_torch(0, stream.ptr))
    with torch.cuda.stream(own := side_stream()):
        assert not streams.may_vanish(streams.of_torch(0, own.cuda_stream))
    del stream, qw
    junk = [torch.zeros(N * K, dtype=torch.uint8, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert torch.equal(out, want)
    assert not junk[0].any()


@pytest.mark.parametrize("tensor_first", [False, True])
def test_cupy_and_pytorch_streams_are_ordered_both_ways(cuda, tensor_first):
    cupy = cuda.cupy
    qw, x = ov.quantize(draw(N, K)), draw(1, K)
    want = ov.linear(x, qw, residual=torch.ones_like(x[:, :N])).cpu().numpy()
    x_array, array = cuda.put(x.cpu().numpy()), cuda.put(np.zeros((1, N), np.float16))
    tensor = torch.zeros_like(x[:, :N])
    torch.cuda.synchronize()
    with cuda.new_stream() as stream, torch.cuda.stream(side_stream()):
        if tensor_first:
            cuda.stall(stream)
            array.fill(1)
            stall()
            stall()
            ov.linear(x, qw, residual=array, out=array)
            got = cupy.asnumpy(array)
        else:
            stall()
            tensor.fill_(1)
            cuda.stall(stream)
            cuda.stall(stream)
            ov.linear(x_array, qw, residual=tensor, out=tensor)
            got = tensor.cpu().numpy()
    assert (got == want).all()


def test_a_method_without_arrays_follows_pytorchs_stream(cuda):
    cache, k = ov.KVCache(1, 1, 16, 8, device="cuda"), draw(1, 4, 1, 16)
    with torch.cuda.stream(side_stream()):
        stall()
        cache.append(k, k)
        keys, _ = cache.read(0)
    assert (cuda.get(keys) == k[0].cpu().numpy()).all()


def test_a_graph_in_the_default_mode_needs_no_call_before_it(monkeypatch):
    gpu = device_named("test", "cuda")
    model = quantize_linears(torch.nn.Sequential(torch.nn.Linear(K, K), torch.nn.Linear(K, N)).half().cuda())
    x, graph = draw(1, K), torch.cuda.CUDAGraph()
    gpu.release()
    monkeypatch.setattr(gpu, "_functions", {})
    with torch.cuda.graph(graph):
        y = model(ov.rms_norm(x, None))
    for _ in range(3):
        x.copy_(draw(1, K))
        graph.replay()
        assert torch.equal(y, model(ov.rms_norm(x, None)))


def test_a_graph_keeps_its_weights_until_it_is_gone():
    gpu = device_named("test", "cuda")
    w, x = draw(K, K), draw(1, K)
    want = ov.linear(x, ov.quantize(w))
    collect_until(lambda: gpu.release() or True)
    before = torch.cuda.memory_allocated()
    qw, graph = ov.quantize(w), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ov.linear(x, qw)
    del qw
    gpu.release()
    junk = [torch.zeros(K * K, dtype=torch.uint8, device="cuda") for _ in range(4)]
    graph.replay()
    assert torch.equal(y, want)
    del graph, y, junk
    assert collect_until(lambda: torch.cuda.memory_allocated() < before + K * K)


def test_a_graph_reuses_the_memory_of_its_activations():
    x, graph = draw(256, K), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(10):
            y = ov.rms_norm(y, None)
    assert torch.cuda.memory_allocated() - before < 3 * x.nbytes
    graph.replay()
    assert torch.allclose(y, ov.rms_norm(x, None), rtol=1e-2, atol=1e-2)


def test_a_transformers_model_generates_and_loads_on_either_device(tmp_path):
    from tests.test_transformers import IDS, OctavoCache, OctavoConfig, build

    floats = build("llama")
    floats.save_pretrained(tmp_path)
    load = partial(type(floats).from_pretrained, attn_implementation="octavo")
    model = load(tmp_path, quantization_config=OctavoConfig(precision="exact")).cuda()
    model.save_pretrained(tmp_path / "saved")
    options = {"max_new_tokens": 4, "num_beams": 2, "eos_token_id": None}
    got = model.generate(IDS.cuda(), cache=OctavoCache(), **options)
    assert torch.equal(got.cpu(), load(tmp_path / "saved").generate(IDS, **options))
    compiled = torch.compile(model.lm_head, fullgraph=True, backend="aot_eager")
    x = draw(2, 64, dtype=torch.float32)
    assert torch.equal(compiled(x), model.lm_head(x))


def test_a_module_moves_within_a_side_stream():
    model = quantize_linears(torch.nn.Sequential(torch.nn.Linear(K, N)), precision="exact")
    x = torch.randn(2, K)
    want = model(x)
    with torch.cuda.stream(side_stream()):
        got = model.cuda()(x.cuda()).cpu()
        state = model.state_dict()
        model.load_state_dict(state)
        assert torch.equal(model(x.cuda()).cpu(), got)
    assert torch.allclose(got, want, atol=1e-4)
    assert torch.equal(model.cpu()(x), want)
