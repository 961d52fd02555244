"""`linear` beside NumPy, PyTorch and ONNX Runtime. Below m = 512, each contender rotates through 256 MB."""

import json
import os
import subprocess
import sys
import timeit
from functools import lru_cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import octavo as ov
from bench import ceiling
from bench.conftest import CEILING, OURS, assert_close
from octavo.core.cpu.target import instruction_set
from octavo.formats import to_matmul_nbits

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (1536, 576)]


def copies(nbytes):
    return -(-ceiling.BYTES // nbytes)


def nbits_session(qw, count):
    """One graph of `count` products, so that ONNX Runtime pays for one call only.

    Each has its rows in another order. Equal weights would share one packed copy, which stays in cache.
    """
    packed, scales, attributes = to_matmul_nbits(qw)
    nodes, weights, outputs = [], [], []
    for i in range(count):
        weights += [
            onnx.numpy_helper.from_array(np.roll(packed, i, axis=0), f"b{i}"),
            onnx.numpy_helper.from_array(
                np.roll(scales.reshape(len(packed), -1), i, axis=0).ravel(), f"s{i}"
            ),
        ]
        nodes.append(
            onnx.helper.make_node(
                "MatMulNBits",
                ["x", f"b{i}", f"s{i}"],
                [f"y{i}"],
                domain="com.microsoft",
                accuracy_level=4,
                **attributes,
            )
        )
        outputs.append(onnx.helper.make_tensor_value_info(f"y{i}", onnx.TensorProto.FLOAT, None))
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["m", qw.shape[1]])
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "products", [x], outputs, weights), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ov.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it spins within a run, not after
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Weights:
    def __init__(self, n, k, rotate):
        self.w = w = np.random.default_rng(0).standard_normal((n, k), np.float32)
        self.count = count = copies(n * k) if rotate else 1
        self.grouped, self.per_row = ([ov.quantize(w, 8, size) for _ in range(count)] for size in (64, None))
        self.dense = [w.copy() for _ in range(copies(w.nbytes) if rotate else 1)]
        self.codes = [torch.from_numpy(self.per_row[0].codes()).clone() for _ in range(count)]
        self.scales = torch.from_numpy(self.per_row[0].scales()[:, 0]).bfloat16()
        self.sessions = {size: nbits_session(ov.quantize(w, 8, size), count) for size in (64, 128)}

    def contenders(self, x, work):
        halves = torch.from_numpy(x).bfloat16()
        calls = {
            OURS: lambda: [ov.linear(x, qw) for qw in self.grouped],
            f"{OURS}, per row": lambda: [ov.linear(x, qw) for qw in self.per_row],
            "NumPy float32": lambda: [x @ w.T for w in self.dense],
            "torch int8": lambda: [torch._weight_int8pack_mm(halves, w, self.scales) for w in self.codes],
            **{
                f"ONNX Runtime | blocks of {size}": lambda s=s: s.run(None, {"x": x})
                for size, s in self.sessions.items()
            },
        }
        want, contenders = x @ self.w.T, {}
        for name, call in calls.items():
            results = call()
            assert_close(results[0], want, 0.02)
            contenders[name] = call, work * len(results)
        return contenders


weights = lru_cache(maxsize=1)(Weights)


@pytest.mark.parametrize(
    ("shape", "m"), [(shape, m) for shape in SHAPES for m in (1, 2, 4, 8, 16, 64)], ids=str
)
def bench_few_rows(race, rng, shape, m):
    (n, k), held = shape, weights(*shape, rotate=True)
    x = rng.standard_normal((m, k), np.float32)
    if m > 1:
        race(
            "batches",
            f"{n} x {k}, m = {m}",
            held.contenders(x, 2 * m * n * k / 1e9),
            rounds=7 if m < 64 else 5,
        )
        return
    contenders = held.contenders(x, n * k / 1e9)
    # The ceiling is for codes and scales together, so it is scaled to the share that is codes.
    for name, ours in ((CEILING, held.grouped), (f"{CEILING}, per row", held.per_row)):
        contenders |= ceiling.contenders(name, 1e9 * ours[0].nbytes / (n * k))
    race("one row", f"{n} x {k}", contenders, rounds=21)


@pytest.mark.parametrize("m", [512, 2048])
def bench_many_rows(race, rng, m):
    x = rng.standard_normal((m, 4096), np.float32)
    race(
        "many rows",
        f"4096 x 4096, m = {m}",
        weights(4096, 4096, rotate=False).contenders(x, 2 * m * 4096**2 / 1e9),
        11 if m == 512 else 5,
    )


def rotated(w, bits):
    """The format that models get."""
    return ov.quantize(w, bits, 64, scale_dtype="float16", rotate=True)


def onnx_contenders(w, bits, x, count, work):
    contenders = {}
    for size in (64, 128):
        plain = ov.quantize(w, bits, size)
        session = nbits_session(plain, count)
        assert_close(session.run(None, {"x": x})[0], x @ plain.T, 0.02)
        contenders[f"ONNX Runtime | blocks of {size}"] = (partial(session.run, None, {"x": x}), work)
    return contenders


@pytest.mark.parametrize("bits", [8, 6, 5, 4])
def bench_widths(race, rng, bits):
    w = rng.standard_normal((4096, 4096), np.float32)
    x = rng.standard_normal((1, 4096), np.float32)
    first = rotated(w, bits)
    assert_close(ov.linear(x, first, precision="int8"), x @ ov.dequantize(first).T, 0.02)
    held = [first[:] for _ in range(copies(first.nbytes))]
    work = len(held) * w.size / 1e9
    contenders = {OURS: (lambda: [ov.linear(x, qw, precision="int8") for qw in held], work)}
    if bits in (4, 8):
        contenders |= onnx_contenders(w, bits, x, len(held), work)
    contenders |= ceiling.contenders(CEILING, 1e9 * first.nbytes / w.size)
    race("widths", f"{bits} bits", contenders, rounds=21)


