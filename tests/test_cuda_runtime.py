"""Streams, devices and graphs. Tests that read the emulator's log of launches skip on a real GPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from tests import oracles, test_attention, test_linear
from tests.backends import CudaBackend
from tests.compare import DTYPES, assert_same_bits, assert_within
from tests.emulator import memory, streams
from tests.models import tiny

pytestmark = pytest.mark.cuda


@pytest.fixture
def log(cuda):
    if not cuda.small:
        pytest.skip("a real GPU keeps no log")
    return streams.log


@pytest.fixture
def second_gpu(cuda):
    """In the emulator it is an sm_75, without tensor cores."""
    if cuda.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    return CudaBackend(1)


def test_kernels_go_to_the_current_stream(cuda, log, rng):
    qw, x = (
        ov.quantize(cuda.put(rng.standard_normal((8, 16)))),
        cuda.put(rng.standard_normal((1, 2, 1, 16), np.float32)),
    )
    log.clear()
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        ov.linear(ov.rms_norm(ov.fused_attention(x, x, x), None), qw)
    stream.synchronize()
    assert len(log) >= 3
    assert {handle for _, handle in log} == {stream.ptr}


def test_a_captured_product_sees_new_values(cuda, rng):
    w, (first, second) = (
        rng.standard_normal((20, 4200), np.float32),
        rng.standard_normal((2, 1, 4200), np.float32),
    )
    cache = ov.KVCache(1, 1, 8, 4, device=cuda.device)
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        qw, x, q = ov.quantize(cuda.put(w)), cuda.put(first), cuda.put(np.zeros((1, 1, 1, 8), np.float16))
        ov.linear(x, qw)
        stream.begin_capture()
        y = ov.linear(x, qw)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            ov.fused_attention(q, q, q, cache=cache)
        graph = stream.end_capture()
        x[...] = cuda.put(second)
        graph.launch(stream)
        assert_same_bits(cuda.get(y), cuda.get(ov.linear(x, qw)))
    assert cache.lengths.tolist() == [0]


def test_identical_calls_give_identical_bits(cuda, rng):
    """The emulator runs blocks and threads in another order each time."""
    qw, x = (
        ov.quantize(cuda.put(rng.standard_normal((20, 4200)))),
        cuda.put(rng.standard_normal((2, 4200), np.float32)),
    )
    q, k = (cuda.put(rng.standard_normal((1, n, 1, 32)).astype(np.float16)) for n in (1, 700))
    for call in (lambda: ov.linear(x, qw), lambda: ov.fused_attention(q, k, k, return_lse=True)[1]):
        want = cuda.get(call())
        for _ in range(2):
            assert_same_bits(cuda.get(call()), want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_on_another_gpu_than_the_current_one(second_gpu, rng, dtype):
    test_linear.check(second_gpu, rng, 20, 34, 70, 4, 32, dtype, activation="swiglu", fused=True)
    test_attention.test_every_kernel(second_gpu, rng, dtype, 64, dtype == np.float16, None)


@pytest.mark.parametrize(("dim", "rope_dim", "interleaved"), [(40, 12, False), (64, 64, True)])
@pytest.mark.parametrize("tokens", [1, 45])
def test_the_tensor_core_kernel_rotates_its_queries(cuda, rng, dim, rope_dim, interleaved, tokens):
    q, k, v = (rng.standard_normal((1, tokens, n, dim)).astype(np.float16) for n in (3, 1, 1))
    past = rng.standard_normal((2, 1, 30, 1, dim)).astype(np.float16)
    cache = ov.KVCache(1, 1, dim, 80, dtype="float16", device=cuda.device)
    cache.append(*map(cuda.put, past))
    rope = ov.Rotary(rope_dim, interleaved=interleaved)
    got = ov.fused_attention(*map(cuda.put, (q, k, v)), cache=cache, rope=rope, causal=True)
    turned = oracles.rotate(q[0], 30 + np.arange(tokens), rope_dim, interleaved=interleaved)
    want, _ = oracles.attend(turned, *map(cuda.get, cache.read(0)), causal=True)
    assert_within(cuda.get(got)[0], want, 4e-3)


def test_devices_do_not_mix(cuda, second_gpu):
    x = np.ones((1, 8), np.float32)
    qw = ov.quantize(cuda.put(x))
    with pytest.raises(ValueError, match="linear: qw is on cuda:0 but x is on cpu"):
        ov.linear(x, qw)
    with pytest.raises(ValueError, match="qw is on cuda:0 but x is on cuda:1"):
        ov.linear(second_gpu.put(x), qw)
    with pytest.raises(ValueError, match="bias is on cpu"):
        ov.linear(cuda.put(x), qw, np.ones(1))
    with pytest.raises(ValueError, match="cache is on cpu"):
        ov.fused_attention(cuda.put(x[None, None]), cache=ov.KVCache(1, 1, 8, 1))
    with pytest.raises(ValueError, match="there is no cuda:99"):
        qw.to("cuda:99")
    assert_within(second_gpu.get(second_gpu.put(x) @ qw.to("cuda:1").T), [[8]], 1e-5)


def test_a_decode_step_is_one_graph_and_allocates_nothing(cuda, log):
    tokens = ov.load_model(tiny(), device=cuda.device).stream([1, 2, 3], 8, stop_at_eos=False)
    for _ in range(3):  # the prompt, a step that launches each kernel, and one that captures them
        next(tokens)
    log.clear()
    allocations, downloads = memory.counts.allocations, memory.counts.downloads
    next(tokens)
    assert log == [("graph", 0)]
    assert (memory.counts.allocations, memory.counts.downloads) == (
        allocations,
        downloads + 1,
    )  # the token, afterwards


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"precision": "fast"}, 1e-2), ({"precision": "exact", "kv_dtype": "float32"}, 1e-5)],
)
def test_a_tiny_llama_gives_the_cpus_logits(cuda, options, bound):
    ids, (cpu, gpu) = (
        list(range(1, 25)),
        (ov.load_model(tiny(), device=d, **options) for d in ("cpu", cuda.device)),
    )
    want, cache = cpu.logits(ids), gpu.new_cache(24)
    got = np.concatenate(
        [gpu.logits(part, cache=cache) for part in (ids[:20], *([token] for token in ids[20:]))]
    )
    assert_within(got, want, bound * abs(want).max())


@pytest.mark.process
@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['cupy'] = None", "`cuda13` extra"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "driver|`cuda13` extra"),
    ],
)
def test_without_cuda_the_cpu_works_and_cuda_says_what_to_install(setup, advice):
    code = f"""
import os, re, sys
{setup}
import numpy as np, octavo as ov
qw = ov.quantize(np.ones((2, 4)))
assert abs(np.ones(4) @ qw.T - 4).max() < 1e-4 and not sys.modules.get("cupy")
try:
    qw.to("cuda")
except (ImportError, RuntimeError) as error:
    sys.exit(not re.search({advice!r}, str(error)))
sys.exit("no error")
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_the_example_in_the_docs_runs(cuda):
    page = (Path(__file__).parents[1] / "docs" / "cuda.md").read_text("utf-8")
    names = {}
    exec(page.partition("```py\n")[2].partition("```")[0], names)
    want = cuda.get(ov.dequantize(names["qw"])).sum(axis=1)
    assert_within(cuda.get(names["y"])[0], want, 1e-3 * abs(want) + 1e-4)
