"""Stop strings, steering, log-probabilities and scores: against transformers, and by every way of asking."""

import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octavo as ov
from octavo.engine import scoring
from octavo.engine.answers import Transcript
from octavo.engine.model import engine_of
from octavo.engine.speculation import Speculator
from tests.compare import assert_within
from tests.models import CONTEXT, EOS, VOCAB, altered, log_softmax, reference_logits, scripted, some_ids, tiny

FULL = {"stop_at_eos": False}
EXACT = {"bits": None, "precision": "exact", "kv_dtype": "float32"}
NEAR = 1e-4  # of a float32 model's log-probabilities
PATIENCE = 60  # seconds, after which a wait counts as a hang


@cache
def exact(device="cpu"):
    return ov.load_model(tiny(), device=device, **EXACT)


def transformers_generate(prompt, count, **options):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, **options}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def saying(tmp_path, text, **options):
    """A model that answers ">" with `text`, whose bytes all differ, and then ends."""
    return ov.load_model(scripted(tmp_path, [*exact().encode(f">{text}"), EOS]), **options)


def favour_by_length(ids, logits):
    logits[0, ids.shape[1] * 7 % VOCAB] += 2.5
    return logits


@pytest.mark.parametrize(
    ("stop", "limit", "pieces", "count", "reason"),
    [
        (None, 20, "a|b|é|c|d", 6, "stop"),
        (None, 6, "a|b|é|c|d", 6, "length"),
        ("éc", 20, "a|b", 5, "stop"),
        ("éc", 5, "a|b", 5, "stop"),
        ("éc", 4, "a|b|é", 4, "length"),
        ("béx", 20, "a|béc|d", 6, "stop"),
        ("dx", 20, "a|b|é|c|d", 6, "stop"),
        (["c", "béc"], 20, "a", 5, "stop"),
        (("abx", "b"), 20, "a", 2, "stop"),
        ("a", 20, "", 1, "stop"),
        (">a", 20, "a|b|é|c|d", 6, "stop"),
        ("a", 0, "", 0, "length"),
    ],
)
def test_an_answer_ends_before_a_stop_string(tmp_path, stop, limit, pieces, count, reason):
    model, text = saying(tmp_path, "abécd"), pieces.replace("|", "")
    assert "|".join(model.stream(">", limit, stop=stop)) == pieces
    assert model.generate(">", limit, stop=stop) == text
    ids = model.encode(">")
    assert (
        list(model.stream(ids, limit, stop=stop))
        == model.generate(ids, limit, stop=stop)
        == model.encode(text)
    )
    want = ov.Completion(text, model.encode("abécd")[:count], reason, 1, 0, None, None)
    assert model.complete([">", ids], limit, stop=stop) == [want, want]


def test_stop_strings_end_where_transformers_ends(backend, tmp_path):
    from transformers import AutoTokenizer

    ascii_only = dict.fromkeys(range(94, VOCAB), -100.0)
    options = {"logit_bias": ascii_only, "repetition_penalty": 2.0}
    model = exact(backend.device)
    text = model.generate("Hi", 6, **options)
    got = model.complete("Hi", 6, stop=["\n", text[2:4]], **options)
    assert (got.text, got.finish_reason) == (text[:2], "stop")
    assert got.ids == transformers_generate(
        model.encode("Hi"),
        6,
        sequence_bias={(token,): bias for token, bias in ascii_only.items()},
        repetition_penalty=2.0,
        stop_strings=[text[2:4]],
        tokenizer=AutoTokenizer.from_pretrained(tiny()),
    )
    plain = saying(tmp_path, "abcd", device=backend.device)  # a GPU has queued a step past the stop
    assert [plain.generate(">", stop="b"), plain.generate(">")] == ["a", "abcd"]


def test_a_stop_string_may_be_a_special_token(tmp_path):
    model = saying(tmp_path, "a<|pad|>b")
    assert (model.generate(">"), model.generate(">", stop="<|pad|>")) == ("ab", "a")


class Spelling:
    """A detokenizer whose tokens are their own text."""

    def add(self, token):
        return token

    def flush(self):
        return ""


