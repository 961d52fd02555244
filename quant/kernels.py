"""What each back end of `quant` provides: `quant.cpu` and `quant.cuda` are both `Kernels`."""

from typing import Protocol

from octavo.core.device import Device, Step, Workspace
from octavo.core.records import Array
from octavo.quant.args import DecodeArgs, Epilogue, FingerprintArgs, Packed, PermuteArgs, QuantizeArgs


class Kernels(Protocol):
    """Each function returns the steps of one operation, whose arguments have been checked."""

    def quantize(self, args: QuantizeArgs) -> list[Step]: ...

    def permute(self, args: PermuteArgs, bits: int) -> list[Step]: ...

    def decode(self, args: DecodeArgs, code: int) -> list[Step]: ...

    def fingerprint(self, args: FingerprintArgs) -> list[Step]: ...

    def linear(
        self, workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, exact: bool
    ) -> list[Step]: ...


def kernels_for(device: Device) -> Kernels:
    return device.kernels("quant")
