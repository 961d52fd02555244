"""What each back end of `attention` provides: `attention.cpu` and `attention.cuda` are both `Kernels`."""

from typing import Protocol

from octavo.attention.args import AppendArgs, AttendArgs, DescribeArgs, Extent, MergeArgs, RotateArgs
from octavo.core.device import Device, Step, Workspace


class Kernels(Protocol):
    """Each function returns the steps of one operation, whose arguments have been checked."""

    def append(self, args: AppendArgs, batch: int) -> list[Step]: ...

    def attend(self, workspace: Workspace, args: AttendArgs, extent: Extent, precision: str) -> list[Step]:
        """Unless `precision` is "exact", a back end may multiply an int8 cache as integers."""

    def append_before(self, appending: list[Step], attending: list[Step]) -> list[Step]:
        """Both lists in turn, or one kernel that does the work of both."""

    def merge(self, args: MergeArgs) -> list[Step]: ...

    def rotate(self, args: RotateArgs) -> list[Step]: ...


class GpuKernels(Kernels, Protocol):
    """A GPU also reads lengths that the host cannot."""

    def describe(self, args: DescribeArgs) -> list[Step]: ...


def kernels_for(device: Device) -> Kernels:
    return device.kernels("attention")


def gpu_kernels_for(gpu: Device) -> GpuKernels:
    return gpu.kernels("attention")