@given(
    st.lists(st.text("ab", max_size=3), min_size=1),
    st.lists(st.text("ab", min_size=2, max_size=5), max_size=3),
)
def test_a_stream_holds_back_just_what_may_become_a_stop_string(tokens, stops):
    transcript, whole, released = Transcript(Spelling(), stops), "", []
    for count, token in enumerate(tokens, 1):
        whole += token
        released += transcript.add(token, count == len(tokens))[1]
        starts = [i for i in range(len(whole)) if whole.startswith(tuple(stops), i)]
        assert transcript.stopped == bool(starts)
        if not starts and count < len(tokens):
            starts = [i for i in range(len(whole)) if any(stop.startswith(whole[i:]) for stop in stops)]
        assert transcript.text == whole[: min(starts, default=None)]
        assert transcript.text.startswith("".join(released))
        if transcript.stopped:
            return
    assert released == tokens


@pytest.mark.parametrize(
    ("penalty", "biased", "processed"),
    [(1.8, False, False), (0.5, True, False), (1.0, True, False), (1.4, True, True)],
)
def test_steering_gives_transformers_tokens(backend, penalty, biased, processed):
    import transformers

    count, prompt = 4 if backend.small else 40, some_ids(5 if backend.small else 30)
    plain = transformers_generate(prompt, count)
    prompt = prompt if penalty < 1 or biased else [plain[0], *prompt]
    bias = {plain[0]: -np.inf, prompt[0]: 1.5, 200: 1.0} if biased else {}
    processors = [favour_by_length, transformers.NoRepeatNGramLogitsProcessor(2)] if processed else []
    want = transformers_generate(
        prompt,
        count,
        repetition_penalty=penalty,
        sequence_bias={(token,): value for token, value in bias.items()} or None,
        logits_processor=transformers.LogitsProcessorList(processors),
    )
    options = {"repetition_penalty": penalty, "logit_bias": bias, "logits_processor": processors}
    assert exact(backend.device).generate(prompt, count, **options, **FULL) == want
    assert backend.small or want != transformers_generate(prompt, count)


def test_min_p_reaches_the_sampler(backend):
    model, hot = exact(backend.device), {"temperature": 5.0, "seed": 0, **FULL}
    assert model.generate([1], 3, min_p=1.0, **hot) == model.generate([1], 3) != model.generate([1], 3, **hot)


def test_a_processor_sees_each_position_once_after_bias_and_penalty(backend):
    model, seen, prompt = exact(backend.device), [], [5, 6, 5, 6, 5]

    def repeat(ids, logits):
        seen.append((ids.copy(), logits.copy()))
        return np.where(np.arange(VOCAB) == ids[0, -2], 0.0, -np.inf)

    options = {
        "logit_bias": {9: 3.0},
        "repetition_penalty": 2.0,
        "temperature": 0.3,
        "logits_processor": repeat,
    }
    assert model.generate(prompt, 3, **options) == [6, 5, 6]
    assert [ids.tolist() for ids, _ in seen] == [[[*prompt, 6, 5][:length]] for length in (5, 6, 7)]
    want = reference_logits(tiny(), [*prompt, 6, 5])[4:]
    want[:, 9] += 3
    want[:, 5:7] *= np.where(want[:, 5:7] < 0, 2, 0.5)
    assert_within(np.concatenate([logits for _, logits in seen]), want, NEAR)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.2, "top_p": 0.9, "min_p": 0.1, "seed": 3}])
def test_positions_that_share_a_pass_see_what_they_would_alone(backend, monkeypatch, sampling):
    """The guesses are the true answer, so each pass chooses several tokens, and one stops in its middle."""
    model, count = exact(backend.device), 8 if backend.small else 30
    letters = dict.fromkeys(model.encode("abcdefghijklmnop"), 30.0)
    options = {"repetition_penalty": 1.1, "logit_bias": letters, "logprobs": 2, **sampling}
    whole = model.complete("Hi", count, speculate=False, **options)
    options["stop"] = whole.text[count - 5 : count - 2]
    want = model.complete("Hi", count, speculate=False, **options)
    passes = []

    def guess(self, op, requests):
        passes.append(op)
        return {row: whole.ids[len(request.tokens) : -1][:3] for row, request in requests.items()}

    monkeypatch.setattr(Speculator, "guesses", guess)
    got = model.complete("Hi", count, **options)
    assert (got.text, got.ids, got.finish_reason) == (want.text, want.ids, "stop")
    assert_within(np.array(got.logprobs), np.array(want.logprobs), 0 if backend.exact else NEAR)
    assert list(map(list, got.top_logprobs)) == list(map(list, want.top_logprobs))
    assert 0 < len(passes) < len(got.ids) / 2


