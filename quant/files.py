"""`save` and `load`: quantized weights and plain arrays in a safetensors file; see docs/formats.md."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device, device_named
from octavo.core.dispatch import to_host
from octavo.core.dtypes import BFLOAT16
from octavo.core.records import Array, ArrayLike
from octavo.quant import checksums, layouts
from octavo.quant.format import Format
from octavo.quant.packing import columns_of, laid_out, planes_of
from octavo.quant.parts import take
from octavo.quant.stored import contents, permuted
from octavo.quant.weight import QuantizedWeight

VERSION = 2  # the newest. A file says 1 if that version can hold it, so that the first release opens it
VERSION_KEY = "octavo.version"
WEIGHTS_KEY = "octavo.weights"
CHECKSUMS_KEY = "octavo.checksums"  # absent from the files of 0.1.0, which ignores it
DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

PathLike = str | os.PathLike[str]


class Entry(NamedTuple):
    """What a file holds under one name. A quantized weight has a format, and `dtype` is its scales'."""

    shape: tuple[int, ...]
    dtype: str
    format: Format | None = None
    reordered: int | None = None  # the count of its stored columns, if it has an order of them


def fits_version_1(weight: QuantizedWeight) -> bool:
    """Whether the weight means `codes * scales`, in a width and a group that the first release has."""
    format = weight.format
    plain = format == Format(format.bits, format.group_size, format.scale_dtype) and not format.has_blocks
    return plain and format.bits in (4, 8) and format.group_size != 16 and contents(weight).columns is None


def stored_arrays(weight: QuantizedWeight) -> dict[str, np.ndarray]:
    """A weight's tensors in a file, by the ends of their names."""
    held = contents(permuted(weight, "plain"))
    n, k = held.stored_shape
    width = layouts.plain_row_bytes(k, weight.bits)
    with held.home.current():
        codes = held.home.download(held.data)[: n * width].reshape(n, width)
    arrays = {"codes": codes.view(np.int8) if weight.bits == 8 else codes, **planes_of(weight)}
    columns = columns_of(weight)
    return arrays if columns is None else {**arrays, "columns": columns}


def _description(weight: QuantizedWeight) -> dict[str, Any]:
    """A weight's entry in a file's metadata."""
    if fits_version_1(weight):
        return {"shape": weight.shape, "bits": weight.bits, "group_size": weight.group_size}
    columns = contents(weight).columns
    return {
        "shape": weight.shape,
        **asdict(weight.format),
        "columns": None if columns is None else len(columns),
    }


def _expected_tensors(name: str, entry: Entry) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and the dtype of each tensor of a weight."""
    format = entry.format
    assert format is not None
    n, k = entry.shape
    k = entry.reordered or k
    tensors: dict[str, tuple[tuple[int, ...], str]] = {
        f"{name}.codes": ((n, layouts.plain_row_bytes(k, format.bits)), "I8" if format.bits == 8 else "U8")
    }
    for ending, plane in format.planes.items():
        tensors[f"{name}.{ending}"] = ((n, plane.width(k)), DTYPE_NAMES[plane.dtype])
    if entry.reordered is not None:
        tensors[f"{name}.columns"] = ((k,), "I32")
    return tensors


def checked_path(op: str, path: object) -> Path:
    """A user's path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{op}: the path must be a str or a Path; got {type(path).__name__}")
    return Path(path).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling of `path` to write, a file or a folder. It replaces `path` once whole on disk."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        yield partial
        for written in filter(Path.is_file, partial.rglob("*")) if partial.is_dir() else [partial]:
            with open(written, "rb+") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
        raise


