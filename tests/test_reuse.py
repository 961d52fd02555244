"""Pages that outlive their requests, and all of the scheduler's features at once."""

import copy
import itertools
import sys
from collections import Counter
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo.engine import costs, engine, speculation, token_cache
from octavo.engine.model import engine_of
from octavo.engine.request import Options
from octavo.engine.scheduler import Scheduler
from octavo.engine.token_cache import Limits, TokenCache
from tests.models import altered, edit_json, some_ids, tiny

PAGE = engine.PAGE_SIZE
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # layers, keys and values, heads, channels, float16
PAGE_BYTES = PAGE * TOKEN_BYTES


def run(model, prompts, count=1):
    """The finished requests of a list of prompts."""
    requests = engine_of(model).order("test", prompts, Options(count, stop_at_eos=False)).requests
    engine_of(model).finish("test", requests)
    return requests


def cached(model, *prompts):
    """The tokens that each prompt reuses, in a call of its own."""
    return [run(model, [prompt])[0].cached_tokens for prompt in prompts]


def pages(count, seed):
    """A prompt that fills `count` pages, and has one token more."""
    return some_ids(count * PAGE + 1, seed)


def assert_whole(cache, idle=True):
    """Each page is either blank, spare or held, and is counted as the table says."""
    for pool in cache.access.pools:
        held = Counter(
            page
            for row, length in enumerate(cache.cache.lengths)
            for page in pool.table[row, pool.firsts[row] // pool.page_size : pool.pages_for(length)].tolist()
        )
        assert sorted([*pool._free, *pool.kept.spare, *held]) == list(range(pool.n_pages))
        assert pool._users == [held[page] for page in range(pool.n_pages)]
        assert set(pool.kept.spare) == set(pool.kept.by_key.values()) - set(held)
        assert len(pool.kept.spare) <= pool.kept.most_spare
        assert not (idle and (held or any(pool._promised)))


@pytest.mark.parametrize("kv_dtype", ["float32", "int8"])
def test_a_second_turn_reuses_the_first_and_its_answer(backend, kv_dtype):
    settings = {"device": backend.device, "kv_dtype": kv_dtype, "precision": "exact"}
    model, plain = (ov.load_model(tiny(), reuse_bytes=size, **settings) for size in (1 << 20, 0))
    (first,) = run(model, [some_ids(2 * PAGE - 3)], 6)
    prompt = first.prompt + first.tokens + [7, 8]
    (second,), (alone,) = run(model, [prompt], 4), run(plain, [prompt], 4)
    assert (first.cached_tokens, second.cached_tokens, alone.cached_tokens) == (0, 2 * PAGE, 0)
    assert second.tokens == alone.tokens


def test_the_default_keeps_pages_on_the_cpu_only(backend):
    model = ov.load_model(tiny(), device=backend.device)
    assert cached(model, pages(1, 0), pages(1, 0)) == [0, PAGE if backend.device == "cpu" else 0]


def test_a_page_is_reused_only_after_the_same_tokens():
    model, a, b = ov.load_model(tiny()), some_ids(PAGE, 1), some_ids(PAGE, 2)
    assert cached(model, [*a, *b, 1], [*b, *b, 1], [*a, *a, 1], [*a, *b[:-1], 256, 1]) == [0, 0, PAGE, PAGE]
    assert cached(model, a + b, a) == [PAGE, 0]  # the last token has to be computed


def test_requests_of_one_batch_share_a_long_prefix():
    start = some_ids(1000)
    requests = run(ov.load_model(tiny()), [[*start, i] for i in range(4)], 3)
    assert [request.cached_tokens for request in requests] == [0, 512, 960, 960]
    alone = run(ov.load_model(tiny(), reuse_bytes=0), [request.prompt for request in requests], 3)
    assert [request.tokens for request in requests] == [request.tokens for request in alone]


def test_the_least_recently_used_pages_go_first_and_a_text_loses_its_end():
    model = ov.load_model(tiny(), reuse_bytes=5 * PAGE_BYTES)
    a, b, c = (pages(2, seed) for seed in range(3))
    assert cached(model, a, b, a, c) == [0, 0, 2 * PAGE, 0]
    assert cached(model, a, c, b) == [2 * PAGE, 2 * PAGE, PAGE]
    assert cached(model, pages(9, 9), pages(9, 9)) == [0, 5 * PAGE]


def test_a_cache_grows_to_keep_pages_but_only_up_to_the_bound():
    model = ov.load_model(tiny(), reuse_bytes=40 * PAGE_BYTES)
    prompts = [pages(6, seed) for seed in range(12)]
    assert cached(model, *prompts[:6], *prompts[:6]) == [0] * 6 + [6 * PAGE] * 6
    cached(model, *prompts)
    (cache,) = engine_of(model)._idle
    assert cache.nbytes == 40 * PAGE_BYTES


def test_short_texts_are_not_worth_growing_for():
    model = ov.load_model(tiny())
    assert cached(model, *(pages(1, seed) for seed in [*range(40), 39, 0]))[-2:] == [PAGE, 0]
    assert engine_of(model)._idle[0].nbytes == token_cache.FIRST_TOKENS * TOKEN_BYTES


def test_a_large_call_gives_back_all_but_the_kept_pages(backend, monkeypatch):
    monkeypatch.setattr(engine, "KEPT_BYTES", 0)
    model = ov.load_model(tiny(), device=backend.device, reuse_bytes=2 * PAGE_BYTES)
    prompts = [pages(1, seed) for seed in range(3)]
    want = run(model, prompts, 3)
    (cache,) = engine_of(model)._idle
    assert cache.access.nbytes == 2 * PAGE_BYTES
    assert_whole(cache)
    got = run(model, prompts[1:], 3)
    assert [(one.cached_tokens, one.tokens) for one in got] == [(PAGE, one.tokens) for one in want[1:]]


def test_calls_that_overlap_keep_within_one_bound():
    model = ov.load_model(tiny(), reuse_bytes=4 * PAGE_BYTES)
    streams = [model.stream(pages(3, seed), 2, stop_at_eos=False) for seed in range(3)]
    assert len(list(zip(*streams, strict=True))) == 2
    assert sum(cache.spare_bytes for cache in engine_of(model)._idle) == 3 * PAGE_BYTES


def test_kept_pages_give_way_in_an_executor_and_count_as_free():
    model, prompts = ov.load_model(tiny()), [some_ids(30, seed) for seed in (0, 1, 0)]
    want = model.generate(prompts, 3)
    with ov.Executor(model, page_size=4, n_pages=8).prepare() as executor:
        assert executor.run(prompts, 3) == want
        assert executor.free_pages == 8
        assert len(executor._queue.scheduler.cache.pool.kept.spare) >= 7


def test_the_bound_is_checked_and_copied():
    with pytest.raises(ValueError, match="reuse_bytes"):
        ov.load_model(tiny(), reuse_bytes=-1)
    model = copy.deepcopy(ov.load_model(tiny(), reuse_bytes=0))
    assert cached(model, pages(1, 0), pages(1, 0)) == [0, 0]


@pytest.mark.unguarded
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_gives_each_request_its_own_answer_and_loses_no_page(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(speculation, "draft_cost", lambda *_: 0.02)
    monkeypatch.setattr(costs, "MARGIN", {"cpu": 0.8})  # so that busy passes guess too
    monkeypatch.setattr(token_cache, "FIRST_TOKENS", 1)
    monkeypatch.setattr(token_cache, "HEADROOM", 1)
    monkeypatch.setattr(engine, "PAGE_SIZE", 4)
    monkeypatch.setattr(token_cache, "WORTH_GROWING", 20)
    folder = altered(tiny(), tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, 256, 16)))
    kv_dtype = ["float16", "int8"][seed % 2]
    plain = ov.load_model(folder, kv_dtype=kv_dtype, bits=8, reuse_bytes=0)
    main, draft = (engine_of(ov.load_model(folder, kv_dtype=kv_dtype, bits=bits)) for bits in (8, 4))
    size = int(rng.choice([1, 3, 16]))
    limits = Limits(4, 96, size, 160 // size, int(rng.integers(5, 40)), grows=seed % 3 == 0)
    cache = TokenCache("test", main.network, limits, int(rng.integers(20, 200)) * TOKEN_BYTES)
    scheduler, texts, wanted, streamed = Scheduler("test", cache), [some_ids(60, seed)], {}, {}
    steps = Counter()
    while len(wanted) < 50 or scheduler.busy:
        if len(wanted) < 50 and rng.random() < 0.3:
            text = texts[rng.integers(max(len(texts) - 4, 0), len(texts))]
            prompt = text[: rng.integers(1, 64)] + rng.integers(0, 3, rng.integers(0, 6)).tolist()
            sampling = {
                "temperature": rng.choice([0.0, 0.2]),
                "top_p": rng.choice([0.8, 1]),
                "seed": len(texts),
            }
            options = {
                "max_new_tokens": int(rng.integers(0, 28)),
                "stop_at_eos": rng.random() < 0.5,
                **sampling,
            }
            if rng.random() < 0.3:
                options |= {"repetition_penalty": 1.3, "logit_bias": {1: 2.0}}
            if rng.random() < 0.3:
                said = plain.decode(plain.generate(prompt, speculate=False, **options))
                options["stop"] = said[len(said) // 2 :][:2] or None
            guessing = {"speculate": rng.random() < 0.8, "draft": draft if rng.random() < 0.6 else None}
            (request,) = main.order("test", prompt, Options(**options, **guessing)).requests
            wanted[request] = plain.generate(prompt, speculate=False, **options)
            streamed[request] = []
            texts.append(prompt + wanted[request])
            scheduler.add(request)
        if rng.random() < 0.08 and (live := [request for request in wanted if not request.done]):
            scheduler.cancel(live[rng.integers(len(live))])
        events = scheduler.step()
        for request, piece, _ in events:
            streamed[request] += piece or []
        steps["with hits"] += len(events) > len({event.request for event in events})
        assert_whole(cache, idle=not scheduler.busy)
    for request, want in wanted.items():
        if isinstance(request.error, CancelledError):
            assert streamed[request] == want[: len(streamed[request])]
        else:
            assert request.result() == streamed[request] == want
    assert_whole(*draft._idle)
    assert steps["with hits"] > 10
    assert sum(request.cached_tokens > 0 for request in wanted) > 10
    assert any(request.error is not None for request in wanted)
    assert any(len(want) < request.limit for request, want in wanted.items())


@pytest.mark.unguarded
def test_an_interrupt_at_every_line_leaves_the_model_working_and_its_pages_whole(monkeypatch):
    """The call reuses, guesses, drafts, grows, drops kept pages and is trimmed. Each line is hit twice."""
    monkeypatch.setattr(speculation, "draft_cost", lambda *_: 0.0)
    monkeypatch.setattr(engine, "PAGE_SIZE", 2)
    monkeypatch.setattr(engine, "KEPT_BYTES", 0)
    monkeypatch.setattr(token_cache, "FIRST_TOKENS", 1)
    monkeypatch.setattr(token_cache, "HEADROOM", 1)
    folder = tiny(num_hidden_layers=1)
    model, draft = ov.load_model(folder, reuse_bytes=3 * TOKEN_BYTES), ov.load_model(folder)
    monkeypatch.setattr(engine_of(model), "nbytes", 0)
    prompts, options = [[1, 2, 3], [4, 5, 6], [4, 5, 6]], {"draft": draft, "stop_at_eos": False}
    want = model.generate(prompts, 3, speculate=False, **options)
    files = {"scheduler", "token_cache", "drafting", "kept", "pages", "rows", "cache"}
    interrupted = set()

    def trace(frame, event, arg):
        if (name := Path(frame.f_code.co_filename).stem) not in files:
            return None
        place = (name, frame.f_lineno)
        visits[place] += event == "line"
        if event == "line" and visits[place] in (1, 3) and (place, visits[place]) not in interrupted:
            interrupted.add((place, visits[place]))
            raise KeyboardInterrupt
        return trace

    for attempt in itertools.count():
        engine_of(model)._idle.clear()
        model.generate(prompts[0], 1)
        visits, before = Counter(), sys.gettrace()
        sys.settrace(trace)
        try:
            model.generate(prompts, 3, **options)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        for cache in engine_of(model)._idle + engine_of(draft)._idle:
            assert_whole(cache)
        assert model.generate(prompts, 3, speculate=False, **options) == want, f"attempt {attempt}"
    assert {name for (name, _), _ in interrupted} == files
