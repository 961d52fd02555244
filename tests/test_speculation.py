"""Speculation takes fewer passes, and changes no token."""

import gc
import json
import weakref

import pytest

import octavo as ov
from octavo.engine import costs, speculation
from octavo.engine.lookup import Lookup
from octavo.engine.model import engine_of
from octavo.engine.network import Network
from tests.models import EOS, SMOLLM, VOCAB, altered, edit_json, scripted, some_ids, tiny

FULL = {"stop_at_eos": False}
SAMPLINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.2, "seed": 3},
    "top_p": {"temperature": 0.3, "top_p": 0.9, "top_k": 40, "seed": 4},
}
CYCLE = [*range(1, 21), 1]  # for a scripted model, which then goes round and round


@pytest.fixture
def passes(monkeypatch):
    """For each pass that chooses tokens, the number that each of its rows is fed."""
    seen, start, follow = [], Network.start, Network.follow

    def starting(self, op, cache, segments, turns):
        seen.append([len(segment.ids) for segment in segments])
        return start(self, op, cache, segments, turns)

    def following(self, op, cache, flight, rows, turns):
        if (flight := follow(self, op, cache, flight, rows, turns)) is not None:
            seen.append([1] * len(rows))
        return flight

    monkeypatch.setattr(Network, "start", starting)
    monkeypatch.setattr(Network, "follow", following)
    return seen


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    """A tiny model's time goes into attention. These are to guess as models whose time goes into weights."""
    monkeypatch.setattr(costs.Workload, "attention", lambda *_: 0.0)


@pytest.fixture
def eager(monkeypatch):
    """Guess even at a loss, and with drafts that are as large as their models."""
    monkeypatch.setattr(speculation, "draft_cost", lambda *_: 0.02)
    monkeypatch.setattr(costs, "MARGIN", {"cpu": 0.5, "cuda": 0.5})


def guessed(lookup, most=4):
    return [guess.token for guess in lookup.guesses(most)]


def test_a_lookup_takes_the_longest_match_and_then_the_latest(monkeypatch):
    monkeypatch.setattr("octavo.engine.lookup.LEAST_CHANCE", 0)
    lookup = Lookup([1, 2, 3, 50, 51, 9, 3, 60, 61, 8, 3, 70, 71, 2])
    lookup.extend([3])
    assert guessed(lookup, 2) == [50, 51]
    lookup.extend([7, 3, 99])
    assert guessed(lookup) == []
    lookup.extend([3])
    assert guessed(lookup, 1) == [99]


def test_a_lookup_goes_round_a_loop_and_takes_any_id():
    lookup = Lookup([2_000_000, *[0xD800, 300_000] * 9])
    lookup.extend([0xD800])
    assert guessed(lookup, 5) == [300_000, 0xD800, 300_000, 0xD800, 300_000]


def test_a_lookup_picks_a_copied_passage_up_after_an_edit_and_expects_it_again():
    lookup = Lookup([*range(16), 12, 17, 18, 13, 99])
    lookup.extend([*range(12), 77, 78, 13])
    assert guessed(lookup) == [14, 15, 77, 78]


def test_text_that_repeats_takes_few_passes(backend, tmp_path, passes):
    model = ov.load_model(scripted(tmp_path, CYCLE), device=backend.device)
    assert model.generate(CYCLE, 59) == (CYCLE[1:] * 3)[:59]
    assert len(passes) <= 12
    passes.clear()
    assert model.generate(CYCLE, 5, speculate=False) == CYCLE[1:6]
    assert passes == [[21], [1], [1], [1], [1]]


def test_an_answer_ends_at_its_limit_or_its_stop_in_the_middle_of_a_pass(backend, tmp_path, passes):
    script = [*range(1, 15), EOS, 15, 16]
    model = ov.load_model(scripted(tmp_path, script), device=backend.device)
    prompt = [*script, *script[:10]]
    assert list(model.stream(prompt, 20)) == [11, 12, 13, 14]
    assert model.generate(prompt, 3) == [11, 12, 13]
    assert max(counts[0] for counts in passes if counts[0] < len(prompt)) > 3


def test_a_wrong_guess_under_the_last_token_is_not_kept_for_reuse(tmp_path, monkeypatch, passes):
    monkeypatch.setattr("octavo.engine.engine.PAGE_SIZE", 1)
    model = ov.load_model(scripted(tmp_path, CYCLE))
    prompt = [*CYCLE[:12], 50, 51, *CYCLE[:10]]
    assert model.generate(prompt, 9, stop=model.decode([13])) == [11, 12]
    assert len(passes) == 2  # the second was fed 11, 12 and 50, and stopped at 13
    assert passes[1][0] >= 3
    assert model.complete([*prompt, 11, 12, 13, 14], 1).cached_tokens == len(prompt) + 2


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(
    ("family", "kv_dtype"), [("llama", "float16"), ("llama", "int8"), ("gpt2", "float32")]
)
def test_no_token_changes(eager, passes, family, kv_dtype, sampling):
    model = ov.load_model(tiny(family), kv_dtype=kv_dtype, reuse_bytes=0)
    draft = ov.load_model(tiny(family), bits=4)
    prompts, options = [some_ids(70), "ab" * 9], FULL | SAMPLINGS[sampling]
    want = model.generate(prompts, 60, speculate=False, draft=draft, **options)
    assert len(passes) == 60
    assert model.generate(prompts, 60, **options) == want
    passes.clear()
    assert model.generate(prompts, 60, draft=draft, **options) == want
    assert len(passes) < 60
    assert list(model.stream(prompts[0], 60, draft=draft, **options)) == want[0]
    with ov.Executor(model, page_size=4, chunk=16).prepare() as executor:
        assert executor.run(prompts, 60, draft=draft, **options) == want
        assert executor.submit(prompts[1], 60, draft=draft, **options).result() == want[1]


