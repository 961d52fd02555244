"""Steps for the CPU, and the tables into which they are packed for the pool's threads to walk."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.core.cpu import scheduler
from octavo.core.cpu.memory import address, aligned_zeros
from octavo.core.cpu.pool import SCRATCH_BYTES, compiled, current_pool
from octavo.core.cpu.scheduler import STREAM
from octavo.core.device import Slot
from octavo.core.records import Record, pack, pointers

_ROW = struct.Struct("=7q8x")


class Step(NamedTuple):
    """Tasks 0..tasks-1 of a kernel. They may run in any order; the next step starts when all are done."""

    kernel: int
    args: Record
    tasks: int
    least: int = 1  # tasks worth a claim: a step with no more than this does not wake the pool
    most: int = 1 << 40  # the longest claim: 1 for tasks of very unequal cost
    stream: np.ndarray | None = None  # what the tasks read from memory in order, `task_bytes` each
    task_bytes: int = 0


class _Caller(threading.local):
    def __init__(self) -> None:
        memory = aligned_zeros((SCRATCH_BYTES,), np.uint8)
        self.scratch = memory, address(memory)


_caller = _Caller()


class StepTable:
    """Steps packed for `scheduler.lead`: a line for each, a closing line, then their arguments."""

    def __init__(self, steps: Sequence[Step]) -> None:
        # Only the arrays are kept. A model's thousands of records would bring on full garbage collections.
        alive = [step.stream for step in steps]
        self._alive: Any = alive

        def kept_address(array: np.ndarray) -> int:
            alive.append(array)
            return address(array)

        self._lead = compiled(scheduler.lead)
        records = [pack(step.args, kept_address) for step in steps]
        offset = _ROW.size * (len(steps) + 1)
        self._memory = memory = bytearray(offset + sum(map(len, records)) + _ROW.size)
        self._base = base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        row = -base % _ROW.size
        self._table = base + row
        self._parallel = False
        self._arguments: list[int] = []  # the address of each step's
        offset += row
        for (kernel, _, tasks, least, most, stream, task_bytes), record in zip(steps, records, strict=True):
            start = 0 if stream is None else address(stream)
            _ROW.pack_into(memory, row, kernel, base + offset, tasks, least, most, start, task_bytes)
            memory[offset : offset + len(record)] = record
            self._arguments.append(base + offset)
            row += _ROW.size
            offset += len(record)
            self._parallel |= tasks > least

    def disown(self, steps: Sequence[Step]) -> list[Slot]:
        """Stop keeping the arrays of the table's `steps` alive, and tell where it holds their addresses."""
        self._alive = None
        start = self._table - self._base
        words = memoryview(self._memory)[start : start + (len(self._memory) - start) // 8 * 8].cast("q")
        slots = []
        for index, (step, arguments) in enumerate(zip(steps, self._arguments, strict=True)):
            first = (arguments - self._table) // 8
            slots += [Slot(words, first + slot, array) for slot, array in pointers(step.args)]
            slots.append(Slot(words, index * _ROW.size // 8 + STREAM, step.stream))
        return [slot for slot in slots if slot.array is not None]

    def run(self) -> None:
        pool = current_pool() if self._parallel else None
        # At exit, Python frees a daemon thread's `threading.local` while its kernel runs, but not its frames.
        _memory, scratch = _caller.scratch
        self._lead(pool.board if pool else 0, self._table, scratch)
