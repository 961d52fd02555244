"""Whole-model peers behind one interface, and the checkpoints that they need."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.numpy import save_file

import octavo as ov

CONTEXT = 4096
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def synthetic_llama(folder, width, layers, heads, kv_heads, inner, vocab=128256):
    """Random bfloat16 weights in the shape of a real model, a file for each layer."""
    folder.mkdir(exist_ok=True)
    noise = (np.random.default_rng(0).standard_normal(1_000_003) * 0.02).astype(ml_dtypes.bfloat16)
    kv = width // heads * kv_heads
    layer = {
        **{f"self_attn.{x}_proj": (n, width) for x, n in zip("qkvo", (width, kv, kv, width), strict=True)},
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)},
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
    }
    files = [{"embed_tokens": (vocab, width), "norm": (width,)}]
    files += [{f"layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    index = {}
    for i, shapes in enumerate(files):
        tensors = {
            f"model.{name}.weight": np.resize(noise, s) if len(s) == 2 else np.ones(s, noise.dtype)
            for name, s in shapes.items()
        }
        save_file(tensors, folder / f"{i}.safetensors")
        index |= dict.fromkeys(tensors, f"{i}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)
    return folder


def write_gguf(folder, path):
    """A Llama checkpoint with a tied head as Q8_0, without a tokenizer."""
    c, writer = transformers.AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
    writer.add_vocab_size(c.vocab_size)
    writer.add_tokenizer_model("none")
    for shard in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(shard, "np") as file:
            for name in file.keys():  # noqa: SIM118
                w = file.get_tensor(name)
                if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent channels
                    w = w.reshape(-1, 2, c.head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
                for theirs, ours in GGUF_NAMES.items():
                    name = name.replace(theirs, ours)
                if w.ndim == 1:
                    writer.add_tensor(name, w.astype(np.float32))
                else:
                    kind = gguf.GGMLQuantizationType.Q8_0
                    writer.add_tensor(name, gguf.quantize(w.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Isolated:
    """An engine in a process of its own. llama.cpp is slower beside other engines' thread pools.

    An engine has `logits(ids)`, and `tokens(prompt, most)`, an iterator of greedy tokens.
    """

    def __init__(self, kind, *args, **options):
        self.kind, self._process = kind, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.call(_create, kind, args, options)

    def call(self, function, *args):
        return self._process.submit(function, *args).result()

    def close(self):
        self._process.shutdown()


_held = SimpleNamespace()  # in an engine's process


def _create(kind, args, options):
    torch.set_num_threads(ov.get_num_threads())
    _held.engine = kind(*args, **options)


def logits(ids):
    return _held.engine.logits(ids)


def weight_bytes():
    return _held.engine.model.nbytes


def begin(prompt, most):
    """Start an answer, and take its first token."""
    _held.tokens = _held.engine.tokens(prompt, most)
    next(_held.tokens)


def take(count):
    assert len(list(islice(_held.tokens, count))) == count


class Octavo:
    def __init__(self, folder, **options):
        self.model = ov.load_model(folder, reuse_bytes=0, **options)
        self.logits = self.model.logits

    def tokens(self, prompt, most):
        return self.model.stream(prompt, most, stop_at_eos=False, speculate=False)


@llama_cpp.llama_log_callback
def _quiet(level, text, data):
    pass


class LlamaCpp:
    """Through the C API, which has less overhead than the package's `Llama` class."""

    def __init__(self, path, flash, q8_cache=False):
        llama_cpp.llama_log_set(_quiet, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = ov.get_num_threads()
        options.flash_attn_type = int(flash)
        if q8_cache:  # which needs flash attention
            options.type_k = options.type_v = llama_cpp.GGML_TYPE_Q8_0
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)

    def _decode(self, ids, start, wanted):
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, start + i, 1, 0
            batch.logits[i] = i >= len(ids) - wanted
        assert llama_cpp.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (wanted, self.vocab))

    def logits(self, ids):
        return self._decode(ids, 0, len(ids)).copy()

    def tokens(self, prompt, most):
        ids, start = prompt, 0
        for _ in range(most):
            ids, start = [int(self._decode(ids, start, 1).argmax())], start + len(ids)
            yield ids[0]


class Transformers:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def logits(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].numpy()

    def tokens(self, prompt, most):
        ids, past = torch.tensor([prompt]), None
        for _ in range(most):
            with torch.no_grad():
                output = self.model(ids, past_key_values=past, logits_to_keep=1)
            ids, past = output.logits.argmax(-1), output.past_key_values
            yield int(ids)


class CTranslate2:
    """It generates ahead on a thread of its own, so it is timed in whole calls."""

    def __init__(self, name, folder):
        import ctranslate2

        ctranslate2.converters.TransformersConverter(name).convert(
            str(folder), quantization="int8", force=True
        )
        self.generator = ctranslate2.Generator(
            str(folder), compute_type="int8", intra_threads=ov.get_num_threads()
        )
        self.spell = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens

    def logits(self, ids):
        return np.array(self.generator.forward_batch([ids]))[0]

    def tokens(self, prompt, most):
        (result,) = self.generator.generate_batch(
            [self.spell(prompt)], min_length=most, max_length=most, include_prompt_in_result=False
        )
        return iter(result.sequences_ids[0])