def test_each_position_sees_what_it_would_have_seen_alone(eager, passes):
    model, seen = ov.load_model(tiny(), reuse_bytes=0), []
    options = {"repetition_penalty": 1.2, "logprobs": 2, "draft": model, **SAMPLINGS["seeded"], **FULL}
    want = model.complete("abc", 40, speculate=False, **options)
    passes.clear()
    assert model.complete("abc", 40, **options) == want
    assert len(passes) < 35

    def processor(ids, logits):
        seen.append(ids.shape[-1])
        return logits

    assert model.complete("abc", 40, logits_processor=processor, **options) == want
    assert seen == list(range(3, 43))


@pytest.mark.cuda
@pytest.mark.parametrize("sampling", ["greedy", "top_p"])
def test_a_draft_on_a_gpu(cuda, eager, passes, sampling):
    """These logits are far enough apart for rounding not to matter."""
    model = ov.load_model(tiny(), device=cuda.device, precision="exact", kv_dtype="float32")
    prompts, options = [some_ids(9), [5]], FULL | SAMPLINGS[sampling]
    want = model.generate(prompts, 12, speculate=False, **options)
    passes.clear()
    assert model.generate(prompts, 12, draft=model, **options) == want
    assert max(map(max, passes[1:])) > 1
    with pytest.raises(ValueError, match="the draft is on cpu, and the model on cuda"):
        model.generate([1], draft=ov.load_model(tiny()))


@pytest.mark.cuda
def test_a_gpu_still_runs_ahead_while_there_is_nothing_to_guess(cuda, tmp_path, monkeypatch):
    model, starts, start = ov.load_model(scripted(tmp_path, CYCLE), device=cuda.device), [], Network.start
    monkeypatch.setattr(Network, "start", lambda *args: starts.append(1) or start(*args))
    assert model.generate([1], 12) == CYCLE[1:13]
    assert len(starts) == 1


def test_guesses_that_miss_soon_stop(tmp_path, monkeypatch, passes):
    monkeypatch.setattr(speculation, "draft_cost", lambda *_: 0.1)
    model = ov.load_model(tiny())
    draft = ov.load_model(scripted(tmp_path, CYCLE))
    model.generate(some_ids(300), 300, temperature=50.0, seed=0, draft=draft, **FULL)
    assert len(passes) > 290
    assert 0 < sum(counts[0] - 1 for counts in passes[1:]) < 25


def test_a_busy_batch_makes_no_guesses(tmp_path, passes):
    model = ov.load_model(scripted(tmp_path, CYCLE))
    model.generate([CYCLE * 2] * 8, 10)
    assert passes[1:] == [[1] * 8] * 9


def test_a_draft_that_costs_more_than_it_saves_is_not_run(monkeypatch):
    model = ov.load_model(tiny())
    monkeypatch.setattr(Network, "logits", None)
    assert len(model.generate([1], 9, draft=model, **FULL)) == 9


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    model, other = ov.load_model(tiny()), altered(tiny(), tmp_path)
    with pytest.raises(ValueError, match=f"vocabulary has 300 tokens, and the model's {VOCAB}"):
        model.generate([1], draft=ov.load_model(tiny(vocab_size=300)))
    with pytest.raises(TypeError, match="draft"):
        model.stream([1], draft=str(other))
    edit_json(other / "tokenizer.json")  # the same tokens, in other bytes
    model.generate([1], 1, draft=ov.load_model(other))
    words = json.loads((other / "tokenizer.json").read_text())["model"]
    words["vocab"]["a"], words["vocab"]["b"] = words["vocab"]["b"], words["vocab"]["a"]
    edit_json(other / "tokenizer.json", model=words)
    with ov.Executor(model).prepare() as executor, pytest.raises(ValueError, match="their tokens differ"):
        executor.run([1], draft=ov.load_model(other))


def test_a_draft_may_run_out_of_context_or_be_detached(eager, tmp_path):
    model = ov.load_model(tiny())
    want = model.generate([1, 2], 40, speculate=False, **FULL)
    short = ov.load_model(altered(tiny(), tmp_path, max_position_embeddings=11))
    assert model.generate([1, 2], 40, draft=short, **FULL) == want
    draft = ov.load_model(tiny())
    stream = model.stream([1, 2], 40, draft=draft, **FULL)
    first = [next(stream) for _ in range(5)]
    ov.Executor(draft).detach()
    assert [*first, *stream] == want
    assert not engine_of(draft)._idle
    with pytest.raises(RuntimeError, match="detached"):
        model.generate([1], draft=draft)


def test_a_draft_gets_its_cache_back_and_is_not_kept_alive(eager):
    model, draft = ov.load_model(tiny()), ov.load_model(tiny())
    stream = model.stream(some_ids(200), 40, draft=draft, **FULL)
    next(stream), next(stream)
    del stream
    (cache,) = engine_of(draft)._idle
    assert cache.pool.free == cache.pool.n_pages
    assert len(cache.pool.kept.spare) == 3
    with ov.Executor(model).prepare() as executor:
        executor.run([1], 9, draft=draft, **FULL)
        assert engine_of(draft)._idle == [cache]
        network = weakref.ref(engine_of(draft).network)
        del draft, cache
        gc.collect()
        assert network() is None


@pytest.mark.model
def test_smollm_copies_code_in_few_passes(passes):
    model = ov.load_model(SMOLLM, reuse_bytes=0)
    code = "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    prompt = f"{code}    return total / len(values)\n\n# The same again\n{code[:27]}"
    want = model.generate(prompt, 24, speculate=False)
    passes.clear()
    assert model.generate(prompt, 24) == want
    assert len(passes) <= 12
