"""What every kind of checkpoint comes down to: an architecture, a few small files, and named tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.checkpoints.recipe import Recipe
from octavo.core.cpu.device import CPU
from octavo.core.device import Device
from octavo.core.dtypes import DType
from octavo.models.architecture import Architecture, Names
from octavo.quant.convert import dequantize
from octavo.quant.format import Format
from octavo.quant.joined import join_rows
from octavo.quant.layouts import ROW_UNIT
from octavo.quant.parts import Parts, assemble, assemble_runs, take
from octavo.quant.stored import Weight, dense_weight


class Run(NamedTuple):
    """Rows of a matrix that are stored alike."""

    rows: int
    format: Format | DType  # or the type of its floats
    columns: np.ndarray | None = None  # as `Parts.columns`

    def arrangement(self) -> tuple[Format | str, bytes | None]:
        """Neighbouring runs that have the same one are packed as one weight."""
        format = self.format if isinstance(self.format, Format) else self.format.name
        return format, None if self.columns is None else self.columns.tobytes()


class Stored(ABC):
    """A tensor in a file, which is read on request. `cols` is None for a vector."""

    kind: str | None = None  # the name of its quantization, if it has one

    def __init__(self, path: Path, name: str, shape: tuple[int, ...]) -> None:
        self.path = path
        self.name = name
        self.shape = shape

    @abstractmethod
    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        """A block of its values, in any float type."""

    def pieces(self, op: str, home: Device, rows: range, cols: range) -> list[Weight]:
        """A block of it on `home`, just as it is stored, in runs of rows."""
        return [dense_weight(home, home.upload(finite(op, self.floats(op, rows, cols))))]

    @abstractmethod
    def formats(self, rows: range) -> list[Run]:
        """Those that `pieces` would give, without reading any codes."""

    def check(self, op: str) -> None:  # noqa: B027 (most are checked when they are made)
        """Raise if it cannot serve as a weight."""

    def transposed(self) -> "Stored":
        """As (outputs, inputs), for a family whose checkpoints keep a float matrix the other way round."""
        return self


class Foreign(Stored):
    """A matrix that another program has quantized."""

    @abstractmethod
    def parts(self, rows: range) -> Iterator[Parts]:
        """These rows, a few at a time."""

    def pieces(self, op: str, home: Device, rows: range, cols: range) -> list[Weight]:
        return [_assembled(op, home, [(self, rows)], cols)]

    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        assert cols is not None
        runs = (dequantize(assemble(op, CPU, parts)) for parts in self.parts(rows))
        return np.concatenate([run[:, cols.start : cols.stop] for run in runs])

    def formats(self, rows: range) -> list[Run]:
        outline = next(self.parts(range(0)))
        return [Run(len(rows), outline.format, outline.columns)]


class Source(NamedTuple):
    architecture: Architecture
    files: dict[str, bytes]  # the config and the tokenizer, as a transformers folder has them
    names: Names  # what it calls the model's tensors
    stored: dict[str, Stored]  # by those names
    saved: Recipe | None = None  # if Octavo wrote it


def read_blocks(op: str, home: Device, blocks: Sequence[tuple[Stored, range]], cols: range) -> Weight:
    """Rows of several tensors, joined, just as they are stored. Those that agree are packed as one."""
    foreign = [(stored, rows) for stored, rows in blocks if isinstance(stored, Foreign)]
    if len(foreign) == len(blocks) > 1 and not any(len(rows) % ROW_UNIT for _, rows in blocks[:-1]):
        return join_rows([_assembled(op, home, list(run), cols) for _, run in groupby(foreign, _arrangement)])
    return join_rows([piece for stored, rows in blocks for piece in stored.pieces(op, home, rows, cols)])


def _arrangement(block: tuple[Foreign, range]) -> object:
    stored, rows = block
    return stored.formats(rows)[0].arrangement()


def _assembled(op: str, home: Device, blocks: list[tuple[Foreign, range]], cols: range) -> Weight:
    n = sum(len(rows) for _, rows in blocks)
    weight = assemble_runs(op, home, n, (parts for stored, rows in blocks for parts in stored.parts(rows)))
    return weight if len(cols) == weight.shape[1] else take(weight, range(n), cols)


def finite(op: str, floats: np.ndarray) -> np.ndarray:
    if not np.isfinite(floats).all():
        raise ValueError(f"{op}: weights must be finite; found NaN or infinity")
    return floats


def row_runs(rows: range, k: int, elements: int) -> list[range]:
    """`rows` in one or more runs of about so many elements, cut where the kernels' layouts allow."""
    step = max(elements // max(k, 1) // ROW_UNIT, 1) * ROW_UNIT
    return [rows[start : start + step] for start in range(0, max(len(rows), 1), step)]
