"""A folder of safetensors as a `Source`: transformers' floats, another maker's codes, or Octavo's own."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from octavo.checkpoints.location import INDEX, PACKING_FILES, SINGLE, Location
from octavo.checkpoints.manifest import read_manifest
from octavo.checkpoints.packed.folder import Quantization
from octavo.checkpoints.slabs import Slab
from octavo.checkpoints.sources import Run, Source, Stored
from octavo.checkpoints.text import read_small_files
from octavo.checkpoints.tokenizer_settings import Json
from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.core.device import Device
from octavo.models.architecture import Architecture, Names
from octavo.models.config import architecture_of, parse_json, read_json
from octavo.quant.convert import dequantize
from octavo.quant.files import TensorFile
from octavo.quant.format import Format
from octavo.quant.stored import Weight

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# All a layer's experts in one tensor, as MLX keeps them, and transformers if told to.
STACK = re.compile(r"(layers\.\d+\.)(\w+)\.(switch_mlp\.\w+_proj|experts\.(?:gate_up|down)_proj)(\.\w+)?")


class _Floats(Stored):
    def __init__(self, slab: Slab, is_transposed: bool = False) -> None:
        super().__init__(slab.file.path, slab.name, slab.shape[::-1] if is_transposed else slab.shape)
        self._slab = slab
        self._is_transposed = is_transposed

    def check(self, op: str) -> None:
        if (dtype := self._slab.entry.dtype) not in FLOAT_TYPES:
            raise ValueError(f"{op}: {self.path}: {self.name} has the unsupported dtype {dtype}")

    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        if cols is None:
            return self._slab.read(rows)
        return self._slab.read(cols, rows).T if self._is_transposed else self._slab.read(rows, cols)

    def formats(self, rows: range) -> list[Run]:
        return [Run(len(rows), self._slab.dtype)]

    def transposed(self) -> Stored:
        return _Floats(self._slab, not self._is_transposed)


class _Saved(Stored):
    """A weight that Octavo saved quantized."""

    def __init__(self, slab: Slab, format: Format) -> None:
        super().__init__(slab.file.path, slab.name, slab.shape)
        self._file = slab.file
        self._format = format

    def formats(self, rows: range) -> list[Run]:
        return [Run(len(rows), self._format, self._file.columns(self.name))]

    def pieces(self, op: str, home: Device, rows: range, cols: range) -> list[Weight]:
        return [self._file.weight(self.name, home, rows, cols)]

    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        return dequantize(self._file.weight(self.name, CPU, rows, cols))


class _Pieces(Stored):
    """Saved matrices whose rows follow each other."""

    def __init__(self, name: str, pieces: list[Stored]) -> None:
        super().__init__(pieces[0].path, name, (sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]))
        self._pieces = pieces

    def check(self, op: str) -> None:
        for piece in self._pieces:
            piece.check(op)
            if piece.shape[1:] != self.shape[1:]:
                raise ValueError(f"{op}: {piece.path}: the pieces of {self.name} differ in width")

    def formats(self, rows: range) -> list[Run]:
        return [run for piece, span in self._spans(rows) for run in piece.formats(span)]

    def _spans(self, rows: range) -> list[tuple[Stored, range]]:
        starts = accumulate((piece.shape[0] for piece in self._pieces), initial=0)
        return [
            (piece, range(piece.shape[0])[max(rows.start - start, 0) : max(rows.stop - start, 0)])
            for piece, start in zip(self._pieces, starts, strict=False)
        ]

    def pieces(self, op: str, home: Device, rows: range, cols: range) -> list[Weight]:
        return [weight for piece, span in self._spans(rows) for weight in piece.pieces(op, home, span, cols)]

    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        return np.concatenate([piece.floats(op, span, cols) for piece, span in self._spans(rows)], dtype="f4")


def open_folder(op: str, model: object, location: Location) -> Source:
    folder = location.folder
    files = read_small_files(folder)
    config_path = folder / "config.json"
    config = parse_json(config_path, files["config.json"])
    saved, weight_files = read_manifest(folder)
    is_declared = bool(config.get("quantization_config"))  # and not just by a stray file or key
    settings = take_quantization(folder, config)
    quantization = None
    if settings is not None:
        quantization = Quantization(f"{config_path}: quantization_config", settings)
        files["config.json"] = json.dumps(config, indent=2).encode()  # as a model of ours is saved with it
    architecture = architecture_of(str(config_path), config)

    slabs: dict[str, Slab] = {}
    for file in _open_files(
        op, model, location, weight_files if saved else _weight_files(location, settings)
    ):
        for stored_name in file.entries:
            if (name := architecture.names.plain(stored_name)) is not None:
                if name in slabs:
                    raise ValueError(f"{op}: {model} has the tensor {stored_name} twice")
                slabs[name] = Slab(file, stored_name)
    if saved is not None:
        # The first release gave any family the biases that attention_bias and mlp_bias name.
        biased = tuple(kind for kind in ("qkv", "out", "up", "down") if f"layers.0.{kind}_bias" in slabs)
        if set(biased) > set(architecture.biased):
            architecture = replace(architecture, biased=biased)
        return Source(architecture, files, architecture.names, _saved_tensors(slabs), saved)

    names = _unstack(op, architecture, slabs)
    stored: dict[str, Stored] = {}
    if quantization is not None:
        stored |= quantization.take_layers(op, slabs)
        if is_declared and not stored:
            raise ValueError(
                f"{op}: {model} has a quantization_config, but no tensor is quantized as that says"
            )
        for name in stored.keys() & slabs.keys():
            raise ValueError(f"{op}: {model} has the tensor {slabs[name].name} both quantized and not")
    return Source(architecture, files, names, stored | {name: _Floats(slab) for name, slab in slabs.items()})


def take_quantization(folder: Path, config: Json) -> Json | None:
    """Remove from `config` how its weights were quantized, and return that."""
    op = str(folder / "config.json")
    settings = config.pop("quantization_config", None) or {}
    if isinstance(config.get("quantization"), dict) and "group_size" in config["quantization"]:
        return config.pop("quantization") | {"quant_method": "mlx"}
    checks.instance(op, "quantization_config", settings, dict)
    for name, method in PACKING_FILES.items():
        older = read_json(folder / name) if (folder / name).is_file() else {}
        if older.keys() & {"bits", "w_bit"} and settings.get("quant_method", method) == method:
            return {"quant_method": method} | older | settings
    return settings or None


def _weight_files(location: Location, settings: Json | None) -> list[str]:
    folder = location.folder
    if (folder / SINGLE).exists():
        return [SINGLE]
    if (folder / INDEX).exists():
        shards = read_json(folder / INDEX).get("weight_map")
        return sorted(
            set(map(str, checks.instance(str(folder / INDEX), "weight_map", shards, dict).values()))
        )
    if settings is None:
        return [SINGLE]
    # The first GPTQ and AWQ tools named their one file after its settings.
    found = [name for name in location.file_names() if name.endswith(".safetensors") and "/" not in name]
    return found if len(found) == 1 else [SINGLE]


def _open_files(op: str, model: object, location: Location, names: list[str]) -> Iterator[TensorFile]:
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{op}: {model} lists the weight file {name!r}, which is outside its folder")
    location.fetch(op, names)
    for name in names:
        if not (location.folder / name).exists():
            raise FileNotFoundError(f"{op}: {model} has no {name}; only safetensors and GGUF are supported")
        yield TensorFile(op, location.folder / name)


def _saved_tensors(slabs: dict[str, Slab]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {
        name: _Floats(slab) if slab.entry.format is None else _Saved(slab, slab.entry.format)
        for name, slab in slabs.items()
    }
    for name in list(stored):
        whole = name.removesuffix(".0")
        if whole != name and whole not in stored and len(stored[name].shape) == 2:
            pieces: list[Stored] = []
            while f"{whole}.{len(pieces)}" in stored:
                pieces.append(stored.pop(f"{whole}.{len(pieces)}"))
            stored[whole] = _Pieces(whole, pieces)
    return stored


def _unstack(op: str, architecture: Architecture, slabs: dict[str, Slab]) -> Names:
    """Replace each stack of experts in `slabs` with its matrices, and return the names that find them."""
    names = architecture.names
    experts = max(layer.routing.experts if layer.routing else 0 for layer in architecture.layers)
    for name, slab in list(slabs.items()):
        if experts and (found := STACK.fullmatch(name)):
            layer, parent, stack, ending = found.groups(".weight")
            if slab.shape[:-2] != (experts,):
                raise ValueError(
                    f"{op}: {slab.file.path}: {slab.name} must be a stack of {experts} matrices; "
                    f"found {slab.shape}"
                )
            del slabs[name]
            for index in range(experts):
                slabs[f"{layer}{parent}.{stack}.{index}{ending}"] = Slab(slab.file, slab.name, index)
            holder = stack.partition(".")[0]
            ups = ("gate_up",) if holder == "experts" else ("gate", "up")
            *up, down = (f"{parent}.{holder}.{part}_proj.{{}}" for part in (*ups, "down"))
            names = replace(names, router=f"{parent}.gate", expert_up=tuple(up), expert_down=down)
    return names
