"""What each back end of `transformer` provides: its `cpu` and `cuda` packages are both `Kernels`."""

from typing import Protocol

from octavo.core.device import Device, Step, Workspace
from octavo.transformer.args import CapArgs, ChoiceArgs, EditArgs, NormArgs, RatingArgs, RouteArgs


class Kernels(Protocol):
    """Each function returns the steps of one operation, whose arguments have been checked."""

    def norm(self, args: NormArgs) -> list[Step]: ...

    def norm_before(self, device: Device, args: NormArgs, product: list[Step]) -> list[Step]:
        """A norm and the product that alone reads its result: in turn, or as one kernel."""

    def route(self, args: RouteArgs) -> list[Step]: ...

    def cap(self, args: CapArgs) -> list[Step]: ...

    def choose(self, workspace: Workspace, args: ChoiceArgs, searches: int) -> list[Step]: ...

    def edit(self, args: EditArgs) -> list[Step]: ...

    def rate(self, args: RatingArgs) -> list[Step]: ...


def kernels_for(device: Device) -> Kernels:
    return device.kernels("transformer")
