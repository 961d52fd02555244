"""`grouped_linear`, against a loop over float64 matrices."""

import copy
import gc
import weakref

import numpy as np
import pytest

import octavo as ov
from octavo.core.device import Workspace, device_named
from octavo.quant.grouped import Experts, grouped_steps
from octavo.quant.parts import take
from octavo.quant.stored import contents, dense_weight
from tests import oracles
from tests.compare import assert_same, assert_within, rounding
from tests.formats import FORMATS, meaning, product_bound, random_parts, weight_on


def make_experts(backend, name="rotated4", count=5, n=38, k=136, reordered=False):
    rng = np.random.default_rng(0)
    parts = [random_parts(rng, FORMATS[name], n, k, reordered) for _ in range(count)]
    return [weight_on(backend, one) for one in parts], parts


@pytest.mark.parametrize("name", FORMATS)
def test_each_pair_gets_the_product_with_its_expert(backend, name):
    """Expert 3 has no token, and expert 0 has them all, which is more than one block of rows."""
    weights, parts = make_experts(backend, name, reordered=name.startswith("zeros"))
    rng = np.random.default_rng(1)
    tokens = 19 if backend.small else 131
    chosen = np.stack([np.zeros(tokens, int), rng.choice([1, 2], tokens), rng.choice([1, 2, 4], tokens)], 1)
    x = rng.standard_normal((tokens, 136)).astype(np.float32)
    got = backend.get(ov.grouped_linear(backend.put(x), weights, backend.put(chosen), precision="int8"))
    for expert, one in enumerate(parts):
        token, slot = np.nonzero(chosen == expert)
        bound = product_bound(x[token], one, "int8")
        assert_within(got[token, slot], x[token] @ meaning(one).T, bound)
        alone = backend.get(ov.linear(backend.put(x[token[-1:]]), weights[expert], precision="int8"))
        assert_same(backend, got[token[-1:], slot[-1:]], alone, 2 * bound[-1:])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_gates_give_the_weighted_sum_of_a_row_for_each_slot(backend, dtype, activation):
    weights, parts = make_experts(backend, "offsets8")
    rng = np.random.default_rng(2)
    chosen = rng.integers(0, 5, (9, 2))
    x = rng.standard_normal((9, 2, 136)).astype(dtype)
    gates = rng.uniform(0, 1, (9, 2)).astype(dtype)
    dense = np.stack([meaning(one) for one in parts])
    products = oracles.activate(np.einsum("tsk,tsnk->tsn", oracles.f64(x), dense[chosen]), activation)
    want = np.einsum("ts,tsn->tn", oracles.f64(gates), products)
    options = {"activation": activation, "precision": "exact"}
    got = backend.get(
        ov.grouped_linear(backend.put(x), weights, chosen.tolist(), gates=backend.put(gates), **options)
    )
    assert got.dtype == dtype
    assert_within(got, want, 2e-5 + rounding(dtype) * abs(want))
    one = ov.grouped_linear(
        backend.put(x[4:5]), weights, chosen[4:5], gates=backend.put(gates[4:5]), **options
    )
    assert_same(backend, backend.get(one), got[4:5], 4e-5 + 2 * rounding(dtype) * abs(want[4:5]))


def test_a_models_unchecked_index_gives_nan_for_its_token_alone(backend):
    device = device_named("test", backend.device)
    rng = np.random.default_rng(3)
    dense = rng.standard_normal((3, 20, 24)).astype(np.float32)
    stack = Experts([dense_weight(device, backend.put(w)) for w in dense])
    x = rng.standard_normal((3, 24)).astype(np.float32)
    chosen, gates = (
        backend.put(np.array([[-1], [2], [3]], np.int32)),
        backend.put(np.ones((3, 1), np.float32)),
    )
    out = backend.put(np.ones((3, 20), np.float32))
    with device.current():
        device.run(
            grouped_steps(Workspace(device), backend.put(x), stack, chosen, out, gates=gates, residual=out)
        )
    got = backend.get(out)
    assert np.isnan(got[[0, 2]]).all()
    assert_within(got[1], oracles.f64(dense[2]) @ x[1] + 1, 1e-5)


