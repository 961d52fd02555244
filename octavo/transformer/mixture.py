"""`Mixture`: a layer's experts, and the router that chooses among them for each token."""

from typing import NamedTuple

import numpy as np

from octavo.core.device import Step, Workspace
from octavo.core.records import Array
from octavo.quant.grouped import Experts
from octavo.quant.linear import linear_steps
from octavo.quant.stored import Weight
from octavo.transformer.args import RouteArgs
from octavo.transformer.kernels import kernels_for


class Mixture(NamedTuple):
    router: Weight  # (experts, width) floats
    up: Experts
    down: Experts
    top: int
    renormalise: bool

    @property
    def inner(self) -> int:
        """The width of an expert, or of this rank's share of it."""
        return self.down.shape[1]

    def route(self, workspace: Workspace, x: Array) -> tuple[list[Step], Array, Array]:
        """The steps that choose for the rows of x, and the (tokens, top) experts and gates that they write.

        The router multiplies exactly whatever the precision, as a rounding could send a token elsewhere.
        """
        experts = self.router.shape[0]
        logits = workspace.array("router", (len(x), experts), np.float32)
        chosen = workspace.array("chosen experts", (len(x), self.top), np.int32)
        gates = workspace.array("gates", chosen.shape, np.float32)
        args = RouteArgs(logits, chosen, gates, len(x), experts, self.top, self.renormalise)
        steps = linear_steps(workspace, x, self.router, logits, precision="exact")
        return steps + kernels_for(workspace.device).route(args), chosen, gates
