"""The CPU as a device. Importing this does not import Numba."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from octavo.core.cpu.memory import CACHE_LINE, address, aligned_zeros, lasting_zeros
from octavo.core.device import Device, Program, Shape, Slot, Step, Stream
from octavo.core.forking import LOADING


@cache
def _step_table() -> Any:
    with LOADING:
        from octavo.core.cpu.threads import StepTable

    return StepTable


class Cpu(Device):
    name = kind = "cpu"

    def empty(self, shape: Shape, dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> np.ndarray:
        return aligned_zeros(shape, dtype)

    def scratch(self, size: int) -> np.ndarray:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        return memory[-address(memory) % CACHE_LINE :][:size]

    def lasting(self, shape: Shape, dtype: Any) -> np.ndarray:
        return lasting_zeros(shape, dtype)

    def upload(self, host: np.ndarray) -> np.ndarray:
        return np.asarray(host, order="C")

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def write(self, array: np.ndarray, host: np.ndarray) -> None:
        array[...] = host

    def address(self, array: np.ndarray) -> int:
        return address(array)

    def addresses_for(self, stream: Stream, arrays: Sequence[np.ndarray]) -> Iterable[int]:
        return map(address, arrays)

    def overlap(self, a: np.ndarray, b: np.ndarray) -> bool:
        try:
            return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def program(self, steps: Sequence[Step]) -> Program:
        return _step_table()(steps)

    def rewritable(self, stream: Stream, steps: Sequence[Step]) -> tuple[Callable[[], None], list[Slot]]:
        table = _step_table()(steps)
        return table.run, table.disown(steps)


CPU = Cpu()
