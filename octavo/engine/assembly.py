"""From an architecture and its named weights to the layers and norms that a pass runs."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from octavo.attention.args import Scoring
from octavo.core.device import Device
from octavo.core.records import Array
from octavo.engine.partition import Partition
from octavo.models.architecture import Architecture
from octavo.models.tensors import layer_of
from octavo.quant.grouped import Experts
from octavo.quant.stored import Weight
from octavo.transformer.blocks import Blocks, Share
from octavo.transformer.layer import Layer
from octavo.transformer.mixture import Mixture
from octavo.transformer.norms import NORM_KINDS, Norm

Weights: TypeAlias = dict[str, Weight | Array]  # by name: matrices, and float32 vectors


def blocks_of(
    partition: Partition,
    weights: Mapping[str, Weight | Array],
    home: Device,
    precision: str,
    *,
    layers: Sequence[int] | None = None,
    share: Share | None = None,
) -> Blocks:
    """The partition's layers, or those named by `layers`. Only their own weights are needed."""
    a = partition.architecture
    indices = partition.layers if layers is None else layers
    held: dict[int, Weights] = {index: {} for index in indices}
    for name, weight in weights.items():
        index = layer_of(name)
        if index is not None and index in held:
            held[index][name.removeprefix(f"layers.{index}.")] = weight
    specs = [a.layers[index] for index in indices]
    rotaries = {rope: rope.rotary() for rope in {spec.rope for spec in specs} if rope}  # layers share tables
    return Blocks(
        [_layer(a, index, held[index], home) for index in indices],
        [Scoring(spec.scale, spec.softcap or 0.0, window=spec.window or 0) for spec in specs],
        *partition.heads,
        head_dim=a.head_dim,
        norm=Norm(NORM_KINDS[a.norm], a.eps),
        pre_norm=True,
        residual_scale=1.0,
        activation=a.activation,
        ropes=[rotaries[spec.rope] if spec.rope else None for spec in specs],
        precision=precision,
        share=share,
    )


def final_norm(a: Architecture, weights: Mapping[str, Weight | Array], home: Device) -> Norm:
    """The norm before the head."""
    return Norm(NORM_KINDS[a.norm], a.eps, _norm_weight(a, weights["norm"], home), weights.get("norm_bias"))


def embedding_scale(a: Architecture, home: Device) -> Norm | None:
    """What multiplies the embedded tokens, as a norm that only applies its weight."""
    if a.embed_scale == 1:
        return None
    return Norm(weight=_uploaded(home, np.full(a.width, a.embed_scale, np.float32)))


def _layer(a: Architecture, index: int, weights: Weights, home: Device) -> Layer:
    """From the layer's weights, by their names within it."""
    layer: Layer = {
        name: _norm_weight(a, weight, home) if name.endswith("_norm") else weight
        for name, weight in weights.items()
    }
    routing = a.layers[index].routing
    if routing is not None:
        up, down = (
            Experts([layer.pop(f"experts.{expert}.{kind}") for expert in range(routing.experts)])
            for kind in ("up", "down")
        )
        layer["experts"] = Mixture(layer.pop("router"), up, down, routing.top, routing.renormalise)
    return layer


def _norm_weight(a: Architecture, stored: Array, home: Device) -> Array:
    if not a.norm_offset:
        return stored
    with home.current():
        return _uploaded(home, home.download(stored) + np.float32(a.norm_offset))


def _uploaded(home: Device, vector: np.ndarray) -> Array:
    """Complete on return, as weights are, so that any stream may read it."""
    with home.current():
        array = home.upload(vector)
        home.synchronize()
    return array
