"""Running texts through a model one layer at a time, on the CPU, with only that layer's weights at hand."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from octavo.core.cpu.device import CPU
from octavo.core.device import Workspace
from octavo.engine.assembly import Weights, blocks_of, final_norm
from octavo.engine.partition import whole_partition
from octavo.engine.samples import Texts
from octavo.models.architecture import Architecture
from octavo.models.tensors import layer_of
from octavo.quant.linear import linear_steps
from octavo.quant.stored import Weight, decode_steps
from octavo.transformer.stack import stack_over

Streams: TypeAlias = list[np.ndarray]  # for each text, its (tokens, width) residual stream
Watcher: TypeAlias = Callable[[int, str, np.ndarray, np.ndarray | None], None]  # as `Blocks.watch`


def names_by_layer(names: Iterable[str]) -> dict[int | None, list[str]]:
    """Those outside the layers come under None."""
    found: dict[int | None, list[str]] = {}
    for name in names:
        found.setdefault(layer_of(name), []).append(name)
    return found


def embedded(a: Architecture, weights: Weights, texts: Texts) -> Streams:
    """What enters the first layer."""
    streams = []
    for text in texts:
        hidden = _rows(weights["embed"], np.array(text, np.int32)) * np.float32(a.embed_scale)
        if "positions" in weights:
            hidden += _rows(weights["positions"], np.arange(len(text), dtype=np.int32))
        streams.append(hidden)
    return streams


def layer_function(
    a: Architecture, weights: Weights, index: int, precision: str, watch: Watcher | None = None
) -> Callable[[Streams], Streams]:
    """A function from what enters layer `index` to what leaves it."""
    blocks = blocks_of(whole_partition(a), weights, CPU, precision, layers=[index])
    stack = stack_over(CPU, replace(blocks, watch=watch))
    return lambda streams: [stack(hidden[None])[0] for hidden in streams]


def head_inputs(a: Architecture, weights: Weights, streams: Streams) -> np.ndarray:
    """The final norm of every token."""
    hidden = np.concatenate(streams)
    CPU.run(final_norm(a, weights, CPU).steps(CPU, hidden, hidden))
    return hidden


def logits_of(a: Architecture, weights: Weights, streams: Streams, precision: str) -> np.ndarray:
    """(tokens, vocab), from what leaves the last layer."""
    x = head_inputs(a, weights, streams)
    head = weights["head" if "head" in weights else "embed"]
    logits = np.empty((len(x), a.vocab), np.float32)
    CPU.run(linear_steps(Workspace(CPU), x, head, logits, precision=precision))
    return a.logit_softcap * np.tanh(logits / a.logit_softcap) if a.logit_softcap else logits


def _rows(table: Weight, ids: np.ndarray) -> np.ndarray:
    rows = np.empty((len(ids), table.shape[1]), np.float32)
    CPU.run(decode_steps(table, rows, ids))
    return rows
