"""`QuantizedWeight`: a packed matrix of codes and scales, as users see it."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import ClassVar, Self

import numpy as np

from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device, device_named
from octavo.core.dispatch import Call
from octavo.core.dtypes import BITS, FLOAT32, FLOAT64, I4, I8
from octavo.core.records import Array, ArrayLike
from octavo.core.repeat import describe_with
from octavo.quant import layouts
from octavo.quant.stored import Contents, Weight, contents, count_groups, elements, moved

GROUP_SIZES = (None, 32, 64, 128)
CODE_OF_BITS = {8: I8, 4: I4}


class QuantizedWeight(Weight):
    """An (n, k) matrix of signed int8 or int4 codes, and a scale for each row or each group of a row.

    It means `codes[i, j] * scales[i, j // group_size]`. Make one with `quantize` or `from_codes`.
    """

    @classmethod
    def from_codes(
        cls, codes: ArrayLike, scales: ArrayLike, *, bits: int = 8, group_size: int | None = None
    ) -> Self:
        """Copy (n, k) integer codes and (n, groups) scales; (n,) will do for one scale a row.

        Scales may be zero or negative, and codes span the full signed range of `bits`.
        """
        op = "from_codes"
        bits = checks.one_of(op, "bits", bits, CODE_OF_BITS)
        group_size = checks.one_of(op, "group_size", group_size, GROUP_SIZES)
        with Call(op) as call:
            codes = call.array("codes", codes)
            scales = call.floats("scales", scales)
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
            weight = from_bytes(op, home, "plain", data, scales.reshape(shape), (n, k), bits, group_size)
        return cls(contents(weight))

    @property
    def bits(self) -> int:
        """Of each code: 8 or 4."""
        return BITS[self._contents.code]

    @property
    def group_size(self) -> int | None:
        """Columns that share a scale; None if a row has one."""
        return self._contents.group_size

    @property
    def layout(self) -> str:
        """The order of the bytes, which `permute` changes."""
        return self._contents.layout

    @property
    def device(self) -> str:
        """Where the weight lives: "cpu" or "cuda:N"."""
        return self._contents.home.name

    @property
    def T(self) -> Transposed:
        """For `x @ qw.T`, which is `linear(x, qw)`."""
        return Transposed(self)

    def codes(self) -> Array:
        """A new (n, k) int8 array on this weight's device, whatever the layout."""
        return elements(self)

    def scales(self) -> Array:
        """A new (n, groups) array, in the dtype that the scales were rounded to or given in."""
        held = self._contents
        with held.home.current():
            held.home.uses([held.scales])
            return layouts.unpack_scales(held.scales, held.shape[0]).astype(held.scale_dtype, copy=False)

    def to(self, device: str) -> Self:
        """This weight on `device`, in the layout that it computes on. Any stream may use it at once."""
        return moved(self, device_named("QuantizedWeight.to", device))

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={self.shape}, bits={self.bits}, group_size={self.group_size}, "
            f"layout={self.layout!r}, device={self.device!r})"
        )


describe_with(QuantizedWeight, attrgetter("_contents.description"))


def from_bytes(
    op: str,
    home: Device,
    layout: str,
    data: Array,
    scales: Array,
    shape: tuple[int, int],
    bits: int,
    group_size: int | None,
) -> QuantizedWeight:
    """A weight from contiguous bytes and (n, groups) scales on `home`, with which it shares nothing.

    `layout` is not the device's own. Needs the device to be current.
    """
    with np.errstate(over="ignore"):
        packed = layouts.pack_scales(home, scales)
    if not np.isfinite(home.download(packed)).all():
        raise ValueError(f"{op}: scales must be finite in float32; got NaN or infinity")
    dtype = FLOAT32 if scales.dtype == FLOAT64 else scales.dtype
    given = Contents(home, layout, data, packed, shape, CODE_OF_BITS[bits], group_size, dtype)
    return QuantizedWeight(given.permuted(home.kind))


def _pack_nibbles(home: Device, codes: Array) -> Array:
    n, k = codes.shape
    packed = home.zeros((n, ceil_div(k, 2)), np.uint8)
    packed[:, : k // 2] = codes[:, 1::2] << 4
    return packed | (codes[:, ::2] & 15)


class Transposed:
    """`qw.T`, which serves only as the right operand of `@`."""

    __array_ufunc__ = None  # makes NumPy and CuPy hand `x @ self` to __rmatmul__
    product: ClassVar[Callable[[ArrayLike, QuantizedWeight], ArrayLike]]  # `linear`, whose module sets it

    def __init__(self, weight: QuantizedWeight) -> None:
        self.T = weight
        self.shape = weight.shape[::-1]

    def __rmatmul__(self, x: ArrayLike) -> ArrayLike:
        return Transposed.product(x, self.T)
