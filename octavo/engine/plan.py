"""What each rank of a deployment would hold and send, without loading the model."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.attention.args import BLOCK
from octavo.attention.rows import CACHE_DTYPES
from octavo.attention.sliding import window_pages
from octavo.attention.storage import META_WORDS
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.folder import take_quantization
from octavo.checkpoints.location import locate
from octavo.checkpoints.manifest import read_manifest
from octavo.checkpoints.recipe import Recipe, choose_recipe
from octavo.checkpoints.sources import Run
from octavo.core import checks
from octavo.core.dtypes import FLOAT32, INT8, DType, dtype_named
from octavo.engine.engine import DEFAULT_CAPACITY
from octavo.engine.partition import Partition, model_mesh
from octavo.models.architecture import Architecture
from octavo.models.config import read_architecture, read_json
from octavo.models.tensors import VOCAB, Axis, Tensor, kind_of, model_tensors, stack_of
from octavo.quant.format import FLOAT_NAMES, Format
from octavo.quant.layouts import K_UNIT, ROW_UNIT, round_up, storage_bytes
from octavo.quant.parts import kept_columns


class RankPlan(NamedTuple):
    layers: range
    n_heads: int
    n_kv_heads: int
    weight_bytes: int
    cache_bytes: int  # for one sequence
    reductions: int  # for each token
    traffic_bytes: int  # this rank's part of each token's reductions, hand-over and logits


class Plan(NamedTuple):
    recipe: Recipe
    capacity: int
    ranks: list[RankPlan]


class _Outline(NamedTuple):
    architecture: Architecture
    recipe: Recipe
    tensors: dict[str, Tensor]
    formats: Callable[[str, Sequence[range]], list[Run]]  # of the matrices that stay as they are stored


def _outline(
    op: str, model: str, revision: str | None, bits: int | str | None, group_size: int | str | None
) -> _Outline:
    """From the config alone, unless the formats are another program's: then only the weights' files tell."""
    config = Path(model).expanduser()
    saved = None
    if config.name == "config.json" and config.is_file():
        model = str(config.parent)
    if not Path(model).expanduser().is_file() or config.suffix.lower() == ".gguf":
        location = locate(op, model, revision)
        config = location.folder / "config.json"
        saved = read_manifest(location.folder)[0]
        if location.gguf or (saved and saved.foreign) or take_quantization(config.parent, read_json(config)):
            checkpoint = Checkpoint(op, model, revision)
            recipe = checkpoint.recipe(bits, group_size, "auto")
            return _Outline(checkpoint.architecture, recipe, checkpoint.tensors, checkpoint.formats)
    a = read_architecture(config)
    dtype = _stored_dtype(config)
    recipe = choose_recipe(op, saved, bits, group_size, "auto")
    tensors = model_tensors(a, own_head=not a.tied)
    return _Outline(a, recipe, tensors, lambda _, rows: [Run(sum(map(len, rows)), dtype)])


def _stored_bytes(layout: str, runs: list[Run], k: int, cols: range) -> int:
    """The columns `cols` of the one weight that `runs` become. It may have to keep some of the others too."""
    n = sum(run.rows for run in runs)
    _, format, columns = runs[0]
    if not isinstance(format, Format):
        scales = round_up(n, ROW_UNIT) * FLOAT32.itemsize
        return storage_bytes(layout, n, len(cols), 8 * format.itemsize) + scales
    kept, order = kept_columns(format, k, columns, cols)
    return format.nbytes(n, len(kept), layout) + (0 if order is None else order.astype(np.int32).nbytes)


def make_plan(
    op: str,
    model: str,
    *,
    revision: str | None = None,
    bits: int | str | None = "auto",
    group_size: int | str | None = "auto",
    kv_dtype: str = "float16",
    device: str = "cpu",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    capacity: int | None = None,
) -> Plan:
    """`model` may also be a config file. The device need not be present."""
    a, recipe, tensors, formats = _outline(op, model, revision, bits, group_size)
    layout = checks.one_of(op, "device", re.sub(r"^cuda:\d+$", "cuda", device), K_UNIT)
    cache_dtype = dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES)
    capacity = min(a.context, DEFAULT_CAPACITY) if capacity is None else capacity
    checks.integer(op, "capacity", capacity, 1, a.context)
    mesh = model_mesh(op, a, tensor_parallel, pipeline_parallel)
    tied = "head" not in tensors

    def weight_bytes(partition: Partition, name: str, tensor: Tensor) -> int:
        rows, cols = partition.block(tensor)
        n = sum(map(len, rows))
        if cols is None:
            return n * FLOAT32.itemsize
        if (format := recipe.format_of(name, tied)) is not None:
            return format.nbytes(n, len(cols), layout)
        runs = groupby((run for run in formats(name, rows) if run.rows), Run.arrangement)
        return sum(_stored_bytes(layout, list(alike), tensor.shape[1], cols) for _, alike in runs)

    def rank_plan(rank: int) -> RankPlan:
        partition = Partition(a, mesh, rank, recipe.column_unit)
        held = {name: tensor for name, tensor in tensors.items() if partition.holds(name, tied)}
        products = {stack_of(name): t for name, t in held.items() if kind_of(name) in ("out", "down")}
        summed = [partition.product(tensor) for tensor in products.values()]  # experts are reduced together
        summed += [partition.product(held["embed"], transposed=False)] if partition.first else []
        reductions = sum(bool(attribute.partial) for attribute in summed)
        handed_on = len(partition.span(Axis(a.vocab, VOCAB))) if partition.last else a.width
        slots = partition.heads[1] * sum(_held_tokens(a.windows[i], capacity) for i in partition.layers)
        return RankPlan(
            partition.layers,
            *partition.heads,
            sum(weight_bytes(partition, name, tensor) for name, tensor in held.items()),
            slots * _slot_bytes(layout, a.head_dim, cache_dtype),
            reductions,
            (reductions * a.width + handed_on) * FLOAT32.itemsize if len(mesh.process_ids) > 1 else 0,
        )

    return Plan(recipe, capacity, [rank_plan(rank) for rank in mesh.process_ids])


def _stored_dtype(config: Path) -> DType:
    """Of the matrices that stay float. Without a word from the config, the widest."""
    values = read_json(config)
    name = values.get("dtype") or values.get("torch_dtype")
    return dtype_named(str(config), "dtype", name, FLOAT_NAMES) if name in FLOAT_NAMES else FLOAT32


def _held_tokens(window: int | None, capacity: int) -> int:
    """Those that a layer has room for, between prompts."""
    whole = round_up(capacity, BLOCK)
    return min(whole, window_pages(window, BLOCK) * BLOCK) if window else whole


def _slot_bytes(layout: str, head_dim: int, dtype: DType) -> int:
    """One head's key and value for one token."""
    padded = round_up(head_dim, 16)
    scales = META_WORDS * FLOAT32.itemsize if dtype == INT8 else 0
    return ((head_dim if layout == "cpu" else padded) + padded) * dtype.itemsize + scales
