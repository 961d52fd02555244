"""`save` and `load`: quantized weights and plain arrays in a safetensors file; see docs/formats.md."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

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
from octavo.quant.stored import contents, count_groups, home_of, permuted
from octavo.quant.weight import CODE_OF_BITS, GROUP_SIZES, QuantizedWeight, from_bytes

VERSION = 1
VERSION_KEY = "octavo.version"
WEIGHTS_KEY = "octavo.weights"
CHECKSUMS_KEY = "octavo.checksums"  # absent from the files of 0.1.0, which ignores it
DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

PathLike = str | os.PathLike[str]


class Entry(NamedTuple):
    """What a file holds under one name. A quantized weight has `bits`, and `dtype` is that of its scales."""

    shape: tuple[int, ...]
    dtype: str
    bits: int | None = None
    group_size: int | None = None


class Plain(NamedTuple):
    """A quantized weight in host memory, as the file stores it."""

    codes: np.ndarray  # int8 (n, k), or uint8 (n, ceil(k / 2))
    scales: np.ndarray  # (n, groups)
    k: int
    bits: int
    group_size: int | None

    @classmethod
    def of(cls, qw: QuantizedWeight) -> "Plain":
        n, k = qw.shape
        home = home_of(qw)
        with home.current():
            data = home.download(contents(permuted(qw, "plain")).data)
            scales = home.download(qw.scales())
        codes = data[: layouts.storage_bytes("plain", n, k, qw.bits)].reshape(n, ceil_div(k * qw.bits, 8))
        return cls(codes.view(np.int8) if qw.bits == 8 else codes, scales, k, qw.bits, qw.group_size)

    def columns(self, cols: range) -> "Plain":
        """The part within `cols`, which must start on a group and on a byte."""
        codes, groups = _column_spans(cols, self.bits, self.group_size)
        return self._replace(codes=self.codes[:, codes], scales=self.scales[:, groups], k=len(cols))

    def weight(self, op: str, home: Device) -> QuantizedWeight:
        """A copy on `home`, in the layout that it computes on."""
        with home.current():
            data = home.upload(self.codes).view(np.uint8)
            scales = home.upload(self.scales)
            shape = (len(self.codes), self.k)
            return from_bytes(op, home, "plain", data, scales, shape, self.bits, self.group_size)


def _column_spans(cols: range, bits: int, group_size: int | None) -> tuple[range, range]:
    """The bytes and the groups of a row that hold `cols`, which must start on a group and on a byte."""
    byte = cols.start * bits // 8
    group = cols.start // group_size if group_size else 0
    codes = range(byte, byte + ceil_div(len(cols) * bits, 8))
    return codes, range(group, group + count_groups(len(cols), group_size))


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
            plain = Plain.of(value)
            weights[name] = {"shape": value.shape, "bits": value.bits, "group_size": value.group_size}
            for part, array in ((f"{name}.codes", plain.codes), (f"{name}.scales", plain.scales)):
                if part in tensors:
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
        VERSION_KEY: str(VERSION),
        WEIGHTS_KEY: json.dumps(weights),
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


class TensorFile:
    """A safetensors file, ours or not, whose header has been checked. Tensors are read on request,
    and checked against the file's checksums if it has any.
    """

    def __init__(self, op: str, path: PathLike) -> None:
        self.op = op
        self.path = checked_path(op, path)
        with self._open() as file:
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            self.entries = {name: Entry(tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
        if metadata.keys() & {VERSION_KEY, WEIGHTS_KEY, CHECKSUMS_KEY}:
            self._describe_weights(metadata)
        self._checksums = self._read_checksums(metadata, set(slices))

    def _error(self, cause: object) -> ValueError:
        return ValueError(f"{self.op}: {self.path}: {cause}")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """For each read: pages of a mapping that stayed open would count as this process's memory."""
        open(self.path, "rb").close()  # names the file and the cause, as safetensors does not
        try:
            with safe_open(self.path, framework="np") as file:
                yield file
        except SafetensorError as error:
            raise self._error(f"truncated, or not a safetensors file ({error})") from None

    def _describe_weights(self, metadata: dict[str, str]) -> None:
        version = metadata.get(VERSION_KEY, "")
        if version.isdecimal() and int(version) > VERSION:
            raise self._error(
                f"format version {version} is newer than this Octavo's {VERSION}; upgrade Octavo"
            )
        if version != str(VERSION):
            raise self._error(f"unknown format version {version!r}")
        try:
            weights = {}
            for name, fields in json.loads(metadata[WEIGHTS_KEY]).items():
                n, k = (checks.integer(name, "shape", size) for size in fields["shape"])
                bits = checks.one_of(name, "bits", fields["bits"], CODE_OF_BITS)
                group_size = checks.one_of(name, "group_size", fields["group_size"], GROUP_SIZES)
                weights[name] = (n, k, bits, group_size)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._error(f"inconsistent metadata ({type(error).__name__}: {error})") from None
        described = {}
        for name, (n, k, bits, group_size) in weights.items():
            for part, shape, dtypes in (
                (f"{name}.codes", (n, ceil_div(k * bits, 8)), ("I8",) if bits == 8 else ("U8",)),
                (f"{name}.scales", (n, count_groups(k, group_size)), ("F32", "F16", "BF16")),
            ):
                found = self.entries.pop(part, None)
                if found is None or found.shape != shape or found.dtype not in dtypes:
                    got = "nothing" if found is None else f"{found.dtype} {found.shape}"
                    raise self._error(
                        f"inconsistent: {part} must be {' or '.join(dtypes)} {shape}; found {got}"
                    )
                described[name] = Entry((n, k), found.dtype, bits, group_size)
        for name in described.keys() & self.entries.keys():
            raise self._error(f"inconsistent: {name!r} is both a weight and an array")
        self.entries |= described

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

    def _check(self, name: str, rows: np.ndarray, blocks: slice = slice(None)) -> None:
        """`rows` are those of a stored tensor's `blocks`."""
        if self._checksums is not None and checksums.of_blocks(rows) != self._checksums[name][blocks]:
            raise self._error(f"damaged, or changed since it was saved: {name} does not match its checksum")

    def array(self, name: str, *spans: range) -> np.ndarray:
        """A stored tensor, or the part of it within a range on each axis."""
        with self._open() as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in DTYPES:
                raise self._error(f"{name} has the unsupported dtype {stored.get_dtype()}")
            shape = tuple(stored.get_shape())
            dtype = DTYPES[stored.get_dtype()]
            if not all(spans):
                return np.empty(tuple(map(len, spans)), dtype)
            if not spans or tuple(map(len, spans)) == shape:
                whole = file.get_tensor(name)
                self._check(name, whole)
                return whole
            if self._checksums is not None:
                step = checksums.block_rows(shape, dtype.itemsize)
                for block in range(spans[0].start // step, ceil_div(spans[0].stop, step)):
                    rows = stored[block * step : min((block + 1) * step, shape[0])]
                    self._check(name, rows, slice(block, block + 1))
            return stored[tuple(slice(span.start, span.stop) for span in spans)]

    def plain(self, name: str, rows: range, cols: range) -> Plain:
        """A block of a quantized weight."""
        _, _, bits, group_size = self.entries[name]
        assert bits is not None
        codes, groups = _column_spans(cols, bits, group_size)
        return Plain(
            self.array(f"{name}.codes", rows, codes),
            self.array(f"{name}.scales", rows, groups),
            len(cols),
            bits,
            group_size,
        )


def load(path: PathLike, device: str = "cpu") -> dict[str, QuantizedWeight | Array]:
    """Read what `save` wrote, or any safetensors file, as QuantizedWeights and arrays on `device`.

    Arrays keep their shapes and dtypes. A damaged file raises a ValueError that names it and the cause.
    """
    home = device_named("load", device)
    file = TensorFile("load", path)
    tensors: dict[str, QuantizedWeight | Array] = {}
    with home.current():
        for name, entry in file.entries.items():
            if entry.bits is None:
                tensors[name] = home.upload(file.array(name))
            else:
                plain = file.plain(name, *map(range, entry.shape))
                tensors[name] = plain.weight(f"load: {path}: {name}", home)
    return tensors
