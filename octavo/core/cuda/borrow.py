"""Viewing other libraries' GPU arrays as CuPy's, and back, with their streams ordered both ways."""

from math import prod
from typing import Any

import cupy
import numpy as np
from cupy.cuda import MemoryPointer, UnownedMemory

from octavo.core.cuda import streams
from octavo.core.cuda.memory import Borrowed
from octavo.core.cuda.scope import Scope, torch_stream
from octavo.core.libraries import is_tensor, torch_library
from octavo.core.records import Array, Tensor


def view(scope: Scope, value: Any) -> Array:
    """`value`, which is on the scope's GPU, as a CuPy array. Raises TypeError if it cannot be one."""
    if isinstance(value, cupy.ndarray):
        scope.share_with(scope.cupy_stream)
        return value
    if is_tensor(value):
        scope.share_with(torch_stream(scope.index))
        return _view_tensor(scope.index, value.resolve_neg())
    if hasattr(value, "__dlpack_device__"):
        scope.share_with(None)  # DLPack orders the way in, but does not name the producer's stream
        return cupy.from_dlpack(value)
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask")
    handle = interface.get("stream")
    scope.share_with(None if handle is None else streams.foreign(handle))
    shape = tuple(interface["shape"])
    dtype = np.dtype(interface["typestr"])
    memory = UnownedMemory(interface["data"][0] or 0, prod(shape) * dtype.itemsize, value, scope.index)
    return cupy.ndarray(shape, dtype, MemoryPointer(memory, 0), interface.get("strides"))


def index_of(interface: dict[str, Any]) -> int | None:
    """The GPU that a `__cuda_array_interface__` points into; None if it is empty, and negative for none."""
    address = interface["data"][0]
    if not address:
        return None
    attributes = cupy.cuda.runtime.pointerGetAttributes(address)
    return -1 if attributes.type == cupy.cuda.runtime.memoryTypeUnregistered else attributes.device


def _view_tensor(index: int, tensor: Tensor) -> Array:
    torch = torch_library()
    if tensor.dtype not in torch.numpy_dtypes:
        raise TypeError(f"it holds {tensor.dtype}")
    strides = torch.strides(tensor)
    memory = Borrowed(tensor.data_ptr(), tensor.nbytes, tensor, index)
    memory.tensor = tensor
    return cupy.ndarray(
        tuple(tensor.shape), torch.numpy_dtypes[tensor.dtype], MemoryPointer(memory, 0), strides
    )


def as_tensor(array: Array) -> Tensor:
    """A result as a tensor, in PyTorch's own storage if the call used that, so `record_stream` works."""
    torch = torch_library()
    empty = torch.allocate(f"cuda:{array.data.device_id}", (0,) if array.size else array.shape, array.dtype)
    if not array.size:
        return empty
    owner = getattr(array.data.mem, "tensor", None)
    if owner is None:
        return torch.module.from_dlpack(array)
    storage = owner.untyped_storage()
    offset = (array.data.ptr - storage.data_ptr()) // array.itemsize
    return empty.set_(storage, offset, array.shape, [stride // array.itemsize for stride in array.strides])
