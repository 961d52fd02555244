"""Finding a model's files, and reading blocks of its tensors from a transformers checkpoint or from ours."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from octavo.checkpoints.hub import download
from octavo.checkpoints.recipe import Recipe, choose_recipe
from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dtypes import FLOAT32
from octavo.core.records import Array
from octavo.models.config import read_architecture, read_json
from octavo.models.tensors import Part, Tensor, model_tensors
from octavo.quant.args import NEAREST, SEARCH
from octavo.quant.convert import quantize_plain
from octavo.quant.files import Plain, TensorFile
from octavo.quant.stored import Weight, dense_weight, permuted

MANIFEST, MANIFEST_VERSION = "octavo.json", 1
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *TEMPLATE_FILES.values(),
)
# Stored by old versions of transformers, and implied by the config.
BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


def locate(op: str, model: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The folder with a model's small files, and its name if it is on the hub."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"{op}: the model must be a folder or a name on the hub; got {model!r}")
    folder, name = Path(model).expanduser(), None
    if not folder.is_dir():
        if not isinstance(model, str) or folder.exists() or folder.is_absolute() or model.startswith("."):
            raise FileNotFoundError(f"{op}: {model} is not a folder")
        folder, name = download(op, model, (*SMALL_FILES, MANIFEST, INDEX)), model
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{op}: {model} has no config.json")
    return folder, name


def read_manifest(folder: Path) -> tuple[Recipe | None, list[Any]]:
    """How the folder was saved, if by us, and the files of its weights."""
    if not (path := folder / MANIFEST).exists():
        if (folder / SINGLE).exists() or not (folder / INDEX).exists():
            return None, [SINGLE]
        shards = checks.instance(
            str(folder / INDEX), "weight_map", read_json(folder / INDEX).get("weight_map"), dict
        )
        return None, sorted(set(map(str, shards.values())))
    op, manifest = str(path), read_json(path)
    if (version := checks.integer(op, "version", manifest.get("version"), 1)) > MANIFEST_VERSION:
        raise ValueError(
            f"{op}: format version {version} is newer than this Octavo's {MANIFEST_VERSION}; upgrade Octavo"
        )
    for key in (*Recipe._fields, "files"):
        if key not in manifest:
            raise ValueError(f"{op}: {key} is missing")
    recipe = choose_recipe(op, None, *(manifest[key] for key in Recipe._fields))
    return recipe, checks.instance(op, "files", manifest["files"], list)


class Checkpoint:
    """Opening one checks the config, and every tensor's name, dtype and shape, before any weight is read."""

    def __init__(self, op: str, model: str | os.PathLike[str]) -> None:
        self.op = op
        self.folder, hub_name = locate(op, model)
        self.architecture = read_architecture(self.folder / "config.json")
        self.saved, files = read_manifest(self.folder)
        for file in files:
            if not isinstance(file, str) or Path(file).name != file:
                raise ValueError(f"{op}: {model} lists the weight file {file!r}, which is outside its folder")
        if hub_name is not None:
            self.folder = download(op, hub_name, files)
        self._where: dict[str, tuple[TensorFile, str]] = {}
        for file in files:
            if not (self.folder / file).exists():
                raise FileNotFoundError(
                    f"{op}: {model} has no {file}; only safetensors checkpoints are supported"
                )
            opened = TensorFile(op, self.folder / file)
            for stored in opened.entries:
                name = stored.removeprefix("model.").removeprefix("transformer.")
                if self._where.setdefault(name, (opened, stored)) != (opened, stored):
                    raise ValueError(f"{op}: {model} has the tensor {stored} twice")
        has_head = ("head" if self.saved else "lm_head.weight") in self._where
        self.tensors = model_tensors(self.architecture, own_head=has_head or not self.architecture.tied)
        if self.saved:
            self.tensors = {name: _as_saved(name, tensor) for name, tensor in self.tensors.items()}
        self._check_tensors(model)

    def _check_tensors(self, model: object) -> None:
        expected = {}
        for tensor in self.tensors.values():
            for part in tensor.parts:
                shape = (part.start + part.rows.size, *tensor.shape[1:])
                expected[part.stored] = shape[::-1] if tensor.transposed else shape
        for name, shape in expected.items():
            if name not in self._where:
                raise ValueError(f"{self.op}: {model} lacks the tensor {name}")
            file, stored = self._where[name]
            entry = file.entries[stored]
            if entry.shape != shape:
                raise ValueError(
                    f"{self.op}: {file.path}: config.json gives {stored} the shape {shape}; "
                    f"found {entry.shape}"
                )
            if entry.dtype not in FLOAT_TYPES:
                raise ValueError(f"{self.op}: {file.path}: {stored} has the unsupported dtype {entry.dtype}")
            bits = self.saved.bits_of(name, "head" not in self.tensors) if self.saved else None
            if (entry.bits, entry.group_size) != (
                bits,
                self.saved.group_size if self.saved and bits else None,
            ):
                raise ValueError(f"{self.op}: {file.path}: {stored} is not quantized as {MANIFEST} says")
        for name in sorted(self._where.keys() - expected.keys()):
            if not f".{name}".endswith(BUFFERS):
                raise ValueError(
                    f"{self.op}: {model} has the tensor {name}, which its config.json has no place for"
                )

    @property
    def nbytes(self) -> int:
        return sum(os.path.getsize(path) for path in {file.path for file, _ in self._where.values()})

    def _blocks(self, name: str, rows: Sequence[range]) -> list[tuple[TensorFile, str, range]]:
        parts = zip(self.tensors[name].parts, rows, strict=True)
        return [
            (*self._where[part.stored], range(part.start + span.start, part.start + span.stop))
            for part, span in parts
        ]

    def floats(self, name: str, rows: Sequence[range], cols: range | None = None) -> np.ndarray:
        """A range of each part's rows, joined."""
        blocks = []
        for file, stored, span in self._blocks(name, rows):
            spans = (span,) if cols is None else (span, cols)
            blocks.append(
                file.array(stored, *spans[::-1]).T
                if self.tensors[name].transposed
                else file.array(stored, *spans)
            )
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate(blocks, dtype=None if len({block.dtype for block in blocks}) == 1 else FLOAT32)

    def read(
        self, name: str, rows: Sequence[range], cols: range | None, recipe: Recipe, home: Device
    ) -> Weight | Array:
        """A block of a tensor, ready to compute with on `home`."""
        op, bits = f"{self.op}: {name}", recipe.bits_of(name, "head" not in self.tensors)
        if bits is None or cols is None:
            floats = self.floats(name, rows, cols)
            if not np.isfinite(floats).all():
                raise ValueError(f"{op}: weights must be finite; found NaN or infinity")
            return (
                home.upload(floats.astype(FLOAT32))
                if cols is None
                else dense_weight(home, home.upload(floats))
            )
        if self.saved:
            blocks = [file.plain(stored, span, cols) for file, stored, span in self._blocks(name, rows)]
            if len(blocks) > 1:
                codes, scales = (
                    np.concatenate([b.codes for b in blocks]),
                    np.concatenate([b.scales for b in blocks]),
                )
                return blocks[0]._replace(codes=codes, scales=scales).weight(op, home)
            return blocks[0].weight(op, home)
        # A scale for a whole row needs all of that row.
        needed = cols if recipe.group_size else range(self.tensors[name].shape[1])
        rule = SEARCH if bits == 4 else NEAREST
        weight = quantize_plain(
            op, home, home.upload(self.floats(name, rows, needed)), bits, recipe.group_size, FLOAT32, rule
        )
        return (
            permuted(weight, home.kind) if needed == cols else Plain.of(weight).columns(cols).weight(op, home)
        )


def _as_saved(name: str, tensor: Tensor) -> Tensor:
    """Our files keep each tensor joined, under our name."""
    parts, start = [], 0
    for part in tensor.parts:
        parts.append(Part(name, part.rows, start))
        start += part.rows.size
    return Tensor(tuple(parts), tensor.cols)
