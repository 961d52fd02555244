"""Launching kernels through the CUDA driver itself.

CuPy's launcher converts every argument on every call, and cannot ask for a launch that overlaps the one
before it. Here a launch is laid out once, and running it is a single foreign call.
"""

import ctypes
import sys
from functools import cache
from typing import Any

from octavo.core.cuda.launch import EARLY_START, Kernel

PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_uint32 * 16))


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


_START_EARLY = _Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class ReadyLaunch:
    """One launch, laid out for the driver. `arguments` holds its packed record, and may be rewritten between
    runs: the driver copies it. One thread runs it at a time, with the GPU's context current.
    """

    def __init__(self, kernel: Kernel, function: int, blocks: int, arguments: bytes, arch: int) -> None:
        self._name = kernel.name
        self.arguments = ctypes.create_string_buffer(arguments, len(arguments))
        self._config = Config((blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
        if kernel.starts_early and arch >= EARLY_START:
            self._config.attributes = ctypes.pointer(_START_EARLY)
            self._config.attribute_count = 1
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(self.arguments))
        self._call = (ctypes.byref(self._config), ctypes.c_void_p(function), parameters, None)
        self._launch = library().cuLaunchKernelEx

    def run(self, stream: int) -> None:
        self._config.stream = stream
        if status := self._launch(*self._call):
            name = ctypes.c_char_p()
            library().cuGetErrorName(status, ctypes.byref(name))
            raise RuntimeError(f"cannot launch {self._name}: {(name.value or b'unknown error').decode()}")
