"""The tensors of a model under our names, and where a transformers checkpoint keeps each."""

from typing import NamedTuple

from octavo.models.config import Architecture

# What an axis counts, which decides whether and where tensor parallelism may cut it.
WHOLE, QUERY_HEADS, KV_HEADS, INNER, VOCAB = "whole", "query heads", "kv heads", "inner", "vocab"


class Axis(NamedTuple):
    size: int
    counts: str = WHOLE


class Part(NamedTuple):
    """A run of a tensor's rows, found from row `start` of the checkpoint's tensor `stored`."""

    stored: str
    rows: Axis
    start: int = 0


class Tensor(NamedTuple):
    parts: tuple[Part, ...]  # joined end to end
    cols: Axis | None = None  # None for a vector
    transposed: bool = False  # stored as (k, n)

    @property
    def shape(self) -> tuple[int, ...]:
        n = sum(part.rows.size for part in self.parts)
        return (n,) if self.cols is None else (n, self.cols.size)


def kind_of(name: str) -> str:
    """ "qkv" for "layers.3.qkv"."""
    return name.rpartition(".")[2]


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def model_tensors(a: Architecture, own_head: bool) -> dict[str, Tensor]:
    gpt2 = a.family == "gpt2"
    width, vocab, inner = Axis(a.width), Axis(a.vocab, VOCAB), Axis(a.inner, INNER)
    q, kv = Axis(a.n_heads * a.head_dim, QUERY_HEADS), Axis(a.n_kv_heads * a.head_dim, KV_HEADS)
    tensors: dict[str, Tensor] = {}

    def add(name: str, prefix: str, parts: list[Part], cols: Axis | None = None, bias: bool = False) -> None:
        def stored(suffix: str) -> tuple[Part, ...]:
            return tuple(part._replace(stored=f"{prefix}{part.stored}.{suffix}") for part in parts)

        tensors[name] = Tensor(stored("weight"), cols, transposed=gpt2 and bool(prefix) and cols is not None)
        if bias or kind_of(name) in a.biased:
            tensors[f"{name}_bias"] = Tensor(stored("bias"))

    add("embed", "", [Part("wte" if gpt2 else "embed_tokens", vocab)], width)
    if gpt2:
        add("positions", "", [Part("wpe", Axis(a.context))], width)
    for layer in range(a.n_layers):
        ours = f"layers.{layer}."
        if gpt2:
            theirs = f"h.{layer}."
            norms = {"attn_norm": Part("ln_1", width), "ffn_norm": Part("ln_2", width)}
            qkv = [Part("attn.c_attn", axis, i * a.width) for i, axis in enumerate((q, kv, kv))]
            out, up, down = "attn.c_proj", [Part("mlp.c_fc", inner)], "mlp.c_proj"
        else:
            theirs = ours
            norms = {
                "attn_norm": Part("input_layernorm", width),
                "ffn_norm": Part("post_attention_layernorm", width),
            }
            if a.family == "qwen3":
                norms |= {name: Part(f"self_attn.{name}", Axis(a.head_dim)) for name in ("q_norm", "k_norm")}
            qkv = [Part("self_attn.q_proj", q), Part("self_attn.k_proj", kv), Part("self_attn.v_proj", kv)]
            out, up, down = (
                "self_attn.o_proj",
                [Part("mlp.gate_proj", inner), Part("mlp.up_proj", inner)],
                "mlp.down_proj",
            )
        for name, part in norms.items():
            add(ours + name, theirs, [part], bias=gpt2)
        add(ours + "qkv", theirs, qkv, width)
        add(ours + "out", theirs, [Part(out, width)], q)
        add(ours + "up", theirs, up, width)
        add(ours + "down", theirs, [Part(down, width)], inner)
    add("norm", "", [Part("ln_f" if gpt2 else "norm", width)], bias=gpt2)
    if own_head:
        add("head", "", [Part("lm_head", vocab)], width)
    return tensors
