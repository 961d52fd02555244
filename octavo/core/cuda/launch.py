"""Describing CUDA kernels and their launches. Nothing here needs CuPy."""

from typing import NamedTuple

from octavo.core.arithmetic import ceil_div
from octavo.core.records import Record

TENSOR_CORES = 80  # the first architecture with mma.m16n8k16, ldmatrix and cp.async together
EARLY_START = 90  # the first on which a kernel can start before the previous one of its stream has ended
# Dynamic shared memory that a block can ask for, in KiB.
SHARED_LIMITS = {
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}


class Kernel(NamedTuple):
    """One build of `<folder>/cuda/<name>.cu`, whose entry point is `name` and takes one `record`.

    The source receives `defines`, THREADS and SHARED_BYTES as macros, and asserts that its layout fits.
    A kernel that `starts_early` may run beside the previous kernel of its stream until it calls
    `wait_for_previous_kernel`. Until then it reads only weights, which must be complete when it is queued.
    """

    folder: str
    name: str
    record: type
    threads: int
    shared_bytes: int = 0
    defines: tuple[tuple[str, int], ...] = ()
    least_arch: int = 75
    starts_early: bool = False

    def runs_on(self, arch: int) -> bool:
        return arch >= self.least_arch

    @property
    def label(self) -> str:
        return "-".join([self.name, str(self.threads), *(f"{name}={value}" for name, value in self.defines)])

    @property
    def macros(self) -> list[str]:
        values = (*self.defines, ("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes))
        return [f"-D{name}={value}" for name, value in values]

    def over(self, items: int, args: Record, per_block: int | None = None) -> list["Launch"]:
        """The launch that covers `items`, a thread each unless `per_block` says otherwise; none if empty."""
        assert type(args) is self.record
        return [Launch(self, ceil_div(items, per_block or self.threads), args)] if items else []


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    args: Record
