"""What the packed formats share: unsigned codes in groups, each group with a scale and perhaps a zero."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from octavo.checkpoints.bits import centred
from octavo.checkpoints.sources import row_runs
from octavo.core.arithmetic import ceil_div
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from octavo.quant.format import CODE_OF_BITS, GROUP_SIZES, Format
from octavo.quant.parts import Parts

RUN_ELEMENTS = 1 << 24  # unpacked at a time, which bounds the memory
EXACT_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
WORDS = (np.dtype(np.int32), np.dtype(np.uint32))
INDICES = (np.dtype(np.int32), np.dtype(np.int64))
LENGTHS = sorted(filter(None, GROUP_SIZES), reverse=True)  # of the groups that kernels have


class Sliceable(Protocol):
    """A NumPy array, or a tensor that is still in its file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, index: slice | tuple[slice, slice], /) -> np.ndarray: ...


class Scaling(NamedTuple):
    """(n, groups) arrays. An element is `scale * (value - zero)`, or `scale * value + offset`."""

    scales: np.ndarray
    zeros: np.ndarray | None = None  # by default the middle code, unless there are offsets or a table
    offsets: np.ndarray | None = None
    table: tuple[int, ...] | None = None
    groups: np.ndarray | None = None  # (k,): the group of each column, where that is stored


class Packing(ABC):
    """One maker's layout of one weight. Making it checks dtypes and shapes, and reads no codes."""

    shape: tuple[int, int]
    bits: int
    group_size: int | None
    always_ordered = False  # whether it has `Parts.columns` even if they are in order

    def __init__(self, op: str) -> None:
        self.op = op

    @abstractmethod
    def codes(self, rows: range) -> np.ndarray:
        """(rows, k) uint8."""

    @abstractmethod
    def scaling(self) -> Scaling: ...

    def parts(self, rows: range) -> Iterator[Parts]:
        """These rows, a few at a time. Codes of a width that kernels lack are widened to the next."""
        scales, zeros, offsets, table, groups = self.scaling()
        if zeros is not None and not (zeros != 1 << (self.bits - 1)).any():
            zeros = None
        offsets = offsets if zeros is None else zeros
        length, scale_order, columns = self._regrouped(groups, scales.shape[1])
        format = Format(
            min(bits for bits in CODE_OF_BITS if bits >= self.bits),
            length,
            scales.dtype.name,
            None if offsets is None else offsets.dtype.name,
            zero_points=zeros is not None,
            unsigned=offsets is not None,
            table=table,
        )
        for run in row_runs(rows, self.shape[1], RUN_ELEMENTS):
            codes = self.codes(run)
            if columns is not None:
                codes = codes.take(columns, axis=1)
            if offsets is None and table is None:
                codes = centred(codes, self.bits)
            part = np.s_[run.start : run.stop, scale_order]
            yield Parts(
                format, codes, scales[part], None if offsets is None else offsets[part], columns=columns
            )

    def _regrouped(
        self, groups: np.ndarray | None, count: int
    ) -> tuple[int | None, np.ndarray, np.ndarray | None]:
        """A length of group that kernels have, the maker's group for each of ours, and `Parts.columns`.

        The columns of a group are brought together. A long group becomes several, and one that no length
        divides is padded.
        """
        k = self.shape[1]
        regular = np.arange(k) // (self.group_size or max(k, 1))
        if groups is None or (np.array_equal(groups, regular) and not self.always_ordered):
            if self.group_size in GROUP_SIZES:
                return self.group_size, np.arange(count), None
            groups = regular
        if not ((groups >= 0) & (groups < count)).all():
            raise ValueError(
                f"{self.op}: g_idx must be from 0 to {count - 1}; got {groups.min()} to {groups.max()}"
            )
        sizes = np.bincount(groups, minlength=count)
        length = next((length for length in LENGTHS if not (sizes[:-1] % length).any()), LENGTHS[-1])
        repeats = (sizes + length - 1) // length
        padding = repeats * length - sizes
        order = np.argsort(groups, kind="stable")
        places = np.arange(k) + (padding.cumsum() - padding)[groups[order]]
        columns = np.full(places.max(initial=-1) + 1, -1, np.int32)
        columns[places] = order
        in_order = np.array_equal(columns, np.arange(k)) and not self.always_ordered
        return length, np.arange(count).repeat(repeats), None if in_order else columns

    def check(
        self, name: str, array: Sliceable, dtypes: Collection[DType], *shapes: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The shape of `array`, which must be one of `shapes`, or that of a matrix if there are none."""
        if array.dtype not in dtypes:
            raise TypeError(f"{self.op}: {name} must be {' or '.join(map(str, dtypes))}; got {array.dtype}")
        if array.shape not in shapes if shapes else len(array.shape) != 2:
            wanted = f"have shape {shapes[0]}" if shapes else "be a matrix"
            raise ValueError(f"{self.op}: {name} must {wanted}; got {array.shape}")
        return array.shape

    def words(self, count: int) -> int:
        """The 32-bit words that hold so many codes."""
        return ceil_div(count * self.bits, 32)
