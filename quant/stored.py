"""Packed weights as the rest of Octavo sees them. `QuantizedWeight` is the face that users see.

A weight never changes, and is complete before anyone gets it, so any thread or stream may read it at once.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.device import Device, Step
from octavo.core.dispatch import to_host
from octavo.core.dtypes import BITS, CODES, FLOAT32, FLOAT64, DType
from octavo.core.records import Array, matrix
from octavo.quant import layouts
from octavo.quant.args import DecodeArgs, Packed, PermuteArgs
from octavo.quant.kernels import kernels_for
from octavo.quant.layouts import PANEL, Addressing

W = TypeVar("W", bound="Weight")


def count_groups(k: int, group_size: int | None) -> int:
    """The scales in a row of `k` columns."""
    return 1 if group_size is None else ceil_div(k, group_size)


@dataclass(eq=False)
class Contents:
    """Bytes, scales, shape and layout, which travel together."""

    home: Device
    layout: str  # one of layouts.LAYOUTS
    data: Array  # contiguous
    scales: Array  # float32, as layouts.pack_scales leaves them
    shape: tuple[int, int]  # (n, k): outputs, inputs
    code: int  # of the elements' type
    group_size: int | None = None
    scale_dtype: DType = FLOAT32  # that the scales were rounded to

    def __post_init__(self) -> None:
        n, k = self.shape
        group = self.group_size or round_up(k + 1, 128)
        groups = count_groups(k, self.group_size)
        panel_bytes = PANEL * round_up(k, layouts.K_UNIT[self.home.kind]) * BITS[self.code] // 8
        self.packed = Packed(self.data, self.scales, n, k, group, groups, panel_bytes)  # as kernels take it
        outline = (self.home, self.layout, self.shape, self.code, self.group_size)
        self.description = (outline, (self.data, self.scales))  # as plans do
        self._addressing: Addressing | None = None
        self._computable: Contents | None = None

    def addressing(self) -> Addressing:
        if self._addressing is None:
            self._addressing = layouts.addressing(self.home, self.layout, *self.shape, BITS[self.code])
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
            data = allocate((round_up(layouts.storage_bytes(layout, *self.shape, bits), 4),), np.uint8)
            other = replace(self, layout=layout, data=data)
            args = PermuteArgs(self.data, self.addressing(), data, other.addressing(), *self.shape)
            home.run(kernels_for(home).permute(args, bits))
            home.synchronize()
        return other

    def copied_to(self, home: Device) -> "Contents":
        """In the same layout. Within the CPU, nothing is copied."""
        data, scales = (to_host("a copy", "a weight", array) for array in (self.data, self.scales))
        with home.current():
            other = replace(self, home=home, data=home.upload(data), scales=home.upload(scales))
            if home.kind == "cuda":
                other.addressing()  # made now, since a graph's capture cannot upload it
            home.synchronize()
        return other


class Weight:
    """An (n, k) matrix of any element type, permuted. Float ones serve the stack; their scales are 1."""

    __array_ufunc__ = None

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def shape(self) -> tuple[int, int]:
        """(n, k): outputs, inputs."""
        return self._contents.shape

    @property
    def nbytes(self) -> int:
        """The memory that codes and scales take, padding included."""
        return self._contents.data.nbytes + self._contents.scales.nbytes

    def __getstate__(self) -> dict[str, Any]:
        """Arrays go through host memory, and the names are those of the first release's pickles."""
        held = self._contents
        state = {f"_{field.name}": getattr(held, field.name) for field in fields(held)}
        return {**state, "_data": held.home.download(held.data), "_scales": held.home.download(held.scales)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        held = Contents(*(state[f"_{field.name}"] for field in fields(Contents)))
        self._contents = held.copied_to(held.home)

    def __copy__(self) -> Self:
        return type(self)(self._contents)


def contents(weight: Weight) -> Contents:
    return weight._contents


def home_of(weight: Weight) -> Device:
    return weight._contents.home


def _holding(weight: W, held: Contents) -> W:
    return weight if held is weight._contents else type(weight)(held)


def permuted(weight: W, layout: str) -> W:
    """The same weight, on the same device, with its bytes in `layout`."""
    return _holding(weight, weight._contents.permuted(layout))


def computable(weight: W) -> W:
    """The same weight in its device's own layout, which it remembers."""
    return _holding(weight, weight._contents.computable())


def moved(weight: W, target: Device) -> W:
    """The same weight on `target`, in the layout that computes there."""
    held = weight._contents
    return _holding(weight, (held if target is held.home else held.copied_to(target)).permuted(target.kind))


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


def elements(weight: Weight) -> Array:
    """A new (n, k) array of the elements as they are stored, without their scales; int8 for codes."""
    held = weight._contents
    dtype = next((dtype for dtype, code in CODES.items() if code == held.code), np.int8)
    with held.home.current():
        out = held.home.empty(held.shape, dtype)
        held.home.run(decode_steps(weight, out, scaled=False))
    return out


def dense_weight(home: Device, w: Array) -> Weight:
    """An (n, k) float matrix on `home`, packed for the same products as a quantized one."""
    with home.current():
        w = w.astype(FLOAT32 if w.dtype == FLOAT64 else w.dtype, order="C", copy=False)
        scales = layouts.pack_scales(home, home.upload(np.ones((len(w), 1), np.float32)))
        return Weight(Contents(home, "plain", w, scales, w.shape, CODES[w.dtype]).permuted(home.kind))
