"""Plans, on both back ends: a repeated call is replayed, and no other call is taken for it."""

import copy
import gc
import importlib
import inspect
import io
import pickle
import threading
import weakref

import joblib
import numpy as np
import pytest

import octavo as ov
from octavo.core.device import Workspace, device_named
from octavo.core.plans import Plans, eager_plans
from octavo.quant.stored import contents
from tests import oracles
from tests.compare import assert_same_bits, assert_within
from tests.keys import assert_every_argument_is_in_the_key, count_replays

N, K = 32, 64


@pytest.fixture
def replays(backend, monkeypatch):
    eager_plans(device_named("test", backend.device)).clear()
    return count_replays(monkeypatch)


@pytest.fixture
def draw(backend, rng):
    return lambda *shape, dtype=np.float32: backend.put(rng.standard_normal(shape).astype(dtype))


def planned_anew(backend, call):
    eager_plans(device_named("test", backend.device)).clear()
    return backend.get(call())


@pytest.mark.parametrize("function", [ov.linear, ov.rms_norm, ov.layer_norm])
def test_every_argument_is_in_the_key(function, monkeypatch):
    assert_every_argument_is_in_the_key(function, monkeypatch)


def test_a_replay_reads_its_own_arrays(backend, draw, replays):
    for _ in range(3):
        qw, x, bias, residual = ov.quantize(draw(N, K), 4, 32), draw(2, 1, K), draw(N), draw(2, 1, N)
        got = backend.get(ov.linear(x, qw, bias, residual=residual, precision="exact"))
        x, w, bias, residual = (backend.get(a).astype(float) for a in (x, ov.dequantize(qw), bias, residual))
        assert_within(got, x @ w.T + bias + residual, 1e-4)
    assert len(replays) == 2


def test_a_replayed_norm_reads_its_own_arrays(backend, draw, replays):
    for _ in range(3):
        x, weight = draw(3, K), draw(K)
        want = oracles.norm(backend.get(x)) * backend.get(weight)
        assert_within(backend.get(ov.rms_norm(x, weight)), want, 1e-5)
    assert len(replays) == 2


def test_a_call_that_differs_in_anything_gets_its_own_plan(backend, draw, replays):
    w, wide = draw(N, K), draw(3, 2 * K + 8, dtype=np.float16)
    usual = {"x": wide[:2, :K], "qw": ov.quantize(w), "bias": draw(N), "residual": draw(2, N)}
    changes = [
        {},
        {"x": wide[:2, 1 : K + 1]},  # only its alignment differs, which a GPU minds
        {"x": wide[:2, : 2 * K : 2]},
        {"x": wide[:2, :K].astype(np.float32)},
        {"x": wide[:, :K], "residual": None},
        {"qw": ov.quantize(w, 4)},
        {"qw": ov.quantize(w, 8, 32)},
        {"qw": ov.permute(usual["qw"], "plain")},
        {"bias": None},
        {"bias": draw(N, dtype=np.float16)},
        {"bias": draw(2 * N)[::2]},
        {"residual": draw(N, 2).T},
        {"activation": "relu"},
        {"precision": "exact"},
    ]
    calls = [lambda change=change: ov.linear(**{**usual, **change}) for change in changes]
    wanted = [planned_anew(backend, call) for call in calls]
    for _ in range(2):
        replays.clear()
        for call, want in zip(calls, wanted, strict=True):
            assert_same_bits(backend.get(call()), want)
    assert len(replays) == len(calls) - 1  # a weight in another layout is only a way to the real one


def test_equal_numbers_of_other_types_are_checked_again(draw, replays):
    x = draw(1, K)
    ov.rms_norm(x, None, 1)
    with pytest.raises(TypeError, match="eps must be a number"):
        ov.rms_norm(x, None, True)


