"""Layers that hold only their window: the results of a whole cache, in a fraction of its memory."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest

import octavo as ov
from octavo.attention import sliding
from octavo.attention.cache import rows_of
from octavo.engine import costs, engine, speculation, token_cache
from octavo.engine import scoring as pair_scoring
from octavo.engine.model import engine_of
from octavo.engine.request import Options
from octavo.engine.scheduler import Scheduler
from octavo.engine.token_cache import Limits, TokenCache
from tests.attending import F16, attention, normal
from tests.compare import assert_same_bits, assert_within
from tests.models import some_ids, tiny
from tests.test_reuse import assert_whole, cached
from tests.test_transformer import make_layers


def bytes_of(cache):
    return sum(array.nbytes for layer in rows_of(cache).layers for array in layer.arrays)


def windowed(window, layers=2, whole=1, **settings):
    """A model whose first layers see everything."""
    windows = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": whole}
    return tiny("qwen2", num_hidden_layers=layers, **windows, **settings)


@pytest.fixture
def little_spare(monkeypatch):
    """Pools then grow and shrink at sizes that a test can afford."""
    monkeypatch.setattr(sliding, "SPARE_TOKENS", 8)


@pytest.mark.parametrize(
    ("window", "dtype", "page_size"), [(1, F16, 1), (21, F16, 3), (40, "int8", 16), (70, F16, None)], ids=str
)
def test_any_history_gives_the_bits_of_a_whole_cache(backend, rng, little_spare, window, dtype, page_size):
    settings = {"dtype": dtype, "page_size": page_size, "device": backend.device}
    whole, small = (ov.KVCache(3, 1, 16, 4000, window=held, **settings) for held in (None, window))
    rope = ov.Rotary(16)
    longest = np.zeros(3, np.int64)
    for action in rng.choice(["decode", "decode", "prompt", "fork", "truncate"], 20 if backend.small else 80):
        if action == "fork":
            source, target = rng.integers(0, 3, 2)
            for cache in (whole, small):
                cache.fork(source, target)
            longest[target] = longest[source]
        elif action == "truncate":
            lengths = rng.integers(np.maximum(longest - sliding.ROLLBACK, 0), whole.lengths + 1)
            lengths[rng.random(3) < 0.1] = 0
            for cache in (whole, small):
                cache.truncate(lengths)
            longest[lengths == 0] = 0
        else:
            count = 1 if action == "decode" else 200
            q, k, v = normal(rng, 3, 3, count, 1, 16, dtype=F16)
            options = {"rope": rope, "q_lengths": rng.integers(0, count + 1, 3) if count > 1 else None}
            want = attention(backend, q, k, v, cache=whole, window=window, **options)
            assert_same_bits(attention(backend, q, k, v, cache=small, **options), want)
            longest = np.maximum(longest, whole.lengths)
        assert small.lengths.tolist() == whole.lengths.tolist()
    assert longest.max() > 3 * window + 100
    for row in range(3):
        for got, want in zip(small.read(row), whole.read(row), strict=True):
            assert_same_bits(backend.get(got), backend.get(want)[-window:])
    assert bytes_of(small) < bytes_of(whole) / 10
    small.reset()
    assert small.free_pages == 3 * len(range(0, 4000, page_size or 64))


def test_decoding_stays_in_place_and_within_its_pages(rng):
    cache = ov.KVCache(2, 1, 16, 1000, page_size=16, n_pages=10, window=20)
    whole = ov.KVCache(2, 1, 16, 1000)
    keys = rows_of(cache).layers[0].k
    for q, k, v in normal(rng, 600, 3, 2, 1, 1, 16):
        want = ov.fused_attention(q, k, v, cache=whole, window=7)
        assert_same_bits(ov.fused_attention(q, k, v, cache=cache, window=7), want)
    assert rows_of(cache).layers[0].k is keys
    with pytest.raises(ValueError, match="the page pool is exhausted"):
        cache.append(*normal(rng, 2, 2, 50, 1, 16))
    assert (cache.lengths.tolist(), cache.free_pages) == ([600, 600], 2)


def test_what_a_window_no_longer_holds_is_refused(backend, rng):
    cache = ov.KVCache(2, 1, 16, 200, window=10, device=backend.device)
    x = backend.put(normal(rng, 2, 100, 1, 16, dtype=F16))
    cache.append(x, x, lengths=[42, 100])
    for call, message in (
        (lambda: cache.truncate([1, 67]), "row 1 holds only a window of 10, .* at least 68; got 67"),
        (lambda: ov.fused_attention(x, x, x, cache=cache, window=11), "only a window of 10; got window=11"),
        (lambda: ov.fused_attention(x, x, x, cache=cache, causal=False), "needs causal=True"),
        (lambda: ov.fused_attention(x[:, :35], cache=cache), "35 queries reach back to key 56 of row 1"),
        (lambda: ov.fused_attention(x, x, x, cache=cache, cache_lengths=0), "keeps its own lengths"),
        (lambda: ov.KVCache(1, 1, 16, 8, window=0), "window must be from 1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.lengths.tolist() == [42, 100]
    ov.fused_attention(x[:, :3], cache=cache)
    cache.truncate([1, 68])
    with pytest.raises(
        ValueError, match="reach back"
    ):  # the same call as the last, which must not be replayed
        ov.fused_attention(x[:, :3], cache=cache)
    with pytest.raises(ValueError, match="at least 68; got 60"):
        cache.truncate([1, 60])


def test_a_stack_slides_only_if_asked(backend, rng, little_spare):
    layers = make_layers(backend, rng, count=3)[0]
    stack = ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, rope=ov.Rotary(8), window=[9, None, 5])
    whole, small = (stack.new_cache(2, 400, page_size=4, sliding=choice) for choice in (False, True))
    for count, lengths in ((170, [3, 170]), (1, None), (1, None), (20, [20, 1])):
        x = backend.put(normal(rng, 2, count, 40))
        got, want = (backend.get(stack(x, cache=cache, lengths=lengths)) for cache in (small, whole))
        assert_same_bits(got, want)
        for cache in (small, whole):
            cache.fork(1, 0)
            cache.truncate(cache.lengths - [2, 0])
    assert [len(small.read(layer, 1)[0]) for layer in range(3)] == [9, 173, 5]
    with pytest.raises(ValueError, match="sliding=False"):
        small.truncate(3)
    other = ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, window=[9, None, 6])
    with pytest.raises(ValueError, match="layer 2 sees more than the window of 5"):
        other(x, cache=small)
    default = stack.new_cache(2, 400)
    stack(backend.put(normal(rng, 2, 60, 40)), cache=default)
    assert len(default.read(0, 0)[0]) == 60
    default.truncate(3)


def test_no_plan_keeps_the_room_of_a_long_call(rng):
    model = ov.load_model(windowed(8))
    cache = model.new_cache(1024, sliding=True)
    ids = some_ids(1000)
    grown = []
    commit = rows_of(cache).commit
    rows_of(cache).commit = lambda *new: (grown.append(weakref.ref(rows_of(cache).layers[1].k)), commit(*new))
    got = np.concatenate([model.logits(ids[:999], cache=cache), model.logits(ids[999:], cache=cache)])
    gc.collect()
    assert [keys() is None for keys in grown] == [True, False]
    assert_same_bits(got, model.logits(ids))


@pytest.mark.parametrize(("family", "slides"), [("mistral", False), ("phi3", True)])
def test_the_first_families_can_still_be_truncated_to_any_length(family, slides):
    model = ov.load_model(tiny(family, sliding_window=5, pad_token_id=None))
    cache = model.new_cache(100)
    want = model.logits(some_ids(60), cache=cache)
    if slides:
        with pytest.raises(ValueError, match="holds only a window of 5"):
            cache.truncate(2)
    else:
        cache.truncate(2)
        assert_same_bits(model.logits(some_ids(60)[2:], cache=cache), want[2:])


@pytest.mark.unguarded
def test_a_gemma_3_shape_takes_within_a_tenth_of_what_it_needs():
    """One global layer and five with a window of 1,024, at 32,768 tokens."""
    tokens = 32768
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": tokens}
    model = ov.load_model(tiny("gemma3_text", num_hidden_layers=6, sliding_window=1024, **heads))
    needed = (tokens + 5 * 1024) * 2 * 16 * 2  # keys and values, channels, float16

    cache = model.new_cache(tokens)
    prefix = [np.zeros((1, tokens, 1, 16), F16)] * 6
    cache.append(prefix, prefix)
    assert needed <= bytes_of(cache) <= 1.1 * needed

    with ov.Executor(model, max_batch=1, capacity=tokens).prepare() as executor:
        assert needed <= bytes_of(executor._queue.scheduler.cache.cache) <= 1.1 * needed

    (request,) = (
        engine_of(model).order("test", some_ids(tokens - 200), Options(200, stop_at_eos=False)).requests
    )
    scheduler = Scheduler("test", engine_of(model).lend_cache("test"))
    peak = max(bytes_of(scheduler.cache.cache) for _ in scheduler.run([request]))
    assert len(request.tokens) == 200
    assert needed <= peak <= 1.1 * needed


def from_a_whole_cache(model, prompt, count):
    cache = model.new_cache(sliding=False)
    tokens = [int(model.logits(prompt, cache=cache)[-1].argmax())]
    while len(tokens) < count:
        tokens.append(int(model.logits(tokens[-1:], cache=cache)[0].argmax()))
    return tokens


@pytest.mark.parametrize("whole", [0, 1])
def test_an_executor_decodes_past_the_window_and_reuses_it(backend, whole):
    settings = {"device": backend.device, "kv_dtype": "float32", "precision": "exact", "reuse_bytes": 1 << 20}
    model = ov.load_model(windowed(6, whole=whole), **settings)
    prompt = some_ids(110)
    want = from_a_whole_cache(model, prompt, 9)
    with ov.Executor(model, max_batch=1, capacity=128, page_size=4, chunk=16).prepare() as executor:
        first = executor.complete(prompt, 6, stop_at_eos=False)
        second = executor.complete(prompt + first.ids, 3, stop_at_eos=False)
        assert executor.free_pages == 32
    assert (first.ids + second.ids, second.cached_tokens) == (want, 112)


def test_a_prefix_is_reused_where_its_windows_are_kept():
    model = ov.load_model(windowed(70))
    text = some_ids(1000)
    assert cached(model, text, text, [*text[:800], 256]) == [0, 960, 768]
    # Far from the end of the first text, its windows are gone. They are kept once two texts part there.
    assert cached(model, *(text[:330] + some_ids(600, seed) for seed in (1, 2))) == [0, 320]


def test_a_long_pair_is_scored_on_windows(monkeypatch):
    model = ov.load_model(windowed(20))
    pairs = [(some_ids(700), some_ids(9, 1)), (some_ids(5), some_ids(3, 1))]
    want = model.score(pairs)
    monkeypatch.setattr(pair_scoring, "DEFAULT_CAPACITY", 128)
    for got, one in zip(model.score(pairs), want, strict=True):
        assert_within(got, one, 0)


@pytest.mark.unguarded
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_gives_the_tokens_of_a_whole_cache(monkeypatch, seed):
    """With guesses, a draft that slides too, reuse and cancellations, in growing pools and fixed ones."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(speculation, "draft_cost", lambda *_: 0.02)
    monkeypatch.setattr(costs, "MARGIN", {"cpu": 0.8})
    monkeypatch.setattr(engine, "PAGE_SIZE", 4)
    monkeypatch.setattr(engine, "PASS_TOKENS", {"cpu": 50})
    for name, value in {"FIRST_TOKENS": 1, "HEADROOM": 1, "WORTH_GROWING": 20, "REACH": 8}.items():
        monkeypatch.setattr(token_cache, name, value)
    model, draft = (ov.load_model(windowed(6, whole=seed % 2), bits=bits) for bits in (8, 4))
    size = (1, 3, 16)[seed // 2]
    limits = Limits(3, 300, size, 700 // size, int(rng.integers(5, 90)), grows=seed % 3 == 0)
    cache = TokenCache("test", engine_of(model).network, limits, int(rng.integers(30, 200)) << 10)
    scheduler = Scheduler("test", cache)
    texts = [some_ids(200, seed)]
    wanted = {}
    steps = Counter()
    while len(wanted) < 30 or scheduler.busy:
        if len(wanted) < 30 and rng.random() < 0.2:
            text = texts[rng.integers(max(len(texts) - 3, 0), len(texts))]
            prompt = text[: rng.integers(100, 220)] + some_ids(int(rng.integers(0, 30)), len(texts))
            options = Options(int(rng.integers(1, 50)), stop_at_eos=False, draft=engine_of(draft))
            (request,) = engine_of(model).order("test", prompt, options).requests
            wanted[request] = from_a_whole_cache(model, prompt, request.limit)
            texts.append(prompt + wanted[request])
            scheduler.add(request)
        if rng.random() < 0.02 and (live := [request for request in wanted if not request.done]):
            scheduler.cancel(live[0])
        events = scheduler.step()
        steps["with hits"] += len(events) > len({event.request for event in events})
        assert_whole(cache, idle=not scheduler.busy)
    for request, want in wanted.items():
        assert request.tokens == want[: len(request.tokens) if request.cancelled else None]
    assert_whole(*engine_of(draft)._idle)
    assert steps["with hits"] > 10
    assert sum(request.cached_tokens > 0 for request in wanted) > 3
