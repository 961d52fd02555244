"""A model from arrays that are already on its device, with no file: for benchmarks of synthetic models."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from octavo.attention.rows import CACHE_DTYPES
from octavo.core import checks
from octavo.core.device import Shape, device_named
from octavo.core.dispatch import Call
from octavo.core.dtypes import FLOAT32, dtype_named
from octavo.core.records import Array
from octavo.engine.config import architecture_of
from octavo.engine.model import Model
from octavo.engine.network import Network
from octavo.engine.partition import Partition, model_mesh
from octavo.engine.recipe import choose_recipe
from octavo.engine.tensors import model_tensors
from octavo.engine.text import Vocabulary
from octavo.quant.args import NEAREST, SEARCH
from octavo.quant.convert import quantize_plain
from octavo.quant.linear import PRECISIONS
from octavo.quant.weight import Weight, dense_weight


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
            return plain._permuted(home.kind)

    tensors = model_tensors(architecture, own_head=not architecture.tied)
    weights = {name: packed(name, tensor.shape) for name, tensor in tensors.items()}
    home.release()
    network = Network(
        Partition(architecture, model_mesh(op, architecture, 1, 1), 0, recipe.group_size),
        weights,
        home,
        checks.one_of(op, "precision", precision, PRECISIONS),
        dtype_named(op, "kv_dtype", kv_dtype, CACHE_DTYPES),
        None,
    )
    vocabulary = Vocabulary(Path("the built model"), {"config.json": json.dumps(config).encode()})
    return Model(network, vocabulary, recipe)