def test_no_tokens_and_no_slots(backend):
    weights, _ = make_experts(backend)
    x = backend.put(np.ones((2, 136), np.float32))
    assert ov.grouped_linear(x[:0], weights, np.zeros((0, 3), int)).shape == (0, 3, 38)
    nothing = backend.put(np.zeros((2, 0), np.float32))
    summed = backend.get(ov.grouped_linear(x, weights, np.zeros((2, 0), int), gates=nothing))
    assert_within(summed, np.zeros((2, 38)), 0)


def test_bad_arguments_are_named(backend):
    weights, _ = make_experts(backend)
    other, _ = make_experts(backend, "table", 1)
    x = backend.put(np.ones((1, 136), np.float32))
    for error, message, arguments in (
        (ValueError, "experts must be from 0 to 4", (x, weights, [[5]])),
        (ValueError, "experts must be from 0 to 4", (x, weights, backend.put(np.array([[-1]])))),
        (TypeError, "experts must", (x, weights, [[0.5]])),
        (ValueError, r"experts must have shape \(tokens, top\)", (x, weights, [0])),
        (ValueError, r"x must have shape \(2, 136\) or \(2, 1, 136\)", (x, weights, [[0], [1]])),
        (ValueError, r"one shape, format and device.*weights\[5\]", (x, weights + other, [[0]])),
        (ValueError, "from 1 to 65536 weights; got 0", (x, [], [[0]])),
        (TypeError, "weights must be a list", (x, iter(weights), [[0]])),
        (TypeError, "each of weights must be a QuantizedWeight", (x, [x], [[0]])),
    ):
        with pytest.raises(error, match=message):
            ov.grouped_linear(*arguments)


def test_a_stack_follows_its_list_and_keeps_no_weight_alive():
    rng = np.random.default_rng(4)
    weights = [ov.quantize(w) for w in rng.standard_normal((3, 8, 32))]
    x = np.ones((1, 32), np.float32)
    for _ in range(3):
        assert (ov.grouped_linear(x, weights, [[1]])[0] == ov.linear(x, weights[1])).all()
        ov.grouped_linear(x, weights[::-1], [[1]])
        weights[1:] = weights[:0:-1]
    arrays = [weakref.ref(contents(weight).data) for weight in weights]
    del weights
    gc.collect()
    assert not any(array() is not None for array in arrays)


def test_a_replaced_expert_is_freed_and_its_successor_is_not_mistaken_for_it():
    """Each successor is made just as the old weight dies, so Python is likely to give it the same id."""
    originals = [ov.quantize(w) for w in np.random.default_rng(7).standard_normal((20, 8, 32))]
    x = np.ones((1, 32), np.float32)
    weights = [originals[0], None]
    for original in originals:
        weights[1] = None
        weights[1] = copy.copy(original)
        assert (ov.grouped_linear(x, weights, [[1]])[0] == ov.linear(x, original)).all()
    last = weakref.ref(contents(originals.pop()).data)
    del original, weights[1]
    gc.collect()
    assert last() is None


def test_a_ranks_share_of_reordered_experts_is_still_a_stack(backend):
    weights, parts = make_experts(backend, "zeros4", reordered=True)
    shares = [take(weight, range(38), range(40)) for weight in weights]
    x = np.random.default_rng(5).standard_normal((1, 40)).astype(np.float32)
    got = backend.get(ov.grouped_linear(backend.put(x), shares, [[0, 1, 2, 3, 4]], precision="exact"))
    assert_within(got[0], [meaning(one)[:, :40] @ x[0] for one in parts], 1e-5)


def test_a_repeated_call_follows_its_new_arguments(backend):
    rng = np.random.default_rng(6)
    weights, parts = make_experts(backend, "zeros4", count=6, reordered=True)
    for first in (0, 0, 3):
        x = rng.standard_normal((2, 136)).astype(np.float32)
        chosen, gates = rng.integers(0, 3, (2, 2)), rng.uniform(0, 1, (2, 2)).astype(np.float32)
        dense = np.stack([meaning(one) for one in parts])[first + chosen]
        got = ov.grouped_linear(
            backend.put(x), weights[first : first + 3], chosen, gates=backend.put(gates), precision="exact"
        )
        assert_within(backend.get(got), np.einsum("ts,tsnk,tk->tn", gates, dense, x), 2e-5)
    with pytest.raises(ValueError, match="experts must be from 0 to 2; got 3"):
        ov.grouped_linear(
            backend.put(x), weights[3:], chosen * 0 + 3, gates=backend.put(gates), precision="exact"
        )
