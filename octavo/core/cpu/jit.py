"""Compiling with Numba: templated helper functions, and kernels that are called by address.

Every kernel has the one C signature `(arguments, first task, last task, scratch)`, so no shape, stride or
flag of an array can make a new one, and a table of steps can call any of them.
"""

import inspect
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import filelock  # noqa: F401 (compiling takes its locks, so it must be here before `hold_across_fork`)
import llvmlite
import numba
from numba import types
from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.untyped_passes import IRProcessing
from numba.extending import register_jitable

from octavo.core import cache, sources
from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.pointers import cast, record_reader
from octavo.core.cpu.target import CPU_NAME, FEATURES, HAS_AMX, TRIPLE
from octavo.core.forking import hold_across_fork

hold_across_fork(global_compiler_lock)

Const = Annotated[int, "const"]  # a template parameter: each value gets its own code, less the dead branches

_OPTIONS = {"error_model": "numpy", "_nrt": False}

register_jitable(forceinline=True, **_OPTIONS)(ceil_div)  # so that kernels can call it too


@register_pass(mutates_CFG=False, analysis_only=False)
class _FoldConstants(FunctionPass):
    """Turn `Const` arguments into constants, so that Numba prunes the branches on them before typing."""

    _name = "octavo_fold_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assign in block.find_insts(ir.Assign):
                if isinstance(assign.value, ir.Arg):
                    kind = state.args[assign.value.index]
                    if isinstance(kind, types.Literal):
                        assign.value = ir.Const(kind.literal_value, assign.loc)
                        state.func_ir._definitions[assign.target.name] = [assign.value]
        return True


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_FoldConstants, IRProcessing)
        passes.finalize()
        return [passes]


class _Function(CPUDispatcher):
    """Specialises on the values of `Const` parameters only; Numba would on every literal it is passed."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        hints = self.py_func.__annotations__
        names = self.py_func.__code__.co_varnames
        args = [
            a if hints[name] is Const else types.unliteral(a) for name, a in zip(names, args, strict=False)
        ]
        return super().get_call_template(args, kws)


def function(source: Callable[..., Any], forceinline: bool = False) -> Any:
    """A function that kernels can call."""
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return _Function(source, targetoptions={**options, "forceinline": forceinline}, pipeline_class=_Pipeline)


def inline(source: Callable[..., Any]) -> Any:
    """A function that always melts into its caller, as any that takes or returns a tile must."""
    return function(source, forceinline=True)


def native(name: str, source: Callable[..., None], body: Callable[..., None] | None = None) -> int:
    """The address of `source` as a C function of 64-bit integers, from the disk cache if it is there.

    The cache is keyed on the file that defines `body`, if `source` only wraps that, and on its imports.
    """
    target = (
        sys.version_info[:2],
        numba.__version__,
        llvmlite.__version__,
        TRIPLE,
        CPU_NAME,
        sorted(FEATURES),
        HAS_AMX,
    )
    digest = sources.digest(Path(inspect.getfile(body or source)))
    entry = cache.entry_name("cpu", name, (target, os.environ.get("NUMBA_OPT")), digest)
    with global_compiler_lock:
        with cache.reading(entry) as stored:
            if stored is not None:
                symbol, code = pickle.loads(stored)
                library = cpu_target.target_context.codegen().unserialize_library(code)
            else:
                symbol, library = _compile(name, source, entry)
        libraries[name] = library
        return library.get_pointer_to_function(symbol)


def _compile(name: str, source: Callable[..., None], entry: str) -> tuple[str, Any]:
    """The symbol of `source` and Numba's library that holds it. Both are stored as the cache's `entry`."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("Octavo's kernels cannot run uncompiled; unset NUMBA_DISABLE_JIT")
    cache.announce(entry)
    source.__qualname__ = name  # the symbol must not clash with one cached by another process
    signature = types.void(*[types.int64] * source.__code__.co_argcount)
    compiled = numba.cfunc(signature, **_OPTIONS)(source)
    if ".const.pickledata" in compiled.inspect_llvm():  # an exception, as a range whose step may be 0 has
        raise TypeError(f"the kernel {name} can raise, which its caller would never learn")
    library = compiled._library
    cache.write(entry, pickle.dumps((compiled.native_name, library.serialize_using_object_code())))
    return compiled.native_name, library


libraries: dict[str, Any] = {}  # keeps the loaded code alive, and its assembly within reach


class Kernel:
    """Decorates `f(a: Record, first, last, scratch, variant: Const)`, which does the tasks first..last-1.

    `scratch` points at the calling thread's own SCRATCH_BYTES. `kernel[variant]` is an address.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        self._source = source
        self._addresses: dict[int, int] = {}

    def __getitem__(self, variant: int) -> int:
        if variant not in self._addresses:
            with global_compiler_lock:
                if variant not in self._addresses:
                    self._addresses[variant] = self._load(variant)
        return self._addresses[variant]

    def _load(self, variant: int) -> int:
        source = self._source
        body = inline(source)
        read = record_reader(get_type_hints(source)["a"])
        byte = types.uint8

        def entry(args: int, first: int, last: int, scratch: int) -> None:
            body(read(args), first, last, cast(scratch, byte), variant)

        return native(f"{source.__module__.split('.')[1]}_{source.__name__}_{variant}", entry, source)
