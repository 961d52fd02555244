"""The tensors of a model under our names, and where a transformers checkpoint keeps each."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octavo.models.architecture import Architecture, LayerSpec
from octavo.quant.args import ACTIVATIONS, SWIGLU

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

    @property
    def whole(self) -> tuple[list[range], range | None]:
        """All the rows of each part, and all the columns."""
        return [range(part.rows.size) for part in self.parts], self.cols and range(self.cols.size)


def kind_of(name: str) -> str:
    """ "qkv" for "layers.3.qkv"."""
    return name.rpartition(".")[2]


def layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def stack_of(name: str) -> str:
    """ "layers.3.experts.up" for "layers.3.experts.17.up". Any other tensor stands alone."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def share_read(a: Architecture, name: str) -> float:
    """How likely a token is to need this tensor: 1, but for an expert's."""
    index = layer_of(name)
    routing = None if index is None or stack_of(name) == name else a.layers[index].routing
    return 1.0 if routing is None else routing.top / routing.experts


def model_tensors(a: Architecture, own_head: bool) -> dict[str, Tensor]:
    names = a.names
    width = Axis(a.width)
    vocab = Axis(a.vocab, VOCAB)
    entries = [_Entry("embed", [names.embed], [vocab], width)]
    if names.positions:
        entries.append(_Entry("positions", [names.positions], [Axis(a.context)], width))
    for index, layer in enumerate(a.layers):
        entries += [
            entry._replace(
                name=f"layers.{index}.{entry.name}",
                stored=[names.layer.format(index) + stored for stored in entry.stored],
                transposed=names.transposed and entry.cols is not None,
            )
            for entry in _layer_entries(a, layer)
        ]
    entries.append(_Entry("norm", [names.norm], [width]))
    if own_head:
        entries.append(_Entry("head", [names.head], [vocab], width))

    tensors = {}
    for entry in entries:
        tensors[entry.name] = Tensor(entry.parts("weight"), entry.cols, entry.transposed)
        is_layer_norm = entry.cols is None and a.norm == "layer"
        if is_layer_norm or kind_of(entry.name) in a.biased:
            tensors[f"{entry.name}_bias"] = Tensor(entry.parts("bias"))
    return tensors


class _Entry(NamedTuple):
    """A weight and perhaps its bias. They are stored under a name for each run of rows, or one for all."""

    name: str
    stored: Sequence[str]
    rows: Sequence[Axis]
    cols: Axis | None = None
    transposed: bool = False

    def parts(self, suffix: str) -> tuple[Part, ...]:
        if len(self.stored) > 1:
            pairs = zip(self.stored, self.rows, strict=True)
            return tuple(Part(f"{stored}.{suffix}", rows) for stored, rows in pairs)
        return tuple(
            Part(f"{self.stored[0]}.{suffix}", rows, sum(earlier.size for earlier in self.rows[:index]))
            for index, rows in enumerate(self.rows)
        )


def _layer_entries(a: Architecture, layer: LayerSpec) -> Iterator[_Entry]:
    names = a.names
    width = Axis(a.width)
    q = Axis(a.n_heads * a.head_dim, QUERY_HEADS)
    kv = Axis(a.n_kv_heads * a.head_dim, KV_HEADS)
    inner = Axis(layer.inner, INNER)
    up_rows = [inner, inner] if ACTIVATIONS.index(a.activation) >= SWIGLU else [inner]
    norms = dict.fromkeys(("attn_norm", "attn_post_norm", "ffn_norm", "ffn_post_norm"), width)
    norms |= dict.fromkeys(("q_norm", "k_norm"), Axis(a.head_dim))
    for name, axis in norms.items():
        if stored := getattr(names, name):
            yield _Entry(name, [stored], [axis])
    yield _Entry("qkv", names.qkv, [q, kv, kv], width)
    yield _Entry("out", [names.out], [width], q)
    if layer.routing is None:
        yield _Entry("up", names.up, up_rows, width)
        yield _Entry("down", [names.down], [width], inner)
        return
    yield _Entry("router", [names.router], [Axis(layer.routing.experts)], width)
    for expert in range(layer.routing.experts):
        yield _Entry(
            f"experts.{expert}.up", [name.format(expert) for name in names.expert_up], up_rows, width
        )
        yield _Entry(f"experts.{expert}.down", [names.expert_down.format(expert)], [width], inner)