def test_a_replay_refuses_the_overlaps_that_a_first_call_would(backend, draw, replays):
    qw, rows = ov.quantize(draw(K, K)), draw(8, K)
    for start in (2, 4):
        ov.linear(rows[:2], qw, out=rows[start : start + 2])
    assert len(replays) == 1
    for start in (1, 2, 3):
        with pytest.raises(ValueError, match="out overlaps x"):
            ov.linear(rows[2:4], qw, out=rows[start : start + 2])
    ov.linear(rows[:2], qw, residual=rows[4:6], out=rows[4:6])
    with pytest.raises(ValueError, match="out overlaps residual"):
        ov.linear(rows[:2], qw, residual=rows[4:6], out=rows[5:7])


def test_arguments_that_were_one_array_may_later_be_two(backend, draw, replays):
    qw, x, residual = ov.quantize(draw(K, K)), draw(2, K), draw(2, K)
    want = planned_anew(backend, lambda: ov.linear(x, qw, residual=residual))
    eager_plans(device_named("test", backend.device)).clear()
    ov.linear(x, qw, residual=x)
    assert_same_bits(backend.get(ov.linear(x, qw, residual=residual)), want)


def test_a_call_that_copies_an_argument_is_not_replayed(backend, draw, replays):
    qw = ov.quantize(draw(N, K))
    for _ in range(2):
        x, out = draw(3, 3, K)[:, :2], draw(3, 3, N)[:, :2]  # their leading axes do not merge
        want = backend.get(ov.linear(x.copy(), qw))
        replays.clear()
        assert_same_bits(backend.get(ov.linear(x, qw)), want)
        assert_same_bits(backend.get(ov.linear(x.copy(), qw, out=out)), want)
        assert not replays


def test_a_plan_keeps_no_argument_alive(draw, replays):
    qw, x = ov.quantize(draw(N, K)), draw(1, K)
    y = ov.linear(x, qw)
    ov.linear(x, qw)
    arrays = [weakref.ref(array) for array in (x, y, *contents(qw).description[1])]
    del qw, x, y
    gc.collect()
    assert len(replays) == 1
    assert not any(array() is not None for array in arrays)


def test_threads_do_not_share_plans(backend, draw, replays):
    qw, x = ov.quantize(draw(N, K)), draw(1, K)
    ov.linear(x, qw)
    thread = threading.Thread(target=ov.linear, args=(x, qw))
    thread.start()
    thread.join()
    assert not replays


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_joblib])
def test_copied_weights_keep_their_own_values(backend, draw, replays, clone):
    weights, x = [ov.quantize(draw(N, K)) for _ in range(2)], draw(1, K)
    for copied, original in zip(clone(weights), weights, strict=True):
        assert_same_bits(backend.get(x @ copied.T), backend.get(x @ original.T))
    assert len(replays) == 3


def test_a_lane_forgets_the_plan_that_was_used_least_recently():
    plans = Plans(device_named("test", "cpu"), most=2)
    built = []
    for key in "abacab":
        assert plans.lane().get(key, lambda key=key: built.append(key) or key) == key
    assert "".join(built) == "abcb"
    assert not copy.deepcopy(plans).lane().plans


def test_a_shared_workspace_keeps_only_small_buffers():
    device = device_named("test", "cpu")
    workspace = Workspace(device, largest=1024)
    small, large = (workspace.array("name", (size,), np.uint8) for size in (1024, 1025))
    assert workspace.holds(device.address(small))
    assert not workspace.holds(device.address(large))


@pytest.mark.parametrize("folder", ["quant", "attention", "transformer"])
def test_each_back_end_has_the_functions_of_its_protocol(backend, folder):
    device = device_named("test", backend.device)
    module = importlib.import_module(f"octavo.{folder}.kernels")
    protocol = getattr(module, "GpuKernels", module.Kernels) if device.kind == "cuda" else module.Kernels
    names = {name for name in dir(protocol) if not name.startswith("_")}
    assert names == set(module.kernels_for(device).__all__) - {"KERNELS"}
    for name in names:
        promised = list(inspect.signature(getattr(protocol, name)).parameters)[1:]
        assert list(inspect.signature(getattr(module.kernels_for(device), name)).parameters) == promised
