"""The CUDA back end of `transformer`: each function returns the launches of one operation."""

from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.device import Device
from octavo.quant.cuda.product import with_norm
from octavo.quant.cuda.product_kernels import InputNorm
from octavo.transformer.args import COPY, LAYER, NormArgs
from octavo.transformer.cuda.choice import CHOICE_KERNELS, choose
from octavo.transformer.cuda.logits import LOGITS_KERNELS, edit, rate

_NARROW_NORM, _WIDE_NORM = (
    Kernel("transformer", "norm_rows", NormArgs, threads, threads // 4, starts_early=True)
    for threads in (64, 512)
)
KERNELS = [_NARROW_NORM, _WIDE_NORM, *CHOICE_KERNELS, *LOGITS_KERNELS]

__all__ = ["KERNELS", "choose", "edit", "norm", "norm_before", "rate"]


def norm(args: NormArgs) -> list[Launch]:
    kernel = _NARROW_NORM if args.width <= 256 else _WIDE_NORM
    return kernel.over(args.rows * args.sections, args, per_block=1)


def norm_before(device: Device, args: NormArgs, product: list[Launch]) -> list[Launch]:
    """A norm of whole rows, and the product that alone reads its result: one kernel, if rows are few."""
    fused = None
    if args.kind != COPY:
        fused = with_norm(
            device, product, InputNorm(args.x, args.weight, args.bias, args.eps, args.kind == LAYER)
        )
    return fused or norm(args) + product
