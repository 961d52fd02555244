"""What the options of sampling cost, beside greedy decoding."""

from functools import partial

import pytest

import octavo as ov
from bench.conftest import OURS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ("`top_p=0.95`", {"temperature": 0.8, "top_p": 0.95}),
        (
            "`top_p=0.95`, `top_k=40`, `min_p=0.05`",
            {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05},
        ),
        ("`repetition_penalty=1.1`", {"repetition_penalty": 1.1}),
        ("`logprobs=5`", {"logprobs": 5}),
    ],
    ids=["top_p", "filters", "penalty", "logprobs"],
)
def bench_sampling(race, row, options):
    model = ov.load_model(SMOL)
    prompt = model.encode("Once upon a time")

    def decode(**options):
        assert (
            len(model.complete(prompt, 48, seed=0, stop_at_eos=False, speculate=False, **options).ids) == 48
        )

    race("sampling", row, {OURS: (partial(decode, **options), 48), "greedy": (decode, 48)}, 21)
