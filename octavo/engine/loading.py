"""Making a `Model`: from a checkpoint, or for benchmarks, from arrays that are already on its device."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from octavo.attention.rows import CACHE_DTYPES
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.recipe import Recipe, choose_recipe, rounded
from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.core.device import Device, Shape, device_named
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOAT32, PRECISIONS, dtype_named
from octavo.core.records import Array
from octavo.engine.calibration import fitted_weights, needs_samples
from octavo.engine.engine import Engine
from octavo.engine.model import Model
from octavo.engine.network import Network, Weights
from octavo.engine.partition import Partition, model_mesh, whole_partition
from octavo.engine.progress import with_progress
from octavo.engine.ranks import Links, join_ranks
from octavo.engine.samples import checked_calibration
from octavo.models.config import architecture_of
from octavo.models.tensors import model_tensors
from octavo.parallel.group import world
from octavo.parallel.job import job
from octavo.quant.stored import Weight, dense_weight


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
    precision: str = "auto",
    kv_dtype: DTypeLike = "float16",
    device: str = "cpu",
    keep_int8: Collection[str] | str = "auto",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    progress: bool = True,
    reuse_bytes: int | None = None,
    budget: float | None = None,
    calibration: Sequence[str] | str | None = "auto",
    context_length: int | None = None,
    revision: str | None = None,
) -> Model:
    """Load a checkpoint from a folder or the hub, quantizing it tensor by tensor.

    A GGUF file, or a GPTQ, AWQ, compressed-tensors or MLX folder, is loaded as it is stored. On the hub, a
    file is "owner/repo/file.gguf" or "owner/repo:Q4_K_M", and `revision` is a branch, a tag or a commit.

    "auto" means as saved, or else rotated 8-bit weights with 8-bit activations. Naming `bits`, `group_size`
    or `keep_int8` gives a plain format instead, of 8 bits in groups of 64 unless they say otherwise, and the
    precision "fast". `bits=None` keeps the floats. Below 8 bits, the kinds of matrix in `keep_int8` (the
    embedding and the head, by default) stay int8. A saved model stays as it is, rotated or not.

    `budget` is the mean bits a weight that `nbytes` may come to, and Octavo then chooses each matrix's
    format. That takes minutes, so save the result. `calibration` is a list of texts to fit the rounding to;
    or "auto", which with a budget is text that the model writes itself; or None, for plain rounding.

    Under `mpiexec`, the two parallel degrees must multiply to the number of ranks, and each rank reads only
    its own share. `context_length` lowers the model's limit, or raises it if its rotary has a longer form.

    Up to `reuse_bytes` of keys and values outlive their requests, for later prompts that start alike. The
    default is 1 GiB on the CPU and 0, which keeps none, on a GPU.
    """
    op = "load_model"
    rank, ranks = join_ranks(op, tensor_parallel, pipeline_parallel)
    texts = checked_calibration(op, calibration)
    checks.one_of(op, "precision", precision, ("auto", *PRECISIONS))
    cache_dtype = dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES)
    if reuse_bytes is not None:
        reuse_bytes = checks.integer(op, "reuse_bytes", reuse_bytes, 0, 2**62)

    def open_files() -> _Opened:
        home = device_named(op, device)
        if ranks > 1 and device == "cuda":
            home = home.sibling(job().local_rank)
        if ranks > 1:
            home.make_current()
        checkpoint = Checkpoint(op, name_or_folder, revision)
        recipe = checkpoint.recipe(bits, group_size, keep_int8, budget).run_at(precision)
        if needs_samples(op, checkpoint, recipe, texts) and ranks > 1:
            raise ValueError(
                f"{op}: a budget or a calibration needs the whole model on one rank; "
                "write a folder with `octavo quantize` first, and load that"
            )
        architecture = checkpoint.architecture.with_context(op, context_length)
        mesh = model_mesh(op, architecture, tensor_parallel, pipeline_parallel)
        partition = Partition(architecture, mesh, rank, recipe.column_unit)
        return _Opened(checkpoint, checkpoint.vocabulary(), recipe, partition, home)

    def summary(opened: _Opened) -> dict[str, Any]:
        checkpoint, vocabulary, recipe, partition, _ = opened
        settings = {
            "commit": checkpoint.location.commit,
            "mesh": partition.mesh.shape,
            "kv_dtype": str(cache_dtype),
            "reuse_bytes": reuse_bytes,
            "eos": sorted(vocabulary.stops),
        }
        return {
            **asdict(partition.architecture),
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
        checkpoint, vocabulary, recipe, partition, home = opened
        if needs_samples(op, checkpoint, recipe, texts):
            weights, recipe = fitted_weights(op, checkpoint, vocabulary, recipe, texts, home.kind, progress)
            network = Network(partition, weights, CPU, recipe.precision, cache_dtype).on(home)
            home.release()
        else:
            weights = read_weights() if ranks == 1 else world().agree(op, read_weights)
            links = None if ranks == 1 else Links(partition, checkpoint.tensors)
            network = Network(partition, weights, home, recipe.precision, cache_dtype, links)
    return Model(Engine(network, home, vocabulary, recipe, reuse_bytes))


def build_model(
    config: dict[str, Any],
    make: Callable[[str, Shape], Array],
    *,
    device: str = "cpu",
    bits: int | str | None = "auto",
    group_size: int | str | None = "auto",
    keep_int8: Collection[str] | str = "auto",
    precision: str = "auto",
    kv_dtype: str = "float16",
) -> Model:
    """A model of `config`, the contents of a config.json, that takes token ids.

    `make(name, shape)` gives each tensor in turn, as floats on the device. Each is quantized at once.
    The options are `load_model`'s.
    """
    op = "build_model"
    home = device_named(op, device)
    architecture = architecture_of(op, config)
    checks.one_of(op, "precision", precision, ("auto", *PRECISIONS))
    recipe = choose_recipe(op, None, bits, group_size, keep_int8).run_at(precision)

    def packed(name: str, shape: Shape) -> Weight | Array:
        with Call(op) as call:
            floats = call.floats(name, make(name, shape), shape)
            call.on("the model", home)
            if len(shape) == 1:
                return floats.astype(FLOAT32)
            format = recipe.format_of(name, architecture.tied)
            return dense_weight(home, floats) if format is None else rounded(op, name, home, floats, format)

    tensors = model_tensors(architecture, own_head=not architecture.tied)
    weights = {name: packed(name, tensor.shape) for name, tensor in tensors.items()}
    home.release()
    network = Network(
        whole_partition(architecture),
        weights,
        home,
        recipe.precision,
        dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES),
    )
    vocabulary = Vocabulary(Path("the built model"), {"config.json": json.dumps(config).encode()})
    return Model(Engine(network, home, vocabulary, recipe))
