"""A config that transformers loads gives its logits, or is refused with the cause."""

import json

import pytest

import octavo as ov
from octavo.models.config import architecture_of
from tests.compare import assert_within
from tests.models import altered, reference_logits, some_ids, tiny
from tests.ranks import EXACT

IDS = some_ids(24)
ORIGINAL = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 16}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
DIVISORS = [1.0, 1.0, 1.5, 2.0, 4.0, 8.0, 8.0, 8.0]
MIXED = ["full_attention", "sliding_attention"]

VARIANTS = [
    ("llama", {"architectures": ["LLaMAForCausalLM"], "auto_map": {"AutoModel": "custom.Model"}}),
    ("llama", {"sliding_window": 4096, "layer_types": ["full_attention"] * 2, "rope_interleaved": True}),
    ("llama", {"sliding_window": 8, "use_sliding_window": False}),
    ("llama", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0, "partial_rotary_factor": 0.5}),
    ("llama", {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 700.0}}),
    ("llama", {"rope_scaling": YARN | {"finetuned": True, "beta_fast": 0, "mscale": 0, "mscale_all_dim": 2}}),
    ("llama", {"rope_scaling": YARN | {"factor": None, "truncate": False}}),
    ("llama", {"rope_scaling": YARN, ORIGINAL: 200}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0, ORIGINAL: 32}}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("llama", {"rope_scaling": {"rope_type": "default", "factor": 2.0, "mrope_section": [2, 3, 3]}}),
    ("llama", {"rope_scaling": LLAMA3 | {"type": "linear", "beta_fast": 2}}),
    ("llama", {"rope_scaling": {"type": "longrope", "short_factor": DIVISORS, "long_factor": DIVISORS}}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.878}, "mlp_bias": True}),
    ("qwen2", {"attention_bias": True, "dual_chunk_attention_config": {"chunk_size": 8}, "use_mrope": True}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "layer_types": MIXED[::-1]}),
    ("mistral", {"sliding_window": 4, "layer_types": MIXED}),
    ("mistral", {"sliding_window": 4, "layer_types": ["full_attention"] * 2}),
    ("mistral", {"sliding_window": 4, "use_sliding_window": False, "attention_bias": True}),
    ("gpt2", {"activation_function": "gelu_fast", "num_attention_heads": 4, "rope_scaling": None}),
]


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_a_variant_gives_transformers_logits(tmp_path, family, changes):
    folder = altered(tiny(family), tmp_path, without=["rope_parameters"], **changes)
    assert_within(ov.load_model(folder, bits=None, **EXACT).logits(IDS), reference_logits(folder, IDS), 2e-4)


def test_gemma3_reads_its_older_spelling():
    from transformers import AutoConfig

    older = {
        "rope_theta": 900.0,
        "rope_local_base_freq": 40.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
    }
    newer = AutoConfig.for_model("gemma3_text", **older).to_dict()
    newer = {key: value for key, value in newer.items() if key not in older}
    assert architecture_of("test", {"model_type": "gemma3_text", **older}) == architecture_of("test", newer)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_theta": 5.0}, "rope_scaling": YARN},
            "rope_theta = 5.0 would be",
        ),
        ("llama", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor must have 64"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mistral", {"layer_types": MIXED}, "layer_types .* each of 32 layers"),
        ("qwen2", {"num_hidden_layers": 2, "layer_types": MIXED}, "no sliding_window is in use"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("phi3", {"partial_rotary_factor": 0.01}, "dim must be"),
        ("gemma2", {"attn_logit_softcapping": 0}, "attn_logit_softcapping must be above 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": {"head_dim": 1000}}, "text_config: head_dim"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok must be from 1 to 8"),
        ("qwen3_moe", {"num_experts": 10**6}, "num_experts"),
    ],
)
def test_a_config_is_refused_with_its_cause(family, settings, cause):
    with pytest.raises(ValueError, match=f"^test: .*{cause}"):
        architecture_of("test", {"model_type": family, **settings})


def test_an_architecture_describes_its_first_layer():
    scaling = {"rope_type": "linear", "factor": 2.0}
    a = architecture_of("test", {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": scaling})
    assert (a.inner, a.theta, a.scaling, a.rotary().dim) == (11008, 500.0, scaling, 128)
    gpt2 = architecture_of("test", {"model_type": "gpt2"})
    assert (gpt2.inner, gpt2.theta, gpt2.scaling, gpt2.rotary()) == (3072, None, None, None)


def test_a_released_folder_keeps_biases_that_its_family_now_ignores(tmp_path):
    """The first release saved such a Mistral just as it saves this Llama."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(tiny("llama"), attention_bias=True, mlp_bias=True)
    source = transformers.LlamaForCausalLM(config)
    for name, parameter in source.named_parameters():
        if name.endswith("bias"):
            parameter.data.fill_(0.1)
    source.save_pretrained(tmp_path / "source")
    model = ov.load_model(tmp_path / "source", bits=8)
    ov.Executor(model).save(tmp_path / "saved")
    path = tmp_path / "saved" / "config.json"
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | mistral))
    assert_within(ov.load_model(tmp_path / "saved").logits(IDS), model.logits(IDS), 0)
