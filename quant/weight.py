"""`QuantizedWeight`: a packed matrix of codes and scales, as users see it."""

from __future__ import annotations

from operator import attrgetter
from typing import Self

import numpy as np

from octavo.core import checks
from octavo.core.device import Device, device_named
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOAT32, FLOAT64
from octavo.core.records import Array, ArrayLike
from octavo.core.repeat import describe_with
from octavo.quant.format import CODE_OF_BITS, GROUP_SIZES, Format, count_groups
from octavo.quant.habits import Rows, Transposed
from octavo.quant.packing import Parts, flattened, laid_out, packed, parts_of, planes_of
from octavo.quant.stored import Weight, contents, elements, moved


class QuantizedWeight(Rows, Weight):
    """An (n, k) matrix of 4-, 5-, 6- or 8-bit codes, with a scale for each row or each group of a row.

    Element (i, j) is `codes[i, j] * scales[i, j // group_size]`, plus the group's offset if it has one. A
    weight that is rotated, or whose columns are reordered, keeps those elements in its own basis, and
    `dequantize` gives the matrix in yours. Make one with `quantize` or `from_codes`.
    """

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        *,
        bits: int = 8,
        group_size: int | None = None,
        offsets: ArrayLike | None = None,
    ) -> Self:
        """Copy (n, k) integer codes, and (n, groups) scales and offsets; (n,) will do for one a row.

        Scales may be zero or negative, and 16-bit ones stay 16-bit. Codes span the full signed range of
        `bits`. With offsets they may span the unsigned range instead.
        """
        op = "from_codes"
        bits = checks.one_of(op, "bits", bits, CODE_OF_BITS)
        group_size = checks.one_of(op, "group_size", group_size, GROUP_SIZES)
        with Call(op) as call:
            codes = call.array("codes", codes)
            given = {"scales": call.floats("scales", scales)}
            if offsets is not None:
                given["offsets"] = call.floats("offsets", offsets)
            if codes.dtype.kind not in "iu":
                raise TypeError(f"{op}: codes must be integers; got {codes.dtype}")
            if codes.ndim != 2:
                raise ValueError(f"{op}: codes must have shape (n, k); got {codes.shape}")
            n, k = codes.shape
            shape = (n, count_groups(k, group_size))
            planes = {}
            for name, array in given.items():
                if array.shape != shape and (array.shape, shape[1]) != ((n,), 1):
                    raise ValueError(f"{op}: {name} must have shape {shape}; got {array.shape}")
                planes[name] = _as_plane(call.device, array).reshape(shape)
            format = Format(
                bits,
                group_size,
                planes["scales"].dtype.name,
                None if offsets is None else planes["offsets"].dtype.name,
                unsigned=offsets is not None and codes.size > 0 and int(codes.max()) >= 1 << (bits - 1),
            )
            return cls(packed(op, call.device, Parts(format, codes, **planes)))

    @property
    def format(self) -> Format:
        """All that says how the codes become values, as a frozen record."""
        return self._contents.format

    @property
    def bits(self) -> int:
        """Of each code: 4, 5, 6 or 8."""
        return self.format.bits

    @property
    def group_size(self) -> int | None:
        """Columns that share a scale; None if a row has one."""
        return self.format.group_size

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
        """A new (n, k) array on this weight's device, whatever the layout: int8, or uint8 if unsigned.

        For a format with a table of values, these are the values.
        """
        format = self.format
        if not format.code_shift:
            return elements(self)
        codes = parts_of(self).codes
        return self._on_device(codes if format.table is None else np.array(format.table, np.int8)[codes])

    def scales(self) -> Array:
        """A new (n, groups) array, in the dtype that the scales were rounded to or given in."""
        return self._on_device(flattened(self.format, planes_of(self))[0])

    def offsets(self) -> Array | None:
        """A new (n, groups) array like `scales()`, or None if the weight has no offsets."""
        _, offsets = flattened(self.format, planes_of(self))
        return None if offsets is None else self._on_device(offsets)

    def _on_device(self, array: np.ndarray) -> Array:
        with self._contents.home.current():
            return self._contents.home.upload(array)

    def to(self, device: str) -> Self:
        """This weight on `device`, in the layout that it computes on. Any stream may use it at once."""
        return moved(self, device_named("QuantizedWeight.to", device))

    def __repr__(self) -> str:
        rotated = "rotated=True, " if self.format.rotated else ""
        return (
            f"QuantizedWeight(shape={self.shape}, bits={self.bits}, group_size={self.group_size}, {rotated}"
            f"layout={self.layout!r}, device={self.device!r})"
        )


_Transposed = Transposed  # its name in the first release's pickles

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
    plane = _as_plane(home, scales)
    format = Format(bits, group_size, plane.dtype.name)
    return QuantizedWeight(laid_out(op, home, layout, data, shape, format, {"scales": plane}))


def exportable(op: str, qw: QuantizedWeight) -> QuantizedWeight:
    """`qw`, which must mean its signed codes times its scales."""
    format = checks.instance(op, "qw", qw, QuantizedWeight).format
    extras = {
        "a rotation": format.rotated,
        "offsets or zero points": format.offset_dtype is not None,
        "a table of values": format.table is not None,
        "an order of its columns": contents(qw).columns is not None,
    }
    for extra in filter(extras.get, extras):
        raise ValueError(f"{op}: the weight has {extra}, which cannot be exported")
    return qw


def _as_plane(home: Device, floats: Array) -> np.ndarray:
    """Scales or offsets in host memory, in a dtype that a weight can hold."""
    with np.errstate(over="ignore"):
        return home.download(floats).astype(FLOAT32 if floats.dtype == FLOAT64 else floats.dtype, copy=False)
