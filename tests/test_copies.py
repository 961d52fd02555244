"""Every public class comes through pickle, deepcopy and joblib whole and on its own, or refuses by name."""

import copy
import gc
import importlib
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch

import octavo as ov
from docs.reference import PUBLIC
from octavo import parallel
from octavo.torch import QuantizedEmbedding, QuantizedLinear
from octavo.transformers import OctavoCache, OctavoConfig
from tests.attending import normal
from tests.compare import assert_same_bits
from tests.models import DATA


def through_joblib(value, path, **options):
    joblib.dump(value, path)
    return joblib.load(path, **options)


COPIERS = {
    "pickle": lambda value, _: pickle.loads(pickle.dumps(value)),
    "deepcopy": lambda value, _: copy.deepcopy(value),
    "joblib": through_joblib,  # which, unlike pickle, makes two arrays of two references to one
    "joblib-mapped": lambda value, path: through_joblib(
        value, path, mmap_mode="r"
    ),  # as its workers get them
}


def values(seed, *shape):
    return normal(np.random.default_rng(seed), *shape)


def weight(backend, seed, n=32):
    return ov.quantize(values(seed, n, 32) / 6, 8, 32).to(backend.device)


def stack(backend, seed):
    sizes = {"qkv": 96, "out": 32, "up": 64, "down": 32}
    layer = {name: weight(backend, seed + n, n) for name, n in sizes.items()}
    return ov.TransformerStack([layer], n_heads=2, rope=ov.Rotary(16))


def model(backend):
    return ov.load_model(DATA / "model-v1", device=backend.device)


# Each maker gives an object, and a function that uses it or a copy. Seeds vary the objects.


def make_weight(backend, seed):
    x = backend.put(values(9, 1, 32))
    return weight(backend, seed), lambda qw: backend.get(ov.linear(x, qw))


def make_linear(backend, seed):
    module = QuantizedLinear(ov.quantize(values(seed, 8, 32)), torch.ones(8))
    return module, lambda module: module(torch.ones(1, 32)).numpy()


def make_embedding(backend, seed):
    return QuantizedEmbedding(ov.quantize(values(seed, 8, 32))), lambda table: table(
        torch.tensor([5])
    ).numpy()


def make_transformers_cache(backend, seed):
    cache = OctavoCache()
    cache.update(*torch.from_numpy(values(seed, 2, 1, 1, 3, 16)), 0)
    return cache, lambda cache: torch.cat([cache.layers[0].keys, cache.layers[0].values]).numpy()


def make_rotary(backend, seed):
    x = backend.put(values(9, 1, 2, 1, 8))
    return ov.Rotary(8, 100.0 + seed), lambda rope: backend.get(rope(x, [[3, 40]]))


def make_cache(backend, seed):
    cache = ov.KVCache(1, 1, 12, 16, page_size=4, device=backend.device)
    q, k, v = map(backend.put, values(seed, 3, 1, 1, 1, 12))
    return cache, lambda cache: backend.get(ov.fused_attention(q, k, v, cache=cache))


def make_stack(backend, seed):
    x = backend.put(values(9, 1, 2, 32))
    return stack(backend, seed), lambda layers: backend.get(layers(x))


def make_stack_cache(backend, seed):
    layers = stack(backend, 0)
    cache = layers.new_cache(1, 16, page_size=4)
    layers(backend.put(values(seed, 1, 5, 32)), cache=cache)
    x = backend.put(values(9, 1, 1, 32))
    return cache, lambda cache: backend.get(layers(x, cache=cache))


def make_model(backend, seed):
    def use(copied):
        return np.append(
            copied.logits([1, 2])[-1], copied.generate(copied.encode("Hi"), 2, stop_at_eos=False)
        )

    return model(backend), use


def make_executor(backend, seed):
    executor = ov.Executor(model(backend), capacity=16).prepare()
    return executor, lambda copied: np.array(copied.run([1, 2], 2, stop_at_eos=False))


MAKERS = {
    "QuantizedWeight": make_weight,
    "QuantizedLinear": make_linear,
    "QuantizedEmbedding": make_embedding,
    "OctavoCache": make_transformers_cache,
    "Rotary": make_rotary,
    "TransformerStack": make_stack,
    "Model": make_model,
}
REFUSERS = {"KVCache": make_cache, "StackCache": make_stack_cache, "Executor": make_executor}
MESH = parallel.ProcessMesh([[0, 3], [2, 1]], ["x", "y"])
ATTR = parallel.TensorAttr(MESH, (0, -1), {1: "max"})
VALUES = [
    MESH,
    ATTR,
    parallel.OperatorAttr("matmul", {"x": ATTR}, {"out": ATTR}),
    parallel.Partial("max"),
    parallel.Replicate(),
    OctavoConfig(4, skip=["lm_head"]),
    parallel.Shard(1),
    ov.Completion("a", [1], "stop", 2, 0, [-0.5], [{1: -0.5}]),
]


def test_every_public_class_is_tried():
    modules = map(importlib.import_module, PUBLIC)
    public = {name for m in modules for name in m.__all__ if inspect.isclass(getattr(m, name))}
    assert public - {*MAKERS, *REFUSERS, *(type(value).__name__ for value in VALUES)} == set()


@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.parametrize("name", MAKERS)
def test_a_copy_outlives_its_original_and_gives_the_same(backend, tmp_path, name, how):
    originals, (use, _) = zip(*(MAKERS[name](backend, seed) for seed in (0, 1)), strict=True)
    want = list(map(use, originals))  # plans, which hold addresses, exist from now on
    copies = COPIERS[how](originals, tmp_path / "saved")
    assert [type(copied).__name__ for copied in copies] == [name] * 2
    with ThreadPoolExecutor(1) as thread:  # which has no plans yet, so it makes them from the first copy
        got = list(thread.map(use, [*copies, *originals]))
    del originals
    gc.collect()
    for result, expected in zip([*got, *map(use, copies)], want * 3, strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", REFUSERS)
def test_what_cannot_be_copied_says_so_and_goes_on(backend, tmp_path, name):
    original, use = REFUSERS[name](backend, 0)
    twin, use_twin = REFUSERS[name](backend, 0)
    for how, copier in COPIERS.items():
        assert_same_bits(use(original), use_twin(twin))
        with pytest.raises(TypeError, match=name):
            copier(original, tmp_path / how)
    assert_same_bits(use(original), use_twin(twin))


@pytest.mark.parametrize("how", COPIERS)
def test_values_are_equal_to_their_copies(tmp_path, how):
    assert COPIERS[how](VALUES, tmp_path / how) == VALUES
