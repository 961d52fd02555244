"""Checkpoints mean what they mean to transformers, or are refused by name."""

import json

import numpy as np
import pytest

import octavo as ov
from tests.compare import assert_same_bits, assert_within
from tests.models import altered, edit_json, mean_kl, reference_logits, some_ids, tiny

IDS = some_ids(40)
SHORT = {"rope_theta": 500.0, "original_max_position_embeddings": 256, "factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
CONFIGS = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-gelu": ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1, "num_key_value_heads": 1}),
    "llama-sharded-bfloat16": ("llama", {"shard": "10KB", "stored": "bfloat16"}),
    "llama-float16": ("llama", {"stored": "float16"}),
    "rope-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
    ),
    "rope-llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SHORT,
            }
        },
    ),
    "rope-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SHORT}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"sliding_window": 7}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3-window-biased": ("qwen3", {"attention_bias": True, **QWEN_WINDOW}),
    "gpt2": ("gpt2", {}),
    "gpt2-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "shard": "20KB"}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False}),
}


def float_logits(folder, device="cpu"):
    return ov.load_model(folder, bits=None, kv_dtype="float32", device=device).logits(IDS)


@pytest.mark.parametrize("case", CONFIGS)
def test_float_weights_match_transformers(backend, case):
    family, settings = CONFIGS[case]
    folder = tiny(family, **settings)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard" in settings)
    assert_within(float_logits(folder, backend.device), reference_logits(folder, IDS), 1e-3)


@pytest.mark.parametrize(("bits", "group_size"), [(8, 64), (8, None), (4, 32)])
def test_quantized_weights_match_transformers_on_the_same_weights(backend, tmp_path, bits, group_size):
    options = {"bits": bits, "group_size": group_size, "precision": "exact", "kv_dtype": "float32"}
    model = ov.load_model(tiny(), device=backend.device, **options)

    def rounded(arrays):
        for name, w in arrays.items():
            if w.ndim == 2:
                arrays[name] = ov.dequantize(ov.quantize(w, bits if "layers" in name else 8, group_size))

    want = reference_logits(altered(tiny(), tmp_path, tensors=rounded), IDS)
    assert_within(model.logits(IDS), want, 1e-3)
    assert mean_kl(reference_logits(tiny(), IDS), want) > 1e-6


def test_theta_is_read_from_either_place(tmp_path):
    old = altered(tiny(), tmp_path, without=["rope_parameters"], rope_theta=500000)
    new = altered(tiny(), tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    assert_same_bits(float_logits(old), float_logits(new))
    assert_within(float_logits(old), reference_logits(new, IDS), 1e-3)
    assert np.abs(float_logits(old) - float_logits(tiny())).max() > 0.01


def test_scaling_is_read_in_its_older_spelling(tmp_path):
    new = tiny("llama", **CONFIGS["rope-linear"][1])
    scaling = {"type": "linear", "factor": 3}
    old = altered(new, tmp_path, without=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    assert_same_bits(float_logits(old), float_logits(new))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "linear", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 1024}, "head_dim"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"hidden_size": 2**29}, "embed_tokens"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"num_hidden_layers": 1}, r"layers\.1"),
        ({"num_hidden_layers": 3}, r"layers\.2"),
        ({"attention_bias": True}, r"q_proj\.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises((ValueError, TypeError), match=named):
        ov.load_model(altered(tiny(), tmp_path, **changes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    config = altered(tiny(), tmp_path, hidden_size=32.0, eos_token_id=2.0) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding, newline="\r\n")
    assert_same_bits(float_logits(config.parent), float_logits(tiny()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not valid JSON"), ("[]", "JSON object"), ('{"vocab_size": 1, "vocab_size": 2}', "given twice")],
)
def test_a_broken_config_is_named(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{cause}"):
        ov.load_model(tmp_path)


def test_a_tied_matrix_is_held_once_however_it_is_stored(tmp_path):
    embed = "model.embed_tokens.weight"
    tied = tiny(tie_word_embeddings=True)

    def with_head(make):
        return altered(tied, tmp_path, tensors=lambda arrays: arrays.update({"lm_head.weight": make(arrays)}))

    for folder in (
        with_head(lambda arrays: arrays[embed].copy()),
        with_head(lambda arrays: arrays.pop(embed)),
    ):
        assert_same_bits(float_logits(folder), float_logits(tied))
        assert ov.load_model(folder, bits=None).nbytes == ov.load_model(tied, bits=None).nbytes
    differing = with_head(lambda arrays: -arrays[embed])
    assert_within(float_logits(differing), reference_logits(differing, IDS), 1e-3)
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        ov.load_model(altered(tied, tmp_path, tie_word_embeddings=False))


@pytest.mark.parametrize(("dtype", "values"), [("bfloat16", [1.5, 131072]), ("float16", [65504, 2.0**-24])])
def test_16_bit_floats_are_read_exactly(tmp_path, dtype, values):
    def plant(arrays):
        arrays.update({name: array.astype(dtype) for name, array in arrays.items()})
        arrays["model.norm.weight"][:2] = arrays["lm_head.weight"][5, :2] = values

    weights = ov.Executor(
        ov.load_model(altered(tiny(), tmp_path, tensors=plant), bits=None)
    ).weights_to_host()
    assert weights["norm"][:2].tolist() == weights["head"][5, :2].astype(np.float64).tolist() == values


@pytest.mark.parametrize("bits", [8, None])
@pytest.mark.parametrize(("stored", "ours"), [("lm_head.weight", "head"), ("model.norm.weight", "norm")])
def test_a_weight_that_is_not_a_number_is_named(tmp_path, bits, stored, ours):
    folder = altered(tiny(), tmp_path, tensors=lambda arrays: np.put(arrays[stored], 3, np.nan))
    with pytest.raises(ValueError, match=f"{ours}: weights must be finite"):
        ov.load_model(folder, bits=bits)


def test_stray_and_integer_tensors_are_refused_but_old_buffers_pass(tmp_path):
    def with_tensor(name, array):
        return altered(tiny(), tmp_path, tensors=lambda arrays: arrays.update({name: array}))

    buffer = with_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(8, np.float32))
    assert_same_bits(float_logits(buffer), float_logits(tiny()))
    with pytest.raises(ValueError, match="lora_A"):
        ov.load_model(with_tensor("model.layers.0.lora_A", np.ones(8, np.float32)))
    with pytest.raises(ValueError, match="unsupported dtype I8"):
        ov.load_model(with_tensor("model.norm.weight", np.ones(32, np.int8)))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere is not a folder"):
        ov.load_model(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        ov.load_model(tmp_path)
    folder = altered(tiny(shard="10KB"), tmp_path)
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name}: truncated"):
        ov.load_model(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        ov.load_model(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"w": "../other.safetensors"})
    with pytest.raises(ValueError, match="outside its folder"):
        ov.load_model(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {"group_size": 48},
        {"precision": "high"},
        {"kv_dtype": "int4"},
        {"device": "gpu"},
        {"keep_int8": ["lm_head"]},
        {"keep_int8": "head"},
        {"tensor_parallel": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"load_model: .*{next(iter(options))}"):
        ov.load_model(tiny(), **options)
