"""How much the rounding of each matrix changes a model's predictions.

A matrix gets its floats back, and the texts run from its layer to the head. The KL between that and the
quantized model is, to second order, the matrix's own share of the KL from the float model.

Doing so for every matrix would take a time that grows with the square of the depth. Neighbouring layers are
much alike, so their matrices of one kind are measured together, and share the result equally.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from octavo.engine.assembly import Weights
from octavo.engine.layerwise import Streams, embedded, layer_function, logits_of, names_by_layer
from octavo.engine.progress import with_progress
from octavo.engine.samples import Texts
from octavo.models.architecture import Architecture
from octavo.models.tensors import layer_of

PRECISION = "fast"  # 8-bit activations would be rounded afresh, which changes more than most matrices do
MIDDLE_BANDS = 6  # of neighbouring layers. The first layer and the last are unlike the rest, and stand alone


def measure_harm(
    a: Architecture,
    weights: Weights,
    stacks: Mapping[str, list[str]],
    read_floats: Callable[[list[str]], Weights],
    texts: Texts,
    progress: bool,
) -> dict[str, float]:
    """The mean KL on `texts` that each of `stacks`, which are lists of names, is to blame for."""
    names = names_by_layer(weights)

    def layer_with(index: int, changed: Weights) -> Callable[[Streams], Streams]:
        own = {name: changed.get(name, weights[name]) for name in names[index]}
        return layer_function(a, own, index, PRECISION)

    layers = [layer_with(index, {}) for index in range(a.n_layers)]
    entering = [embedded(a, weights, texts)]
    for layer in layers:
        entering.append(layer(entering[-1]))
    divergence = _divergence_from(logits_of(a, weights, entering[-1], PRECISION))

    harm: dict[str, float] = {}
    for band in with_progress(_bands(stacks, a.n_layers), "measuring", progress, "runs"):
        restored = {index: stacks[stack] for stack in band if (index := layer_of(stack)) is not None}
        outer = weights if restored else weights | read_floats(band)
        start = 0 if "embed" in band else min(restored, default=a.n_layers)
        streams = embedded(a, outer, texts) if "embed" in band else entering[start]
        for index in range(start, a.n_layers):
            layer = layer_with(index, read_floats(restored[index])) if index in restored else layers[index]
            streams = layer(streams)
        harm |= dict.fromkeys(band, divergence(logits_of(a, outer, streams, PRECISION)) / len(band))
    return harm


def _bands(stacks: Iterable[str], n_layers: int) -> list[list[str]]:
    """Those that are measured together."""
    bands: dict[object, list[str]] = {}
    for stack in stacks:
        index = layer_of(stack)
        if index is None or index in (0, n_layers - 1):
            bands[stack] = [stack]
        else:
            kind = stack.removeprefix(f"layers.{index}.")
            bands.setdefault((kind, (index - 1) * MIDDLE_BANDS // (n_layers - 2)), []).append(stack)
    return list(bands.values())


def _divergence_from(base: np.ndarray) -> Callable[[np.ndarray], float]:
    """The mean KL of nearby logits, as half the variance of their change. Float32 would lose the real one."""
    chances = np.exp(base - base.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)

    def divergence(logits: np.ndarray) -> float:
        total = 0.0
        for chance, before, after in zip(chances, base, logits, strict=True):
            change = after - before
            change -= chance @ change
            total += float(chance @ np.square(change)) / 2
        return total / len(base)

    return divergence
