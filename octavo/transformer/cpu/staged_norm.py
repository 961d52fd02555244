"""A norm fused with the staging of the product that follows it. A task is a row, which never leaves L1."""

from typing import NamedTuple

from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.device import Device
from octavo.core.dtypes import F32
from octavo.core.records import Matrix
from octavo.quant.cpu.staging import StageArgs, stage_row
from octavo.transformer.args import NormArgs
from octavo.transformer.cpu.norm import WINDOW, norm, normalise_section

ROW_AT = SCRATCH_BYTES - 4 * WINDOW  # beyond the scratch that either part uses for a row of this width


class StagedNormArgs(NamedTuple):
    norm: NormArgs
    staging: StageArgs


def norm_before(device: Device, args: NormArgs, product: list[Step]) -> list[Step]:
    """A norm of whole rows, and the products that alone read its result. One product is fused with it."""
    staging, *rest = product
    alone = len(rest) == 1 and args.width <= WINDOW and args.out.dtype == F32
    if not (alone and isinstance(staging.args, StageArgs) and staging.args.x.data is args.out.data):
        return norm(args) + product
    return [staging._replace(kernel=normalise_and_stage[0], args=StagedNormArgs(args, staging.args)), *rest]


@Kernel
def normalise_and_stage(a: StagedNormArgs, first: int, last: int, scratch: Pointer, variant: Const) -> None:
    normed = Matrix(scratch + ROW_AT, F32, 0, 4)
    for row in range(first, last):
        normalise_section(a.norm, row, normed, scratch)
        stage_row(a.staging, normed, 0, a.staging.columns, row, scratch)
