"""On a GPU: `linear` beside cuBLAS float16, and attention beside PyTorch's FlashAttention-2 and a plain copy.

Products replay as CUDA graphs, ours and cuBLAS's alike, so that neither pays for Python.
"""

import numpy as np
import pytest
import torch

import octavo as ov
from bench.bench_attention import DIM, HEADS, KV_HEADS
from bench.conftest import CEILING, OURS, assert_close

ROTATED_BYTES = 1 << 30


@pytest.fixture
def cupy():
    try:
        ov.KVCache(1, 1, 1, 1, device="cuda")
    except (ImportError, RuntimeError) as error:
        pytest.skip(str(error))
    return pytest.importorskip("cupy")


@pytest.fixture
def torch_cuda():
    if not torch.cuda.is_available():
        pytest.skip("the peers need a CUDA build of PyTorch")


def waited(cupy, call, repeats=10):
    def run():
        for _ in range(repeats):
            call()
        cupy.cuda.Device().synchronize()

    return run


def copier(cupy, bytes_per_unit):
    """A copy reads and writes, and both count."""
    source, target = cupy.ones((2, ROTATED_BYTES // 8), np.float32)
    return waited(
        cupy, lambda: target.data.copy_from_device_async(source.data, source.nbytes)
    ), 10 * ROTATED_BYTES / bytes_per_unit


@pytest.mark.parametrize("m", [1, 2, 4, 8, 16, 4096])
def bench_linear(race, cupy, torch_cuda, rng, m):
    w, x = (cupy.asarray(rng.standard_normal((n, 4096)).astype(np.float16)) for n in (4096, m))
    weights = [ov.quantize(w, 8, 64) for _ in range(ROTATED_BYTES // w.nbytes)]
    dense, their_x = [torch.from_dlpack(w).clone() for _ in weights], torch.from_dlpack(x)
    assert_close(ov.linear(x, weights[0]).get(), (their_x @ dense[0].T).cpu(), 0.02)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for qw in weights:
            ov.linear(x, qw)
        ours = stream.end_capture()
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
        for matrix in dense:
            their_x @ matrix.T
    contenders = {
        OURS: (waited(cupy, ours.launch), 10 * len(weights)),
        "cuBLAS float16": (waited(cupy, theirs.replay), 10 * len(weights)),
    }
    if m == 1:
        contenders[CEILING] = copier(cupy, weights[0].nbytes)
    race("gpu", f"linear 4096 x 4096, m = {m}", contenders)


def bench_decode_attention(race, cupy):
    batch, keys = 16, 32768
    k = (
        cupy.random.default_rng(0)
        .standard_normal((batch, keys, KV_HEADS, DIM), np.float32)
        .astype(np.float16)
    )
    cache, q = ov.KVCache(batch, KV_HEADS, DIM, keys, device="cuda"), k[:, :4].reshape(batch, 1, HEADS, DIM)
    cache.append(k, k)
    contenders = {
        OURS: (waited(cupy, lambda: ov.fused_attention(q, cache=cache)), 10),
        CEILING: copier(cupy, 2 * k.nbytes),
    }
    race("gpu", f"decode attention, {batch} x {keys} keys", contenders)


def bench_prefill_attention(race, cupy, torch_cuda):
    q, k, v = (
        torch.randn(1, 8192, heads, DIM, device="cuda", dtype=torch.float16)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )

    def flash():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            arrays = (x.transpose(1, 2) for x in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(
                *arrays, is_causal=True, enable_gqa=True
            ).transpose(1, 2)

    calls = {OURS: lambda: ov.fused_attention(q, k, v, causal=True), "FlashAttention-2": flash}
    assert_close(*(call().cpu() for call in calls.values()), 0.01)
    race(
        "gpu",
        "causal prefill attention, 8192 tokens",
        {name: (waited(cupy, call), 10) for name, call in calls.items()},
    )
