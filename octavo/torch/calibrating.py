"""The statistics of each layer's inputs while a model runs on sample batches."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from octavo.torch.choosing import Tie

ROUND_BYTES = 1 << 30  # of sums at a time. A model that needs more runs the batches again for each share


class Inputs:
    """X.T @ X of the rows that a weight has met."""

    def __init__(self) -> None:
        self.products: torch.Tensor | None = None
        self.tokens = 0

    def add(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], real: list[Any]) -> None:
        """A forward pre-hook. `real` holds the batch's mask of padding, or None."""
        (x,) = (*args, *kwargs.values())
        if real[0] is not None and real[0].shape == x.shape[:-1]:
            x = x[real[0].to(x.device, torch.bool)]
        rows = x.reshape(-1, x.shape[-1]).float()
        if self.products is None:
            self.products = rows.new_zeros((rows.shape[1], rows.shape[1]))
        self.products.addmm_(rows.T, rows)
        self.tokens += len(rows)


def checked_batches(op: str, calibration: object) -> list[Any]:
    if isinstance(calibration, str | Mapping | torch.Tensor) or not isinstance(calibration, Iterable):
        raise TypeError(f"{op}: calibration must be a list of batches; got {type(calibration).__name__}")
    batches = list(calibration)
    if not batches:
        raise ValueError(f"{op}: calibration has no batches")
    return batches


def observed(module: nn.Module, ties: list[Tie], batches: list[Any]) -> Iterator[tuple[Tie, Inputs]]:
    """Each weight with its inputs. A table gets none, since its rows are also read one by one."""
    share: list[Tie] = []
    size = 0
    for tie in ties:
        if tie.has_embedding or not batches:
            yield tie, Inputs()
            continue
        needed = 4 * tie.matrix().shape[1] ** 2
        if share and size + needed > ROUND_BYTES:
            yield from _run(module, share, batches)
            share = []
            size = 0
        share.append(tie)
        size += needed
    if share:
        yield from _run(module, share, batches)


def _run(module: nn.Module, ties: list[Tie], batches: list[Any]) -> list[tuple[Tie, Inputs]]:
    found = [(tie, Inputs()) for tie in ties]
    real: list[Any] = [None]
    handles = [
        layer.register_forward_pre_hook(partial(inputs.add, real=real), with_kwargs=True)
        for tie, inputs in found
        for layer in set(tie.layers.values())
    ]
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            for batch in batches:
                real[0] = batch.get("attention_mask") if isinstance(batch, Mapping) else None
                if isinstance(batch, Mapping):
                    module(**batch)
                else:
                    module(*(batch if isinstance(batch, tuple | list) else [batch]))
    finally:
        for part, training in modes.items():
            part.training = training
        for handle in handles:
            handle.remove()
    return found
