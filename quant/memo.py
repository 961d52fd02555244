"""Remembering what was derived from a caller's arrays for as long as their contents stay the same."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from octavo.core.device import Device
from octavo.core.records import Array
from octavo.quant.args import FingerprintArgs
from octavo.quant.kernels import kernels_for

T = TypeVar("T")


def fingerprints(op: str, home: Device, arrays: Sequence[Array]) -> list[int]:
    """A change to one 8-byte word always changes an array's fingerprint; any other escapes once in 2**64."""
    home.refuse_capture(op, "it checks on the host whether its weights have changed")
    totals = home.zeros((len(arrays),), np.int64)
    steps = []
    for index, array in enumerate(arrays):
        if not array.flags.c_contiguous or home.address(array) % 8:
            array = array.copy()
        steps += kernels_for(home).fingerprint(FingerprintArgs(array, array.nbytes, totals[index:]))
    home.run(steps)
    return home.download(totals).tolist()


class Memo:
    """An entry goes when the contents that it was built from change, or when the caller drops the object."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], dict[Hashable, tuple[Any, Any]]]] = {}
        self._lock = threading.RLock()

    def get(
        self,
        op: str,
        home: Device,
        owner: Any,
        arrays: Sequence[Array],
        key: Hashable,
        build: Callable[[], T],
    ) -> T:
        """`build()`, or its earlier result. `owner` is the caller's object behind the first of `arrays`."""
        while isinstance(getattr(owner, "base", None), type(owner)):  # a loop may slice a new view every time
            owner = owner.base
        state = [
            (a.shape, a.dtype, mark) for a, mark in zip(arrays, fingerprints(op, home, arrays), strict=True)
        ]
        key = (key, home.address(arrays[0]))
        identity = id(owner)
        with self._lock:
            if identity not in self._entries:
                try:
                    self._entries[identity] = (
                        weakref.ref(owner, lambda _: self._entries.pop(identity, None)),
                        {},
                    )
                except TypeError:  # its lifetime cannot be followed
                    return build()
            known = self._entries[identity][1]
            if key not in known or known[key][0] != state:
                known.pop(key, None)
                known[key] = state, build()
                home.synchronize()
            return known[key][1]
