"""What each rank of a deployment would hold and send, from a model's config alone."""

import re
from pathlib import Path
from typing import NamedTuple

from octavo.attention.args import BLOCK
from octavo.attention.rows import CACHE_DTYPES
from octavo.attention.storage import META_WORDS
from octavo.checkpoints.checkpoint import locate, read_manifest
from octavo.checkpoints.recipe import Recipe, choose_recipe
from octavo.core import checks
from octavo.core.dtypes import FLOAT32, INT8, DType, dtype_named
from octavo.engine.engine import DEFAULT_CAPACITY
from octavo.engine.partition import Partition, model_mesh
from octavo.models.config import read_architecture, read_json
from octavo.models.tensors import VOCAB, Axis, Tensor, kind_of, model_tensors
from octavo.quant.convert import FLOAT_NAMES
from octavo.quant.layouts import K_UNIT, ROW_UNIT, round_up, storage_bytes
from octavo.quant.stored import count_groups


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


def make_plan(
    op: str,
    model: str,
    *,
    bits: int | str | None = "auto",
    group_size: int | str | None = "auto",
    kv_dtype: str = "float16",
    device: str = "cpu",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    capacity: int | None = None,
) -> Plan:
    """`model` may also be a config file. The device need not be present."""
    if (config := Path(model).expanduser()).is_file():
        saved = read_manifest(config.parent)[0] if config.name == "config.json" else None
    else:
        folder, _ = locate(op, model)
        config, saved = folder / "config.json", read_manifest(folder)[0]
    a = read_architecture(config)
    recipe = choose_recipe(op, saved, bits, group_size, "auto")
    layout = checks.one_of(op, "device", re.sub(r"^cuda:\d+$", "cuda", device), K_UNIT)
    cache_dtype = dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES)
    capacity = min(a.context, DEFAULT_CAPACITY) if capacity is None else capacity
    checks.integer(op, "capacity", capacity, 1, a.context)
    mesh = model_mesh(op, a, tensor_parallel, pipeline_parallel)
    tensors = model_tensors(a, own_head=not a.tied)
    float_bits = 8 * _stored_dtype(config).itemsize

    def weight_bytes(partition: Partition, name: str, tensor: Tensor) -> int:
        rows, cols = partition.block(tensor)
        n = sum(map(len, rows))
        if cols is None:
            return n * FLOAT32.itemsize
        code_bits = recipe.bits_of(name, a.tied)
        scales = round_up(n, ROW_UNIT) * count_groups(len(cols), recipe.group_size if code_bits else None)
        return storage_bytes(layout, n, len(cols), code_bits or float_bits) + scales * FLOAT32.itemsize

    def rank_plan(rank: int) -> RankPlan:
        partition = Partition(a, mesh, rank, recipe.group_size if recipe.bits else None)
        held = {name: tensor for name, tensor in tensors.items() if partition.holds(name, a.tied)}
        summed = [partition.product(t) for name, t in held.items() if kind_of(name) in ("out", "down")]
        summed += [partition.product(held["embed"], transposed=False)] if partition.first else []
        reductions = sum(bool(attribute.partial) for attribute in summed)
        handed_on = len(partition.span(Axis(a.vocab, VOCAB))) if partition.last else a.width
        slots = len(partition.layers) * partition.heads[1] * round_up(capacity, BLOCK)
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


def _slot_bytes(layout: str, head_dim: int, dtype: DType) -> int:
    """One head's key and value for one token."""
    padded = round_up(head_dim, 16)
    scales = META_WORDS * FLOAT32.itemsize if dtype == INT8 else 0
    return ((head_dim if layout == "cpu" else padded) + padded) * dtype.itemsize + scales
