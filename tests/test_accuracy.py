"""Pretrained models against transformers in float32."""

import pytest

import octavo as ov
from tests.models import GPT2, SMOLLM, mean_kl, reference_ids, reference_logits

pytestmark = pytest.mark.model


@pytest.mark.parametrize(("name", "most"), [(SMOLLM, 2e-3), (GPT2, 1.2e-2)])
def test_mean_kl_at_the_defaults(name, most):
    ids = reference_ids(name, 512)
    kl = mean_kl(reference_logits(name, ids), ov.load_model(name).logits(ids))
    print(f"{name}: mean KL {kl:.3e}")
    assert kl <= most


def test_an_int8_cache_adds_little_kl():
    ids = reference_ids(SMOLLM, 2048)
    truth = reference_logits(SMOLLM, ids)
    models = (ov.load_model(SMOLLM, bits=8, kv_dtype=dtype) for dtype in ("float16", "int8"))
    half, int8 = (mean_kl(truth, model.logits(ids)) for model in models)
    print(f"mean KL {half:.3e} with a float16 cache, {int8:.3e} with int8")
    assert half != int8
    assert int8 - half <= 3e-4


def test_chat_matches_transformers_and_answers():
    from transformers import AutoTokenizer

    model, question = ov.load_model(SMOLLM), "What is the capital of France? Réponds 🙂"
    want = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=True
    )
    assert model.encode(question, chat=True) == want["input_ids"]
    assert "Paris" in model.generate("What is the capital of France?", 16, chat=True)
