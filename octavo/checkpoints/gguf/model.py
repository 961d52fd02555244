"""A GGUF file, or the splits of one, as a `Source`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.checkpoints.gguf.blocks import RUN_ELEMENTS
from octavo.checkpoints.gguf.config import CONFIGS, DIVISORS, Header, config_of
from octavo.checkpoints.gguf.container import Extent, GgufFile
from octavo.checkpoints.gguf.tokenizer import GgufTokenizer
from octavo.checkpoints.location import Location, splits_of
from octavo.checkpoints.sources import Foreign, Run, Source, Stored, row_runs
from octavo.core import checks
from octavo.models.architecture import Architecture, Names
from octavo.models.config import architecture_of
from octavo.models.settings import Settings
from octavo.quant.parts import Parts

# llama.cpp rotates adjacent channels in these, so its converter reorders the rows of each query and key head.
INTERLEAVED = ("llama", "smollm3")


class _Rows:
    """The bytes of a tensor's rows, in transformers' order. A vector is one row."""

    def __init__(self, file: GgufFile, extent: Extent, order: np.ndarray | None = None) -> None:
        self.file = file
        self.extent = extent
        self.order = order  # for each of those rows, or elements of a vector, its index in the file

    def read(self, rows: range) -> np.ndarray:
        if self.order is None or not rows:
            return self.file.rows(self.extent, rows)
        wanted = self.order[rows.start : rows.stop]
        span = range(int(wanted.min()), int(wanted.max()) + 1)
        return self.file.rows(self.extent, span)[wanted - span.start]


class _Floats(Stored):
    def __init__(self, name: str, rows: _Rows) -> None:
        super().__init__(rows.file.path, name, rows.extent.shape)
        self._rows = rows
        self._dtype = np.dtype(rows.extent.kind.dtype)

    def formats(self, rows: range) -> list[Run]:
        return [Run(len(rows), self._dtype)]

    def floats(self, op: str, rows: range, cols: range | None) -> np.ndarray:
        source = self._rows
        if cols is not None:
            return source.read(rows).view(self._dtype)[:, cols.start : cols.stop]
        vector = source.file.rows(source.extent, range(1)).view(self._dtype)[0]
        return (vector if source.order is None else vector[source.order])[rows.start : rows.stop]


class _Blocks(Foreign):
    def __init__(self, name: str, rows: _Rows) -> None:
        super().__init__(rows.file.path, name, rows.extent.shape)
        self.kind = rows.extent.kind.name
        self._rows = rows

    def parts(self, rows: range) -> Iterator[Parts]:
        for run in row_runs(rows, self.shape[1], RUN_ELEMENTS):
            yield self._rows.extent.kind.parts(self._rows.read(run))


def open_gguf(op: str, location: Location) -> Source:
    files = _open_splits(op, location)
    first = files[0]
    places: dict[str, _Rows] = {}
    for file in files:
        for name, extent in file.tensors.items():
            if places.setdefault(name, _Rows(file, extent)).file is not file:
                file.refuse(f"inconsistent: {name} is in {places[name].file.path.name} too")
            if len(extent.shape) == 1 and extent.kind.dtype is None:
                file.refuse(f"the vector {name} must hold floats; found {extent.kind.name}")

    keys = Settings(first.op, first.metadata, {})
    checks.one_of(keys.op, "general.type", keys.get("general.type", "model"), ("model",))
    family = checks.one_of(keys.op, "general.architecture", keys.get("general.architecture"), CONFIGS)
    tokenizer = GgufTokenizer(keys)
    own = {key.removeprefix(f"{family}."): value for key, value in first.metadata.items()}
    divisors = {name: _divisors(name, places.pop(name)) for name in DIVISORS if name in places}
    header = Header(Settings(first.op, own, {}), places, divisors)
    embedded = places["token_embd.weight"].extent.shape[0] if "token_embd.weight" in places else 1
    config = config_of(family, header) | {
        "vocab_size": tokenizer.size or header.keys.size("vocab_size", embedded),
        "eos_token_id": tokenizer.stops or keys.get("tokenizer.ggml.eos_token_id"),
    }
    architecture = architecture_of(first.op, config)

    stored: dict[str, Stored] = {}
    for name, place in places.items():
        if family in INTERLEAVED:
            place.order = _row_order(architecture, name, place.extent.shape[0])
        for plain, rows in _matrices(architecture, name, place):
            stored[plain] = (_Blocks if rows.extent.kind.dtype is None else _Floats)(plain, rows)
    small_files = {"config.json": json.dumps(config, indent=2).encode(), **tokenizer.files}
    return Source(architecture, small_files, _names(architecture.names, stored), stored)


def _open_splits(op: str, location: Location) -> list[GgufFile]:
    assert location.gguf is not None
    names = splits_of(location.gguf)
    location.fetch(op, names)
    files = []
    for number, name in enumerate(names):
        if not (path := location.folder / name).is_file():
            raise FileNotFoundError(f"{op}: {path} is missing; it is split {number + 1} of {len(names)}")
        files.append(file := GgufFile(op, path))
        keys = Settings(file.op, file.metadata, {"split.no": 0, "split.count": 1})
        claimed = (keys.size("split.no", least=0) + 1, keys.size("split.count", least=0) or 1)
        if claimed != (number + 1, len(names)):
            file.refuse(
                f"it is split {claimed[0]} of {claimed[1]}, so its name must end in "
                f"-{claimed[0]:05}-of-{claimed[1]:05}.gguf"
            )
    found = sum(len(file.tensors) for file in files)
    for file in files:
        if (expected := file.metadata.get("split.tensors.count", found)) != found:
            file.refuse(f"inconsistent: split.tensors.count is {expected!r:.80}, but the splits have {found}")
    return files


def _divisors(name: str, place: _Rows) -> list[float]:
    shape = place.extent.shape
    if len(shape) != 1:
        place.file.refuse(f"inconsistent: {name} must be a vector; found the shape {shape}")
    return _Floats(name, place).floats(place.file.op, range(shape[0]), None).astype(np.float64).tolist()


def _row_order(a: Architecture, name: str, n: int) -> np.ndarray | None:
    """Within a head of size D, transformers' row s * D / 2 + j is the file's row 2 * j + s."""
    heads = {"attn_q": a.n_heads, "attn_k": a.n_kv_heads, "attn_qkv": a.n_heads + a.n_kv_heads}
    rotated = heads.get(name.rpartition(".")[0].rpartition(".")[2], 0) * a.head_dim
    if not 0 < rotated <= n:  # too few rows are refused with the other shapes
        return None
    order = np.arange(n)
    order[:rotated] = order[:rotated].reshape(-1, a.head_dim // 2, 2).swapaxes(1, 2).ravel()
    return order


def _matrices(a: Architecture, name: str, place: _Rows) -> Iterator[tuple[str, _Rows]]:
    """The tensor itself; or for a stack such as "ffn_up_exps.weight", "ffn_up.0.weight" and so on."""
    extent = place.extent
    routing = a.layers[0].routing
    if routing is None or not name.endswith("_exps.weight"):
        yield name, place
        return
    if extent.shape[:-2] != (routing.experts,):
        place.file.refuse(f"{name} must be a stack of {routing.experts} matrices; found {extent.shape}")
    size = (extent.end - extent.offset) // routing.experts
    for expert in range(routing.experts):
        one = Extent(extent.kind, extent.shape[1:], extent.offset + expert * size)
        yield name.replace("_exps.", f".{expert}."), _Rows(place.file, one)


def _names(theirs: Names, stored: dict[str, Stored]) -> Names:
    """GGUF's names for the tensors that the family has. A file may keep projections apart, or fused."""
    optional = {
        "positions": "position_embd",
        "attn_post_norm": "post_attention_norm",
        "ffn_post_norm": "post_ffw_norm",
        "q_norm": "attn_q_norm",
        "k_norm": "attn_k_norm",
    }
    names = Names(
        embed="token_embd",
        norm="output_norm",
        head="output",
        layer="blk.{}.",
        attn_norm="attn_norm",
        ffn_norm="ffn_norm",
        qkv=("attn_qkv",) if "blk.0.attn_qkv.weight" in stored else ("attn_q", "attn_k", "attn_v"),
        out="attn_output",
        up=("ffn_gate", "ffn_up") if len(theirs.up) == 2 else ("ffn_up",),
        down="ffn_down",
        router="ffn_gate_inp",
        expert_up=("ffn_gate_up.{}",)
        if "blk.0.ffn_gate_up.0.weight" in stored
        else ("ffn_gate.{}", "ffn_up.{}"),
        expert_down="ffn_down.{}",
    )
    present: dict[str, Any] = {field: name for field, name in optional.items() if getattr(theirs, field)}
    return replace(names, **present)
