"""PyTorch and transformers models on Octavo's layers, beside the same models in floats and under torchao."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from bench.conftest import OURS, assert_close
from octavo.torch import quantize_linears
from octavo.transformers import OctavoCache, OctavoConfig

TEXT = (Path(__file__).parent.parent / "tests/data/reference.txt").read_text()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def under_torchao(model):
    with torch.inference_mode(False):
        model = copy.deepcopy(model)
        quantize_(model, Int8WeightOnlyConfig())
    return model


def peers(load, torchao_dtypes=DTYPES):
    """`load(dtype)` in each dtype, and under torchao."""
    with torch.inference_mode(False):
        floats = {name: load(dtype) for name, dtype in DTYPES.items()}
    return floats | {f"torchao | {name}": under_torchao(floats[name]) for name in torchao_dtypes}


def bench_one_row(race):
    calls = 2000
    with torch.inference_mode(False):
        layer = torch.nn.Sequential(torch.nn.Linear(576, 576, bias=False))
    models = {OURS: quantize_linears(copy.deepcopy(layer), 8, 64)} | peers(
        lambda dtype: copy.deepcopy(layer).to(dtype)
    )
    x = torch.randn(1, 576)

    def repeat(linear, row):
        for _ in range(calls):
            linear(row)

    contenders = {}
    for name, (linear,) in models.items():
        row = x.bfloat16() if "bfloat16" in name else x
        assert_close(linear(row), layer(x), 0.02)
        contenders[name] = (partial(repeat, linear, row), calls / 1000)
    race("pytorch", "One row through 576 x 576, thousands of calls/s", contenders)


@pytest.mark.parametrize(("size", "bits", "tokens", "rounds"), [("135M", 8, 32, 5), ("1.7B", 4, 8, 3)])
def bench_generate(race, size, bits, tokens, rounds):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    ids = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    load = partial(AutoModelForCausalLM.from_pretrained, name)
    ours = load(dtype=torch.float32, quantization_config=OctavoConfig(bits), attn_implementation="octavo")
    models = {OURS: ours} | peers(lambda dtype: load(dtype=dtype), ["bfloat16"])

    def generate(model, tokens):
        cache = {"cache": OctavoCache()} if model is ours else {}
        return model.generate(ids, max_new_tokens=tokens, eos_token_id=None, do_sample=False, **cache)

    want = models["float32"](ids).logits[0, -1].argmax()
    for model in models.values():
        assert model(ids).logits[0, -1].argmax() == want
    # torchao widens every weight in every pass, so a few tokens give its rate, and more would take minutes.
    counts = {name: tokens // 4 if name.startswith("torchao") else tokens for name in models}
    contenders = {name: (partial(generate, models[name], count), count) for name, count in counts.items()}
    race("pytorch", f"`generate`, SmolLM2-{size} at {bits} bits, tokens/s", contenders, rounds)


def bench_sentences(race):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    words = TEXT.split()
    sentences = [" ".join(words[start : start + 128]) for start in range(0, 32 * 8, 8)]
    batch = tokenizer(sentences, max_length=128, truncation=True, return_tensors="pt")
    assert batch.input_ids.shape == (32, 128)
    load = partial(AutoModel.from_pretrained, MINILM)
    config = OctavoConfig(precision="int8", rotate=True)
    models = {
        OURS: load(quantization_config=OctavoConfig(), attn_implementation="octavo"),
        f"{OURS}, bfloat16 and int8 products": load(
            quantization_config=config, dtype=torch.bfloat16, attn_implementation="octavo"
        ),
    } | peers(lambda dtype: load(dtype=dtype))

    def embed(model):
        return model(**batch).last_hidden_state.float().mean(1)

    want = embed(models["float32"])
    for model in models.values():
        assert torch.cosine_similarity(embed(model), want).min() >= 0.999
    contenders = {name: (partial(embed, model), 32) for name, model in models.items()}
    race("pytorch", "MiniLM, 32 sentences of 128 tokens, sentences/s", contenders, 5)
