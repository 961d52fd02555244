"""Each family against transformers, on tiny random models with odd sizes."""

import copy
import json
import pickle
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import octavo as ov
from octavo.cli import main
from octavo.engine.assembly import blocks_of
from octavo.engine.costs import Workload, product_cost
from octavo.engine.loading import build_model
from octavo.engine.model import engine_of
from octavo.engine.plan import make_plan
from octavo.models import families
from octavo.models.config import architecture_of, model_types
from octavo.transformer.stack import stack_over
from tests import ranks
from tests.compare import assert_same_bits, assert_within
from tests.models import VOCAB, altered, reference_logits, some_ids, tiny
from tests.ranks import EXACT, succeed

IDS = some_ids(14)
ODD = {
    "hidden_size": 42,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "pad_token_id": None,
    "sliding_window": 5,
}
GEMMA = ODD | {"query_pre_attn_scalar": 11}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
    },
    "final_logit_softcapping": 3.0,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
PHI3 = ODD | {
    "hidden_size": 96,
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
        "long_factor": [1.5, 2.0, 4.0, 9.0, 20.0, 40.0],
    },
}
QWEN3_MOE = ODD | {"moe_intermediate_size": 37, "num_experts": 7, "num_experts_per_tok": 3}
CASES = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", GEMMA3 | {"attention_bias": True}),
    "gemma3": (
        "gemma3",
        {"text_config": GEMMA3 | {"vocab_size": VOCAB}, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "ministral": ("ministral", ODD | {"layer_types": GEMMA3["layer_types"]}),
    "phi3": ("phi3", PHI3),
    "smollm3": ("smollm3", ODD | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "mixtral": ("mixtral", ODD | {"num_local_experts": 5}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"use_sliding_window": True, "mlp_only_layers": [1]}),
    "qwen3_moe-renormalised": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True, "decoder_sparse_step": 3}),
}
NEW_PARTS = ["gemma2", "gemma3_text", "mixtral", "qwen3_moe"]


def folder_of(case):
    family, settings = CASES[case]
    return tiny(family, **settings)


@cache
def truth(case):
    return reference_logits(folder_of(case), IDS)


def prefill_then_decode(model, ids=IDS):
    """The prompt is longer than a window, and so every decode step has lost a key."""
    held = model.new_cache(16, page_size=4)
    return np.concatenate([model.logits(part, cache=held) for part in np.split(ids, range(11, len(ids)))])


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_decode_match_transformers(backend, case):
    model = ov.load_model(folder_of(case), bits=None, device=backend.device, **EXACT)
    assert_within(prefill_then_decode(model), truth(case), 2e-4)


@pytest.mark.parametrize("case", NEW_PARTS)
def test_quantized_weights_match_transformers_on_the_same_weights(backend, tmp_path, case):
    def rounded(arrays):
        for name, w in arrays.items():
            if w.ndim == 2 and not name.endswith(".gate.weight"):  # a router stays float
                arrays[name] = ov.dequantize(ov.quantize(w, 8, 64))

    want = reference_logits(altered(folder_of(case), tmp_path, tensors=rounded), IDS)
    model = ov.load_model(folder_of(case), bits=8, group_size=64, device=backend.device, **EXACT)
    assert_within(model.logits(IDS), want, 2e-4)
    assert np.abs(want - truth(case)).max() > 2e-3


def test_rotated_experts_mean_their_dequantized_weights():
    model = ov.load_model(folder_of("mixtral"), **EXACT)
    weights = engine_of(model).network.weights
    assert weights["layers.0.experts.0.down"].format.rotated
    floats = ov.Executor(ov.load_model(folder_of("mixtral"), bits=None)).weights_to_host()
    floats |= {name: ov.dequantize(w) for name, w in weights.items() if isinstance(w, ov.QuantizedWeight)}
    config = json.loads((folder_of("mixtral") / "config.json").read_text())
    dense = build_model(config, lambda name, shape: floats[name], bits=None, **EXACT)
    assert_within(model.logits(IDS), dense.logits(IDS), 2e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["gemma2", "mixtral"])
def test_16_bit_activations_stay_near_the_cpu(cuda, case):
    want = ov.load_model(folder_of(case), bits=8, **EXACT).logits(IDS)
    model = ov.load_model(folder_of(case), bits=8, device=cuda.device)
    assert_within(prefill_then_decode(model), want, 0.03)


@pytest.mark.parametrize("case", NEW_PARTS)
def test_a_token_has_the_same_bits_whatever_its_batch(threads, case):
    model = ov.load_model(folder_of(case))
    prompts = [some_ids(length, length) for length in (40, 1, 7, 19)]
    threads(1)
    want = model.logits(IDS)
    alone = [model.complete(prompt, 8, logprobs=0, speculate=False).logprobs for prompt in prompts]
    threads(2)
    assert_same_bits(prefill_then_decode(model), want)
    assert [answer.logprobs for answer in model.complete(prompts, 8, logprobs=0)] == alone


