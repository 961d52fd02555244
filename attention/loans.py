"""Noticing when an array that a cache wraps no longer has the memory that it had."""

from typing import Any

import numpy as np

from octavo.core.cpu.memory import address
from octavo.core.dispatch import Call
from octavo.core.records import ArrayLike


class Loan:
    """A caller's array that outlives the call that received it.

    A view keeps the array alive, but not its memory: PyTorch's `resize_` and `set_` free that under any view.
    """

    def __init__(self, name: str, source: ArrayLike) -> None:
        self._name = name
        self._source = source
        self._place = self._locate()

    def check(self, op: str, writing: bool) -> None:
        """Raise unless the array is where and what it was, and can take a write if one is to come."""
        if self._locate() != self._place:
            raise ValueError(f"{op}: the wrapped {self._name} was resized or moved; wrap it again")
        if writing and isinstance(self._source, np.ndarray) and not self._source.flags.writeable:
            raise ValueError(f"{op}: the wrapped {self._name} is read-only")

    def _locate(self) -> tuple[Any, ...]:
        source = self._source
        if isinstance(source, np.ndarray):
            return address(source), source.shape, source.strides, source.dtype
        if hasattr(source, "untyped_storage"):  # a PyTorch tensor
            size = source.untyped_storage().nbytes()
            return source.data_ptr(), size, source.shape, source.stride(), source.dtype
        if type(source).__module__.partition(".")[0] == "cupy":  # which never moves an array
            return ()
        with Call("KVCache") as call:
            array = call.array(self._name, source)
            return call.device.address(array), array.shape, array.strides, array.dtype
