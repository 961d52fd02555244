"""Speculation and prefix reuse, beside the same model without them. The text is from Python's library."""

import ast
import calendar
import colorsys
import fnmatch
import inspect
import statistics
import textwrap
import time
from itertools import islice
from pydoc_data.topics import topics

import pytest

import octavo as ov
from bench.conftest import OURS

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WITHOUT = "without"
TURN = 8  # tokens of each prompt that a contender takes before the other's turn
HISTORY = 2000

EDITS = [
    (textwrap.dedent, "Rename the variable `indents` to `found`"),
    (colorsys.rgb_to_hsv, "Rename the variable `maxc` to `largest`"),
    (statistics.median, "Make it return None for empty data, instead of raising"),
    (fnmatch.filter, "Make it return a tuple instead of a list"),
    (calendar.monthrange, "Make it raise ValueError instead of IllegalMonthError"),
]
PROSE = [
    "Explain how tides work, in two paragraphs.",
    "Why did the Roman Empire fall? Answer in two paragraphs.",
    "Describe how vaccines train the immune system.",
    "What causes inflation, and how do central banks respond to it?",
    "Write a short story about a lighthouse keeper.",
    "Give advice to someone who is learning to cook.",
    "Why do leaves change colour in autumn?",
    "Describe a walk through a market in the early morning.",
]
DOCUMENTS = ["types", "specialnames", "compound", "formatstrings", "string-methods"]


def edit_prompt(function, change):
    tree = ast.parse(inspect.getsource(function))
    if ast.get_docstring(tree.body[0]):
        del tree.body[0].body[0]
    return f"```python\n{ast.unparse(tree)}\n```\n{change}. Give the whole function, and nothing else."


@pytest.fixture(scope="module")
def small():
    return ov.load_model(SMALL, reuse_bytes=0)


@pytest.fixture(scope="module")
def large():
    return ov.load_model(LARGE, reuse_bytes=0)


def decode_rates(model, prompts, count, **options):
    """Tokens a second after the first, with speculation and without. The two answers must be the same."""
    ids = [model.encode(prompt, chat=True) for prompt in prompts]
    streams = {name: model.stream(ids, count, speculate=name == OURS, **options) for name in (OURS, WITHOUT)}
    pieces = {name: [] for name in streams}
    for name, stream in streams.items():
        while len({index for index, _ in pieces[name]}) < len(prompts):
            pieces[name].append(next(stream))
    untimed = len(pieces[OURS])
    seconds = dict.fromkeys(streams, 0.0)
    while streams:
        for name, stream in list(streams.items()):
            start = time.perf_counter()
            taken = list(islice(stream, TURN * len(prompts)))
            seconds[name] += time.perf_counter() - start
            pieces[name] += taken
            if not taken:
                del streams[name]
    ours, without = (sorted(found, key=lambda piece: piece[0]) for found in pieces.values())
    assert ours == without
    return {name: (len(ours) - untimed) / spent for name, spent in seconds.items()}


def race_prompts(record, row, model, batches, count, **options):
    """A round for each batch of prompts."""
    decode_rates(model, batches[0][:1] * len(batches[0]), 4, **options)  # which loads the kernels
    rounds = iter(batches)
    record("speculation", row, lambda: decode_rates(model, next(rounds), count, **options), len(batches))


def bench_rewriting_a_function(record, large):
    prompts = [[edit_prompt(*edit)] for edit in EDITS]
    race_prompts(record, "SmolLM2-1.7B, rewriting a function with a small change", large, prompts, 200)


def bench_prose_with_a_draft(record, large, small):
    row = "SmolLM2-1.7B, prose, with SmolLM2-135M as the draft"
    race_prompts(record, row, large, [[prompt] for prompt in PROSE[:5]], 128, draft=small)


def bench_prose_where_guesses_miss(record, large):
    race_prompts(record, "SmolLM2-1.7B, prose, no draft", large, [[prompt] for prompt in PROSE[:3]], 96)


@pytest.mark.parametrize("batch", [1, 8])
def bench_sampled_prose_where_guesses_miss(record, small, batch):
    batches = [(PROSE * 2)[start : start + batch] for start in range(len(PROSE) if batch == 1 else 3)]
    row = f"SmolLM2-135M, sampled prose, a batch of {batch}"
    race_prompts(record, row, small, batches, 128, temperature=1.0, seed=0, stop_at_eos=False)


def bench_the_next_turn(record, small):
    models = {OURS: ov.load_model(SMALL), WITHOUT: small}
    documents = iter(DOCUMENTS)

    def first_tokens():
        words = small.encode(" ".join(topics[next(documents)].split()))
        text = small.decode(words[: HISTORY - 64])
        messages = [{"role": "user", "content": f"Summarise this:\n{text}"}]
        answer = models[OURS].generate(messages, 32)
        messages += [
            {"role": "assistant", "content": answer},
            {"role": "user", "content": "Thank you. Which part of that matters most to a beginner, and why?"},
        ]
        rates, found = {}, {}
        for name, model in models.items():
            start = time.perf_counter()
            found[name] = model.complete(messages, 1)
            rates[name] = 1 / (time.perf_counter() - start)
        assert found[OURS].ids == found[WITHOUT].ids
        assert found[OURS].prompt_tokens > HISTORY
        return rates

    record("reuse", "SmolLM2-135M, after 2,000 tokens of history", first_tokens, len(DOCUMENTS))
