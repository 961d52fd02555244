"""A repeated `fused_attention` call is replayed, and is the same in every way as one that is planned anew."""

import gc
import weakref

import numpy as np
import pytest

import octavo as ov
from octavo.attention.cache import rows_of
from octavo.core.device import device_named
from octavo.core.plans import eager_plans
from tests import oracles
from tests.attending import F16, F32, normal, tolerance
from tests.compare import assert_same_bits, assert_within
from tests.emulator.tensors import Torch
from tests.keys import assert_every_argument_is_in_the_key, count_replays


def forget_plans(backend):
    eager_plans(device_named("test", backend.device)).clear()


@pytest.fixture
def replays(backend, monkeypatch):
    forget_plans(backend)
    return count_replays(monkeypatch)


def test_every_argument_is_in_the_key(monkeypatch):
    assert_every_argument_is_in_the_key(ov.fused_attention, monkeypatch)


@pytest.mark.parametrize("keeper", ["cache", "caller"])
@pytest.mark.parametrize("kind", ["contiguous", "paged"])
def test_one_plan_serves_every_layer_and_step(backend, rng, replays, kind, keeper):
    """The rows cross pages, and the longer one outgrows the first plan and rotary table."""
    past, steps, rope = np.array([253, 2]), 6, ov.Rotary(16)
    q, k, v = normal(rng, 3, 2, 2, 260, 1, 16, dtype=F16)  # (layer, row, token, head, dim)
    turned = np.array([[oracles.rotate(row, np.arange(260), 16) for row in layer] for layer in k])

    def new_cache(layer):
        if kind == "paged" and keeper == "caller":
            memory = backend.put(np.zeros((2, 130, 4, 1, 16), F16))
            table = backend.put(rng.permutation(130).reshape(2, 65))
            cache = ov.KVCache.wrap(memory[0], memory[1], 0, block_table=table)
        else:
            cache = ov.KVCache(2, 1, 16, 260, page_size=4 if kind == "paged" else None, device=backend.device)
        cache.append(backend.put(turned[layer].astype(F16)), backend.put(v[layer]), lengths=past)
        return cache

    caches = [new_cache(0), new_cache(1)]
    for step in range(steps):
        at = past + step
        for layer, cache in enumerate(caches):
            new = (backend.put(x[layer, [0, 1], at, None]) for x in (q, k, v))
            lengths = backend.put(at) if keeper == "caller" else None
            got = backend.get(ov.fused_attention(*new, cache=cache, rope=rope, cache_lengths=lengths))
            for row, position in enumerate(at):
                query = oracles.rotate(q[layer, row, position, None], [position], 16)
                want, _ = oracles.attend(query, *(x[layer, row, : position + 1] for x in (turned, v)))
                assert_within(got[row], want, tolerance(backend, F16))
    lengths_on_gpu = keeper == "caller" and backend.device != "cpu"
    assert len(replays) == 2 * steps - (1 if lengths_on_gpu else 2)
    assert (caches[0].lengths == past + (steps if keeper == "cache" else 0)).all()


def test_a_masked_step_is_replayed_while_the_mask_spans_the_keys(backend, rng, replays):
    q, k, v = normal(rng, 3, 1, 4, 1, 8)
    cache = ov.KVCache(1, 1, 8, 16, dtype="float32", device=backend.device)
    mask = backend.put(np.array([True, False, True]))

    def step(t):
        return ov.fused_attention(*(backend.put(x[:, t, None]) for x in (q, k, v)), cache=cache, mask=mask)

    got = [backend.get(step(t)) for t in range(3)]
    want, _ = oracles.attend(q[0, 2, None], k[0, [0, 2]], v[0, [0, 2]])
    assert_within(got[2][0], want, tolerance(backend, F32))
    assert len(replays) == 2
    with pytest.raises(ValueError, match="mask must broadcast"):
        step(3)


def test_a_call_that_differs_in_anything_gets_its_own_plan(backend, rng, replays):
    def draw(*shape):
        return backend.put(normal(rng, *shape))

    prefix, wide = draw(2, 9, 1, 8), draw(2, 2, 2, 20)
    usual = {"q": wide[..., :8], "k": draw(2, 2, 1, 8), "v": draw(2, 2, 1, 8), "rope": ov.Rotary(8)}
    flat = {name: draw(4, *usual[name].shape[2:]) for name in "qkv"}
    changes = [
        {},
        {"q": wide[..., :16:2]},
        {"q": usual["q"].astype(F16)},
        {"v": usual["k"]},
        {"k": None, "v": None},
        {"cache": None},
        {"cache": None, "q_lengths": [2, 2], "kv_lengths": [1, 2]},
        {"cache": None, "q_lengths": [2, 2], "kv_lengths": [2, 1]},
        {"cache": None, "mask": draw(2, 2)},
        {"cache": {"dtype": "int8"}},
        {"cache": {"page_size": 3}},
        {"cache": {"page_size": 5}},
        {"rows": [1, 0]},
        {"rows": np.array([0, 1])},
        {"rows": np.array([1, 0])},
        {"causal": False},
        {"scale": 2.0},
        {"rope": ov.Rotary(8, 10.0)},
        {"rope": None},
        {"window": 3},
        {"softcap": 0.5},
        {"alibi_slopes": draw(2)},
        {"sinks": draw(2)},
        {"return_lse": True},
        {"out": draw(2, 2, 2, 8)},
        {**flat, "cu_seqlens": [0, 1, 4]},
        {**flat, "cu_seqlens": [0, 3, 4]},
        {"cache_lengths": backend.put(np.array([3, 4]))},
        {"cache_lengths": backend.put(np.array([4, 3]))},
        {"max_q_length": 2},
        {"max_kv_length": 11},
    ]

    def run(change):
        options = {"cache": {}, **usual, **change}
        if options["cache"] is not None:
            options["cache"] = ov.KVCache(2, 1, 8, 16, device=backend.device, **options["cache"])
            options["cache"].append(prefix, prefix, lengths=[9, 5])
        result = ov.fused_attention(**options)
        assert result is options.get("out", result)
        return [backend.get(x).copy() for x in (result if isinstance(result, tuple) else [result])]

    wanted = []
    for change in changes:
        forget_plans(backend)
        wanted.append(run(change))
    for change, want in zip(changes, wanted, strict=True):
        run(change)  # beside the plans of all the calls before it
        replays.clear()
        for got, expected in zip(run(change), want, strict=True):
            assert_same_bits(got, expected)
        assert replays, change
    for change, want in zip(changes, wanted, strict=True):
        assert_same_bits(run(change)[0], want[0])


