"""Logits, caches, generation and sampling."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import octavo as ov
from octavo.engine.loading import build_model
from octavo.engine.model import engine_of
from octavo.engine.network import Segment
from tests.compare import assert_same, assert_same_bits
from tests.models import CONTEXT, EOS, VOCAB, altered, scripted, some_ids, tiny
from tests.test_sampling import allowed

NEAR = 0.03  # on CUDA, where activations pass through 16 bits; the logits are about 1


@pytest.fixture(scope="module")
def model():
    return ov.load_model(tiny())


def in_pieces(model, ids, sizes, cache, row=0):
    return np.concatenate([model.logits(p, cache=cache, row=row) for p in np.split(ids, np.cumsum(sizes))])


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prefill_chunks_and_decode_agree(backend, family, kv_dtype):
    model, ids = ov.load_model(tiny(family), kv_dtype=kv_dtype, device=backend.device), some_ids(20)
    got = in_pieces(model, ids, [1, 16, 1, 1], model.new_cache(32, page_size=3))
    assert_same(backend, got, model.logits(ids), NEAR)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"bits": 4, "kv_dtype": "int8"}),
        ("mistral", {"sliding_window": 100}, {"bits": None, "kv_dtype": "bfloat16"}),
        ("qwen3", {}, {"precision": "exact", "kv_dtype": "float32"}),
        ("gpt2", {}, {}),
    ],
)
def test_a_sequence_has_the_same_bits_however_it_is_run(threads, family, settings, options):
    model, ids = ov.load_model(tiny(family, **settings), **options), some_ids(700)
    threads(1)
    want = model.logits(ids)
    for count, sizes, layout in [
        (4, [], {"capacity": 700}),
        (2, [1] * 699, {"capacity": CONTEXT}),
        (3, [255, 2, 17, 300], {"capacity": 701, "batch": 3}),
        (1, [37, 1, 1, 500], {"page_size": 1}),
        (2, [37, 1, 1, 500], {"page_size": 3, "batch": 2}),
        (4, [600] + [1] * 20, {"page_size": 16}),
    ]:
        threads(count)
        got = in_pieces(model, ids, sizes, model.new_cache(**layout), layout.get("batch", 1) - 1)
        assert_same_bits(got, want)


def test_a_batch_gives_each_row_its_own_bits(model):
    prompts = [some_ids(length, length) for length in (700, 1, 5, 33, 2, 260, 16, 17, 90)]
    network, cache = engine_of(model).network, model.new_cache(batch=9, page_size=16)
    prefill = network.logits("test", cache, [Segment(r, ids, len(ids)) for r, ids in enumerate(prompts)])
    decode = network.logits("test", cache, [Segment(row, [7], 1) for row in range(9)])
    alone = [model.logits([*ids, 7]) for ids in prompts]
    assert_same_bits(prefill, np.concatenate([logits[:-1] for logits in alone]))
    assert_same_bits(decode, np.stack([logits[-1] for logits in alone]))


@pytest.mark.parametrize("page_size", [None, 4])
def test_truncate_and_fork(backend, page_size):
    model, ids = ov.load_model(tiny(), device=backend.device), some_ids(12)
    want, cache = model.logits(ids)[6:], model.new_cache(16, batch=2, page_size=page_size)
    model.logits(ids[:6] + some_ids(9, seed=1), cache=cache)
    cache.truncate([6, 0])
    cache.fork(0, 1)
    for row in (1, 0):
        assert_same(backend, model.logits(ids[6:], cache=cache, row=row), want, NEAR)
    assert cache.lengths.tolist() == [12, 12]


def test_a_refused_call_leaves_the_cache_alone(model):
    cache = model.new_cache(8)
    model.logits([1] * 7, cache=cache)
    for ids, cause in [([1, 2], "overflow"), ([VOCAB], "ids"), ([-1], "ids"), ([1.0], "ids"), ([[1]], "ids")]:
        with pytest.raises((ValueError, TypeError), match=cause):
            model.logits(ids, cache=cache)
    assert_same_bits(model.logits([2], cache=cache), model.logits([1] * 7 + [2])[-1:])
    with pytest.raises(ValueError, match="context"):
        model.logits([0] * (CONTEXT + 1))
    with pytest.raises(ValueError, match="n_kv_heads"):
        model.logits([0], cache=ov.load_model(tiny(num_key_value_heads=1)).new_cache(8))
    assert model.logits([]).shape == (0, VOCAB)


def test_greedy_generation_follows_the_logits(backend):
    model, prompt = ov.load_model(tiny(), device=backend.device), some_ids(5)
    new = model.generate(prompt, 4, stop_at_eos=False)
    logits = model.logits(prompt + new[:-1])[4:]
    assert_same(backend, logits[range(4), new], logits.max(axis=1), NEAR)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 3}])
def test_each_prompt_of_a_list_is_answered_as_if_alone(model, options):
    prompts = [some_ids(1 + i * i % 41, i) for i in range(70)] + ["text", np.array([1, 2]), some_ids(600)]
    alone = [model.generate(prompt, 6, **options) for prompt in prompts]
    assert model.generate(prompts, 6, **options) == alone
    streamed = [[] for _ in prompts]
    for index, piece in model.stream(prompts, 6, **options):
        streamed[index].append(piece)
    streamed[70] = "".join(streamed[70])
    assert streamed == alone


def test_threads_share_a_model(model):
    prompts = [some_ids(9, seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda p: model.generate(p, 8), prompts)) == model.generate(prompts, 8)


def test_generation_stops_at_eos_or_the_limit(tmp_path):
    model = ov.load_model(scripted(tmp_path, [1, 2, 3, EOS, 4, 5]))
    assert model.generate([1]) == [2, 3]
    assert model.generate([1], 4, stop_at_eos=False) == [2, 3, EOS, 4]
    assert [model.generate([1], limit) for limit in (0, 1)] == [[], [2]]
    assert ov.load_model(scripted(tmp_path, [1, 2, 3, 4], eos_token_id=[9, 3])).generate([1]) == [2]
    assert len(model.generate([1] * CONTEXT, 1)) == 1


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "prompt"),
        (b"bytes", {}, "prompt"),
        ("\udc80", {}, "Unicode"),
        ([VOCAB], {}, "prompt"),
        ([1], {"chat": True}, "chat"),
        ([1, 2], {"max_new_tokens": CONTEXT}, "context"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"seed": -1}, "seed"),
    ],
)
def test_bad_requests_are_refused_before_streaming(model, prompt, options, cause):
    with pytest.raises((ValueError, TypeError), match=f"stream: .*{cause}"):
        model.stream(prompt, **options)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_overflow_raise_rather_than_choose_a_token(tmp_path, temperature):
    folder = altered(tiny(), tmp_path, tensors=lambda arrays: arrays["model.norm.weight"].fill(3e38))
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        ov.load_model(folder).generate([1, 2], temperature=temperature)


def test_a_seed_decides_the_sample(model):
    def sample(seed):
        return model.generate([1], 20, temperature=1.0, seed=seed, stop_at_eos=False)

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)
    for options in ({"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}):
        assert model.generate([1], 20, **{"temperature": 2.0, **options}) == model.generate([1], 20)


def test_sampled_generation_follows_the_logits_and_the_seed(backend):
    model, prompt = ov.load_model(tiny(), device=backend.device), some_ids(5)
    new = model.generate(prompt, 4, temperature=0.9, top_k=40, top_p=0.9, seed=3, stop_at_eos=False)
    logits, uniforms = model.logits(prompt + new[:-1])[4:], np.random.default_rng(3).random(4)
    for token, row, uniform in zip(new, logits, uniforms, strict=True):
        assert token in allowed(row, 0.9, 40, 0.9, 0, uniform, slack=1e-6 if backend.exact else NEAR)


def test_a_model_built_from_arrays_matches_its_checkpoint(backend):
    floats = ov.Executor(ov.load_model(tiny(), bits=None)).weights_to_host()
    config = json.loads((tiny() / "config.json").read_text())
    built = build_model(config, lambda name, shape: backend.put(floats[name]), device=backend.device, bits=4)
    loaded = ov.load_model(tiny(), device=backend.device, bits=4)
    assert_same_bits(built.logits([1, 2, 3]), loaded.logits([1, 2, 3]))
    with pytest.raises(ValueError, match="only token ids"):
        built.generate("text")