def test_log_probabilities_are_the_models_own(backend):
    model, prompts = exact(backend.device), [some_ids(4), [7]]
    options = {"temperature": 2.0, "seed": 1, "logit_bias": {3: 5.0}, **FULL}
    answers = model.complete(prompts, 3, logprobs=4, **options)
    assert [answer.ids for answer in answers] == model.generate(prompts, 3, **options)
    for prompt, answer in zip(prompts, answers, strict=True):
        want = log_softmax(reference_logits(tiny(), prompt + answer.ids))[len(prompt) - 1 : -1]
        assert_within(np.array(answer.logprobs), want[range(3), answer.ids], NEAR)
        assert [list(top) for top in answer.top_logprobs] == np.argsort(-want)[:, :4].tolist()
        assert_within(
            np.array([[*top.values()] for top in answer.top_logprobs]), -np.sort(-want)[:, :4], NEAR
        )
        assert (answer.prompt_tokens, answer.finish_reason) == (len(prompt), "length")


def test_the_end_of_sequence_token_has_no_log_probability_and_text_needs_a_tokenizer(tmp_path):
    folder = scripted(tmp_path, [1, 2, 3, EOS])
    (folder / "tokenizer.json").unlink()
    model = ov.load_model(folder)
    answer = model.complete([1], logprobs=0)
    assert answer == ov.Completion(None, [2, 3], "stop", 1, 0, model.score([([1], [2, 3])])[0], [{}, {}])
    with pytest.raises(ValueError, match="no tokenizer"):
        model.generate([1], stop="x")


