"""The instructions of Intel's matrix unit, AMX. It has eight registers, each up to 16 rows of 64 bytes.

They are named by number, and the compiler does not allocate them. Only code under `HAS_AMX` may call these.
"""

from typing import Any

from llvmlite import ir
from numba import types

from octavo.core.cpu.pointers import I8, Definition, call_llvm, primitive

MATRIX_ROWS = 16
MATRIX_ROW_BYTES = 64

# The registers' shapes are a record of 64 bytes: a 1, then each one's bytes a row as an int16, and its rows.
SHAPES_BYTES = 64
WIDTHS_AT = 16
HEIGHTS_AT = 48


def _instruction(name: str, *registers: Any) -> Definition:
    """The registers come first, as constants. Then come an address and a stride, if it takes them."""

    def emit(builder: Any, *values: Any) -> None:
        numbers = [I8(register.literal_value) for register in registers]
        memory = list(values[len(registers) :])
        if memory:
            memory[0] = builder.bitcast(memory[0], I8.as_pointer())
        call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *numbers, *memory)

    return types.void, emit


@primitive
def save_shapes(record: Any) -> Definition:
    return _instruction("sttilecfg")


@primitive
def set_shapes(record: Any) -> Definition:
    """This clears every register. The record of a unit that was not in use puts it out of use again."""
    return _instruction("ldtilecfg")


@primitive
def load_matrix(register: Any, first: Any, stride_bytes: Any) -> Definition:
    return _instruction("tileloadd64", register)


@primitive
def store_matrix(register: Any, first: Any, stride_bytes: Any) -> Definition:
    return _instruction("tilestored64", register)


@primitive
def clear_matrix(register: Any) -> Definition:
    return _instruction("tilezero", register)


@primitive
def add_signed_product(sums: Any, left: Any, right: Any) -> Definition:
    """int32 `sums` += left @ right, exactly, for signed bytes. A row of `right` is a quad for each column."""
    return _instruction("tdpbssd", sums, left, right)


@primitive
def add_unsigned_product(sums: Any, left: Any, right: Any) -> Definition:
    """Likewise, where the bytes of `left` are unsigned."""
    return _instruction("tdpbusd", sums, left, right)
