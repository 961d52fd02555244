"""Llama checkpoints as GGUF files, laid out as llama.cpp's converter does and quantized by llama.cpp."""

import json
import math
import sys
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

CACHE = Path.home() / ".cache" / "octavo-bench"


def gguf_file(name, recipe="BF16", threads=0):
    """The path of a SmolLM2 of the hub under one of llama.cpp's recipes, such as "Q4_K_M". Made once."""
    path = CACHE / f"{name.rpartition('/')[2]}-{recipe}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if recipe == "BF16":
            write_gguf(Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])), partial)
        else:
            quantize(gguf_file(name), partial, recipe, threads)
        partial.replace(path)
    return path


def quantize(source, path, recipe, threads=0):
    """With llama.cpp's own quantizer, on all cores by default."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    options.nthread = threads
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) == 0
    return path


def write_gguf(folder, path, type_name="BF16"):
    """A Llama checkpoint as BF16 or Q8_0, one tensor at a time. Its tokenizer, if any, must be SmolLM's."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type_name}"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = []
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "np") as file:
            tensors += [(shard, name, file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118
    kinds = {1: gguf.GGMLQuantizationType.F32, 2: gguf.GGMLQuantizationType[type_name]}  # by the axes
    for _, name, shape in tensors:
        kind = kinds[len(shape)]
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(names.get_name(name, (".weight",)), shape, np.dtype(np.float32), nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shard, name, _ in tensors:
        with safe_open(shard, "np") as file:
            w = file.get_tensor(name)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent channels
            w = w.reshape(-1, 2, head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        writer.write_tensor_data(gguf.quantize(w.astype(np.float32), kinds[w.ndim]))
    writer.close()
    return path


def _add_tokenizer(writer, folder):
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_space_prefix(False)


if __name__ == "__main__":
    print(gguf_file(*sys.argv[1:]))