def test_scores_are_transformers_log_probabilities(backend, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_ROWS", 2)
    model, long = exact(backend.device), 3 if backend.small else CONTEXT - 4
    messages = [{"role": "user", "content": "Q"}]
    pairs = [
        ("ab", " c"),
        ([4], []),
        (some_ids(5), some_ids(long, 1)),
        (messages, "A<|end|>"),
        ("x", np.array([9])),
    ]
    for (context, continuation), got in zip(pairs, model.score(pairs), strict=True):
        before, after = (
            model.encode(part) if isinstance(part, str) or part is messages else list(part)
            for part in (context, continuation)
        )
        want = log_softmax(reference_logits(tiny(), before + after[:-1]))[len(before) - 1 :]
        assert_within(np.array(got), want[range(len(after)), after], NEAR)
    assert model.score([]) == []


def test_a_continuation_is_tokenized_as_it_follows_its_context(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    folder = altered(tiny(), tmp_path)
    tokenizer.save(str(folder / "tokenizer.json"))
    model = ov.load_model(folder)
    assert model.score([("b", "a"), ("b", " a")]) == model.score([([0, 2], [1]), ([0, 2], [0, 1])])
    assert model.score([("a", "b")]) == model.score([([0, 1], [0, 2])])


def test_logits_that_are_not_finite_give_no_score(tmp_path):
    def spoil(arrays):
        arrays["model.norm.weight"][...] = 3e38

    model = ov.load_model(altered(tiny(), tmp_path, tensors=spoil), **EXACT)
    with pytest.raises(FloatingPointError, match=r"pairs\[0\]"):
        model.score([([1], [2])])
    with pytest.raises(FloatingPointError, match="processors leave a finite maximum"):
        exact().generate([1], logits_processor=lambda ids, logits: logits - np.inf)


MIXED = [
    {},
    {"repetition_penalty": 1.5, "temperature": 0.8, "top_p": 0.9, "min_p": 0.05, "seed": 1},
    {"logit_bias": {40: 3.0}, "stop": "II"},
    {"logits_processor": favour_by_length, "temperature": 1.0, "seed": 2},
]


def test_requests_with_different_options_share_passes_and_get_what_they_get_alone(backend):
    model, count = ov.load_model(tiny(), device=backend.device, **EXACT), 3 if backend.small else 20
    want = [model.generate("abab", count, **options) for options in MIXED]
    arrived = threading.Event()

    def fail(ids, logits):
        arrived.wait(PATIENCE)  # so that the others are in the next pass
        return logits if ids.shape[1] < 2 else {}["fault"]

    with ov.Executor(model, max_batch=5, capacity=32, chunk=16).prepare() as executor:
        failing = executor.submit([1], count, logits_processor=fail)
        futures = [executor.submit("abab", count, **options) for options in MIXED]
        arrived.set()
        assert [future.result(PATIENCE) for future in futures] == want
        assert isinstance(failing.exception(PATIENCE), KeyError)
        assert "".join(executor.stream("abab", count, **MIXED[2])) == want[2]
        if backend.exact:
            answers = [runner.complete("abab", count, logprobs=2, **MIXED[1]) for runner in (model, executor)]
            assert replace(answers[0], cached_tokens=0) == replace(answers[1], cached_tokens=0)


@pytest.mark.parametrize("ending", ["dropped", "closed", "failed"])
def test_an_executors_stream_cancels_its_requests_when_it_ends_early(ending):
    calls, ended = [], threading.Event()

    def pace(ids, logits):
        calls.append(ids.shape[1])
        if ids.shape[1] == 3 and ending == "failed" and ids[0, 0] == 1:
            raise KeyError
        if ids.shape[1] > 3:
            ended.wait(PATIENCE)
        return logits

    with ov.Executor(ov.load_model(tiny())).prepare() as executor:
        stream = executor.stream([[1], [2]], 500, logits_processor=pace, **FULL)
        next(stream)
        if ending == "failed":
            with pytest.raises(KeyError) as caught:  # its traceback keeps the stream's frame
                list(stream)
            assert caught.traceback
        elif ending == "closed":
            stream.close()
        else:
            del stream
        ended.set()
    assert max(calls) <= 5


@pytest.mark.cuda
def test_logits_leave_a_gpu_only_for_a_processor(cuda, monkeypatch):
    model, sizes = exact(cuda.device), []
    gpu = engine_of(model).device
    for name in ("download", "start_download"):
        fetch = getattr(gpu, name)
        monkeypatch.setattr(gpu, name, lambda array, fetch=fetch: sizes.append(array.size) or fetch(array))
    model.complete([1], 2, logprobs=3, logit_bias={4: 1.0}, stop="stop", **MIXED[1], **FULL)
    model.score([([1], [2, 3])])
    assert 0 < max(sizes) <= 10
    model.generate([1], 1, logits_processor=favour_by_length)
    assert max(sizes) == VOCAB


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"stop": ""}, ValueError, "cannot be empty"),
        ({"stop": ["a", 5]}, TypeError, "stop must be a string or a list"),
        ({"stop": b"a"}, TypeError, "stop must be"),
        ({"min_p": 1.5}, ValueError, "min_p must be at most 1"),
        ({"min_p": np.nan}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be above 0"),
        ({"repetition_penalty": "1"}, TypeError, "repetition_penalty"),
        ({"logit_bias": [1.0]}, TypeError, "logit_bias must map"),
        ({"logit_bias": {VOCAB: 1}}, ValueError, "a token of logit_bias"),
        ({"logit_bias": {"5": 1}}, TypeError, "a token of logit_bias"),
        ({"logit_bias": {5: np.inf}}, ValueError, r"logit_bias\[5\]"),
        ({"logit_bias": dict.fromkeys(range(VOCAB), -np.inf)}, ValueError, "bans every token"),
        ({"logits_processor": [print, 3]}, TypeError, "logits_processor must be a function"),
        ({"logprobs": 65}, ValueError, "logprobs must be from 0 to 64"),
        ({"stops": "a"}, TypeError, "unknown option 'stops'"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(monkeypatch, options, error, cause):
    monkeypatch.setattr(engine_of(exact()).network, "start", None)
    with pytest.raises(error, match=cause):
        exact().complete([1], **options)


@pytest.mark.parametrize(
    ("pairs", "error", "cause"),
    [
        ("text", TypeError, "pairs must be a list"),
        (("ab", "cd"), TypeError, r"pairs\[0\] must be \(context, continuation\)"),
        ([("a", "b"), ("", "b")], ValueError, r"the context of pairs\[1\] is empty"),
        ([("a", [VOCAB])], ValueError, r"the continuation of pairs\[0\]"),
        ([("a", "\ud800")], ValueError, "not valid Unicode"),
        ([("ab", "c" * CONTEXT)], ValueError, "exceed the model's context"),
    ],
)
def test_bad_pairs_are_refused_before_anything_runs(monkeypatch, pairs, error, cause):
    monkeypatch.setattr(engine_of(exact()).network, "start", None)
    with pytest.raises(error, match=cause):
        exact().score(pairs)


@pytest.mark.parametrize("result", [None, np.zeros(3), 1.0])
def test_a_processor_must_return_logits(result):
    with pytest.raises(ValueError, match=r"must return logits of shape \(1, 259\)"):
        exact().generate([1], logits_processor=lambda ids, logits: result)
