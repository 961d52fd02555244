"""`linear`: the product with a quantized weight, and all that is fused into it."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from octavo.core import checks
from octavo.core.device import Device, Step, Workspace
from octavo.core.dispatch import Call
from octavo.core.dtypes import PRECISIONS
from octavo.core.records import Array, ArrayLike, matrix
from octavo.core.repeat import Repeat
from octavo.quant.args import ACTIVATIONS, SWIGLU, Epilogue
from octavo.quant.convert import dequantize, embedding
from octavo.quant.habits import Operations
from octavo.quant.kernels import kernels_for
from octavo.quant.parts import take
from octavo.quant.stored import Weight, computable, contents, home_of
from octavo.quant.weight import QuantizedWeight


def linear(
    x: ArrayLike,
    qw: QuantizedWeight,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    precision: str = "fast",
    out: ArrayLike | None = None,
) -> ArrayLike:
    """`activation(x @ W.T + bias) + residual`, in the type and dtype of `x`.

    x is (..., k), bias (n,), and residual has the result's shape. `activation` is "relu", "gelu",
    "gelu_tanh", "silu", or one of the gated "swiglu", "geglu" and "geglu_tanh", which take the first n/2
    outputs as the gate and return n/2. "exact" is float32 throughout; "fast" holds x as block-scaled int16
    on the CPU and uses tensor cores on a GPU; "int8" holds it as block-scaled int8 where that is faster, and
    suits rotated weights. `out` may be `residual`, and may overlap nothing else.
    """
    op = "linear"
    repeat = Repeat(op, x, qw, bias, activation, residual, precision, out)
    if repeat.plan is not None:
        results = repeat.run()
        return results[0] if out is None else out

    n, k = checks.instance(op, "qw", qw, QuantizedWeight).shape
    checks.one_of(op, "precision", precision, PRECISIONS)
    width = output_width(op, n, checks.one_of(op, "activation", activation, ACTIVATIONS))
    with Call(op) as call:
        x = call.floats("x", x)
        call.on("qw", home_of(qw))
        device = call.device
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"{op}: x must have shape (..., {k}) for a weight of shape {(n, k)}; got {x.shape}"
            )
        shape = (*x.shape[:-1], width)
        bias = call.optional("bias", bias, (n,))
        residual = call.optional("residual", residual, shape)
        y = call.output(out, shape, x.dtype, {"x": x, "bias": bias})
        shared = out is not None and residual is not None and device.overlap(y, residual)
        if shared and not _same_elements(device, y, residual):
            raise ValueError(f"{op}: out overlaps residual without being the same array")
        if y.size:
            m = prod(shape[:-1])
            rows = y.reshape(m, width)
            steps = linear_steps(
                call.workspace,
                x.reshape(m, k),
                qw,
                rows,
                bias=bias,
                activation=activation,
                residual=None if residual is None else residual.reshape(m, width),
                precision=precision,
            )
            device.run(steps)
            if out is None:
                repeat.remember(call, steps, results=[y])
            elif device.address(rows) == device.address(y):
                repeat.remember(call, steps, written=[y])
            else:  # its leading axes do not merge, so `rows` is a copy
                y[...] = rows.reshape(shape)
        return call.result(y) if out is None else out


Operations.linear = linear
Operations.dequantize = dequantize
Operations.embedding = embedding
Operations.take = take


def output_width(op: str, n: int, activation: str | None) -> int:
    """The columns of the result for a weight of `n` outputs: a gated activation halves them."""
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
    kernels = kernels_for(workspace.device)

    def epilogue(out: Array, bias: Array | None, residual: Array | None) -> Epilogue:
        code = ACTIVATIONS.index(activation)
        return Epilogue(matrix(out), matrix(bias), matrix(residual), residual_scale, code, out.shape[1])

    if len(weight.pieces) > 1 and ACTIVATIONS.index(activation) >= SWIGLU:
        # A gate and its partner may be in different pieces, so all the sums come first.
        sums = workspace.array("joined sums", (len(x), weight.shape[0]), np.float32)
        steps = linear_steps(workspace, x, weight, sums, precision=precision)
        return steps + kernels.finish(sums, epilogue(out, bias, residual))
    if len(weight.pieces) == 1:
        epilogues = [epilogue(out, bias, residual)]
    else:
        ends = pairwise(accumulate((piece.shape[0] for piece in weight.pieces), initial=0))
        epilogues = [
            epilogue(*(None if array is None else array[..., start:stop] for array in (out, bias, residual)))
            for start, stop in ends
        ]
    steps = []
    for piece, ending in zip(weight.pieces, epilogues, strict=True):
        held = contents(computable(piece))
        steps += kernels.linear(workspace, x, held.packed, held.code, ending, precision)
    return steps
