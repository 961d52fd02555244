"""One layer's weights, checked against each other and packed for their device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.core.dispatch import Call
from octavo.quant.linear import output_width
from octavo.quant.stored import Weight, computable, dense_weight, home_of

MATRICES = ("qkv", "out", "up", "down")
NORMS = ("attn_norm", "ffn_norm")
HEAD_NORMS = ("q_norm", "k_norm")
NAMES = (*MATRICES, *NORMS, *(f"{name}_bias" for name in MATRICES + NORMS), *HEAD_NORMS)

# A Weight for each of MATRICES, and float32 vectors. A model's layer may also have "attn_post_norm" and
# "ffn_post_norm", and "experts", a Mixture, in place of "up" and "down".
Layer = dict[str, Any]


def packed_layer(call: Call, index: int, given: Mapping[str, Any]) -> Layer:
    """The layer shares no float array with the caller, so later changes to those cannot half apply."""
    op = call.op
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{op}: layers[{index}] must be a mapping of names to weights; got {type(given).__name__}"
        )
    for name in MATRICES:
        if given.get(name) is None:
            raise ValueError(f"{op}: layers[{index}] has no {name!r}")
    layer: Layer = {}
    for name, value in given.items():
        label = f"layers[{index}][{name!r}]"
        if name not in NAMES:
            raise ValueError(f"{op}: {label} is not one of {', '.join(NAMES)}")
        if isinstance(value, Weight) and name in MATRICES:
            call.on(label, home_of(value))
            layer[name] = computable(value)
        elif value is not None:
            array = call.floats(label, value)
            if array.ndim != (2 if name in MATRICES else 1):
                raise ValueError(
                    f"{op}: {label} must be {'(n, k)' if name in MATRICES else '1-D'}; got {array.shape}"
                )
            layer[name] = dense_weight(call.device, array) if name in MATRICES else array.astype(np.float32)
    return layer


def check_shapes(
    op: str, index: int, layer: Layer, width: int, heads: tuple[int, int, int], activation: str | None
) -> None:
    n_heads, n_kv_heads, head_dim = heads
    hidden = layer["up"].shape[0]
    shapes: dict[str, tuple[int, ...]] = {
        "qkv": ((n_heads + 2 * n_kv_heads) * head_dim, width),
        "out": (width, n_heads * head_dim),
        "up": (hidden, width),
        "down": (width, output_width(op, hidden, activation)),
        **dict.fromkeys(NORMS, (width,)),
    }
    shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}
    shapes |= dict.fromkeys(HEAD_NORMS, (head_dim,))
    for name, value in layer.items():
        if value.shape != shapes[name]:
            raise ValueError(
                f"{op}: layers[{index}][{name!r}] must have shape {shapes[name]}; got {value.shape}"
            )
