"""Writing a model as a self-contained folder, a few tensors at a time."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.location import MANIFEST
from octavo.checkpoints.recipe import Recipe
from octavo.core.cpu.device import CPU
from octavo.core.device import Device
from octavo.core.records import Array
from octavo.quant.convert import dequantize, embedding, quantize
from octavo.quant.files import checked_path, replacing, save
from octavo.quant.stored import Joined, Weight, elements, moved
from octavo.quant.weight import QuantizedWeight

HostTensor: TypeAlias = QuantizedWeight | np.ndarray

SHARD_BYTES = 32 << 20  # a file is closed once it has this much, which bounds what waits in memory
ERROR_ELEMENTS = 1 << 20  # compared at a time


class Report(NamedTuple):
    bytes_before: int
    bytes_after: int
    errors: dict[str, float]  # |W - dequantized| / |W| for each quantized tensor


def on_host(home: Device, name: str, weight: Weight | Array) -> dict[str, HostTensor]:
    """A QuantizedWeight on the CPU, or a new NumPy array. A `Joined` gives "name.0", "name.1" and on."""
    if isinstance(weight, Joined):
        return {f"{name}.{index}": _copied(home, piece) for index, piece in enumerate(weight.pieces)}
    return {name: _copied(home, weight)}


def _copied(home: Device, weight: Weight | Array) -> HostTensor:
    if isinstance(weight, QuantizedWeight):
        return moved(weight, CPU)
    with home.current():
        return np.array(home.download(elements(weight) if isinstance(weight, Weight) else weight))


def as_plain(tensor: HostTensor, recipe: Recipe) -> HostTensor:
    """What `weights_to_host` gives. Callers rely on `codes() * scales()` unless they asked for a budget, so
    the default's rotated weights are rounded once more, to the plain format of their size.
    """
    if isinstance(tensor, QuantizedWeight) and recipe.rotated and recipe.budget is None:
        return quantize(dequantize(tensor), tensor.bits, tensor.group_size)
    return tensor


def new_folder(op: str, folder: str | os.PathLike[str]) -> Path:
    """A place that `write_folder` can fill: there is nothing, or an empty folder. Its parents are made."""
    folder = checked_path(op, folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{op}: {folder} already exists; choose a new folder, or remove it")
    if folder.exists() and (folder.is_mount() or folder.samefile(".")):
        raise FileExistsError(f"{op}: {folder} is in use and cannot be replaced; name a new folder inside it")
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder.resolve().parent).close()
    except OSError as error:
        raise type(error)(f"{op}: cannot write {folder}: {error.strerror}") from error
    return folder


def write_folder(
    op: str,
    folder: str | os.PathLike[str],
    files: dict[str, bytes],
    recipe: Recipe,
    tensors: Iterable[tuple[str, HostTensor]],
) -> None:
    """The folder appears whole or not at all, and replaces nothing but an empty one."""
    folder = new_folder(op, folder)
    with replacing(folder) as partial:
        try:
            _fill(partial, files, recipe, tensors)
        except OSError as error:
            if partial.name not in str(error):  # a file that was being read
                raise
            cause = error.__cause__ or error
            reason = getattr(cause, "strerror", None) or cause
            raise type(error)(f"{op}: cannot write {folder}: {reason}") from error


def _fill(
    folder: Path, files: dict[str, bytes], recipe: Recipe, tensors: Iterable[tuple[str, HostTensor]]
) -> None:
    folder.mkdir()
    shards: list[str] = []
    pending: dict[str, HostTensor] = {}

    def flush() -> None:
        shards.append(f"weights-{len(shards):05}.safetensors")
        save(folder / shards[-1], pending)
        pending.clear()

    for name, pending[name] in tensors:  # noqa: B007 (no other name may keep a tensor alive)
        if sum(tensor.nbytes for tensor in pending.values()) >= SHARD_BYTES:
            flush()
    if pending:
        flush()
    manifest = {**recipe.manifest(), "files": shards}
    for name, content in {**files, MANIFEST: json.dumps(manifest, indent=2).encode()}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def quantize_checkpoint(
    op: str,
    checkpoint: Checkpoint,
    folder: str,
    recipe: Recipe,
    progress: Callable[[list[str]], Iterable[str]],
    ready: Mapping[str, Weight | Array] | None = None,
) -> Report:
    """Quantize and write each tensor in turn, unless they are `ready`. `progress` wraps their names."""
    errors = {}

    def tensors() -> Iterator[tuple[str, HostTensor]]:
        for name in progress(list(checkpoint.tensors)):
            rows, cols = checkpoint.tensors[name].whole
            weight = ready[name] if ready else checkpoint.read(name, rows, cols, recipe, CPU)
            if isinstance(weight, QuantizedWeight) and not checkpoint.foreign:
                errors[name] = _relative_error(checkpoint.floats(name, rows, cols), weight)
            yield from on_host(CPU, name, weight).items()

    write_folder(op, folder, checkpoint.vocabulary().files, recipe, tensors())
    return Report(
        checkpoint.nbytes,
        sum(f.stat().st_size for f in Path(folder).expanduser().glob("*.safetensors")),
        errors,
    )


def _relative_error(w: np.ndarray, qw: QuantizedWeight) -> float:
    lost = total = 0.0
    step = max(ERROR_ELEMENTS // w.shape[1], 1)
    for start in range(0, len(w), step):
        rows = w[start : start + step].astype(np.float64)
        lost += np.square(rows - embedding(np.arange(start, start + len(rows)), qw)).sum()
        total += np.square(rows).sum()
    return (lost / total) ** 0.5 if total else 0.0