def save(path: PathLike, tensors: Mapping[str, QuantizedWeight | ArrayLike]) -> None:
    """Write QuantizedWeights and arrays of any shape, from any device, by name, as a safetensors file.

    An old file is replaced only by a whole one. Checksums go with the tensors, and `load` checks them.
    """
    op = "save"
    path = checked_path(op, path)
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"{op}: tensors must be a mapping of names to weights or arrays; got {type(tensors).__name__}"
        )
    arrays = {}
    weights = {}
    for name, value in tensors.items():
        if checks.instance(op, "a name", name, str) == "__metadata__":
            raise ValueError(f"{op}: the name '__metadata__' is reserved by safetensors")
        if isinstance(value, QuantizedWeight):
            weights[name] = value
            for ending, array in stored_arrays(value).items():
                if (part := f"{name}.{ending}") in tensors:
                    raise ValueError(f"{op}: the name {part!r} is needed for a part of the weight {name!r}")
                arrays[part] = array
        elif not hasattr(value, "__dlpack_device__"):
            raise TypeError(
                f"{op}: {name!r} must be a QuantizedWeight or an array; got {type(value).__name__}"
            )
        else:
            arrays[name] = array = to_host(op, repr(name), value)
            if array.dtype not in DTYPES.values():
                raise TypeError(f"{op}: {name!r} has dtype {array.dtype}, which safetensors cannot hold")
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {
        VERSION_KEY: str(1 if all(map(fits_version_1, weights.values())) else VERSION),
        WEIGHTS_KEY: json.dumps({name: _description(weight) for name, weight in weights.items()}),
        CHECKSUMS_KEY: json.dumps({name: checksums.of_blocks(array) for name, array in arrays.items()}),
    }
    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # the umask's; safetensors would leave the file private
            save_file(arrays, partial, metadata)
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"{op}: cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def identity_of(file: BinaryIO) -> tuple[int, int]:
    """What differs once a file has been rewritten."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class TensorFile:
    """A safetensors file, ours or not, whose header has been checked. Tensors are read on request,
    and checked against the file's checksums if it has any.
    """

    def __init__(self, op: str, path: PathLike) -> None:
        self.op = op
        self.path = checked_path(op, path)
        with open(self.path, "rb") as file:  # names the file and the cause, as safetensors does not
            self._identity = identity_of(file)
            try:
                safe_open(self.path, framework="np")  # checks the header, and that the tensors fill the file
            except SafetensorError as error:
                raise self._error(f"truncated, or not a safetensors file ({error})") from None
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        metadata = header.pop("__metadata__", None) or {}
        self.entries = {
            name: Entry(tuple(header[name]["shape"]), header[name]["dtype"]) for name in sorted(header)
        }
        self._places = {
            name: (entry, start + header[name]["data_offsets"][0]) for name, entry in self.entries.items()
        }
        if metadata.keys() & {VERSION_KEY, WEIGHTS_KEY, CHECKSUMS_KEY}:
            self._describe_weights(metadata)
        self._checksums = self._read_checksums(metadata, set(header))

    def _error(self, cause: object) -> ValueError:
        return ValueError(f"{self.op}: {self.path}: {cause}")

    def _describe_weights(self, metadata: dict[str, str]) -> None:
        version = metadata.get(VERSION_KEY, "")
        if version.isdecimal() and int(version) > VERSION:
            raise self._error(
                f"format version {version} is newer than this Octavo's {VERSION}; upgrade Octavo"
            )
        if version not in ("1", "2"):
            raise self._error(f"unknown format version {version!r}")
        try:
            described = {
                name: self._entry(name, fields, version)
                for name, fields in json.loads(metadata[WEIGHTS_KEY]).items()
            }
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._error(f"inconsistent metadata ({type(error).__name__}: {error})") from None
        for name, entry in described.items():
            for part, (shape, dtype) in _expected_tensors(name, entry).items():
                found = self.entries.pop(part, None)
                if found is None or (found.shape, found.dtype) != (shape, dtype):
                    got = "nothing" if found is None else f"{found.dtype} {found.shape}"
                    raise self._error(f"inconsistent: {part} must be {dtype} {shape}; found {got}")
        for name in described.keys() & self.entries.keys():
            raise self._error(f"inconsistent: {name!r} is both a weight and an array")
        self.entries |= described

    def _entry(self, name: str, fields: dict[str, Any], version: str) -> Entry:
        """A weight, from its description in the metadata."""
        n, k = (checks.integer(name, "shape", size) for size in fields["shape"])
        if version == "1" or "scale_dtype" not in fields:
            scales = self.entries.get(f"{name}.scales")
            stored = scales.dtype if scales and scales.dtype in ("F16", "BF16") else "F32"
            bits = checks.one_of(name, "bits", fields["bits"], (8, 4))
            group_size = checks.one_of(name, "group_size", fields["group_size"], (None, 32, 64, 128))
            return Entry((n, k), stored, Format(bits, group_size, DTYPES[stored].name))
        format = Format(**{key: value for key, value in fields.items() if key not in ("shape", "columns")})
        columns = None if fields["columns"] is None else checks.integer(name, "columns", fields["columns"], k)
        return Entry((n, k), DTYPE_NAMES[format.planes["scales"].dtype], format, columns)

    def _read_checksums(self, metadata: dict[str, str], names: set[str]) -> dict[str, list[int]] | None:
        if CHECKSUMS_KEY not in metadata:
            return None
        try:
            found = {name: list(sums) for name, sums in json.loads(metadata[CHECKSUMS_KEY]).items()}
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise self._error(f"damaged checksums ({type(error).__name__}: {error})") from None
        for name in sorted(found.keys() ^ names):
            raise self._error(f"damaged: only one of the header and the checksums names {name}")
        return found

    def _check(self, name: str, rows: np.ndarray, blocks: slice) -> None:
        """`rows` are those of a stored tensor's `blocks`."""
        if self._checksums is not None and checksums.of_blocks(rows) != self._checksums[name][blocks]:
            raise self._error(f"damaged, or changed since it was saved: {name} does not match its checksum")

    def array(self, name: str, *spans: range) -> np.ndarray:
        """A stored tensor, or the part of it within a range on each axis.

        safetensors would parse the whole header for each read, and has no float8 for NumPy. The file is
        mapped anew each time, since pages of a mapping that stayed open would count as this process's memory.
        """
        entry, offset = self._places[name]
        if entry.dtype not in DTYPES:
            raise self._error(f"{name} has the unsupported dtype {entry.dtype}")
        dtype = DTYPES[entry.dtype]
        spans = spans or tuple(map(range, entry.shape))
        if not all(spans):
            return np.empty(tuple(map(len, spans)), dtype)
        with open(self.path, "rb") as file:
            if identity_of(file) != self._identity:
                raise self._error("changed while it was being read")
            stored = np.atleast_1d(np.asarray(np.memmap(file, dtype, "r", offset, entry.shape)))
        if self._checksums is not None:
            step = checksums.block_rows(stored.shape, dtype.itemsize)
            rows = spans[0] if spans else range(1)
            blocks = slice(rows.start // step, ceil_div(rows.stop, step))
            self._check(name, stored[blocks.start * step : blocks.stop * step], blocks)
        return np.array(stored[tuple(slice(span.start, span.stop) for span in spans) or 0])

    def columns(self, name: str) -> np.ndarray | None:
        """A quantized weight's `Parts.columns`."""
        return None if self.entries[name].reordered is None else self.array(f"{name}.columns")

    def weight(
        self, name: str, home: Device, rows: range | None = None, cols: range | None = None
    ) -> QuantizedWeight:
        """A quantized weight on `home`, or a block of it. Only the block's rows are read."""
        (n, k), _, format, reordered = self.entries[name]
        assert format is not None
        op = f"{self.op}: {self.path}: {name}"
        rows = range(n) if rows is None else rows
        stored = reordered or k
        codes = self.array(f"{name}.codes", rows, range(layouts.plain_row_bytes(stored, format.bits)))
        planes = {
            ending: self.array(f"{name}.{ending}", rows, range(plane.width(stored)))
            for ending, plane in format.planes.items()
        }
        with home.current():
            data = home.upload(codes).view(np.uint8)
            held = laid_out(op, home, "plain", data, (len(rows), stored), format, planes, self.columns(name))
        if held.shape[1] != k:
            raise self._error(f"inconsistent: {name}.columns names {held.shape[1]} inputs, not {k}")
        weight = QuantizedWeight(held)
        return weight if cols in (None, range(k)) else take(weight, range(len(rows)), cols)


def load(path: PathLike, device: str = "cpu") -> dict[str, QuantizedWeight | Array]:
    """Read what `save` wrote, or another safetensors file, as QuantizedWeights and arrays on `device`.

    Arrays keep their shapes and dtypes. Floats of fewer than 8 bits are refused, and on a GPU those of 8. A
    damaged file raises a ValueError that names it and the cause.
    """
    home = device_named("load", device)
    file = TensorFile("load", path)
    for name, entry in file.entries.items():
        if home.kind == "cuda" and entry.dtype.startswith("F8"):
            raise ValueError(f"load: {path}: {name} is {entry.dtype}, which CuPy lacks; load it on the CPU")
    tensors: dict[str, QuantizedWeight | Array] = {}
    with home.current():
        for name, entry in file.entries.items():
            tensors[name] = home.upload(file.array(name)) if entry.format is None else file.weight(name, home)
    return tensors
