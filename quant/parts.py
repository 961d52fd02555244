"""Making a weight from its `Parts`, and cutting a block out of one. Neither changes any element."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from octavo.core.arithmetic import round_up
from octavo.core.device import Device
from octavo.quant.args import RUN
from octavo.quant.format import BLOCK, Format
from octavo.quant.layouts import PANEL, ROW_UNIT
from octavo.quant.packing import Parts, packed, packed_runs, parts_of
from octavo.quant.stored import Weight, computable, contents, dense_weight, elements, joined_bytes
from octavo.quant.weight import QuantizedWeight

__all__ = ["Parts", "assemble", "assemble_runs", "kept_columns", "parts_of", "take"]

W = TypeVar("W", bound=Weight)


def assemble(op: str, home: Device, parts: Parts) -> QuantizedWeight:
    """The weight on `home`. Its codes may be there or on the host, and the other parts are on the host."""
    with home.current():
        return QuantizedWeight(packed(op, home, parts))


def assemble_runs(op: str, home: Device, n: int, runs: Iterable[Parts]) -> QuantizedWeight:
    """`assemble`, a run of rows at a time; see `packed_runs`."""
    with home.current():
        return QuantizedWeight(packed_runs(op, home, n, iter(runs)))


def take(weight: W, rows: range | np.ndarray, cols: range | None = None) -> W:
    """A copy of `weight[rows][:, cols]` on the same device. The indices must be within the weight."""
    held = contents(computable(weight))
    home = held.home
    n, k = held.shape
    if cols == range(k):
        cols = None
    if cols is None and isinstance(rows, range) and _is_whole_panels(rows, n):
        panels = slice(rows.start // PANEL, round_up(rows.stop, ROW_UNIT) // PANEL)
        data = held.data[panels.start * held.packed.panel_bytes : panels.stop * held.packed.panel_bytes]
        with home.current():
            data, scales = (joined_bytes(home, [array]) for array in (data, held.scales[panels]))
            return type(weight)(held.with_panels(data, scales, len(rows)))
    ids = np.array(rows, np.int32)
    if not isinstance(weight, QuantizedWeight):
        with home.current():
            floats = elements(weight, ids)
            kept = floats if cols is None else floats[:, cols.start : cols.stop]
        return type(weight)(contents(dense_weight(home, kept)))
    parts = parts_of(weight, ids)
    with home.current():
        return type(weight)(packed("take", home, parts if cols is None else _within(parts, cols)))


def _is_whole_panels(rows: range, n: int) -> bool:
    ends_well = rows.stop % ROW_UNIT == 0 or rows.stop == n
    return len(rows) > 0 and rows.step == 1 and rows.start % ROW_UNIT == 0 and ends_well


def kept_columns(
    format: Format, k: int, columns: np.ndarray | None, cols: range
) -> tuple[np.ndarray, np.ndarray | None]:
    """Which stored columns of an (n, k) weight `cols` needs, and their `Parts.columns`.

    Stored columns that share a scale or a rotation stay together. Those of them that `cols` leaves out are
    kept, and meet no column of x. A reordered weight keeps them all: `cols` would touch nearly every group,
    and a stack of experts must come out with one width.
    """
    stored = np.arange(k if columns is None else len(columns))
    if columns is None and len(cols) == k:
        return stored, None
    inputs = stored if columns is None else columns
    inputs = np.where((cols.start <= inputs) & (inputs < cols.stop), inputs - cols.start, -1)
    if columns is not None and len(cols):
        return stored, inputs
    together = max(format.group_size or 1, RUN if format.rotated else 1, BLOCK if format.has_blocks else 1)
    kept = np.flatnonzero(np.isin(stored // together, stored[inputs >= 0] // together))
    if len(kept):  # the last group may be short, but a rotated run may not
        end = round_up(int(stored[inputs >= 0][-1]) + 1, RUN if format.rotated else 1)
        kept = kept[kept < end]
    return kept, None if np.array_equal(inputs[kept], np.arange(len(kept))) else inputs[kept]


def _within(parts: Parts, cols: range) -> Parts:
    """The parts that `cols` needs."""
    format = parts.format
    kept, order = kept_columns(format, parts.codes.shape[1], parts.columns, cols)
    if len(kept) == parts.codes.shape[1]:
        return parts._replace(columns=order)
    planes = parts.planes
    for name, plane in format.planes.items():
        if plane.span is not None:
            planes[name] = planes[name][:, kept[:: plane.span] // plane.span]
    return Parts(format, parts.codes.take(kept, axis=1), **planes, columns=order)
