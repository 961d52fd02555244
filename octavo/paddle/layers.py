"""The per-layer lists of `fused_multi_transformer`, as layers that the stack's kernels can run."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from octavo.attention.args import MAX_HEAD_DIM
from octavo.core import checks
from octavo.core.device import Shape
from octavo.core.dispatch import Call
from octavo.core.records import ArrayLike
from octavo.quant.linear import output_width
from octavo.quant.memo import Memo
from octavo.quant.stored import Weight, dense_weight, home_of
from octavo.quant.weight import QuantizedWeight
from octavo.transformer.layer import Layer, packed_layer

# Paddle's argument for each entry of a layer, in the order of its signature.
ARGUMENTS = {
    "attn_norm": "ln_scales",
    "attn_norm_bias": "ln_biases",
    "qkv": "qkv_weights",
    "qkv_bias": "qkv_biases",
    "out": "linear_weights",
    "out_bias": "linear_biases",
    "ffn_norm": "ffn_ln_scales",
    "ffn_norm_bias": "ffn_ln_biases",
    "up": "ffn1_weights",
    "up_bias": "ffn1_biases",
    "down": "ffn2_weights",
    "down_bias": "ffn2_biases",
}

_packed = Memo()


class HeadCounts(NamedTuple):
    n_heads: int
    n_kv_heads: int
    head_dim: int


def per_layer(op: str, name: str, value: ArrayLike, count: int | None = None) -> list[ArrayLike]:
    """The entries of a list, or of an array whose first axis is the layer."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise TypeError(
            f"{op}: {name} must be a list with an entry for each layer; got {type(value).__name__}"
        )
    if not len(value) or count not in (None, len(value)):
        raise ValueError(f"{op}: {name} must have {count or 'one or more'} entries; got {len(value)}")
    return [value[index] for index in range(len(value))]


def by_layer(op: str, lists: tuple[Sequence[ArrayLike] | None, ...]) -> list[dict[str, ArrayLike]]:
    """The twelve lists, in the order of ARGUMENTS, as a mapping for each layer. Biases may be missing."""
    given = dict(zip(ARGUMENTS, lists, strict=True))
    count = len(per_layer(op, "qkv_weights", given["qkv"]))
    columns = {
        name: per_layer(op, ARGUMENTS[name], value, count)
        for name, value in given.items()
        if not (name.endswith("_bias") and (value is None or (isinstance(value, list) and not value)))
    }
    return [{name: values[index] for name, values in columns.items()} for index in range(count)]


def count_heads(
    call: Call, first: dict[str, ArrayLike], n_kv_heads: int | None, transposed: bool, head_dim: int | None
) -> HeadCounts:
    """From the first layer's QKV weight. A QuantizedWeight is flat, and needs its bias or `head_dim`."""
    op, qkv = call.op, first["qkv"]
    if isinstance(qkv, QuantizedWeight):
        outputs, bias = qkv.shape[0], list(getattr(first.get("qkv_bias"), "shape", ()))
        head_dim = bias[-1] if head_dim is None and len(bias) > 1 else head_dim
        if head_dim is None:
            raise ValueError(f"{op}: a quantized QKV weight does not show the head size; pass head_dim=")
    else:
        shape = call.floats("qkv_weights[0]", qkv).shape
        if len(shape) != (3 if n_kv_heads else 4):
            axes = "heads + 2 * gqa_group_size, head_dim" if n_kv_heads else "3, heads, head_dim"
            wanted = f"{axes}, width" if transposed else f"width, {axes}"
            raise ValueError(f"{op}: qkv_weights[0] must have shape ({wanted}); got {shape}")
        heads = shape[:-1] if transposed else shape[1:]
        outputs, head_dim = prod(heads), heads[-1]
    head_dim = checks.integer(op, "head_dim", head_dim, 1, MAX_HEAD_DIM)
    n_kv_heads = n_kv_heads or max(outputs // head_dim // 3, 1)
    return HeadCounts(query_heads(op, "qkv_weights[0]", outputs, n_kv_heads, head_dim), n_kv_heads, head_dim)


def query_heads(op: str, name: str, outputs: int, n_kv_heads: int, head_dim: int) -> int:
    n_heads = outputs // head_dim - 2 * n_kv_heads
    if outputs % head_dim or n_heads < 1 or n_heads % n_kv_heads:
        raise ValueError(
            f"{op}: {name} must hold (heads + 2 * {n_kv_heads}) * {head_dim} channels, with heads a multiple "
            f"of {n_kv_heads}; got {outputs}"
        )
    return n_heads


def checked_layer(
    call: Call,
    index: int,
    given: dict[str, ArrayLike],
    width: int,
    heads: HeadCounts,
    grouped: bool,
    transposed: bool,
    activation: str | None,
) -> Layer:
    n_heads, n_kv_heads, head_dim = heads
    qkv = (n_heads + 2 * n_kv_heads, head_dim) if grouped else (3, n_heads, head_dim)

    def label(name: str) -> str:
        return f"{ARGUMENTS[name]}[{index}]"

    up = given["up"]
    up_shape = up.shape[::-1] if isinstance(up, QuantizedWeight) else call.floats(label("up"), up).shape
    hidden = checks.integer(call.op, f"the outputs of {label('up')}", prod(up_shape[-1:]), 1)
    sides: dict[str, tuple[Shape, int]] = {
        "qkv": (qkv, width),
        "out": ((width,), n_heads * head_dim),
        "up": ((hidden,), width),
        "down": ((width,), output_width(call.op, hidden, activation)),
    }
    layer = {}
    for name, value in given.items():
        if name in sides:
            layer[name] = _matrix(call, label(name), value, *sides[name], transposed and name == "qkv")
        elif value is not None or not name.endswith("_bias"):
            shape, _ = sides.get(name.removesuffix("_bias"), ((width,), 0))
            vector = call.floats(label(name), value)
            if vector.shape not in (shape, (prod(shape),)):
                raise ValueError(f"{call.op}: {label(name)} must have shape {shape}; got {vector.shape}")
            layer[name] = vector.reshape(vector.size)
    return packed_layer(call, index, layer)


def _matrix(call: Call, label: str, value: ArrayLike, outputs: Shape, k: int, outputs_first: bool) -> Weight:
    n, home = prod(outputs), call.device
    if isinstance(value, QuantizedWeight):
        call.on(label, home_of(value))
        if value.shape != (n, k):
            raise ValueError(
                f"{call.op}: a quantized {label} must be (outputs, inputs) = {(n, k)}; got {value.shape}"
            )
        return value
    array = call.floats(label, value, (*outputs, k) if outputs_first else (k, *outputs))

    def pack() -> Weight:
        return dense_weight(home, array.reshape(n, k) if outputs_first else array.reshape(k, n).T)

    return _packed.get(call.op, home, value, [array], (outputs_first, array.shape, array.strides), pack)
