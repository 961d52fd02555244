"""What an operation needs from a device: memory, and a way to run a list of kernel steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np

from octavo.core.records import Array

Step: TypeAlias = Any  # a core.cpu.threads.Step or a core.cuda.launch.Launch
Shape: TypeAlias = tuple[int, ...]


class Program(Protocol):
    """Steps with their arguments packed, ready to run again and again. One thread runs it at a time."""

    def run(self) -> None: ...


class Device(ABC):
    name: str  # "cpu" or "cuda:N"
    kind: str  # "cpu" or "cuda": names each kernel folder's back end, and the weight layout it computes on

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: Any) -> Array: ...

    def lasting(self, shape: Shape, dtype: Any) -> Array:
        """Zeros for a weight or a cache, which will be streamed many times."""
        return self.zeros(shape, dtype)

    @abstractmethod
    def upload(self, host: np.ndarray) -> Array:
        """`host` on this device, contiguous. On the CPU that may be `host` itself."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """`array` in host memory. On the CPU that is `array` itself."""

    @abstractmethod
    def write(self, array: Array, host: np.ndarray) -> None:
        """Overwrite a contiguous array from host memory, in order with the kernels, without waiting."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def program(self, steps: Sequence[Step]) -> Program: ...

    def run(self, steps: Sequence[Step]) -> None:
        self.program(steps).run()

    def synchronize(self) -> None:  # noqa: B027 (the CPU has nothing to wait for)
        """Wait for the work queued so far."""

    def refuse_capture(self, op: str, reason: str) -> None:  # noqa: B027
        """Raise if the caller is recording a CUDA graph, which would replay stale host state."""

    def release(self) -> None:  # noqa: B027
        """Give pooled memory that nothing uses back to the system."""

    def sibling(self, index: int) -> "Device":
        """The device of this kind for the `index`-th rank on a host."""
        return self

    def current(self) -> AbstractContextManager[Any]:
        """A context in which arrays of this device may be indexed and copied."""
        return nullcontext()

    def kernels(self, folder: str) -> Any:
        """This device's back end of a kernel folder: `octavo.quant.cpu` for "quant" on the CPU."""
        return _back_end(folder, self.kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return device_named, ("unpickle", self.name)


@cache
def _back_end(folder: str, kind: str) -> Any:
    return import_module(f"octavo.{folder}.{kind}")


class Workspace:
    """Named buffers for what steps pass to each other. Steps that run in turn share a name's memory."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[str, Array] = {}

    def array(self, name: str, shape: Shape, dtype: Any) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            buffer = self._buffers[name] = self.device.empty((max(size, 16),), np.uint8)
        return buffer[:size].view(dtype).reshape(shape)

    def counters(self, count: int) -> Array:
        """At least `count` int32 zeros. A kernel that counts in them leaves them zero again."""
        buffer = self._buffers.get("counters")
        if buffer is None or buffer.size < count:
            buffer = self._buffers["counters"] = self.device.zeros((max(count, 4096),), np.int32)
        return buffer


def device_named(op: str, name: object) -> Device:
    if isinstance(name, Device):
        return name
    kind, colon, index = str(name).partition(":")
    if kind == "cpu" and not colon:
        from octavo.core.cpu.device import CPU

        return CPU
    if kind == "cuda" and (not colon or index.isdecimal()):
        from octavo.core.cuda.runtime import cuda_device

        return cuda_device(op, int(index) if colon else None)
    raise ValueError(f"{op}: device must be 'cpu', 'cuda' or 'cuda:N'; got {name!r}")
