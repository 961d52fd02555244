"""An emulated GPU, for the tests only: real CuPy and all of Octavo's host code, over a mock driver.

Two things are swapped: the functions through which CuPy and Octavo call CUDA, and NVRTC, for g++ with another
ptx.cuh. CuPy's modules look those functions up as they are imported, so `replace_cuda` must come first.
"""

import ctypes
import os
import re
import sys
from functools import cache
from types import SimpleNamespace

from octavo.core.cuda import compiler, driver, imports
from tests.emulator import api, build, memory, streams
from tests.emulator.api import GPUS
from tests.emulator.streams import CudaError, KernelFault

__all__ = ["GPUS", "CudaError", "KernelFault", "install", "replace_cuda", "settle"]

# How Py_BuildValue reads each C type in the signatures of CuPy's bindings.
FORMATS = {"int": "i", "unsigned int": "I", "intptr_t": "n", "size_t": "n", "PyObject *": "O"}

nvrtc_build = compiler.build  # the real one
_in_use = []  # what C code points at


def _locked(function):
    def call(*arguments):
        with streams.lock:
            result = function(*arguments)
        return 0 if result is None else result

    return call


def _entry_points(mock):
    return {name: getattr(mock, name) for name in vars(type(mock)) if not name.startswith("__")}


def _with_option(function):
    """After a flag of its own, Cython passes an optional int in a struct, behind the count of those given."""

    def call(*arguments):
        *required, _, options = arguments
        return function(*required, *([(ctypes.c_int * 2).from_address(options)[1]] if options else []))

    return call


def _replace(module, mock, wrap):
    """Swap a Cython module's functions, both for Python and for the modules that will import them as C."""
    python = ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", python))
    point_at = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", python)
    )
    for name, function in _entry_points(mock).items():
        function = _locked(function)
        setattr(module, name, function)
        if (capsule := module.__pyx_capi__.get(name)) is not None:
            result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", name_of(capsule).decode()).groups()
            kinds = [kind for kind in parameters.split(", ") if kind != "void"]
            if kinds and "__pyx_opt_args" in kinds[-1]:
                function = _with_option(function)
                kinds[-2:] = ["int", "intptr_t"]
            letters = "".join(FORMATS[kind] for kind in kinds if "__pyx_skip_dispatch" not in kind)
            arguments = f"({letters})".encode()
            _in_use.append((function, arguments))
            point_at(capsule, wrap(function, arguments, result.endswith("*"), -1 if result == "int" else 0))


def _source_as_module(source, *options, **keywords):
    import cupy

    module = cupy.cuda.Module()
    module.load(source.encode())
    return module


@cache
def replace_cuda():
    """Put the mock beneath CuPy, which must not have been imported, for the rest of the process."""
    assert "cupy" not in sys.modules, "CuPy was imported before the mock driver was installed"
    forward = {"forward.cpp": (build.HERE / "forward.cpp").read_text()}
    wrap = ctypes.PyDLL(build._library(forward, "forward.cpp", ["-O1"])).wrap
    wrap.argtypes = [ctypes.py_object, ctypes.c_char_p, ctypes.c_bool, ctypes.c_long]
    wrap.restype = ctypes.c_void_p
    from cupy_backends.cuda.api import driver as modules

    _replace(modules, api.Modules(), wrap)
    from cupy_backends.cuda.api import runtime

    _replace(runtime, api.Runtime(), wrap)
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is compiled into CuPy, and would call the real CUDA
    library = SimpleNamespace(**{name: _locked(f) for name, f in _entry_points(api.Driver()).items()})
    driver.library = lambda: library


@cache
def install():
    """Make the emulated GPUs ready for use, and return CuPy."""
    replace_cuda()
    import cupy

    cupy.cuda.compiler._compile_module_with_cache = _source_as_module
    cupy.cuda.set_allocator(memory.allocate)
    imports.import_nccl = lambda: None
    compiler.build = lambda kernel, arch: compiler.Binary(build.build(kernel, arch).encode(), 0, 0, 0)
    return cupy


def settle():
    """Run all the work that is held back, and raise if one of CUDA's rules has been broken."""
    try:
        with streams.lock:
            for capture in list(streams.captures):  # left by a test that failed
                capture.origin.end_capture()
            streams.finish_all()
        if streams.faults:
            raise CudaError(streams.faults[0])
    finally:
        streams.faults.clear()
