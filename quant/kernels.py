"""What each back end of `quant` provides: `quant.cpu` and `quant.cuda` are both `Kernels`."""

from typing import Protocol

from octavo.core.device import Device, Step, Workspace
from octavo.core.records import Array
from octavo.quant.args import (
    DecodeArgs,
    Epilogue,
    FingerprintArgs,
    MixArgs,
    Packed,
    PermuteArgs,
    QuantizeArgs,
    RotateArgs,
    Routing,
)


class Kernels(Protocol):
    """Each function returns the steps of one operation, whose arguments have been checked."""

    def quantize(self, args: QuantizeArgs) -> list[Step]: ...

    def rotate(self, args: RotateArgs) -> list[Step]: ...

    def permute(self, args: PermuteArgs, bits: int) -> list[Step]: ...

    def pack(self, args: PermuteArgs, bits: int) -> list[Step]:
        """`permute` from the "bytes" layout to the device's own, for which there may be a quicker way."""

    def decode(self, args: DecodeArgs, code: int) -> list[Step]: ...

    def fingerprint(self, args: FingerprintArgs) -> list[Step]: ...

    def linear(
        self, workspace: Workspace, x: Array, weight: Packed, code: int, epilogue: Epilogue, precision: str
    ) -> list[Step]: ...

    def finish(self, sums: Array, epilogue: Epilogue) -> list[Step]:
        """The epilogue alone, on contiguous (m, n) float32 sums."""

    def grouped(
        self,
        workspace: Workspace,
        x: Array,
        weight: Packed,
        code: int,
        routing: Routing,
        epilogue: Epilogue,
        precision: str,
    ) -> list[Step]:
        """A product for each pair of `routing`, with no bias or residual. `weight` is the stack's first."""

    def mix(self, args: MixArgs) -> list[Step]: ...


def kernels_for(device: Device) -> Kernels:
    return device.kernels("quant")
