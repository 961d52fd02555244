"""Packed weights as the rest of Octavo sees them. `QuantizedWeight` is the face that users see.

A weight never changes, and is complete before anyone gets it, so any thread or stream may read it at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from octavo.core.arithmetic import round_up
from octavo.core.device import Device, Step
from octavo.core.dispatch import to_host
from octavo.core.dtypes import BITS, CODES, FLOAT32, FLOAT64
from octavo.core.records import Array, matrix
from octavo.quant import layouts, scaling
from octavo.quant.args import DecodeArgs, Packed, PermuteArgs
from octavo.quant.format import TABLE_SIZE, Format, count_groups
from octavo.quant.kernels import kernels_for
from octavo.quant.layouts import PANEL, Addressing

W = TypeVar("W", bound="Weight")

UNSCALED = Format()  # what a float weight has: a scale for each row, which is 1


@dataclass(eq=False)
class Contents:
    """Bytes, scales, shape and layout, which travel together."""

    home: Device
    layout: str  # one of layouts.LAYOUTS
    data: Array  # contiguous
    scales: Array  # with the offsets, as scaling.py packs them
    shape: tuple[int, int]  # (n, k): outputs, inputs
    code: int  # of the elements' type
    format: Format = UNSCALED
    columns: Array | None = None  # as in `Packed`

    def __post_init__(self) -> None:
        format = self.format
        self.stored_shape = self.shape if self.columns is None else (self.shape[0], len(self.columns))
        n, k = self.stored_shape
        table_low, table_high = np.array(format.table or [0] * TABLE_SIZE, np.int8).view(np.int64).tolist()
        self.packed = Packed(  # as kernels take it
            self.data,
            scaling.describe(self.scales, format, k),
            n,
            k,
            format.group_size or round_up(k + 1, 128),
            count_groups(k, format.group_size),
            PANEL * round_up(k, layouts.K_UNIT[self.home.kind]) * BITS[self.code] // 8,
            table_low,
            table_high,
            format.rotated,
            self.columns,
        )
        self.arrays = (self.data, self.scales, *(() if self.columns is None else (self.columns,)))
        # A string, because a plan's key is hashed at every call and a string remembers its hash.
        form = repr((self.layout, self.shape, self.code, format, None if self.columns is None else k))
        self.description = ((self.home, form), self.arrays)  # as plans take it
        self._addressing: Addressing | None = None
        self._computable: Contents | None = None

    def addressing(self) -> Addressing:
        if self._addressing is None:
            self._addressing = layouts.addressing(self.home, self.layout, *self.stored_shape, BITS[self.code])
        return self._addressing

    def computable(self) -> "Contents":
        """These in their device's own layout: permuted once, and remembered."""
        if self.layout == self.home.kind:
            return self
        if self._computable is None:
            self._computable = self.permuted(self.home.kind)
        return self._computable

    def permuted(self, layout: str) -> "Contents":
        if layout == self.layout:
            return self
        home = self.home
        bits = BITS[self.code]
        with home.current():
            home.refuse_capture("this call", "it lays a weight out anew; make one call before the capture")
            allocate = home.lasting if layout == home.kind else home.zeros
            size = layouts.storage_bytes(layout, *self.stored_shape, bits)
            data = allocate((round_up(size, 4),), np.uint8)
            other = replace(self, layout=layout, data=data)
            args = PermuteArgs(self.data, self.addressing(), data, other.addressing(), *self.stored_shape)
            kernels = kernels_for(home)
            move = kernels.pack if (self.layout, layout) == ("bytes", home.kind) else kernels.permute
            home.run(move(args, bits))
            home.synchronize()
        return other

    def with_panels(self, data: Array, scales: Array, n: int) -> "Contents":
        """Another `n` rows in this format. The device must be current."""
        other = replace(self, data=data, scales=scales, shape=(n, self.shape[1]))
        if self.home.kind == "cuda":
            other.addressing()  # made now, since a graph's capture cannot upload it
        return other

    def copied_to(self, home: Device) -> "Contents":
        """In the same layout. Within the CPU, nothing is copied."""
        on_host = [to_host("a copy", "a weight", array) for array in self.arrays]
        with home.current():
            data, scales, *columns = map(home.upload, on_host)
            other = replace(self, home=home, data=data, scales=scales, columns=next(iter(columns), None))
            if home.kind == "cuda":
                other.addressing()  # made now, since a graph's capture cannot upload it
            home.synchronize()
        return other


