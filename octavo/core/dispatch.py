"""The one dispatch: the arrays of a call choose its device, and its results come back in their type."""

import sys
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from octavo.core.cpu.device import CPU
from octavo.core.device import Device, Shape, device_named
from octavo.core.dtypes import BFLOAT16, FLOATS, DType
from octavo.core.records import Array

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, DLPACK_MANAGED = 1, 2, 3, 13


class Call:
    """One call of a public operation, used as a context manager.

    It views each argument as a NumPy or CuPy array, without a copy, and checks that all are on one device.
    The first array also gives results their type and, on a GPU, the call its stream.
    """

    __slots__ = ("_contexts", "_first", "_like", "device", "op")
    device: Device

    def __init__(self, op: str) -> None:
        self.op = op
        self._first = ""
        self._like: Any = None
        self._contexts: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._contexts is not None:
            self._contexts.close()

    def on(self, name: str, device: Device) -> None:
        """Note that the argument `name` lives on `device`."""
        if not self._first:
            self._first, self.device = name, device
            if device is not CPU:
                self._contexts = ExitStack()
                self._contexts.enter_context(device.current())
        elif device is not self.device:
            raise ValueError(
                f"{self.op}: {name} is on {device.name} but {self._first} is on {self.device.name}; "
                "move one of them"
            )

    def array(self, name: str, value: Any) -> Array:
        if type(value) is np.ndarray:
            self.on(name, CPU)
            return value
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            self.on(name, CPU)
            return np.asarray(value)
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
            raise TypeError(
                f"{self.op}: {name} must be a NumPy, CuPy or DLPack array; got {type(value).__name__}"
            )
        return self._borrow(name, value)

    def _borrow(self, name: str, value: Any) -> Array:
        if getattr(value, "requires_grad", False):
            raise ValueError(f"{self.op}: {name} needs a gradient, but Octavo only infers; detach it")
        first = not self._first
        kind, index = value.__dlpack_device__()
        if kind in (DLPACK_CPU, DLPACK_PINNED):
            self.on(name, CPU)
            from_dlpack = np.from_dlpack
        elif kind in (DLPACK_CUDA, DLPACK_MANAGED):
            gpu: Any = device_named(self.op, f"cuda:{index}")
            self.on(name, gpu)
            if gpu.owns(value):
                return value
            if first and self._contexts is not None and _is_torch(value):
                stream = sys.modules["torch"].cuda.current_stream(index)
                self._contexts.enter_context(gpu.foreign_stream(stream.cuda_stream))
            from_dlpack = gpu.from_dlpack
        else:
            raise ValueError(f"{self.op}: {name} is on an unsupported device (DLPack type {int(kind)})")
        if first:
            self._like = value
        if _is_torch(value):
            torch = sys.modules["torch"]
            value = value.resolve_neg()
            if value.dtype == torch.bfloat16:  # NumPy's DLPack has no bfloat16
                return from_dlpack(value.view(torch.int16)).view(BFLOAT16)
        try:
            return from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:
            raise TypeError(f"{self.op}: {name} cannot be shared through DLPack: {error}") from error

    def floats(self, name: str, value: Any, shape: Shape | None = None) -> Array:
        array = self.array(name, value)
        if array.dtype not in FLOATS:
            raise TypeError(
                f"{self.op}: {name} must be float32, float16, bfloat16 or float64; got {array.dtype}"
            )
        if shape is not None and array.shape != shape:
            raise ValueError(f"{self.op}: {name} must have shape {shape}; got {array.shape}")
        return array

    def optional(self, name: str, value: Any, shape: Shape) -> Array | None:
        return None if value is None else self.floats(name, value, shape)

    def writable(self, name: str, array: Array) -> None:
        if self.device is CPU and not array.flags.writeable:
            raise ValueError(f"{self.op}: {name} is read-only")
        if not array.flags.c_contiguous and _overlaps_itself(array):
            raise ValueError(f"{self.op}: elements of {name} share memory (strides {array.strides})")

    def output(self, out: Any, shape: Shape, dtype: DType, inputs: dict[str, Array | None]) -> Array:
        """A new array, or the caller's `out`, which must not overlap `inputs`."""
        if out is None:
            return self.device.empty(shape, dtype)
        array = self.floats("out", out, shape)
        if array.dtype != dtype:
            raise TypeError(f"{self.op}: out must be {dtype}; got {array.dtype}")
        self.writable("out", array)
        for name, other in inputs.items():
            if other is not None and self.device.overlap(array, other):
                raise ValueError(f"{self.op}: out overlaps {name}")
        return array

    def result(self, array: Array) -> Any:
        """`array` in the type of the call's first array."""
        like = self._like
        if like is None:
            return array
        if _is_torch(like):
            torch = sys.modules["torch"]
            if array.dtype == BFLOAT16:
                return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
            return torch.from_dlpack(array)
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(array)
        library = sys.modules[type(like).__module__.partition(".")[0]]
        return library.from_dlpack(array) if hasattr(library, "from_dlpack") else array


def to_host(op: str, name: str, value: Any) -> np.ndarray:
    """A number, a list, or an array of any device, as a NumPy array."""
    if hasattr(value, "__dlpack_device__"):
        with Call(op) as call:
            array = call.array(name, value)
            return call.device.download(array)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{op}: {name} is not a rectangular array: {error}") from None


def host_integers(op: str, name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> np.ndarray:
    """Lengths, positions or indices as a new int64 NumPy array, each within bounds."""
    array = to_host(op, name, value)
    if array.size:
        if array.dtype.kind not in "iu":
            raise TypeError(f"{op}: {name} must hold integers; got {array.dtype}")
        for extreme in (int(array.min()), int(array.max())):
            if not least <= extreme <= most:
                raise ValueError(f"{op}: {name} must be from {least} to {most}; got {extreme}")
    return array.astype(np.int64, order="C")


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _overlaps_itself(array: Array) -> bool:
    reach = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False
