"""GGUF files of the tiny checkpoints, written by the `gguf` package as llama.cpp's converter would."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
# Where a block keeps its float16 scales.
HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}
HALVES |= {"Q4_K": (0, 2), "Q5_K": (0, 2)}


def random_blocks(rng, name, shape):
    """Any bytes, but for finite scales of such a size that rows have about the length 1."""
    block, size = gguf.GGML_QUANT_SIZES[Type[name]]
    data = rng.integers(0, 256, (shape[0], shape[1] // block, size), np.uint8)
    halves = rng.uniform(-1, 1, (*data.shape[:2], 2))

    def scaled(factor):
        for index, offset in enumerate(HALVES.get(name, (0,))):
            data[..., offset : offset + 2] = (halves[..., [index]] * factor).astype(np.float16).view(np.uint8)
        return data.reshape(shape[0], -1)

    if name == "MXFP4":
        data[..., 0] = rng.integers(120, 123, data.shape[:2])
    return scaled(1 / gguf.dequantize(scaled(1), Type[name]).std() / shape[1] ** 0.5)


def write(path, architecture, keys, tensors, **options):
    """`tensors` maps names to their data and type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.format(architecture), value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path, types=None, keys=None, edit=None, **options):
    """Write `folder` to `path`, and return the values of what was written, by transformers' names.

    `types` gives a type for the matrices whose GGUF names match a pattern. Those that are quantized get
    random blocks. `keys` are set or with None dropped; {} is the architecture. `edit` changes the tensors.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    own = {f"{{}}.{key}": config[name] for key, names in KEYS.items() for name in names if name in config}
    rope = config.get("rope_parameters", {})
    own["{}.rope.freq_base"] = rope.get("full_attention", rope).get("rope_theta")
    (arch,) = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, own["{}.block_count"])
    rng = np.random.default_rng(0)
    tensors = {}
    values = {}
    for theirs, w in sorted(load_file(folder / "model.safetensors").items()):
        name = names.get_name(re.sub(r"experts\.\d+\.", "experts.", _spelled(theirs)), (".weight", ".bias"))
        is_turned = ".c_" in theirs and w.ndim == 2
        w = w.T if is_turned else w + 1 if "gemma" in architecture and "norm" in theirs else w
        kind = next((k for p, k in (types or {}).items() if w.ndim == 2 and re.search(p, name)), "F32")
        data = gguf.quantize(w, Type[kind]) if "F" in kind[:2] else random_blocks(rng, kind, w.shape)
        if kind != "F32":
            values[theirs] = gguf.dequantize(data, Type[kind])
        if architecture in ("llama", "smollm3") and re.search("attn_[qk]", name):
            data = (
                data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        if "_exps" in name:
            data = np.concatenate([tensors[name][0], data[None]]) if name in tensors else data[None]
        tensors[name] = (np.ascontiguousarray(data), Type[kind])
    if edit is not None:
        edit(tensors)
    write(path, architecture, own | tokenizer_keys(folder) | (keys or {}), tensors, **options)
    return values


def _spelled(name):
    """The converter's own name for Mixtral's experts."""
    return re.sub(r"model\.(layers\.\d+)\.block_sparse_moe\.experts", r"\1.feed_forward.experts", name)


def tokenizer_keys(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    letters = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    specials = [token["content"] for token in tokenizer["added_tokens"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": letters + specials,
        "tokenizer.ggml.token_type": [1] * len(letters) + [3] * len(specials),
        "tokenizer.ggml.eos_token_id": len(letters),
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())[
            "chat_template"
        ],
    }
