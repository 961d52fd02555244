"""The one dispatch: the arrays of a call choose its device, and its results come back in their type."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from octavo.core.cpu.device import CPU
from octavo.core.device import Device, Shape, Workspace, device_named
from octavo.core.dtypes import BFLOAT16, FLOATS, DType
from octavo.core.libraries import is_tensor, torch_library
from octavo.core.plans import eager_plans
from octavo.core.records import Array, ArrayLike

if TYPE_CHECKING:
    from octavo.core.cuda.device import Cuda

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, DLPACK_MANAGED = 1, 2, 3, 13


class Call:
    """One call of a public operation, used as a context manager.

    It views each argument as a NumPy or CuPy array, without a copy, and checks that all are on one device.
    The first array also gives results their type and, on a GPU, the call its stream. The streams of other
    libraries' arrays are ordered before the call, and after it.
    """

    __slots__ = ("_context", "_first", "_like", "_read_only", "_scope", "device", "op")
    device: Device

    def __init__(self, op: str) -> None:
        self.op = op
        self._first = ""
        self._like: object = None
        self._context: AbstractContextManager[Any] | None = None
        self._read_only: tuple[Array, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._context is not None:
            self._context.__exit__(None, None, None)

    @property
    def workspace(self) -> Workspace:
        """Scratch that this thread's calls on this stream share. It serves steps that are run at once."""
        return eager_plans(self.device).lane().workspace

    def on(self, name: str, device: Device, array: object = None) -> None:
        """Note that the argument `name`, which is `array` if it is one, lives on `device`."""
        if not self._first:
            self._first = name
            self.device = device
            if device is not CPU:
                context = _gpu(device).following(array)
                self._scope = context.__enter__()
                self._context = context
        elif device is not self.device:
            raise ValueError(
                f"{self.op}: {name} is on {device.name} but {self._first} is on {self.device.name}; "
                "move one of them"
            )

    def array(self, name: str, value: ArrayLike) -> Array:
        """A view of the argument `name`, of any shape and dtype."""
        if type(value) is np.ndarray:
            self.on(name, CPU)
            return value
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            self.on(name, CPU)
            return np.asarray(value)
        if getattr(value, "requires_grad", False):
            raise ValueError(f"{self.op}: {name} needs a gradient, but Octavo only infers; detach it")
        if isinstance(value, np.ndarray) or not is_array(value):
            raise TypeError(
                f"{self.op}: {name} must be a NumPy, CuPy or DLPack array; got {type(value).__name__}"
            )
        if is_tensor(value) and torch_library().is_tracing():
            raise TypeError(f"{self.op}: PyTorch cannot record this call; use the layers of octavo.torch")
        first = not self._first
        device = self._device_of(name, value)
        self.on(name, device, value)
        try:
            array = _view_on_host(value) if device is CPU else _gpu(device).view(self._scope, value)
        except (BufferError, RuntimeError, TypeError) as error:
            raise TypeError(f"{self.op}: {name} cannot be shared through DLPack: {error}") from error
        if not hasattr(value, "__dlpack_device__"):
            if value.__cuda_array_interface__["data"][1]:
                self._read_only += (array,)
        elif first and array is not value:
            self._like = value
        return array

    def _device_of(self, name: str, value: ArrayLike) -> Device:
        if not hasattr(value, "__dlpack_device__"):
            current = device_named(self.op, "cuda")
            index = _gpu(current).index_of(value.__cuda_array_interface__)
            if index is None:  # an empty array is nowhere
                return self.device if self._first and self.device is not CPU else current
            if index < 0:
                raise ValueError(f"{self.op}: {name} has a __cuda_array_interface__, but is not on a GPU")
            return device_named(self.op, f"cuda:{index}")
        kind, index = value.__dlpack_device__()
        if kind in (DLPACK_CPU, DLPACK_PINNED):
            return CPU
        if kind not in (DLPACK_CUDA, DLPACK_MANAGED):
            raise ValueError(f"{self.op}: {name} is on an unsupported device (DLPack type {int(kind)})")
        return (
            torch_library().meet(self.op, index)
            if is_tensor(value)
            else device_named(self.op, f"cuda:{index}")
        )

    def floats(self, name: str, value: ArrayLike, shape: Shape | None = None) -> Array:
        """A view of an argument that must hold floats, and have `shape` if that is given."""
        array = self.array(name, value)
        if array.dtype not in FLOATS:
            raise TypeError(
                f"{self.op}: {name} must be float32, float16, bfloat16 or float64; got {array.dtype}"
            )
        if shape is not None and array.shape != shape:
            raise ValueError(f"{self.op}: {name} must have shape {shape}; got {array.shape}")
        return array

    def optional(self, name: str, value: ArrayLike | None, shape: Shape) -> Array | None:
        """As `floats`, for an argument that may be None."""
        return None if value is None else self.floats(name, value, shape)

    def writable(self, name: str, array: Array) -> None:
        """Raise unless kernels may write each element of `array`."""
        if not array.flags.writeable if self.device is CPU else any(array is a for a in self._read_only):
            raise ValueError(f"{self.op}: {name} is read-only")
        if not array.flags.c_contiguous and _overlaps_itself(array):
            raise ValueError(f"{self.op}: elements of {name} share memory (strides {array.strides})")

    def output(
        self, out: ArrayLike | None, shape: Shape, dtype: DType, inputs: dict[str, Array | None]
    ) -> Array:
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

    def result(self, array: Array) -> ArrayLike:
        """`array` in the type of the call's first array."""
        like = self._like
        if like is None:
            return array
        if is_tensor(like):
            if self.device is not CPU:
                return _gpu(self.device).as_tensor(array)
            torch = sys.modules["torch"]
            if array.dtype == BFLOAT16:
                return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
            return torch.from_dlpack(array)
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(array)
        library = sys.modules[type(like).__module__.partition(".")[0]]
        return library.from_dlpack(array) if hasattr(library, "from_dlpack") else array


@contextmanager
def tensor_call(op: str, device: Device) -> Iterator[Call]:
    """A call on `device` that has no array among its arguments, but gives PyTorch tensors as its results."""
    import torch

    with Call(op) as call:
        call.array("the device", torch.empty(0, dtype=torch.uint8, device=device.name))
        yield call


def is_array(value: object) -> bool:
    """Whether `value` is an array of some library, rather than a number or a list."""
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")


def to_host(op: str, name: str, value: Any) -> np.ndarray:
    """A number, a list, or an array of any device, as a NumPy array."""
    if is_array(value):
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
        # After a product has emptied the caches, NumPy's two reductions take 15 us however few the values.
        values = array.ravel().tolist() if array.size <= 64 else (int(array.min()), int(array.max()))
        for extreme in (min(values), max(values)):
            if not least <= extreme <= most:
                raise ValueError(f"{op}: {name} must be from {least} to {most}; got {extreme}")
    return array.astype(np.int64, order="C")


def _gpu(device: Device) -> "Cuda":
    return cast("Cuda", device)


def _view_on_host(value: ArrayLike) -> np.ndarray:
    if is_tensor(value):
        torch = torch_library().module
        value = value.resolve_neg()
        if value.dtype == torch.bfloat16:  # NumPy's DLPack has no bfloat16
            return np.from_dlpack(value.view(torch.int16)).view(BFLOAT16)
    return np.from_dlpack(value)


def _overlaps_itself(array: Array) -> bool:
    reach = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False
