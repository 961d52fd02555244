"""Raw memory for Numba kernels: typed pointers, records read from them, atomics and calls by address."""

import inspect
import operator
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from octavo.core.cpu.target import ARM, X86
from octavo.core.records import fields

Pointer: TypeAlias = Any  # inside a kernel: `p + i`, `p[i]` and `p[i] = v` count in elements
Definition: TypeAlias = tuple[Any, Callable[..., Any]]

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


class PointerType(types.CPointer):
    """Numba's C pointer, with addition."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer[{dtype}]"


register_model(PointerType)(models.PointerModel)


def primitive(define: Callable[..., Definition]) -> Any:
    """Make a kernel-side function from `define(*argument types) -> (result type, emit(builder, *values))`."""

    def typer(_: Any, *args: Any) -> Any:
        result, emit = define(*args)

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return result(*args), codegen

    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([context, *inspect.signature(define).parameters.values()])
    typer.__dict__["__signature__"] = signature
    typer.__name__ = define.__name__
    typer.__doc__ = define.__doc__
    return intrinsic(prefer_literal=True)(typer)


def llvm_type(numba_type: Any) -> Any:
    return cpu_target.target_context.get_value_type(numba_type)


def convert(builder: Any, value: Any, source: Any, target: Any) -> Any:
    return cpu_target.target_context.cast(builder, value, source, target)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@type_callable(operator.add)
def _type_advance(context: Any) -> Any:
    return lambda p, i: p if isinstance(p, PointerType) and isinstance(i, types.Integer) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [convert(builder, args[1], signature.args[1], types.int64)])


@primitive
def cast(pointer: Any, dtype: Any) -> Definition:
    """The same address, given as a pointer or an integer, as a pointer to `dtype`."""
    result = PointerType(dtype.instance_type)
    if isinstance(pointer, types.Integer):
        return result, lambda builder, value, _: builder.inttoptr(value, llvm_type(result))
    return result, lambda builder, value, _: builder.bitcast(value, llvm_type(result))


@primitive
def address_of(pointer: Any) -> Definition:
    """The address as an integer: 0, so false, for an argument that was None."""
    return types.int64, lambda builder, value: builder.ptrtoint(value, I64)


@primitive
def local(dtype: Any, size: Any) -> Definition:
    """A small uninitialised buffer on the stack."""
    element = dtype.instance_type
    return PointerType(element), lambda builder, *_: cgutils.alloca_once(
        builder, llvm_type(element), size.literal_value
    )


def _prefetch(locality: int) -> Definition:
    def emit(builder: Any, value: Any) -> None:
        read = I32(0)
        data = I32(1)
        line = builder.bitcast(value, I8.as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, I32(locality), data)

    return types.void, emit


@primitive
def prefetch(pointer: Any) -> Definition:
    """Start loading a cache line. Never faults, so it may point past an array's end."""
    return _prefetch(3)


@primitive
def prefetch_to_l2(pointer: Any) -> Definition:
    """As `prefetch`, but only as far as the second level, which can wait for more lines at once."""
    return _prefetch(2)


@cache
def _record_type(record: Any) -> Any:
    scalars = {int: types.int64, float: types.float32}
    members = [
        PointerType(getattr(types, kind))
        if isinstance(kind, str)
        else scalars.get(kind) or _record_type(kind)
        for kind in fields(record).values()
    ]
    return types.BaseTuple.from_types(members, record)


def record_reader(record: type) -> Any:
    """A kernel-side function that reads what `records.pack` wrote at an address."""

    def read(builder: Any, slots: Any, kind: Any) -> Any:
        if not isinstance(kind, types.BaseTuple):
            return builder.load(builder.inttoptr(next(slots), llvm_type(kind).as_pointer()))
        members = [read(builder, slots, member) for member in kind]
        return cpu_target.target_context.make_tuple(builder, kind, members)

    def read_record(address: Any) -> Definition:
        kind = _record_type(record)
        return kind, lambda builder, base: read(
            builder, (builder.add(base, I64(8 * i)) for i in count()), kind
        )

    return primitive(read_record)


@primitive
def atomic_load(pointer: Any) -> Definition:
    return types.int64, lambda builder, at: builder.load_atomic(at, "seq_cst", 8)


@primitive
def atomic_add(pointer: Any, amount: Any) -> Definition:
    """Returns the value before."""
    return types.int64, lambda builder, at, value: builder.atomic_rmw("add", at, value, "seq_cst")


@primitive
def atomic_swap(pointer: Any, new: Any) -> Definition:
    """Returns the value before."""
    return types.int64, lambda builder, at, value: builder.atomic_rmw("xchg", at, value, "seq_cst")


@primitive
def atomic_replace(pointer: Any, old: Any, new: Any) -> Definition:
    """Store `new` if the value is still `old`, and return whether it was."""
    return types.boolean, lambda builder, *values: builder.extract_value(
        builder.cmpxchg(*values, "seq_cst", "seq_cst"), 1
    )


@primitive
def pause() -> Definition:
    """Tell the core that this is a spin loop."""

    def emit(builder: Any) -> None:
        if X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif ARM:
            call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))

    return types.void, emit


@primitive
def call_address(function: Any, args: Any) -> Definition:
    """Call a C function with a tuple of word-sized arguments, and ignore its result."""

    def emit(builder: Any, address: Any, values: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(args))
        builder.call(builder.inttoptr(address, signature.as_pointer()), cgutils.unpack_tuple(builder, values))

    return types.void, emit
