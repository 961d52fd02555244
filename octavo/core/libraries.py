"""The array libraries whose calls can be replayed, and the little that a replay needs from each.

These methods run on every call, so they read an array's own attributes and convert nothing.
"""

import sys
from collections.abc import Hashable
from functools import cache
from typing import Any, Protocol

import numpy as np

from octavo.core.cpu.device import CPU
from octavo.core.cpu.memory import address
from octavo.core.device import Device, Shape, device_named
from octavo.core.dtypes import BFLOAT16, DType
from octavo.core.records import Array, Tensor

ALIGNMENT = 16  # the choice of a CUDA kernel may depend on an address modulo this


class Library(Protocol):
    def outline(self, array: Any) -> tuple[Hashable, int]:
        """All that checks and planning can learn of an array but for its address; and that address."""

    def strides(self, array: Any) -> Shape:
        """In bytes."""

    def site(self, array: Any) -> tuple[Device, int | None]:
        """The array's device, and the key of the library's current stream; None if that is being captured."""

    def empty(self, like: Any, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """A new array on the device of `like`, and its address."""


class _NumPy:
    def outline(self, array: Array) -> tuple[Hashable, int]:
        return (array.shape, array.strides, array.dtype, array.flags.writeable), address(array)

    def strides(self, array: Array) -> Shape:
        return array.strides

    def site(self, array: Array) -> tuple[Device, int | None]:
        return CPU, 0

    def empty(self, like: Array, shape: Shape, dtype: DType) -> tuple[Array, int]:
        array = np.empty(shape, dtype)
        return array, address(array)


class Torch:
    """PyTorch, once the user has imported it."""

    def __init__(self) -> None:
        self.module = torch = sys.modules["torch"]
        names = ("float16", "float32", "float64", "bool", "int8", "int16", "int32", "int64")
        unsigned = ("uint8", "uint16", "uint32", "uint64")
        self.dtypes = {np.dtype(name): getattr(torch, name) for name in (*names, *unsigned)}
        self.dtypes[BFLOAT16] = torch.bfloat16
        self.numpy_dtypes = {theirs: ours for ours, theirs in self.dtypes.items()}
        self._gpus: dict[int, Any] = {}
        # Triton and Inductor ask in the same way, since the public function is slow: it builds a Stream.
        self.current_stream = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
        )

    def outline(self, array: Tensor) -> tuple[Hashable, int]:
        try:
            at = array.data_ptr()
            flags = (array.requires_grad, array.is_neg(), at % ALIGNMENT)
            return (array.shape, array.stride(), array.dtype, array.device, flags), at
        except RuntimeError:  # a sparse or nested tensor, which the checks refuse
            return object(), 0

    def strides(self, array: Tensor) -> Shape:
        return tuple(stride * array.itemsize for stride in array.stride())

    def site(self, array: Tensor) -> tuple[Device, int | None]:
        if self.is_tracing():  # which the checks refuse
            return CPU, None
        if not array.is_cuda:
            return CPU, 0
        index = array.get_device()
        gpu = self._gpus.get(index)
        if gpu is None:  # the first call goes through the checks, which name what may be missing
            return CPU, None
        return gpu, gpu.eager_key(self.current_stream(index))

    def is_tracing(self) -> bool:
        """Whether `torch.jit.trace` or `make_fx` is recording. It would take a result for a constant."""
        state = self.module._C
        return state._is_tracing() or (
            state._len_torch_dispatch_stack() > 0
            and state._get_dispatch_mode(state._TorchDispatchModeKey.PROXY) is not None
        )

    def meet(self, op: str, index: int) -> Any:
        """The GPU with this index, on which calls can be replayed from now on."""
        return self._gpus.get(index) or self._gpus.setdefault(index, device_named(op, f"cuda:{index}"))

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, int]:
        tensor = self.allocate(like.device, shape, dtype)
        return tensor, tensor.data_ptr()

    def allocate(self, device: Any, shape: Shape, dtype: DType) -> Tensor:
        """`torch.empty`, to which CuPy's pool yields its spare memory if need be."""
        try:
            return self.module.empty(shape, dtype=self.dtypes[dtype], device=device)
        except self.module.cuda.OutOfMemoryError:
            for gpu in self._gpus.values():
                gpu.free_spare_memory()
        return self.module.empty(shape, dtype=self.dtypes[dtype], device=device)


LIBRARIES: dict[type, Library] = {np.ndarray: _NumPy()}  # by exact type; others join when they are first met


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_library() -> Torch:
    return _torch_library(sys.modules["torch"])


@cache
def _torch_library(torch: Any) -> Torch:
    library = LIBRARIES[torch.Tensor] = LIBRARIES[torch.nn.Parameter] = Torch()
    return library
