"""What an operation needs from a device: memory, and a way to run a list of kernel steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from octavo.core.forking import LOADING
from octavo.core.records import Array

Step: TypeAlias = Any  # a core.cpu.threads.Step or a core.cuda.launch.Launch
Stream: TypeAlias = Any  # one of CuPy's; None on the CPU
Shape: TypeAlias = tuple[int, ...]


class Program(Protocol):
    """Steps with their arguments packed, ready to run again and again. One thread runs it at a time."""

    def run(self) -> None: ...


class Slot(NamedTuple):
    """Where packed steps hold the address of `array`: in `words[place]`, which may be rewritten."""

    words: memoryview
    place: int
    array: Array


class Device(ABC):
    """The CPU or one GPU. On a GPU, work is queued on the calling thread's current stream."""

    name: str  # "cpu" or "cuda:N"
    kind: str  # "cpu" or "cuda": names each kernel folder's back end, and the weight layout it computes on

    @abstractmethod
    def empty(self, shape: Shape, dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike) -> Array: ...

    def scratch(self, size: int) -> Array:
        """Bytes that hold anything, and start where the device reads them fastest."""
        return self.empty((size,), np.uint8)

    def lasting(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Zeros for a weight or a cache, which will be streamed many times."""
        return self.zeros(shape, dtype)

    @abstractmethod
    def upload(self, host: np.ndarray) -> Array:
        """`host` on this device, contiguous. On the CPU that may be `host` itself."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """`array` in host memory. On the CPU that is `array` itself."""

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """Queue a copy of a contiguous array. The function returned waits for it, and for no later work."""
        return np.array(self.download(array)).view

    @abstractmethod
    def write(self, array: Array, host: np.ndarray) -> None:
        """Overwrite a contiguous array from host memory, in order with the kernels, without waiting."""

    def write_on(self, stream: Stream, array: Array, host: np.ndarray) -> None:
        """`write`, on a stream that is not being captured."""
        self.write(array, host)

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def overlap(self, a: Array, b: Array) -> bool: ...

    @abstractmethod
    def program(self, steps: Sequence[Step]) -> Program: ...

    @abstractmethod
    def rewritable(self, stream: Stream, steps: Sequence[Step]) -> tuple[Callable[[], None], list[Slot]]:
        """A function that runs `steps` on `stream`, and the slots of their pointers.

        Unlike a program, it does not keep the steps' arrays alive.
        """

    def run(self, steps: Sequence[Step]) -> None:
        self.program(steps).run()

    def stream(self) -> Stream:
        return None

    def stream_key(self) -> int:
        """A number that differs between streams that may run at once."""
        return 0

    def uses(self, arrays: Sequence[Array]) -> None:  # noqa: B027 (the CPU has no streams)
        """Note that CuPy's own operations on the current stream touch these long-lived arrays."""

    @abstractmethod
    def addresses_for(self, stream: Stream, arrays: Sequence[Array]) -> Iterable[int]:
        """The addresses of long-lived arrays that a stream, which is not being captured, is about to use."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work queued so far on the current stream."""

    def capturing(self) -> bool:
        """Whether the caller is recording the current stream as a CUDA graph."""
        return False

    def graph_store(self) -> dict[Hashable, Any] | None:
        """While `capturing`, a dictionary that lives as long as the caller's graph."""
        return None

    def refuse_capture(self, op: str, reason: str) -> None:
        """Raise if the caller is recording a CUDA graph, which would replay stale host state."""
        if self.capturing():
            raise RuntimeError(f"{op} cannot be captured in a CUDA graph: {reason}")

    def release(self) -> None:  # noqa: B027
        """Give pooled memory that nothing uses back to the system."""

    def sibling(self, index: int) -> "Device":
        """The device of this kind for the `index`-th rank on a host."""
        return self

    def make_current(self) -> None:  # noqa: B027
        """Make this the process's GPU for good, so that a rank takes no memory on the first one."""

    def current(self) -> AbstractContextManager[Any]:
        """A context in which arrays of this device may be made, indexed and copied."""
        return nullcontext()

    def kernels(self, folder: str) -> Any:
        """This device's back end of a kernel folder: `octavo.quant.cpu` for "quant" on the CPU."""
        return _back_end(folder, self.kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return device_named, ("unpickle", self.name)


@cache
def _back_end(folder: str, name: str) -> Any:
    with LOADING:
        return import_module(f"octavo.{folder}.{name}")


class Workspace:
    """Named buffers for what steps pass to each other. Steps that run in turn share a name's memory.

    It serves one stream. An array of more than `largest` bytes gets memory of its own, which is not kept.
    """

    def __init__(self, device: Device, largest: int | None = None) -> None:
        self.device = device
        self._largest = largest
        self._buffers: dict[str, Array] = {}

    def array(self, name: str, shape: Shape, dtype: DTypeLike) -> Array:
        """A contiguous array that holds whatever was last left under `name`."""
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            if self._largest is not None and size > self._largest:
                return self.device.scratch(size).view(dtype).reshape(shape)
            # Plans keep the buffers that they were made with, so one that serves many grows by doubling.
            room = size if self._largest is None else 1 << (size - 1).bit_length()
            buffer = self._buffers[name] = self.device.scratch(max(room, 16))
        return buffer[:size].view(dtype).reshape(shape)

    def counters(self, count: int) -> Array:
        """At least `count` int32 zeros. A kernel that counts in them leaves them zero again."""
        buffer = self._buffers.get("counters")
        if buffer is None or buffer.size < count:
            buffer = self._buffers["counters"] = self.device.zeros((max(count, 4096),), np.int32)
        return buffer

    def holds(self, address: int) -> bool:
        """Whether `address` lies in one of the buffers."""
        return any(0 <= address - self.device.address(b) < b.nbytes for b in self._buffers.values())


def device_named(op: str, name: object) -> Device:
    """The device that "cpu", "cuda" or "cuda:N" names."""
    if isinstance(name, Device):
        return name
    kind, colon, index = str(name).partition(":")
    if kind == "cpu" and not colon:
        return _back_end("core", "cpu.device").CPU
    if kind == "cuda" and (not colon or index.isdecimal()):
        return _back_end("core", "cuda.runtime").cuda_device(op, int(index) if colon else None)
    raise ValueError(f"{op}: device must be 'cpu', 'cuda' or 'cuda:N'; got {name!r}")
