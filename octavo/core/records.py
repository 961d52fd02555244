"""Argument records: how a kernel on either back end receives its arguments.

A record is a NamedTuple whose fields are ints, floats, pointers or other records. On the Python side a
pointer field holds an array (or None), so a record keeps its memory alive; `pack` turns it into bytes,
eight a field, which a Numba kernel reads back as the same NamedTuple and a CUDA kernel as a struct.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

from octavo.core.dtypes import CODES

Array: TypeAlias = Any  # a NumPy or a CuPy array
ArrayLike: TypeAlias = Any  # a user's array: of those two, PyTorch, or any library that can lend its memory
Tensor: TypeAlias = Any  # one of PyTorch's
Record: TypeAlias = tuple[Any, ...]

Bytes = Annotated[Any, "uint8"]
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]


class Matrix(NamedTuple):
    """A 2-D array of any dtype. Strides are in bytes."""

    data: Bytes
    dtype: int
    row_stride: int
    col_stride: int


class Heads(NamedTuple):
    """A (batch, tokens, heads, dim) array of any dtype. Strides are in bytes."""

    data: Bytes
    dtype: int
    batch_stride: int
    token_stride: int
    head_stride: int
    dim_stride: int


NO_MATRIX = Matrix(None, 0, 0, 0)
NO_HEADS = Heads(None, 0, 0, 0, 0, 0)


def matrix(array: Array | None) -> Matrix:
    """A 2-D array as it is, or a 1-D array repeated for every row."""
    if array is None:
        return NO_MATRIX
    strides = array.strides
    return Matrix(array, CODES[array.dtype], strides[0] if len(strides) == 2 else 0, strides[-1])


def heads(array: Array | None) -> Heads:
    """A 4-D array whose axes of length 1 broadcast."""
    if array is None:
        return NO_HEADS
    strides = (stride if size != 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True))
    return Heads(array, CODES[array.dtype], *strides)


def fields(record: type) -> dict[str, Any]:
    """Field name -> int, float, a record class, or the name of a pointer's element type."""
    hints = get_type_hints(record, include_extras=True)
    return {name: getattr(hint, "__metadata__", (hint,))[0] for name, hint in hints.items()}


def leaves(record: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted name, kind) of every eight-byte slot, in memory order."""
    for name, kind in fields(record).items():
        if isinstance(kind, type) and issubclass(kind, tuple):
            yield from leaves(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


@cache
def _packing(record: type) -> tuple[struct.Struct, list[tuple[int, int]], list[int]]:
    """The byte format, the spans that nested records expand (outermost first), and the pointer slots."""
    nested: list[tuple[int, int]] = []
    kinds = list(fields(record).values())
    slot = 0
    while slot < len(kinds):
        if isinstance(kinds[slot], type) and issubclass(kinds[slot], tuple):
            nested.append((slot, slot + 1))
            kinds[slot : slot + 1] = fields(kinds[slot]).values()
        else:
            slot += 1
    layout = struct.Struct("=" + "".join("f4x" if kind is float else "q" for kind in kinds))
    return layout, nested, [slot for slot, kind in enumerate(kinds) if isinstance(kind, str)]


def pointers(record: Record) -> list[tuple[int, Array]]:
    """(slot, array) for each pointer field."""
    _, nested, slots = _packing(type(record))
    values = _flat(record, nested)
    return [(slot, values[slot]) for slot in slots]


def _flat(record: Record, nested: list[tuple[int, int]]) -> list[Any]:
    values = list(record)
    for start, stop in nested:
        values[start:stop] = values[start]
    return values


def pack(record: Record, address: Callable[[Array], int]) -> bytes:
    layout, nested, slots = _packing(type(record))
    values = _flat(record, nested)
    for slot in slots:
        array = values[slot]
        values[slot] = 0 if array is None else address(array)
    return layout.pack(*values)
