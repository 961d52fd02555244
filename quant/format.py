"""`Format`: how a weight's codes, scales and offsets make its values."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo.core import checks
from octavo.core.arithmetic import ceil_div, round_up
from octavo.core.dtypes import I4, I5, I6, I8, T4, DType, dtype_of
from octavo.quant.layouts import ROW_UNIT, storage_bytes

CODE_OF_BITS = {8: I8, 6: I6, 5: I5, 4: I4}
GROUP_SIZES = (None, 16, 32, 64, 128)
FLOAT_NAMES = ("float32", "float16", "bfloat16")
BLOCK = 256  # columns that share the second level of a scale or an offset
TABLE_SIZE = 16


class Plane(NamedTuple):
    """One of the arrays that go with the codes. It has a row for each row of the weight."""

    dtype: DType
    span: int | None  # the columns that share an entry; None if a whole row does

    def width(self, k: int) -> int:
        return count_groups(k, self.span)


def count_groups(k: int, group_size: int | None) -> int:
    """The scales in a row of `k` columns."""
    return 1 if group_size is None else ceil_div(k, group_size)


@dataclass(frozen=True)
class Format:
    """An element is `scale * value + offset`, where a group of columns shares the scale and the offset.

    The value is the code itself, or its entry in `table`. Scales of "int8" are multiplied by a float16 for
    each 256 columns, and so are offsets of "uint8" unless they are zero points.
    """

    bits: int = 8
    group_size: int | None = None  # None is a whole row
    scale_dtype: str = "float32"
    offset_dtype: str | None = None
    zero_points: bool = False  # an element is `scale * (value - offset)` instead
    unsigned: bool = False  # the codes run from 0, not from -2**(bits - 1)
    table: tuple[int, ...] | None = None  # the int8 values of the 4-bit codes 0 to 15
    rotated: bool = False  # the elements are in the basis of rotation.py

    def __post_init__(self) -> None:
        op = "Format"
        checks.one_of(op, "bits", self.bits, CODE_OF_BITS)
        checks.one_of(op, "group_size", self.group_size, GROUP_SIZES)
        checks.one_of(op, "scale_dtype", self.scale_dtype, (*FLOAT_NAMES, "int8"))
        checks.one_of(op, "offset_dtype", self.offset_dtype, (None, *FLOAT_NAMES, "uint8"))
        for name in ("zero_points", "unsigned", "rotated"):
            checks.instance(op, name, getattr(self, name), bool)
        if self.offset_dtype is None and (self.zero_points or self.unsigned):
            raise ValueError(f"{op}: zero points and unsigned codes need an offset_dtype")
        if self.group_size is None and self.has_blocks:
            raise ValueError(f"{op}: scales or offsets of two levels need a group_size")
        if self.table is not None:
            values = tuple(checks.integer(op, "each of table", value, -128, 127) for value in self.table)
            if (self.bits, len(values), self.unsigned) != (4, TABLE_SIZE, False):
                raise ValueError(f"{op}: a table has {TABLE_SIZE} values, for 4 bits that are not unsigned")
            object.__setattr__(self, "table", values)

    @property
    def code(self) -> int:
        """The type of the elements, as kernels know it."""
        return CODE_OF_BITS[self.bits] if self.table is None else T4

    @property
    def code_shift(self) -> int:
        """Codes are always stored signed. Adding this to a stored one gives the code that it stands for."""
        return 1 << (self.bits - 1) if self.unsigned or self.table is not None else 0

    @property
    def planes(self) -> dict[str, Plane]:
        """By their names in `Parts` and in files, and in their order in memory."""
        planes = {"scales": Plane(dtype_of(self.scale_dtype), self.group_size)}
        if self.offset_dtype is not None:
            planes["offsets"] = Plane(dtype_of(self.offset_dtype), self.group_size)
        if self.scale_dtype == "int8":
            planes["block_scales"] = Plane(dtype_of("float16"), BLOCK)
        if self.offset_dtype == "uint8" and not self.zero_points:
            planes["block_offsets"] = Plane(dtype_of("float16"), BLOCK)
        return planes

    @property
    def has_blocks(self) -> bool:
        """Whether the scales or the offsets have two levels."""
        return any(plane.span == BLOCK for plane in self.planes.values())

    def scaling_bytes(self, k: int) -> int:
        """The size of one row of all the planes."""
        return sum(plane.width(k) * plane.dtype.itemsize for plane in self.planes.values())

    def nbytes(self, n: int, k: int, device_kind: str = "cpu") -> int:
        """The memory that an (n, k) weight takes, padding included."""
        return storage_bytes(device_kind, n, k, self.bits) + round_up(n, ROW_UNIT) * self.scaling_bytes(k)