@pytest.mark.parametrize("case", NEW_PARTS)
def test_a_model_is_saved_copied_and_planned_whole(tmp_path, case):
    model = ov.load_model(folder_of(case), bits=4, group_size=32)
    want = model.logits(IDS)
    assert (
        make_plan("plan", str(folder_of(case)), bits=4, group_size=32).ranks[0].weight_bytes == model.nbytes
    )
    assert main(["quantize", str(folder_of(case)), str(tmp_path / "a"), "--bits=4", "--group-size=32"]) == 0
    with ov.Executor(model, capacity=16).prepare() as executor:
        executor.save(tmp_path / "b")
    for other in (ov.load_model(tmp_path / "a"), ov.load_model(tmp_path / "b"), copy.deepcopy(model)):
        assert_same_bits(other.logits(IDS), want)


@pytest.mark.process
@pytest.mark.guarded
def test_two_ranks_match_transformers_and_one_rank(tmp_path):
    """With groups of 64, the second rank has no share of Qwen3-MoE's experts."""
    cases = [(folder_of(case), {"bits": None}, truth(case)) for case in CASES]
    for case in NEW_PARTS:
        saved = tmp_path / case
        assert main(["quantize", str(folder_of(case)), str(saved), "--bits=8", "--group-size=64"]) == 0
        cases.append((saved, {}, ov.load_model(saved, **EXACT).logits(IDS)))
    (tmp_path / "cases").write_bytes(pickle.dumps((IDS, cases)))
    succeed(2, ranks.match_logits, tmp_path / "cases")


def test_longrope_takes_its_long_factors_when_loaded_for_a_long_context():
    ids = some_ids(20)
    short = ov.load_model(folder_of("phi3"), bits=None, **EXACT)
    with pytest.raises(ValueError, match="context of 16"):
        short.logits(ids)
    long = ov.load_model(folder_of("phi3"), bits=None, context_length=100, **EXACT)
    assert_within(long.logits(ids), reference_logits(folder_of("phi3"), ids), 2e-4)
    assert_same_bits(copy.deepcopy(long).logits(ids), long.logits(ids))
    with pytest.raises(ValueError, match="context_length must be from 1 to 1024"):
        ov.load_model(folder_of("phi3"), context_length=1025)


@pytest.mark.parametrize("model_type", model_types())
def test_absent_keys_have_transformers_defaults(model_type):
    from transformers import AutoConfig

    spelled_out = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    assert architecture_of("test", {"model_type": model_type}) == architecture_of("test", spelled_out)


def test_the_manuals_new_family_matches_transformers(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/adding-a-family.md").read_text()
    (module,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "glm4.py").write_text(module)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    folder = tiny("glm4", **ODD | {"sliding_window": None})
    try:
        model = ov.load_model(folder, bits=None, **EXACT)
        test_absent_keys_have_transformers_defaults("glm4")
    finally:
        sys.modules.pop(f"{families.__name__}.glm4", None)
    assert_within(prefill_then_decode(model), reference_logits(folder, IDS), 2e-4)


def test_only_the_chosen_experts_count_as_read():
    network = engine_of(ov.load_model(folder_of("mixtral"), bits=None)).network
    total = sum(weight.nbytes for name, weight in network.weights.items() if name != "embed")
    experts = sum(weight.nbytes for name, weight in network.weights.items() if ".experts." in name)
    assert network.streamed_bytes == round(total - experts * 3 / 5)
    costs = Workload(network)
    assert costs.products(1, True) == pytest.approx(1)
    assert costs.products(4, False) > product_cost("cpu", 4, False) + 0.3


def test_a_layers_experts_share_one_reduction():
    plan = make_plan("plan", str(folder_of("mixtral")), tensor_parallel=2)
    assert [rank.reductions for rank in plan.ranks] == [1 + 2 * 3] * 2


def test_a_watch_sees_the_input_of_each_product_of_one_layer(rng):
    network = engine_of(ov.load_model(folder_of("mixtral"), bits=None)).network
    blocks = blocks_of(network.partition, network.weights, network.home, "exact", layers=[1])
    x = rng.standard_normal((1, 6, 42), np.float32)
    seen = {}

    def watch(index, name, rows, chosen):
        seen[name] = (rows.copy(), None if chosen is None else chosen.copy())

    watched = stack_over(network.home, replace(blocks, watch=watch))(x)
    assert_same_bits(watched, stack_over(network.home, blocks)(x))
    assert list(seen) == ["qkv", "out", "router", "experts.up", "experts.down"]
    assert_same_bits(seen["qkv"][0], ov.rms_norm(x[0], network.weights["layers.1.attn_norm"]))
    router = load_file(folder_of("mixtral") / "model.safetensors")[
        "model.layers.1.block_sparse_moe.gate.weight"
    ]
    assert seen["experts.up"][1].tolist() == np.argsort(-seen["router"][0] @ router.T)[:, :2].tolist()
    assert seen["experts.down"][0].shape == (6, 2, 75)
