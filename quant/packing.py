"""Between a weight's `Parts`, which are plain arrays, and the `Contents` that kernels read."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from octavo.core.device import Device
from octavo.core.records import Array
from octavo.quant import layouts
from octavo.quant.args import MAX_REORDERED, PermuteArgs
from octavo.quant.format import BLOCK, Format
from octavo.quant.kernels import kernels_for
from octavo.quant.scaling import pack_planes, unpack_planes
from octavo.quant.stored import Contents, Weight, contents, elements


class Parts(NamedTuple):
    """A weight taken apart. `Format` says what the arrays mean, and `Format.planes` gives their widths."""

    format: Format
    codes: Array  # (n, stored columns) int8, or uint8 if the format is unsigned or has a table
    scales: Array
    offsets: Array | None = None
    block_scales: Array | None = None
    block_offsets: Array | None = None
    columns: Array | None = None  # int32: the column of x that each stored one meets, or -1 for none

    @property
    def planes(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.format.planes}


def flattened(format: Format, planes: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """A scale and an offset for each group, such that an element is `scale * value + offset`."""

    def level(name: str) -> np.ndarray:
        if f"block_{name}" not in planes:
            return planes[name]
        assert format.group_size is not None
        blocks = planes[f"block_{name}"].astype(np.float32).repeat(BLOCK // format.group_size, axis=1)
        return blocks[:, : planes[name].shape[1]] * planes[name]

    scales = level("scales")
    if format.offset_dtype is None:
        return scales, None
    if format.zero_points:
        return scales, -scales.astype(np.float32) * planes["offsets"].astype(np.float32)
    return scales, level("offsets")


def _all_finite(array: np.ndarray) -> bool:
    if array.dtype == np.float16:  # by its bits, since NumPy would convert each one
        return not array.size or int((array.view(np.uint16) & 0x7FFF).max()) < 0x7C00
    return bool(np.isfinite(array).all())


def laid_out(
    op: str,
    home: Device,
    layout: str,
    data: Array,
    shape: tuple[int, int],
    format: Format,
    planes: dict[str, np.ndarray],
    columns: np.ndarray | None = None,
) -> Contents:
    """Contents in `home`'s own layout, from stored codes that are on it in another, and host arrays.

    `shape` counts stored columns. Only codes that are already in that layout are shared with the result. The
    device must be current.
    """
    n, stored = shape
    for name, plane in format.planes.items():
        array = planes[name]
        wanted = (n, plane.width(stored))
        if array is None or (array.shape, array.dtype) != (wanted, plane.dtype):
            got = "none" if array is None else f"{array.dtype} {array.shape}"
            raise ValueError(f"{op}: {name} must be {plane.dtype} of shape {wanted}; got {got}")
        if not _all_finite(array):
            raise ValueError(f"{op}: {name} must be finite in float32; got NaN or infinity")
    k = stored
    if columns is not None:
        used = np.sort(columns[columns != -1])
        k = len(used)
        if columns.shape != (stored,) or (stored and not k) or not np.array_equal(used, np.arange(k)):
            raise ValueError(f"{op}: the order of the {stored} columns must name each input exactly once")
        if k > MAX_REORDERED:
            raise ValueError(f"{op}: at most {MAX_REORDERED} columns can be reordered; got {k}")
        columns = home.upload(columns.astype(np.int32))
    scales = pack_planes(home, format, stored, planes)
    return Contents(home, layout, data, scales, (n, k), format.code, format, columns).permuted(home.kind)


def _stored_codes(op: str, home: Device, parts: Parts) -> Array:
    """The codes, which may be any integers, checked and on `home` in the layout "bytes"."""
    format = parts.format
    codes = parts.codes
    low = format.code_shift - (1 << (format.bits - 1))
    high = low + (1 << format.bits) - 1
    if codes.size and (format.bits, codes.dtype) != (8, np.uint8 if low == 0 else np.int8):
        for extreme in (int(codes.min()), int(codes.max())):
            if not low <= extreme <= high:
                raise ValueError(f"{op}: int{format.bits} codes must be from {low} to {high}; got {extreme}")
    data = codes.astype(np.uint8 if low == 0 else np.int8, order="C", copy=False).view(np.uint8)
    if format.code_shift:
        data = data ^ np.uint8(format.code_shift)  # in the bits that are kept, this subtracts it
    return home.upload(data) if isinstance(data, np.ndarray) else data


def packed(op: str, home: Device, parts: Parts) -> Contents:
    """Check `parts`, and lay them out. The device must be current."""
    data = _stored_codes(op, home, parts)
    return laid_out(op, home, "bytes", data, parts.codes.shape, parts.format, parts.planes, parts.columns)


def packed_runs(op: str, home: Device, n: int, runs: Iterator[Parts]) -> Contents:
    """`packed`, from runs of `n` rows in all, with one format and one order of columns.

    Each but the last has a multiple of ROW_UNIT rows, and goes straight to its place. So the codes of a large
    weight are never all unpacked at once, and its memory is written only once.
    """
    first = next(runs)
    format = first.format
    k = first.codes.shape[1]
    data = home.lasting((layouts.storage_bytes(home.kind, n, k, format.bits),), np.uint8)
    planes = {name: np.empty((n, plane.width(k)), plane.dtype) for name, plane in format.planes.items()}
    start = 0
    for run in chain([first], runs):
        rows = len(run.codes)
        source, target = (
            layouts.addressing(home, name, rows, k, format.bits) for name in ("bytes", home.kind)
        )
        place = data[layouts.storage_bytes(home.kind, start, k, format.bits) :]
        args = PermuteArgs(_stored_codes(op, home, run), source, place, target, rows, k)
        home.run(kernels_for(home).pack(args, format.bits))
        for name, plane in planes.items():
            plane[start : start + rows] = getattr(run, name)
        start += rows
    held = laid_out(op, home, home.kind, data, (n, k), format, planes, first.columns)
    held.addressing()  # made now, since a graph's capture cannot upload it
    home.synchronize()
    return held


def planes_of(weight: Weight) -> dict[str, np.ndarray]:
    """New host arrays, by the names of `Format.planes`."""
    held = contents(weight)
    with held.home.current():
        return unpack_planes(held.home.download(held.scales), held.format, *held.stored_shape)


def columns_of(weight: Weight) -> np.ndarray | None:
    """`Parts.columns`, as a new host array."""
    held = contents(weight)
    with held.home.current():
        return None if held.columns is None else np.array(held.home.download(held.columns))


def parts_of(weight: Weight, rows: np.ndarray | None = None) -> Parts:
    """A quantized weight, or the given rows of it, as new host arrays."""
    held = contents(weight)
    with held.home.current():
        codes = held.home.download(elements(weight, rows))
    if held.format.code_shift:
        codes = codes.view(np.uint8) + np.uint8(held.format.code_shift)
    planes = {name: plane if rows is None else plane[rows] for name, plane in planes_of(weight).items()}
    return Parts(held.format, codes, **planes, columns=columns_of(weight))