class Weight:
    """An (n, k) matrix of any element type, permuted. Float ones serve the stack; their scales are 1."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def shape(self) -> tuple[int, int]:
        """(n, k): outputs, inputs."""
        return self._contents.shape

    @property
    def nbytes(self) -> int:
        """The memory that codes and scales take, padding included."""
        return sum(array.nbytes for array in self._contents.arrays)

    @property
    def pieces(self) -> Sequence["Weight"]:
        """The runs of rows that each have one format: this weight alone, unless it is `Joined`."""
        return (self,)

    def __getstate__(self) -> dict[str, Any]:
        """Arrays go through host memory."""
        held = self._contents
        data, scales, *columns = map(held.home.download, held.arrays)
        return {
            "home": held.home,
            "layout": held.layout,
            "data": data,
            "scales": scales,
            "shape": held.shape,
            "code": held.code,
            "format": asdict(held.format),
            "columns": next(iter(columns), None),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_first_release(state) if "_data" in state else state
        held = Contents(**{**state, "format": Format(**state["format"])})
        self._contents = held.copied_to(held.home)

    def __copy__(self) -> Self:
        return type(self)(self._contents)


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Its pickles have other names, and hold every scale as float32."""
    dtype = state["_scale_dtype"]
    code = state["_code"]
    scales = state["_scales"]  # (panel, group, row)
    return {
        **{name: state[f"_{name}"] for name in ("home", "layout", "data", "shape", "code")},
        "scales": scales.astype(dtype).reshape(len(scales), scales.shape[1] * PANEL).view(np.uint8),
        "format": {"bits": min(BITS[code], 8), "group_size": state["_group_size"], "scale_dtype": dtype.name},
    }


class Joined(Weight):
    """Weights of one k on one device, whose rows follow each other. Each piece is a product of its own."""

    def __init__(self, pieces: Sequence[Weight]) -> None:
        self._pieces = tuple(pieces)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(piece.shape[0] for piece in self._pieces), self._pieces[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._pieces)

    @property
    def pieces(self) -> Sequence[Weight]:
        return self._pieces

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self._pieces,)

    def __copy__(self) -> Self:
        return type(self)(self._pieces)


def contents(weight: Weight) -> Contents:
    """Of a weight that is not `Joined`."""
    return weight._contents


def home_of(weight: Weight) -> Device:
    return weight.pieces[0]._contents.home


def _changed(weight: W, change: Callable[[Contents], Contents]) -> W:
    """The weight with `change` made to each piece; the weight itself if that changes nothing."""
    if isinstance(weight, Joined):
        return type(weight)([_changed(piece, change) for piece in weight.pieces])
    held = change(weight._contents)
    return weight if held is weight._contents else type(weight)(held)


def permuted(weight: W, layout: str) -> W:
    """The same weight, on the same device, with its bytes in `layout`."""
    return _changed(weight, lambda held: held.permuted(layout))


def computable(weight: W) -> W:
    """The same weight in its device's own layout, which it remembers."""
    return _changed(weight, Contents.computable)


def moved(weight: W, target: Device) -> W:
    """The same weight on `target`, in the layout that computes there."""
    return _changed(
        weight, lambda held: (held if target is held.home else held.copied_to(target)).permuted(target.kind)
    )


def joined_bytes(home: Device, arrays: Sequence[Array]) -> Array:
    """A weight's own copy of byte arrays, joined along their first axis. The device must be current."""
    home.uses(arrays)
    out = home.lasting((sum(map(len, arrays)), *arrays[0].shape[1:]), np.uint8)
    start = 0
    for array in arrays:
        out[start : start + len(array)] = array
        start += len(array)
    home.synchronize()
    return out


def decode_steps(
    weight: Weight,
    out: Array,
    ids: Array | None = None,
    *,
    scaled: bool = True,
    add: bool = False,
    caller_id_bytes: int = 0,
) -> list[Step]:
    """Steps that write the weight's rows `ids`, or all, to the (rows, k) `out`, as `DecodeArgs` says."""
    held = weight._contents
    args = DecodeArgs(
        held.packed, held.addressing(), ids, matrix(out), len(out), scaled, add, caller_id_bytes
    )
    return kernels_for(held.home).decode(args, held.code)


def elements(weight: Weight, rows: np.ndarray | None = None) -> Array:
    """A new array of the elements as they are stored, or of some rows, without scales; int8 for codes."""
    held = weight._contents
    n, k = held.stored_shape
    dtype = next((dtype for dtype, code in CODES.items() if code == held.code), np.int8)
    with held.home.current():
        out = held.home.empty((n if rows is None else len(rows), k), dtype)
        ids = None if rows is None else held.home.upload(rows.astype(np.int32))
        held.home.run(decode_steps(weight, out, ids, scaled=False))
    return out


def dense_weight(home: Device, w: Array) -> Weight:
    """An (n, k) float matrix on `home`, packed for the same products as a quantized one."""
    with home.current():
        w = w.astype(FLOAT32 if w.dtype == FLOAT64 else w.dtype, order="C", copy=False)
        scales = scaling.pack_planes(home, UNSCALED, w.shape[1], {"scales": np.ones((len(w), 1), np.float32)})
        return Weight(Contents(home, "plain", w, scales, w.shape, CODES[w.dtype]).permuted(home.kind))
