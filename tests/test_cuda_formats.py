"""Weight formats and experts on the tensor cores: each kernel's own seams, and what staging fuses."""

import numpy as np
import pytest

import octavo as ov
from octavo.core.device import Workspace, device_named
from octavo.quant.format import Format
from octavo.quant.grouped import Experts, grouped_steps
from octavo.quant.joined import join_rows
from octavo.quant.linear import linear_steps
from octavo.quant.stored import dense_weight
from octavo.transformer.args import LAYER, RMS
from octavo.transformer.norms import Norm
from tests import oracles
from tests.attending import normal
from tests.compare import DTYPES, assert_same_bits, assert_within, rounding
from tests.formats import FORMATS, meaning, random_parts, stored_basis, stored_matrix, weight_on

pytestmark = pytest.mark.cuda

F32, F16, BF16 = DTYPES
ALL_FORMATS = FORMATS | {
    "plain6": Format(6, 64, "float16"),
    "bfloat4": Format(4, 32, "bfloat16"),
    "bulky4": Format(4, 16, "float32", "float32"),
    "levels5": Format(5, 16, "int8", "uint8", unsigned=True),
}


def bound_of(x, parts):
    """Float32 sums; and if x is rotated, its rounding to float16."""
    stored, terms = stored_matrix(parts)
    x, basis = oracles.f64(x), stored_basis(parts)
    staged = parts.format.rotated * rounding(F16) * abs(x @ basis) @ abs(stored).T
    return 3e-6 * abs(x) @ abs(basis) @ terms.T + staged


def multiply(cuda, x, weight, **options):
    """The product in float32, so that its own rounding hides nothing; and the kernels that made it."""
    gpu = device_named("test", cuda.device)
    out = cuda.put(np.zeros((len(x), weight.shape[0]), F32))
    steps = linear_steps(Workspace(gpu), cuda.put(x), weight, out, **options)
    gpu.run(steps)
    return cuda.get(out), [step.kernel.name.removeprefix("linear_") for step in steps]


@pytest.mark.parametrize(
    ("name", "m", "dtype", "kernels"),
    [
        ("rotated8", 3, BF16, ["stream"]),
        ("rotated8", 40, F16, ["stage", "stream"]),
        ("rotated4", 100, BF16, ["stage", "tiled"]),
        ("bfloat4", 12, BF16, ["stream"]),
        ("bfloat4", 70, F16, ["tiled"]),
        ("levels4", 7, F16, ["stream"]),
        ("levels4", 50, F16, ["stream"]),
        ("levels4", 70, BF16, ["stage", "tiled"]),
        ("zeros4", 1, BF16, ["stream"]),
        ("zeros4", 65, F16, ["tiled"]),
        ("bulky4", 2, F16, ["tiled"]),
        ("levels5", 2, F16, ["stream"]),
        ("levels5", 9, F16, ["stream"]),
        ("levels6", 1, F16, ["stream"]),
        ("levels6", 33, F16, ["stream"]),
        ("levels6", 81, F16, ["tiled"]),
        ("plain6", 100, F16, ["tiled"]),
        ("offsets8", 5, F16, ["stream"]),
        ("table", 17, F16, ["stream"]),
    ],
    ids=str,
)
def test_formats_on_every_kernel(cuda, rng, name, m, dtype, kernels):
    """k ends inside a group, a run of the rotation and a stage, and is long enough to be split."""
    parts = random_parts(rng, ALL_FORMATS[name], 40, 1112)
    x = normal(rng, m, 1112, dtype=dtype) + dtype.type(0.5)
    got, names = multiply(cuda, x, weight_on(cuda, parts))
    assert [name for name in names if name != "finish"] == kernels
    assert_within(got, oracles.f64(x) @ meaning(parts).T, bound_of(x, parts))


@pytest.mark.parametrize("m", [4, 40])
@pytest.mark.parametrize(("dtype", "sizes"), [(F16, (65504, 1e-6)), (BF16, (1e30, 1e-30))], ids=str)
def test_rotated_rows_neither_overflow_nor_vanish(cuda, rng, m, dtype, sizes):
    """The first row rotates to eight times its largest element, in the last of a long row's steps."""
    k = 4160 if m > 4 else 2112
    parts = random_parts(rng, FORMATS["rotated8"], 16, k)
    x = rng.standard_normal((m, k))
    x[0, -64:] = 8 * sizes[0] * stored_basis(parts)[-64:, -1]
    x[1] *= sizes[1]
    x[2] = 0
    x = x.astype(dtype)
    got, _ = multiply(cuda, x, weight_on(cuda, parts))
    assert_within(got, oracles.f64(x) @ meaning(parts).T, bound_of(x, parts))


