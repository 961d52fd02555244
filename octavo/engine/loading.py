"""Making a `Model`: from a checkpoint, or for benchmarks, from arrays that are already on its device."""

import json
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from octavo.attention.rows import CACHE_DTYPES
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.recipe import Recipe, choose_recipe
from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.core.device import Device, Shape, device_named
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOAT32, PRECISIONS, dtype_named
from octavo.core.forking import LOADING
from octavo.core.records import Array
from octavo.engine.engine import Engine
from octavo.engine.model import Model
from octavo.engine.network import Network, Weights
from octavo.engine.partition import Partition, model_mesh, whole_partition
from octavo.engine.ranks import Links, join_ranks
from octavo.models.config import architecture_of
from octavo.models.tensors import model_tensors
from octavo.parallel.group import world
from octavo.parallel.job import job
from octavo.quant.args import NEAREST, SEARCH
from octavo.quant.convert import quantize_plain
from octavo.quant.stored import Weight, dense_weight, permuted


def with_progress(names: list[str], label: str, shown: bool) -> Iterable[str]:
    """A bar on stderr, if that is a terminal."""
    if not shown:
        return names
    with LOADING:
        from tqdm import tqdm

    return tqdm(names, desc=label, unit=" tensors", leave=False, disable=None)


class _Opened(NamedTuple):
    """All that is known of a model before its weights are read."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary
    recipe: Recipe
    partition: Partition
    home: Device


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    bits: int | str | None = "auto",
    group_size: int | str | None = "auto",
    precision: str = "fast",
    kv_dtype: DTypeLike = "float16",
    device: str = "cpu",
    keep_int8: Collection[str] | str = "auto",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    progress: bool = True,
    reuse_bytes: int | None = None,
) -> Model:
    """Load a Llama, Mistral, Qwen2, Qwen3 or GPT-2 safetensors checkpoint, quantizing tensor by tensor.

    "auto" means as saved, or else 8 bits in groups of 64; `bits=None` keeps the floats. With `bits=4`, the
    kinds of matrix in `keep_int8` (the embedding and the head, by default) stay int8. Under `mpiexec`, the
    two parallel degrees must multiply to the number of ranks, and each rank reads only its own share.

    Up to `reuse_bytes` of keys and values outlive their requests, for later prompts that start alike. The
    default is 1 GiB on the CPU and 0, which keeps none, on a GPU.
    """
    op = "load_model"
    rank, ranks = join_ranks(op, tensor_parallel, pipeline_parallel)
    checks.one_of(op, "precision", precision, PRECISIONS)
    cache_dtype = dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES)
    if reuse_bytes is not None:
        reuse_bytes = checks.integer(op, "reuse_bytes", reuse_bytes, 0, 2**62)

    def open_files() -> _Opened:
        home = device_named(op, device)
        if ranks > 1 and device == "cuda":
            home = home.sibling(job().local_rank)
        if ranks > 1:
            home.make_current()
        checkpoint = Checkpoint(op, name_or_folder)
        recipe = choose_recipe(op, checkpoint.saved, bits, group_size, keep_int8)
        mesh = model_mesh(op, checkpoint.architecture, tensor_parallel, pipeline_parallel)
        partition = Partition(checkpoint.architecture, mesh, rank, recipe.group_size if recipe.bits else None)
        return _Opened(checkpoint, Vocabulary(checkpoint.folder), recipe, partition, home)

    def summary(opened: _Opened) -> dict[str, Any]:
        checkpoint, vocabulary, recipe, partition, _ = opened
        settings = {
            "mesh": partition.mesh.shape,
            "precision": precision,
            "kv_dtype": str(cache_dtype),
            "reuse_bytes": reuse_bytes,
            "eos": sorted(vocabulary.stops),
        }
        return {
            **asdict(checkpoint.architecture),
            **recipe._asdict(),
            **settings,
            "head": "head" in checkpoint.tensors,
        }

    def read_weights() -> Weights:
        checkpoint, _, recipe, partition, home = opened
        tensors = checkpoint.tensors
        names = [name for name in tensors if partition.holds(name, "head" not in tensors)]
        label = "quantizing" if recipe.bits and not checkpoint.saved else "loading"
        with home.current():
            weights = {
                name: checkpoint.read(name, *partition.block(tensors[name]), recipe, home)
                for name in with_progress(names, label, progress and rank == 0)
            }
            home.release()  # what the floats passed through, on the device and in pinned memory
        return weights

    with nullcontext() if ranks == 1 else world().turn(op, op):
        opened: _Opened = open_files() if ranks == 1 else world().agree(op, open_files, summary)
        weights = read_weights() if ranks == 1 else world().agree(op, read_weights)
        links = None if ranks == 1 else Links(opened.partition, opened.checkpoint.tensors)
        network = Network(opened.partition, weights, opened.home, precision, cache_dtype, links)
    return Model(Engine(network, opened.home, opened.vocabulary, opened.recipe, reuse_bytes))


def build_model(
    config: dict[str, Any],
    make: Callable[[str, Shape], Array],
    *,
    device: str = "cpu",
    bits: int | None = 8,
    group_size: int | None = 64,
    keep_int8: Collection[str] | str = "auto",
    precision: str = "fast",
    kv_dtype: str = "float16",
) -> Model:
    """A model of `config`, the contents of a config.json, that takes token ids.

    `make(name, shape)` gives each tensor in turn, as floats on the device. Each is quantized at once.
    The options are `load_model`'s.
    """
    op = "build_model"
    home = device_named(op, device)
    architecture = architecture_of(op, config)
    recipe = choose_recipe(op, None, bits, group_size, keep_int8)

    def packed(name: str, shape: Shape) -> Weight | Array:
        with Call(op) as call:
            floats = call.floats(name, make(name, shape), shape)
            call.on("the model", home)
            code_bits = recipe.bits_of(name, architecture.tied)
            if len(shape) == 1:
                return floats.astype(FLOAT32)
            if code_bits is None:
                return dense_weight(home, floats)
            rule = SEARCH if code_bits == 4 else NEAREST
            plain = quantize_plain(op, home, floats, code_bits, recipe.group_size, FLOAT32, rule)
            return permuted(plain, home.kind)

    tensors = model_tensors(architecture, own_head=not architecture.tied)
    weights = {name: packed(name, tensor.shape) for name, tensor in tensors.items()}
    home.release()
    network = Network(
        whole_partition(architecture),
        weights,
        home,
        checks.one_of(op, "precision", precision, PRECISIONS),
        dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES),
    )
    vocabulary = Vocabulary(Path("the built model"), {"config.json": json.dumps(config).encode()})
    return Model(Engine(network, home, vocabulary, recipe))
