"""A weight's scales and offsets in memory: one buffer, in which a panel's 16 rows lie side by side.

It is (panel, bytes). A panel holds each of the format's planes in turn as (entry, row), so the scales of one
step of a product are one vector, and all that a panel needs is one run of memory.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from octavo.core.arithmetic import round_up
from octavo.core.device import Device
from octavo.core.dtypes import CODES
from octavo.core.records import Array
from octavo.quant.args import Scaling
from octavo.quant.format import Format, Plane
from octavo.quant.layouts import PANEL, ROW_UNIT


def _places(format: Format, k: int) -> Iterator[tuple[str, Plane, slice]]:
    """Each plane, and its bytes within a panel."""
    start = 0
    for name, plane in format.planes.items():
        stop = start + PANEL * plane.width(k) * plane.dtype.itemsize
        yield name, plane, slice(start, stop)
        start = stop


def _by_row(packed: np.ndarray, plane: Plane, span: slice, k: int) -> np.ndarray:
    """A view of a plane as (panel, row, entry)."""
    return packed[:, span].view(plane.dtype).reshape(len(packed), plane.width(k), PANEL).transpose(0, 2, 1)


def pack_planes(home: Device, format: Format, k: int, planes: Mapping[str, np.ndarray]) -> Array:
    """The buffer on `home`, from (n, entries) host arrays."""
    n = len(planes["scales"])
    shape = (round_up(n, ROW_UNIT) // PANEL, PANEL * format.scaling_bytes(k))
    packed = home.lasting(shape, np.uint8) if home.kind == "cpu" else np.zeros(shape, np.uint8)
    whole, rest = divmod(n, PANEL)
    for name, plane, span in _places(format, k):
        by_row = _by_row(packed, plane, span, k)
        by_row[:whole] = planes[name][: whole * PANEL].reshape(whole, PANEL, plane.width(k))
        if rest:
            by_row[whole, :rest] = planes[name][whole * PANEL :]
    return home.upload(packed)


def unpack_planes(packed: np.ndarray, format: Format, n: int, k: int) -> dict[str, np.ndarray]:
    """The inverse of `pack_planes`, as new arrays, from a buffer in host memory."""
    return {
        name: _by_row(packed, plane, span, k).copy().reshape(len(packed) * PANEL, plane.width(k))[:n]
        for name, plane, span in _places(format, k)
    }


def describe(packed: Array, format: Format, k: int) -> Scaling:
    """The buffer as kernels take it."""
    planes = format.planes
    starts = {name: span.start for name, _, span in _places(format, k)}
    return Scaling(
        packed,
        PANEL * format.scaling_bytes(k),
        CODES[planes["scales"].dtype],
        CODES[planes.get("offsets", planes["scales"]).dtype],
        starts.get("offsets", 0),
        starts.get("block_scales", 0),
        starts.get("block_offsets", 0),
        format.zero_points,
        format.code_shift if format.unsigned else 0,
    )