@pytest.mark.parametrize(
    ("names", "m", "k", "reordered", "launches"),
    [
        (["rotated8"], 1, 4360, False, 1),
        (["rotated8"], 7, 584, False, 1),
        (["rotated8"], 40, 200, False, 2),
        (["rotated8"], 3, 4101, True, 2),
        (["levels4", "levels6"], 2, 200, False, 2),
        (["rotated8", "levels4"], 50, 200, False, 4),  # the second reads the norm's own result
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [RMS, LAYER])
def test_a_fused_norm_is_gathered_and_rotated(cuda, rng, names, m, k, reordered, launches, kind):
    gpu = device_named("test", cuda.device)
    parts = [random_parts(rng, FORMATS[name], 16, k, reordered) for name in names]
    weight = join_rows([weight_on(cuda, one) for one in parts])
    x, gain, bias = 30 * normal(rng, m, k) + 5, normal(rng, k), normal(rng, k) * (kind == LAYER)
    norm = Norm(kind, 1e-2, cuda.put(gain), cuda.put(bias) if kind == LAYER else None)
    normed, out = cuda.put(np.full((m, k), np.nan, F16)), cuda.put(np.zeros((m, weight.shape[0]), F32))
    steps = norm.before(gpu, cuda.put(x), normed, linear_steps(Workspace(gpu), normed, weight, out))
    assert len(steps) == launches
    gpu.run(steps)
    want = oracles.norm(x, gain, bias, 1e-2, kind == LAYER)
    w = np.concatenate([meaning(one) for one in parts])
    # Two roundings to float16 at most, whose errors are independent: six of their standard deviations.
    bound = 6 * rounding(F16) * np.linalg.norm(want, axis=1, keepdims=True) * abs(w).max()
    assert_within(cuda.get(out), want @ w.T, bound)


def grouped(cuda, x, weights, chosen, width, **options):
    gpu = device_named("test", cuda.device)
    stack = Experts(weights)
    out = cuda.put(np.zeros((*chosen.shape, width), F32))
    steps = grouped_steps(
        Workspace(gpu), cuda.put(x), stack, cuda.put(chosen.astype(np.int32)), out, **options
    )
    gpu.run(steps)
    return cuda.get(out), steps


@pytest.mark.parametrize(
    ("name", "tokens", "n", "k", "activation", "kernel"),
    [
        ("levels4", 1, 32, 2120, "swiglu", "linear_stream"),
        ("levels4", 20, 300, 72, None, "linear_stream"),
        ("rotated4", 5, 38, 136, "swiglu", "linear_stream"),
        ("rotated4", 150, 32, 136, "swiglu", "linear_tiled"),
        ("levels4", 70, 38, 72, "swiglu", "linear_tiled"),
        ("float16", 3, 20, 72, None, "linear_stream"),
        ("float16", 70, 20, 72, None, "linear_tiled"),
    ],
)
def test_experts_on_every_kernel(cuda, rng, name, tokens, n, k, activation, kernel):
    """Expert 1 has no token and expert 2 has them all. Some indices name no expert, and give NaN."""
    if name == "float16":
        dense = (normal(rng, 4, n, k) / k**0.5).astype(F16)
        weights = [dense_weight(device_named("test", cuda.device), cuda.put(w)) for w in dense]
    else:
        parts = [random_parts(rng, FORMATS[name], n, k) for _ in range(4)]
        dense, weights = np.stack([meaning(one) for one in parts]), [weight_on(cuda, one) for one in parts]
    chosen = np.stack([rng.choice([0, 3, 3, -1, 4], tokens), np.full(tokens, 2)], 1)
    x = normal(rng, tokens, k, dtype=F16)
    want = np.einsum("tk,tsnk->tsn", oracles.f64(x), oracles.f64(dense)[chosen % 4])
    want = oracles.activate(want, activation)
    got, steps = grouped(cuda, x, weights, chosen, want.shape[-1], activation=activation)
    assert [step.kernel.name for step in steps[:2]] == ["stage", kernel]
    known = (chosen >= 0) & (chosen < 4)
    assert np.isnan(got[~known]).all()
    assert_within(got[known], want[known], (2e-3 if name == "rotated4" else 1e-5) * abs(want).max())
    again, _ = grouped(cuda, x, weights, chosen, want.shape[-1], activation=activation)
    assert_same_bits(again[known], got[known])  # although the pairs were sorted in another order


def test_experts_are_chosen_anew_at_each_replay_of_a_graph(cuda, rng):
    parts = [random_parts(rng, FORMATS["levels4"], 16, 72) for _ in range(3)]
    weights = [weight_on(cuda, one) for one in parts]
    x, gates = normal(rng, 2, 72, dtype=F16), normal(rng, 2, 2)
    on_gpu, gates_on_gpu, chosen = map(cuda.put, (x, gates, np.zeros((2, 2), np.int32)))
    ov.grouped_linear(on_gpu, weights, chosen, gates=gates_on_gpu)
    with cuda.new_stream() as stream:
        stream.begin_capture()
        y = ov.grouped_linear(on_gpu, weights, chosen, gates=gates_on_gpu)
        graph = stream.end_capture()
    dense = np.stack([meaning(one) for one in parts])
    for indices in ([[2, 1], [1, 0]], [[0, 0], [2, 2]]):
        chosen.set(np.array(indices, np.int32))
        graph.launch()
        want = np.einsum("ts,tk,tsnk->tn", gates, oracles.f64(x), dense[indices])
        assert_within(cuda.get(y), want, 1e-5 + rounding(F16) * abs(want))
