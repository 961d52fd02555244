"""Which layers of a model can be quantized without changing what it does, and which of them are tied."""

import sys
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import torch
from torch import nn

from octavo.core import checks
from octavo.torch.lazy import Lazy


class Tie(NamedTuple):
    """The layers that have one weight, by all their names. Most weights have just one."""

    layers: dict[str, nn.Module]

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def has_embedding(self) -> bool:
        return any(type(layer) is nn.Embedding for layer in self.layers.values())

    @property
    def is_replaceable(self) -> bool:
        layers = self.layers.values()
        return all(map(is_replaceable, layers)) and len(set(map(is_conv1d, layers))) == 1

    def matrix(self, weight: torch.Tensor | None = None) -> torch.Tensor:
        """The layers' weight, or another in its place, as (outputs, inputs)."""
        layer = self.layers[self.name]
        weight = (layer.weight if weight is None else weight).detach()
        return weight.T if is_conv1d(layer) else weight


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is (inputs, outputs)."""
    return type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_replaceable(layer: nn.Module) -> bool:
    """Whether `layer` is known to do nothing but multiply by its weight, or look up its rows.

    Under weight norm, spectral norm or pruning, the weight is computed from other parameters, and may be
    stale. A parametrization makes a subclass, and offloading replaces `forward`.
    """
    if type(layer) is nn.Embedding:
        expected = {"weight"} if layer.max_norm is None else None
    else:
        expected = {"weight", "bias"} if type(layer) is nn.Linear or is_conv1d(layer) else None
    return (
        layer._parameters.keys() == expected
        and (type(layer.weight) is nn.Parameter or isinstance(layer.weight, Lazy))
        and layer.weight.layout == torch.strided
        and not (layer._buffers or layer._modules or "forward" in vars(layer))
    )


def ties_of(module: nn.Module, identity: Callable[[str, nn.Parameter], Hashable] | None = None) -> list[Tie]:
    """The owners of each of a module's parameters that some layer has as its `weight`.

    `identity` tells tied parameters by their names, where they are not yet one object.
    """
    owners: dict[Hashable, dict[str, nn.Module]] = {}
    weights = set()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        key = id(parameter) if identity is None else identity(name, parameter)
        path, _, attribute = name.rpartition(".")
        owners.setdefault(key, {})[path] = module.get_submodule(path)
        if attribute == "weight":
            weights.add(key)
    return [Tie(layers) for key, layers in owners.items() if key in weights]


def checked_embeddings(op: str, embeddings: object) -> bool | str:
    return (
        checks.one_of(op, "embeddings", embeddings, ("tied",))
        if isinstance(embeddings, str)
        else checks.flag(op, "embeddings", embeddings)
    )


def checked_skip(op: str, skip: object) -> list[str]:
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"{op}: skip must be a list of names; got {skip!r}")
    return list(skip)


def chosen_ties(
    op: str, module: nn.Module, ties: list[Tie], skip: list[str], embeddings: bool | str
) -> list[Tie]:
    """Those to quantize. Layers that share a weight are quantized together, or not at all."""
    modules = dict(module.named_modules(remove_duplicate=False))
    # An encoder layer's fused path needs its children's float weights.
    kept = {
        child
        for layer in modules.values()
        if isinstance(layer, nn.TransformerEncoderLayer)
        for child in layer.children()
    }
    for entry in skip:
        named = {layer for name, layer in modules.items() if f".{entry}." in f".{name}."}
        if not named:
            raise ValueError(f"{op}: skip must name submodules; got {entry!r}")
        kept |= named

    def is_wanted(tie: Tie) -> bool:
        if embeddings == "tied":
            return any(type(layer) is not nn.Embedding for layer in tie.layers.values())
        return bool(embeddings) or not tie.has_embedding

    return [
        tie for tie in ties if tie.is_replaceable and is_wanted(tie) and kept.isdisjoint(tie.layers.values())
    ]
