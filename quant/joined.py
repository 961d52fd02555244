"""Weights joined row after row, as the q, k and v projections are, whether or not their formats agree."""

from collections.abc import Sequence

import numpy as np

from octavo.core.records import Array
from octavo.quant.layouts import ROW_UNIT
from octavo.quant.packing import columns_of, parts_of
from octavo.quant.parts import assemble
from octavo.quant.stored import Joined, Weight, computable, contents, dense_weight, elements, joined_bytes
from octavo.quant.weight import QuantizedWeight

__all__ = ["Joined", "join_rows"]


def join_rows(weights: Sequence[Weight]) -> Weight:
    """The rows of `weights` in turn, which have one k and one device. Neighbours that agree become one."""
    pieces = [piece for weight in weights for piece in weight.pieces]
    runs: list[list[Weight]] = []
    for piece in [piece for piece in pieces if piece.shape[0]] or pieces[:1]:
        if runs and _agree(runs[-1][0], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    merged = [run[0] if len(run) == 1 else _merged(run) for run in runs]
    return merged[0] if len(merged) == 1 else Joined(merged)


def _agree(a: Weight, b: Weight) -> bool:
    same_kind = (contents(a).code, contents(a).format) == (contents(b).code, contents(b).format)
    return same_kind and np.array_equal(np.asarray(columns_of(a)), np.asarray(columns_of(b)))


def _merged(weights: list[Weight]) -> Weight:
    held = [contents(computable(weight)) for weight in weights]
    first = held[0]
    home = first.home
    with home.current():
        if all(one.shape[0] % ROW_UNIT == 0 for one in held[:-1]):  # their panels can follow each other
            data = joined_bytes(home, [one.data for one in held])
            scales = joined_bytes(home, [one.scales for one in held])
            return type(weights[0])(first.with_panels(data, scales, sum(one.shape[0] for one in held)))
        if not isinstance(weights[0], QuantizedWeight):
            floats = np.concatenate([home.download(elements(weight)) for weight in weights])
            return dense_weight(home, home.upload(floats))
    parts = [parts_of(weight) for weight in weights]
    names = ("codes", *first.format.planes)
    arrays: dict[str, Array] = {name: np.concatenate([getattr(one, name) for one in parts]) for name in names}
    return assemble("join_rows", home, parts[0]._replace(**arrays))
