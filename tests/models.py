"""Tiny random checkpoints, written by transformers, and what transformers computes from a checkpoint."""

import json
import shutil
import tempfile
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DATA = Path(__file__).parent / "data"
REFERENCE_TEXT = DATA / "reference.txt"
VOCAB, EOS, CONTEXT = 259, 256, 1024  # a token for each byte, and three special ones
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}<|start|>"

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
}
SIZES = {"gemma3": {}, "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": CONTEXT}}
# Nothing here divides by 2, 3 or 4: 6 query and 3 KV heads, 5 groups of 128, 5 layers.
UNEVEN = {
    "hidden_size": 96,
    "intermediate_size": 640,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "attention_bias": True,
    "mlp_bias": True,
}

_scratch = tempfile.TemporaryDirectory(prefix="octavo-models-")


def tiny(family="llama", **settings):
    """A checkpoint folder that tests share; `altered` gives one to change. `settings` go into its config,
    but for `stored` (a dtype) and `shard` (a file size).
    """
    return _build(family, json.dumps(settings, sort_keys=True))


@cache
def _build(family, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": EOS} | json.loads(settings)
    stored, shard = settings.pop("stored", "float32"), settings.pop("shard", "1GB")
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES.get(family, LLAMA) | settings)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():  # transformers' own zeros and ones would hide mistakes
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data = 0.2 * noise + name.endswith("weight")
        else:
            parameter.data = noise / parameter.shape[0 if ".c_" in name else -1] ** 0.5
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    model.to(getattr(torch, stored)).save_pretrained(folder, max_shard_size=shard)
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|start|>", "<|pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def altered(source, parent, *, without=(), tensors=None, **config):
    """A copy with keys of config.json set or dropped, and with `tensors` applied to its dict of arrays."""
    folder = Path(shutil.copytree(source, tempfile.mkdtemp(dir=parent), dirs_exist_ok=True))
    edit_json(folder / "config.json", without, **config)
    if tensors is not None:
        arrays = load_file(folder / "model.safetensors")
        tensors(arrays)
        save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def scripted(parent, script, **config):
    """A model that answers each token of `script`, which has no repeats, with the next."""

    def rewire(arrays):
        for name, array in arrays.items():
            array[...] = "norm" in name
        for slot, (token, following) in enumerate(pairwise(script)):
            arrays["model.embed_tokens.weight"][token, slot] = 1
            arrays["lm_head.weight"][following, slot] = 1

    return altered(tiny(), parent, tensors=rewire, **config)


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, EOS, count).tolist()


def reference_ids(name, count):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(REFERENCE_TEXT.read_text("utf-8")).input_ids[:count]
    assert len(ids) == count
    return ids


def reference_logits(name, ids):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # the default refuses odd sizes
    model = AutoModelForCausalLM.from_pretrained(name, **options).eval()
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def mean_kl(truth, logits):
    pairs = zip(map(log_softmax, truth), map(log_softmax, logits), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
