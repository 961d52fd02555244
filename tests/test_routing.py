"""The kernels that choose a token's experts, and that cap logits."""

import numpy as np
import pytest

from octavo.core.device import device_named
from octavo.transformer.args import CapArgs, RouteArgs
from octavo.transformer.kernels import kernels_for
from tests.compare import assert_same_bits, assert_within


def route(backend, logits, top, renormalise):
    device = device_named("test", backend.device)
    chosen = backend.put(np.full((len(logits), top), -1, np.int32))
    gates = backend.put(np.full((len(logits), top), 9, np.float32))
    with device.current():
        args = RouteArgs(backend.put(logits), chosen, gates, *logits.shape, top, renormalise)
        device.run(kernels_for(device).route(args))
    return backend.get(chosen), backend.get(gates)


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "top"), [(1, 1), (8, 2), (17, 17), (128, 8), (131, 35)])
def test_routing_is_the_top_of_a_softmax(backend, rng, experts, top, renormalise):
    logits = rng.standard_normal((9, experts), np.float32) * 3
    logits[1] = logits[1].round()  # ties, and both zeros
    logits[2] = 0
    logits[3] *= 1e4
    logits[4] -= 500
    chosen, gates = route(backend, logits, top, renormalise)

    order = np.argsort(-logits, axis=1, kind="stable")[:, :top]
    terms = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    picked = np.take_along_axis(terms, order, axis=1)
    want = picked / (picked if renormalise else terms).sum(axis=1, keepdims=True)
    assert chosen.tolist() == order.tolist()
    assert_within(gates, want, 3e-6 * want + 1e-37)
    assert_same_bits(route(backend, logits[5:6], top, renormalise)[1], gates[5:6])


@pytest.mark.parametrize("renormalise", [False, True])
def test_a_token_that_is_not_finite_gets_valid_experts_and_nan(backend, renormalise):
    logits = np.repeat(np.array([[np.nan], [np.inf], [-np.inf], [1]], np.float32), 37, axis=1)
    chosen, gates = route(backend, logits, 3, renormalise)
    assert chosen.tolist() == [[0, 1, 2]] * 4
    assert np.isnan(gates).tolist() == [[True] * 3] * 3 + [[False] * 3]


@pytest.mark.parametrize("size", [1, 16, 777])
def test_the_cap_is_a_scaled_tanh(backend, rng, size):
    logits = rng.standard_normal(size + 1, np.float32) * 10.0 ** rng.integers(-3, 4, size + 1, np.int8)
    logits = logits.astype(np.float32)
    device = device_named("test", backend.device)
    capped = backend.put(logits)
    with device.current():
        device.run(kernels_for(device).cap(CapArgs(capped, size, 30.0)))
    want = np.append(30 * np.tanh(logits[:-1].astype(np.float64) / 30), logits[-1])
    assert_within(backend.get(capped), want, 2e-6 * np.abs(want))
