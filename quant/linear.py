"""`linear`: the product with a quantized weight, and all that is fused into it."""

import threading
from math import prod
from typing import Any

import numpy as np

from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.core.device import Device, Shape, Step, Workspace
from octavo.core.dispatch import Call
from octavo.core.records import Array, matrix
from octavo.quant.args import ACTIVATIONS, SWIGLU, Epilogue
from octavo.quant.weight import QuantizedWeight, Weight

PRECISIONS = ("fast", "exact")


def linear(
    x: Any,
    qw: QuantizedWeight,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    precision: str = "fast",
    out: Any = None,
) -> Any:
    """`activation(x @ W.T + bias) + residual`, in the type and dtype of `x`.

    x is (..., k), bias (n,), and residual has the result's shape. `activation` is "relu", "gelu",
    "gelu_tanh", "silu", or one of the gated "swiglu" and "geglu", which take the first n/2 outputs as the
    gate and return n/2. "exact" is float32 throughout; "fast" holds x as block-scaled int16 on the CPU and
    uses tensor cores on a GPU. `out` may be `residual`, and may overlap nothing else.
    """
    key = _replay_key(x, qw, bias, activation, residual, precision, out)
    if (known := _replays.plans.get(key)) is not None:
        replay, shape = known
        y = np.empty(shape, x.dtype) if out is None else out
        replay.run(x, y, bias, residual, qw._data, qw._scales)
        return y

    op = "linear"
    n, k = checks.instance(op, "qw", qw, QuantizedWeight).shape
    checks.one_of(op, "precision", precision, PRECISIONS)
    width = output_width(op, n, checks.one_of(op, "activation", activation, ACTIVATIONS))
    with Call(op) as call:
        x = call.floats("x", x)
        call.on("qw", qw._home)
        device = call.device
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"{op}: x must have shape (..., {k}) for a weight of shape {(n, k)}; got {x.shape}"
            )
        shape = (*x.shape[:-1], width)
        bias, residual = call.optional("bias", bias, (n,)), call.optional("residual", residual, shape)
        y = call.output(out, shape, x.dtype, {"x": x, "bias": bias})
        shared = out is not None and residual is not None and device.overlap(y, residual)
        if shared and not _same_elements(device, y, residual):
            raise ValueError(f"{op}: out overlaps residual without being the same array")
        if y.size:
            m = prod(shape[:-1])
            inputs, rows = x.reshape(m, k), y.reshape(m, width)
            added = None if residual is None else residual.reshape(m, width)
            steps = linear_steps(
                Workspace(device),
                inputs,
                qw,
                rows,
                bias=bias,
                activation=activation,
                residual=added,
                precision=precision,
            )
            device.run(steps)
            if key is not None:
                _replays.remember(key, steps, (inputs, rows, bias, added, qw._data, qw._scales), shape)
            if out is not None and device.address(rows) != device.address(
                y
            ):  # leading axes that do not merge
                y[...] = rows.reshape(shape)
        return call.result(y) if out is None else out


class _Replays(threading.local):
    """Each thread's recent small CPU calls, checked and packed: a repeat only fills in new addresses."""

    MAX_PLANS = 64
    MAX_INPUTS = 1 << 17  # a plan keeps its staging buffer; a larger call hides the cost of planning anyway

    def __init__(self) -> None:
        self.plans: dict[Any, tuple[Any, Shape]] = {}

    def remember(self, key: Any, steps: list[Step], arrays: tuple[Any, ...], shape: Shape) -> None:
        from octavo.core.cpu.threads import Replay

        if len(self.plans) >= self.MAX_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = Replay(steps, arrays), shape


_replays = _Replays()


def _replay_key(x: Any, qw: Any, bias: Any, activation: Any, residual: Any, precision: Any, out: Any) -> Any:
    """All that validation and planning depend on, for a call on contiguous NumPy arrays; otherwise None."""
    if type(qw) is not QuantizedWeight or qw._layout != "cpu" or qw._home is not CPU:
        return None
    if type(x) is not np.ndarray or not x.flags.c_contiguous or x.size > _Replays.MAX_INPUTS:
        return None
    if type(precision) is not str or not (activation is None or type(activation) is str):
        return None
    key: Any = (qw._shape, qw._code, qw._group_size, x.shape, x.dtype, activation, precision)
    if bias is None and residual is None and out is None:
        return key
    for array in (bias, residual, out):
        if array is not None and (type(array) is not np.ndarray or not array.flags.c_contiguous):
            return None
        key += (None if array is None else (array.shape, array.dtype),)
    if out is not None:
        others = (x, bias, None if residual is out else residual)
        if not out.flags.writeable or any(a is not None and np.may_share_memory(out, a) for a in others):
            return None
    return key


def output_width(op: str, n: int, activation: str | None) -> int:
    if ACTIVATIONS.index(activation) < SWIGLU:
        return n
    if n % 2:
        raise ValueError(f"{op}: {activation} needs an even number of outputs; got {n}")
    return n // 2


def _same_elements(device: Device, a: Array, b: Array) -> bool:
    strides = all(size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True))
    return strides and a.dtype == b.dtype and device.address(a) == device.address(b)


def linear_steps(
    workspace: Workspace,
    x: Array,
    weight: Weight,
    out: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    residual_scale: float = 1.0,
    precision: str = "fast",
) -> list[Step]:
    """The steps of one product, on 2-D arrays that have been checked and are not empty."""
    weight = weight._computable()
    epilogue = Epilogue(
        matrix(out),
        matrix(bias),
        matrix(residual),
        residual_scale,
        ACTIVATIONS.index(activation),
        out.shape[1],
    )
    kernels = workspace.device.kernels("quant")
    return kernels.linear(workspace, x, weight._packed, weight._code, epilogue, precision == "exact")
