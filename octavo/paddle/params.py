"""`load_params`: the tensors of a saved Paddle inference model.

A .pdiparams file is nameless records, end to end. Their names are those of the program's persistent
variables, sorted bytewise.
"""

import json
import os
import struct
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from octavo.core.dtypes import BFLOAT16, DType

OP = "load_params"
DTYPES: dict[int, Any] = {
    0: "?",
    1: "<i2",
    2: "<i4",
    3: "<i8",
    4: "<f2",
    5: "<f4",
    6: "<f8",
    20: "u1",
    21: "i1",
    22: BFLOAT16,
}
MAX_DESCRIPTOR = 1024  # bytes: a dtype, and NumPy's 64 axes at 11 each

# Protobuf's wire types, and the field numbers of Paddle's messages.
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
TENSOR_DTYPE, TENSOR_DIMS = 1, 2
PROGRAM_BLOCKS, BLOCK_VARIABLES, TYPE_KIND = 1, 3, 1
VARIABLE_NAME, VARIABLE_TYPE, VARIABLE_PERSISTENT = 1, 2, 3
UNSAVED_KINDS = (9, 10, 17)  # feed, fetch and raw


class _Record(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class _Params(Mapping[str, np.ndarray]):
    def __init__(self, path: Path, stamp: tuple[int, ...], records: dict[str, _Record]) -> None:
        self._path, self._stamp, self._records = path, stamp, records

    def __getitem__(self, name: str) -> np.ndarray:
        offset, shape, dtype = self._records[name]
        raw = np.empty(prod(shape) * dtype.itemsize, np.uint8)
        with self._path.open("rb") as file:
            file.seek(offset)
            if file.readinto(raw.data) != raw.size or _stamp(file) != self._stamp:
                raise ValueError(f"{OP}: {self._path} has changed since it was opened")
        return raw.view(dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"<{len(self)} parameters in {self._path}>"


def load_params(prefix: str | os.PathLike[str]) -> Mapping[str, np.ndarray]:
    """The parameters in `prefix`.pdiparams, by the names in `prefix`.json or `prefix`.pdmodel.

    The file's structure is checked at once. Each lookup then reads one tensor into a new NumPy array.
    """
    if not isinstance(prefix, str | os.PathLike):
        raise TypeError(f"{OP}: prefix must be a path; got {type(prefix).__name__}")
    prefix = os.fspath(prefix)
    names, path = _names(prefix), Path(f"{prefix}.pdiparams").absolute()
    records = {}
    with path.open("rb") as file:
        stamp = size, *_ = _stamp(file)
        for name in names:
            try:
                records[name] = _next_record(file, size)
            except ValueError as error:
                raise ValueError(f"{OP}: {path} is damaged at {name!r}: {error}") from None
        if surplus := size - file.tell():
            raise ValueError(f"{OP}: {path} has {surplus} bytes after the program's {len(names)} parameters")
    return _Params(path, stamp, records)


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


def _next_record(file: BinaryIO, size: int) -> _Record:
    def have(count: int) -> int:
        if count > size - file.tell():
            raise ValueError(f"it is cut off: {count} bytes are needed and {size - file.tell()} remain")
        return count

    def number(code: str) -> int:
        return struct.unpack(code, file.read(have(struct.calcsize(code))))[0]

    def check_version() -> None:
        if version := number("<I"):
            raise ValueError(f"the version must be 0; got {version}")

    check_version()
    for _ in range(have(8 * number("<Q")) // 8):  # levels of sequence offsets, each led by its length
        file.seek(have(number("<Q")), os.SEEK_CUR)
    check_version()
    if (length := number("<I")) > MAX_DESCRIPTOR:
        raise ValueError(f"a descriptor has at most {MAX_DESCRIPTOR} bytes; got {length}")
    descriptor = file.read(have(length))
    code, shape = _last(descriptor, TENSOR_DTYPE, int), tuple(_field(descriptor, TENSOR_DIMS, int))
    if code not in DTYPES:
        raise ValueError(f"the dtype code must be one of {list(DTYPES)}; got {code}")
    if len(shape) > 64 or prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"no array has shape {shape}")
    record = _Record(file.tell(), shape, np.dtype(DTYPES[code]))
    file.seek(have(prod(shape) * record.dtype.itemsize), os.SEEK_CUR)
    return record


def _names(prefix: str) -> list[str]:
    found = []
    for suffix, read in ((".json", _json_names), (".pdmodel", _protobuf_names)):
        if (path := Path(prefix + suffix)).exists():
            try:
                found.append(sorted(set(read(path.read_bytes())), key=str.encode))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                raise ValueError(f"{OP}: {path} is not a Paddle program: {error!r}") from None
    if not found:
        raise FileNotFoundError(
            f"{OP}: the names must be in {prefix}.json or {prefix}.pdmodel; neither exists"
        )
    if found[0] != found[-1]:
        raise ValueError(
            f"{OP}: {prefix}.json and {prefix}.pdmodel name different parameters; remove the stale one"
        )
    return found[0]


def _json_names(text: bytes) -> list[str]:
    operations = json.loads(text)["program"]["regions"][0]["blocks"][0]["ops"]
    return [operation["A"][3] for operation in operations if operation["#"] == "p"]


def _protobuf_names(program: bytes) -> list[str]:
    return [
        _field(variable, VARIABLE_NAME, bytes)[-1].decode()
        for variable in _field(_field(program, PROGRAM_BLOCKS, bytes)[0], BLOCK_VARIABLES, bytes)
        if _last(variable, VARIABLE_PERSISTENT, int)
        and _last(_field(variable, VARIABLE_TYPE, bytes)[-1], TYPE_KIND, int) not in UNSAVED_KINDS
    ]


def _last(message: bytes, number: int, kind: type) -> Any:
    return [None, *_field(message, number, kind)][-1]


def _field(message: bytes, number: int, kind: type) -> list[Any]:
    """Every value of one field of a protobuf message: ints, or the bytes of strings and messages."""
    values, at = [], 0
    while at < len(message):
        key, at = _varint(message, at)
        value: int | bytes
        if key & 7 == VARINT:
            value, at = _varint(message, at)
        elif key & 7 in (SIZED, FIXED64, FIXED32):
            length, at = _varint(message, at) if key & 7 == SIZED else (8 if key & 7 == FIXED64 else 4, at)
            value, at = message[at : at + length], at + length
        else:
            raise ValueError(f"wire type {key & 7} is unknown")
        if at > len(message):
            raise ValueError("a field is cut off")
        if key >> 3 == number:
            if not isinstance(value, kind):
                raise ValueError(f"field {number} does not hold {kind.__name__}")
            values.append(value)
    return values


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number is cut off")
