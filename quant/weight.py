"""Packed weights: bytes, scales, shape and layout, which travel together and never change."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Self

import numpy as np

from octavo.core import checks
from octavo.core.device import Device, Step, device_named
from octavo.core.dispatch import Call, to_host
from octavo.core.dtypes import BITS, CODES, FLOAT32, FLOAT64, I4, I8, DType
from octavo.core.records import Array, matrix
from octavo.core.repeat import describe_with
from octavo.quant import layouts
from octavo.quant.args import DecodeArgs, Packed, PermuteArgs
from octavo.quant.layouts import PANEL, Addressing

GROUP_SIZES = (None, 32, 64, 128)
CODE_OF_BITS = {8: I8, 4: I4}


def count_groups(k: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-k // group_size)


class Weight:
    """An (n, k) matrix of any element type, permuted. Float ones serve the stack; their scales are 1."""

    __array_ufunc__ = None

    def __init__(
        self,
        home: Device,
        layout: str,
        data: Array,
        scales: Array,
        shape: tuple[int, int],
        code: int,
        group_size: int | None = None,
        scale_dtype: DType = FLOAT32,
    ) -> None:
        self._home, self._layout, self._data, self._scales = home, layout, data, scales
        self._shape, self._code, self._group_size, self._scale_dtype = shape, code, group_size, scale_dtype
        self._derive()

    def _derive(self) -> None:
        """Work out the attributes that follow from the others, and that no pickle holds."""
        n, k = self._shape
        padded = layouts.round_up(k, layouts.K_UNIT[self._home.kind])
        group = self._group_size or layouts.round_up(k + 1, 128)
        panel_bytes = PANEL * padded * BITS[self._code] // 8
        groups = count_groups(k, self._group_size)
        self._native: Weight | None = None
        self._packed = Packed(self._data, self._scales, n, k, group, groups, panel_bytes)
        outline = (self._home, self._layout, self._shape, self._code, self._group_size)
        self._description = (outline, (self._data, self._scales))

    @property
    def shape(self) -> tuple[int, int]:
        """(n, k): outputs, inputs."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The memory that codes and scales take, padding included."""
        return self._data.nbytes + self._scales.nbytes

    def _addressing(self, layout: str) -> Addressing:
        return layouts.addressing(self._home, layout, *self._shape, BITS[self._code])

    def _replaced(self, home: Device, layout: str, data: Array, scales: Array) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._home, other._layout, other._data, other._scales = home, layout, data, scales
        other._derive()
        return other

    def _permuted(self, layout: str) -> Self:
        """Needs the device to be current, as do the methods below."""
        if layout == self._layout:
            return self
        home, bits = self._home, BITS[self._code]
        home.refuse_capture("this call", "it lays a weight out anew; make one call before the capture")
        allocate = home.lasting if layout == home.kind else home.zeros
        data = allocate((layouts.round_up(layouts.storage_bytes(layout, *self._shape, bits), 4),), np.uint8)
        args = PermuteArgs(
            self._data, self._addressing(self._layout), data, self._addressing(layout), *self._shape
        )
        home.run(home.kernels("quant").permute(args, bits))
        home.synchronize()  # any stream may read a weight, even before its own previous kernel has ended
        return self._replaced(home, layout, data, self._scales)

    def _computable(self) -> Weight:
        """This weight in its device's own layout; permuted once, and remembered."""
        if self._layout == self._home.kind:
            return self
        if self._native is None:
            self._native = self._permuted(self._home.kind)
        return self._native

    def _decode(
        self,
        out: Array,
        ids: Array | None = None,
        *,
        scaled: bool = True,
        add: bool = False,
        caller_id_bytes: int = 0,
    ) -> list[Step]:
        at = self._addressing(self._layout)
        args = DecodeArgs(self._packed, at, ids, matrix(out), len(out), scaled, add, caller_id_bytes)
        return self._home.kernels("quant").decode(args, self._code)

    def _dense(self) -> Array:
        """The elements as they are stored, without their scales."""
        dtype = next((dtype for dtype, code in CODES.items() if code == self._code), np.int8)
        out = self._home.empty(self._shape, dtype)
        self._home.run(self._decode(out, scaled=False))
        return out

    def _moved(self, target: Device) -> Self:
        moved = self
        if target is not self._home:
            with self._home.current():
                data, scales = self._home.download(self._data), self._home.download(self._scales)
            with target.current():
                moved = self._replaced(target, self._layout, target.upload(data), target.upload(scales))
                target.synchronize()
        with target.current():
            return moved._permuted(target.kind)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_native", "_packed", "_description")}
        return {
            **state,
            "_data": self._home.download(self._data),
            "_scales": self._home.download(self._scales),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        home = self._home
        self._data = home.upload(to_host("unpickle", "data", self._data))
        self._scales = home.upload(to_host("unpickle", "scales", self._scales))
        home.synchronize()
        self._derive()


def dense_weight(home: Device, w: Array) -> Weight:
    """A float matrix, packed for the same products as a quantized one."""
    w = w.astype(FLOAT32 if w.dtype == FLOAT64 else w.dtype, order="C", copy=False)
    scales = layouts.pack_scales(home, home.upload(np.ones((len(w), 1), np.float32)))
    return Weight(home, "plain", w, scales, w.shape, CODES[w.dtype])._permuted(home.kind)


class QuantizedWeight(Weight):
    """An (n, k) matrix of signed int8 or int4 codes, and a scale for each row or each group of a row.

    It means `codes[i, j] * scales[i, j // group_size]`. Make one with `quantize` or `from_codes`.
    """

    @classmethod
    def from_codes(cls, codes: Any, scales: Any, *, bits: int = 8, group_size: int | None = None) -> Self:
        """Copy (n, k) integer codes and (n, groups) scales; (n,) will do for one scale a row.

        Scales may be zero or negative, and codes span the full signed range of `bits`.
        """
        op = "from_codes"
        bits = checks.one_of(op, "bits", bits, CODE_OF_BITS)
        group_size = checks.one_of(op, "group_size", group_size, GROUP_SIZES)
        with Call(op) as call:
            codes, scales = call.array("codes", codes), call.floats("scales", scales)
            home = call.device
            if codes.dtype.kind not in "iu":
                raise TypeError(f"{op}: codes must be integers; got {codes.dtype}")
            if codes.ndim != 2:
                raise ValueError(f"{op}: codes must have shape (n, k); got {codes.shape}")
            n, k = codes.shape
            shape = (n, count_groups(k, group_size))
            if scales.shape != shape and (scales.shape, shape[1]) != ((n,), 1):
                raise ValueError(f"{op}: scales must have shape {shape}; got {scales.shape}")
            limit = 1 << (bits - 1)
            if codes.size and (bits, codes.dtype) != (8, np.int8):
                for extreme in (int(codes.min()), int(codes.max())):
                    if not -limit <= extreme < limit:
                        raise ValueError(
                            f"{op}: int{bits} codes must be from {-limit} to {limit - 1}; got {extreme}"
                        )
            data = codes.astype(np.int8, order="C", copy=False).view(np.uint8)
            if bits == 4:
                data = _pack_nibbles(home, data)
            return cls._from_bytes(op, home, "plain", data, scales.reshape(shape), (n, k), bits, group_size)

    @classmethod
    def _from_bytes(
        cls,
        op: str,
        home: Device,
        layout: str,
        data: Array,
        scales: Array,
        shape: tuple[int, int],
        bits: int,
        group_size: int | None,
    ) -> Self:
        """Permute contiguous bytes in a layout other than the device's own; the result shares nothing."""
        with np.errstate(over="ignore"):
            packed = layouts.pack_scales(home, scales)
        if not np.isfinite(home.download(packed)).all():
            raise ValueError(f"{op}: scales must be finite in float32; got NaN or infinity")
        dtype = FLOAT32 if scales.dtype == FLOAT64 else scales.dtype
        return cls(home, layout, data, packed, shape, CODE_OF_BITS[bits], group_size, dtype)._permuted(
            home.kind
        )

    @property
    def bits(self) -> int:
        return BITS[self._code]

    @property
    def group_size(self) -> int | None:
        """Columns that share a scale; None if a row has one."""
        return self._group_size

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def device(self) -> str:
        return self._home.name

    @property
    def T(self) -> _Transposed:
        """For `x @ qw.T`, which is `linear(x, qw)`."""
        return _Transposed(self)

    def codes(self) -> Any:
        """A new (n, k) int8 array on this weight's device, whatever the layout."""
        with self._home.current():
            return self._dense()

    def scales(self) -> Any:
        """A new (n, groups) array, in the dtype that the scales were rounded to or given in."""
        with self._home.current():
            self._home.uses([self._scales])
            return layouts.unpack_scales(self._scales, self._shape[0]).astype(self._scale_dtype, copy=False)

    def to(self, device: str) -> Self:
        """This weight on `device`, in the layout that it computes on."""
        return self._moved(device_named("QuantizedWeight.to", device))

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={self.shape}, bits={self.bits}, group_size={self.group_size}, "
            f"layout={self.layout!r}, device={self.device!r})"
        )


describe_with(QuantizedWeight, attrgetter("_description"))


def _pack_nibbles(home: Device, codes: Array) -> Array:
    n, k = codes.shape
    packed = home.zeros((n, -(-k // 2)), np.uint8)
    packed[:, : k // 2] = codes[:, 1::2] << 4
    return packed | (codes[:, ::2] & 15)


class _Transposed:
    __array_ufunc__ = None  # makes NumPy and CuPy hand `x @ self` to __rmatmul__

    def __init__(self, weight: QuantizedWeight) -> None:
        self.T = weight
        self.shape = weight.shape[::-1]

    def __rmatmul__(self, x: Any) -> Any:
        from octavo.quant.linear import linear

        return linear(x, self.T)
