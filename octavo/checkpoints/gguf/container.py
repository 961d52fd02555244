"""The header of a GGUF file: its metadata, and where its tensors are. Each size is checked before it is used.

The `gguf` package's reader makes an array for each token, which takes seconds, and trusts the sizes.
"""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from octavo.checkpoints.gguf.blocks import OTHER_TYPES, TYPES, TensorType
from octavo.core.arithmetic import round_up
from octavo.quant.files import identity_of

MAGIC = b"GGUF"
VERSIONS = (2, 3)
U32, STRING, ARRAY, U64 = 4, 8, 9, 10
# The other types of a value, as `struct` spells them.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", U32: "I", 5: "i", 6: "f", 7: "?", U64: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")  # comes before a string
MAX_RANK = 4
MAX_ITEMS = 1 << 22  # keys, tensors and items of arrays, in all. The largest vocabularies need a third of it
MAX_HEADER_BYTES = 1 << 28


class Extent(NamedTuple):
    """A tensor's place in its file."""

    kind: TensorType
    shape: tuple[int, ...]  # the slowest axis first, as NumPy has it
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.kind.row_bytes(self.shape[-1])


class GgufFile:
    def __init__(self, op: str, path: Path) -> None:
        self.op = f"{op}: {path}"
        self.path = path
        with open(path, "rb") as file:
            self._identity = identity_of(file)
            if (start := file.read(40))[:4] != MAGIC:
                if start.startswith(b"version https://git-lfs"):
                    self.refuse("a Git LFS pointer, not the file; fetch it")
                self.refuse("not a GGUF file; for any other checkpoint, give its folder")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _Header(self.op, data)
                size = len(data)
        self.metadata = header.metadata
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self.refuse(f"general.alignment must be a power of two; got {alignment!r:.80}")
        first = round_up(header.position, alignment)
        self.tensors = {name: at._replace(offset=first + at.offset) for name, at in header.tensors.items()}
        ordered = sorted(self.tensors.items(), key=lambda item: item[1].offset)
        for name, extent in ordered:
            if extent.end > size:
                self.refuse(f"truncated: {name} ends at byte {extent.end}, but the file has {size}")
            if extent.offset % alignment:
                self.refuse(f"inconsistent: {name} does not start at a multiple of {alignment} bytes")
        for (name, extent), (following, later) in pairwise(ordered):
            if extent.end > later.offset:
                self.refuse(f"inconsistent: {name} overlaps {following}")

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.op}: {cause}")

    def rows(self, extent: Extent, rows: range) -> np.ndarray:
        """(rows, bytes in a row) uint8. They are read, since mapped pages would count as memory in use."""
        data = np.empty((len(rows), extent.kind.row_bytes(extent.shape[-1])), np.uint8)
        with open(self.path, "rb") as file:
            file.seek(extent.offset + rows.start * data.shape[1])
            count = file.readinto(data.reshape(data.size).data)
            if count != data.size or identity_of(file) != self._identity:
                self.refuse("changed while it was being read")
        return data


class _Header:
    """Parses itself, from the start of `data` up to `position`."""

    def __init__(self, op: str, data: mmap.mmap) -> None:
        self._op = op
        self._data = data
        self._items = 0
        self.position = len(MAGIC)
        if (version := self._number(U32)) not in VERSIONS:
            what = "a big-endian file" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise ValueError(f"{op}: {what} is not supported")
        tensor_count = self._count("tensors")
        self.metadata: dict[str, Any] = {}
        for _ in range(self._count("keys")):
            key = self._new_name(self.metadata)
            self.metadata[key] = self._value(key, self._number(U32))
        self.tensors: dict[str, Extent] = {}
        for _ in range(tensor_count):
            name = self._new_name(self.tensors)
            self.tensors[name] = self._extent(name)

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._data):
            raise ValueError(
                f"{self._op}: truncated or damaged: its header needs {size} bytes at byte {start}, "
                f"but the file has {len(self._data)}"
            )
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"{self._op}: damaged: its header is over the limit of {MAX_HEADER_BYTES} bytes")
        return self._data[start : self.position]

    def _numbers(self, kind: int, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{NUMBERS[kind]}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _number(self, kind: int) -> Any:
        return self._numbers(kind, 1)[0]

    def _count(self, what: str) -> int:
        count = self._number(U64)
        self._items += count
        if count > len(self._data) - self.position:
            raise ValueError(f"{self._op}: truncated or damaged: it is too short for {count} {what}")
        if self._items > MAX_ITEMS:
            raise ValueError(f"{self._op}: damaged: {count} {what} are over the limit of {MAX_ITEMS} items")
        return count

    def _string(self) -> str:
        return self._take(*LENGTH.unpack(self._take(LENGTH.size))).decode(errors="replace")

    def _new_name(self, earlier: dict[str, Any]) -> str:
        name = self._string()
        if name in earlier:
            raise ValueError(f"{self._op}: inconsistent: it has {name!r:.80} twice")
        if not name.isprintable() or len(name) > 1000:
            raise ValueError(f"{self._op}: damaged: {name!r:.80} is no name for a key or a tensor")
        return name

    def _value(self, key: str, kind: int) -> Any:
        is_array = kind == ARRAY
        if is_array:
            kind = self._number(U32)
        if kind != STRING and kind not in NUMBERS:
            raise ValueError(f"{self._op}: damaged: {key} has the unknown value type {kind}")
        count = self._count(f"items of {key}") if is_array else 1
        items = [self._string() for _ in range(count)] if kind == STRING else list(self._numbers(kind, count))
        return items if is_array else items[0]

    def _extent(self, name: str) -> Extent:
        if not 1 <= (rank := self._number(U32)) <= MAX_RANK:
            raise ValueError(f"{self._op}: damaged: {name} has {rank} dimensions")
        shape = self._numbers(U64, rank)[::-1]
        if (number := self._number(U32)) not in TYPES:
            raise ValueError(
                f"{self._op}: {name} has the unsupported type {OTHER_TYPES.get(number, number)}; "
                f"Octavo reads {', '.join(kind.name for kind in TYPES.values())}"
            )
        kind = TYPES[number]
        if 0 in shape or shape[-1] % kind.block:
            raise ValueError(
                f"{self._op}: inconsistent: {name} of shape {shape} is not whole {kind.name} blocks"
            )
        return Extent(kind, shape, self._number(U64))