@pytest.mark.parametrize("page_size", [None, 2])
def test_a_replay_still_refuses_what_the_lengths_forbid(backend, replays, page_size):
    x = backend.put(np.ones((1, 1, 1, 8), F32))
    for options, sizes, message in (
        ({}, (6, 9), "overflow a cache of 6"),
        ({"max_kv_length": 6}, (9, 9), "max_kv_length is 6"),
        ({"rope": ov.Rotary.from_tables(*np.ones((2, 6, 4)))}, (9, 9), "position 6 is past the rope tables"),
        *([({}, (9, 3), "the page pool is exhausted")] if page_size else []),
    ):
        capacity, n_pages = sizes
        paging = {"page_size": page_size, "n_pages": page_size and n_pages}
        cache = ov.KVCache(1, 1, 8, capacity, device=backend.device, **paging)
        replays.clear()
        for _ in range(6):
            ov.fused_attention(x, x, x, cache=cache, **options)
        assert replays
        with pytest.raises(ValueError, match=message):
            ov.fused_attention(x, x, x, cache=cache, **options)
        assert cache.lengths.tolist() == [6]


def test_a_replay_refuses_a_negative_length_on_the_host(backend):
    x, cache = backend.put(np.ones((2, 1, 1, 8), F32)), ov.KVCache(2, 1, 8, 9, device=backend.device)
    ov.fused_attention(x, x, x, cache=cache, cache_lengths=np.array([5, 0]))
    with pytest.raises(ValueError, match="cache_lengths must be from 0"):
        ov.fused_attention(x, x, x, cache=cache, cache_lengths=np.array([5, -1]))


def test_a_replay_copies_a_shared_page_before_it_writes(backend, rng, replays):
    cache, tokens = (
        ov.KVCache(2, 1, 8, 8, dtype=F32, page_size=8, device=backend.device),
        normal(rng, 2, 4, 1, 8),
    )
    for t in range(4):
        if t == 3:
            cache.fork(0, 1)
            tokens[1, :3] = tokens[0, :3]
            replays.clear()
        x = backend.put(tokens[:, t : t + 1])
        ov.fused_attention(x, x, x, cache=cache)
    assert replays
    for row in range(2):
        assert_same_bits(backend.get(cache.read(row)[0]), tokens[row])


@pytest.mark.cuda
def test_a_replay_takes_and_copies_pages_on_pytorchs_stream(cuda, rng, monkeypatch):
    if not cuda.small:
        pytest.skip("this needs the mock driver, which holds back the work of other streams")
    pytorch, replays = Torch(cuda.cupy, monkeypatch), count_replays(monkeypatch)
    cache, twin = (ov.KVCache(2, 1, 8, 8, dtype=F32, page_size=2, device=d) for d in (cuda.device, "cpu"))
    tokens = normal(rng, 6, 2, 1, 1, 8)
    uploaded = cuda.put(tokens)
    with pytorch.stream(pytorch.new_stream()):
        ov.rms_norm(pytorch.put(uploaded), None)  # the first call that meets a kind of tensor keeps no plan
        results, wanted = [], []
        for step, (tensor, x) in enumerate(zip([*map(pytorch.put, uploaded)], tokens, strict=True)):
            if step == 3:
                cache.fork(0, 1)
                twin.fork(0, 1)
            results.append(ov.fused_attention(tensor, tensor, tensor, cache=cache))
            wanted.append(ov.fused_attention(x, x, x, cache=twin))
        assert_within([pytorch.get(result) for result in results], wanted, 1e-5)
    assert len(replays) == 2 * 5  # on each device, every call but the first


def test_a_replay_refuses_new_tokens_that_lie_in_a_wrapped_cache(backend, replays):
    memory, apart = (backend.put(np.zeros((2, 1, 8, 1, 8), F32)) for _ in range(2))
    cache, x = ov.KVCache.wrap(memory[0], memory[1], 4), apart[0, :, :1]
    for _ in range(2):
        ov.fused_attention(x, x, apart[1, :, 3:4], cache=cache)
    assert replays
    with pytest.raises(ValueError, match="v overlaps the cache"):
        ov.fused_attention(x, x, memory[1, :, 3:4], cache=cache)


def test_a_plan_keeps_no_cache_alive(replays, backend):
    x, cache = backend.put(np.ones((1, 1, 1, 8), F32)), ov.KVCache(1, 1, 8, 9, device=backend.device)
    for _ in range(4):
        backend.get(ov.fused_attention(x, x, x, cache=cache))
    assert replays
    gone = [weakref.ref(cache), weakref.ref(rows_of(cache).layers[0].v)]
    del cache
    gc.collect()
    assert [reference() for reference in gone] == [None, None]
