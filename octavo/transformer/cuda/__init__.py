"""The CUDA back end of `transformer`: each function returns the launches of one operation."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.device import Device
from octavo.quant.cuda.args import InputNorm
from octavo.quant.cuda.staging import with_norm
from octavo.transformer.args import COPY, NormArgs
from octavo.transformer.cuda.choice import CHOICE_KERNELS, choose
from octavo.transformer.cuda.logits import LOGITS_KERNELS, cap, edit, rate
from octavo.transformer.cuda.routing import ROUTE, route

_NARROW_NORM, _WIDE_NORM = (
    Kernel("transformer", "norm_rows", NormArgs, threads, threads // 4, starts_early=True)
    for threads in (64, 512)
)
KERNELS = [_NARROW_NORM, _WIDE_NORM, *CHOICE_KERNELS, *LOGITS_KERNELS, ROUTE]

__all__ = ["KERNELS", "cap", "choose", "edit", "norm", "norm_before", "rate", "route"]


def norm(args: NormArgs) -> list[Launch]:
    kernel = _NARROW_NORM if args.width <= 256 else _WIDE_NORM
    return kernel.over(args.rows * args.sections, args, per_block=1)


def norm_before(device: Device, args: NormArgs, product: list[Launch]) -> list[Launch]:
    """A norm of whole rows, and the products that alone read its result. They apply it, if all can."""
    fused = None
    if args.kind != COPY and args.residual.data is None:
        given = InputNorm(args.kind, args.weight, args.bias, args.eps)
        fused = with_norm(device, product, args.x, given, args.out.data)
    return fused or norm(args) + product
