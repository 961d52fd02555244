"""`rms_norm` and `layer_norm`."""

from math import prod
from typing import Any, NamedTuple

from octavo.core import checks
from octavo.core.device import Device, Step
from octavo.core.dispatch import Call
from octavo.core.records import Array, matrix
from octavo.core.repeat import Repeat
from octavo.transformer.args import COPY, LAYER, RMS, NormArgs
from octavo.transformer.kernels import kernels_for

NORM_KINDS = {"rms": RMS, "layer": LAYER}


class Norm(NamedTuple):
    kind: int = COPY
    eps: float = 0.0
    weight: Array | None = None
    bias: Array | None = None
    residual: Array | None = None  # rows to add to the result

    def args(self, x: Array, out: Array, sections: int = 1, picks: Array | None = None) -> NormArgs:
        rows, width = out.shape
        return NormArgs(
            matrix(x),
            matrix(out),
            matrix(self.weight),
            matrix(self.bias),
            matrix(self.residual),
            picks,
            rows,
            sections,
            width // sections,
            self.kind,
            self.eps,
        )

    def steps(
        self, device: Device, x: Array, out: Array, sections: int = 1, picks: Array | None = None
    ) -> list[Step]:
        return kernels_for(device).norm(self.args(x, out, sections, picks))

    def before(self, device: Device, x: Array, normed: Array, product: list[Step]) -> list[Step]:
        """This norm of `x`, then a `product` that reads `normed`. If they are fused, that is not written."""
        return kernels_for(device).norm_before(device, self.args(x, normed), product)


def rms_norm(x: Any, weight: Any, eps: float = 1e-5) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight along the last axis, in the type and dtype of x."""
    return _normalise("rms_norm", RMS, x, weight, None, eps)


def layer_norm(x: Any, weight: Any, bias: Any = None, eps: float = 1e-5) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias along the last axis, in the type and dtype of x."""
    return _normalise("layer_norm", LAYER, x, weight, bias, eps)


def _normalise(op: str, kind: int, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    repeat = Repeat(op, x, weight, bias, eps)
    if repeat.plan is not None:
        return repeat.run()[0]
    with Call(op) as call:
        x = call.floats("x", x)
        if x.ndim == 0:
            raise ValueError(f"{op}: x must have shape (..., width); got ()")
        width = x.shape[-1:]
        norm = Norm(
            kind,
            checks.real(op, "eps", eps, 0),
            call.optional("weight", weight, width),
            call.optional("bias", bias, width),
        )
        out = call.device.empty(x.shape, x.dtype)
        if out.size:
            shape = (prod(x.shape[:-1]), *width)
            steps = norm.steps(call.device, x.reshape(shape), out.reshape(shape))
            call.device.run(steps)
            repeat.remember(call, steps, results=[out])
        return call.result(out)
