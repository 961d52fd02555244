"""`ring_id`: the ranks among which a layer's weights are split."""

import os
from collections.abc import Sequence

from octavo.core import checks
from octavo.parallel.group import Group, group, world
from octavo.parallel.job import job


def ring_group(op: str, ring_id: int | Sequence[int]) -> Group | None:
    """None for -1, which does not import MPI; the whole job for 0; or the ranks in a list."""
    if isinstance(ring_id, list | tuple):
        ranks = tuple(checks.integer(op, "a rank in ring_id", rank, 0, job().size - 1) for rank in ring_id)
        if len(set(ranks)) < len(ranks) or job().rank not in ranks:
            raise ValueError(
                f"{op}: ring_id must list distinct ranks, {job().rank} among them; got {ring_id}"
            )
        return group(ranks)
    if checks.integer(op, "ring_id", ring_id, -1) > 0:
        raise ValueError(f"{op}: ring_id must be -1, 0 for all ranks, or a list of ranks; got {ring_id}")
    if ring_id == -1:
        return None
    # Each process of Paddle's launcher would be an MPI job of its own, and return a partial sum.
    if world().size == 1 and (launched := os.environ.get("PADDLE_TRAINERS_NUM", "1")) != "1":
        raise ValueError(
            f"{op}: ring_id needs ranks started by mpiexec; got {launched} from Paddle's launcher"
        )
    return world()