@pytest.mark.parametrize("bits", [8, 4])
def bench_byte_activations(race, rng, bits):
    w = rng.standard_normal((4096, 4096), np.float32)
    x = rng.standard_normal((512, 4096), np.float32)
    ours = rotated(w, bits)
    plain = ov.quantize(w, bits, 64)
    assert_close(ov.linear(x, ours, precision="int8"), x @ ov.dequantize(ours).T, 0.02)
    work = 2 * len(x) * w.size / 1e9
    contenders = {
        OURS: (partial(ov.linear, x, ours, precision="int8"), work),
        '"fast"': (partial(ov.linear, x, plain), work),
    }
    if "NUMBA_CPU_NAME" not in os.environ:  # ONNX Runtime uses all that the host has
        contenders |= onnx_contenders(w, bits, x, 1, work)
    race("byte activations", f"{bits} bits, {instruction_set()}", contenders, rounds=15)


@pytest.mark.skipif(not instruction_set().startswith("AVX-512"), reason="AVX2 is not a narrower target here")
def bench_byte_activations_on_avx2(benchmark, tmp_path):
    """Numba chooses its target when it is imported, so the 4-bit race runs again in another process."""
    results = tmp_path / "results.json"
    chosen = f"{__file__}::bench_byte_activations[4]"
    command = [sys.executable, "-m", "pytest", chosen, f"--benchmark-json={results}"]
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    benchmark.pedantic(partial(subprocess.run, command, env=os.environ | target, check=True))
    benchmark.extra_info.update(json.loads(results.read_text())["benchmarks"][0]["extra_info"])


@pytest.fixture(scope="module", params=[8, 4])
def experts(request):
    first = rotated(np.random.default_rng(0).standard_normal((1536, 2048), np.float32), request.param)
    return [first[:] for _ in range(128)]


def bench_experts_for_one_token(race, rng, experts):
    """The calls of a round choose each expert once."""
    x = rng.standard_normal((1, 2048), np.float32)
    gates = np.full((1, 8), 1 / 8, np.float32)
    choices = rng.permutation(128).reshape(16, 1, 8)

    def run():
        return [ov.grouped_linear(x, experts, chosen, gates=gates, precision="int8") for chosen in choices]

    assert_close(run()[0], x @ ov.dequantize(experts[0]).T, 0.02)
    contenders = {OURS: (run, 16), **ceiling.contenders(CEILING, 8 * experts[0].nbytes)}
    race("experts", f"{experts[0].bits} bits, one token, calls/s", contenders, rounds=21)


def bench_experts_for_many_tokens(race, rng, experts):
    x = rng.standard_normal((512, 2048), np.float32)
    gates = np.full((512, 8), 1 / 8, np.float32)
    chosen = rng.permuted(np.tile(np.arange(128), (512, 1)), axis=1)[:, :8]
    run = partial(ov.grouped_linear, x, experts, chosen, gates=gates, precision="int8")
    assert_close(run(), x @ ov.dequantize(experts[0]).T, 0.02)
    work = 2 * chosen.size * 1536 * 2048 / 1e9
    contenders = {
        OURS: (run, work),
        "`linear`, m = 32": (lambda: [ov.linear(x[:32], qw, precision="int8") for qw in experts], work),
    }
    race("experts", f"{experts[0].bits} bits, 512 tokens, GFLOP/s", contenders, rounds=15)


@pytest.mark.parametrize("bits", [8, 4])
def bench_quantize(race, rng, bits):
    paddle = pytest.importorskip("paddle")
    w = rng.standard_normal((4096, 4096)).astype(np.float16)
    theirs = paddle.to_tensor(w)
    contenders = {
        OURS: (lambda: ov.quantize(w, bits), w.size / 1e6),
        "Paddle": (
            lambda: paddle.nn.quant.weight_quantize(theirs, f"weight_only_int{bits}", arch=80),
            w.size / 1e6,
        ),
    }
    race("quantize", f"int{bits}", contenders, rounds=5)


def bench_a_tiny_call(race):
    x, w = np.ones((1, 32), np.float32), np.ones((32, 16), np.float32)
    qw = ov.quantize(w.T)
    calls = {OURS: lambda: ov.linear(x, qw), "np.dot": lambda: np.dot(x, w)}
    race(
        "overhead",
        "16 x 32, m = 1",
        {name: (lambda f=f: timeit.timeit(f, number=2000), 2) for name, f in calls.items()},
        21,
    )


def bench_alternating_with_numpy(race, rng):
    """Two thread pools take turns on the same cores."""
    w, x = rng.standard_normal((2048, 2048), np.float32), rng.standard_normal((16, 2048), np.float32)
    qw, default = ov.quantize(w), ov.get_num_threads()

    def alternate(threads):
        ov.set_num_threads(threads)
        for _ in range(50):
            ov.linear(x, qw) @ w
        ov.set_num_threads(default)

    counts = {OURS: default, **{f"hand-set | {n}": n for n in {1, max(default // 2, 1)}}}
    race(
        "alternating",
        "2048 x 2048, m = 16",
        {name: (lambda n=n: alternate(n), 50) for name, n in counts.items()},
    )
