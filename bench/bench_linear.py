"""`linear` beside NumPy, PyTorch and ONNX Runtime. Below m = 512, each contender rotates through 256 MB."""

import timeit
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import octavo as ov
from bench import ceiling
from bench.conftest import CEILING, OURS, assert_close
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


def bench_int4(race, rng):
    w, x = rng.standard_normal((4096, 4096), np.float32), rng.standard_normal((1, 4096), np.float32)
    int4, int8 = ([ov.quantize(w, bits, 64) for _ in range(copies(w.size * bits // 8))] for bits in (4, 8))
    contenders = {
        OURS: (lambda: [ov.linear(x, qw) for qw in int4], len(int4) * w.size / 1e9),
        "int8": (lambda: [ov.linear(x, qw) for qw in int8], len(int8) * w.size / 1e9),
    }
    for size in (64, 128):
        session = nbits_session(ov.quantize(w, 4, size), len(int4))
        assert_close(session.run(None, {"x": x})[0], x @ ov.quantize(w, 4, size).T, 0.02)
        contenders[f"ONNX Runtime | blocks of {size}"] = (
            lambda s=session: s.run(None, {"x": x}),
            len(int4) * w.size / 1e9,
        )
    race("int4", "4096 x 4096, m = 1", contenders, rounds=21)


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
