"""How many threads the CPU kernels use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from octavo.core import checks

MAX_THREADS = 1024
_RANKS_ON_HOST = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE")

_threads: int | None = None


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The CPUs that this process's cgroup (v1 or v2) and its ancestors allow; infinity without a limit."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups.update([own, *own.parents])
    quota = math.inf
    for group in groups:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / f"cpu.cfs_{f}_us" for f in ("quota", "period")],
        ):
            with suppress(OSError, ValueError):  # no such hierarchy, or "max"
                time, period = map(int, " ".join(file.read_text() for file in files).split())
                if time > 0:
                    quota = min(quota, time / period)
    return quota


def _allowed_cpus(pid: int) -> set[int]:
    """The CPUs that a process may run on, and none if it cannot be seen. 0 is this process."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return set(os.sched_getaffinity(pid))
    except OSError:
        return set()


def default_threads() -> int:
    """OCTAVO_NUM_THREADS, or else this process's share of the CPUs that it may use."""
    if setting := os.environ.get("OCTAVO_NUM_THREADS", "").strip():
        if not setting.isdecimal():
            raise ValueError(f"OCTAVO_NUM_THREADS must be a whole number; got {setting!r}")
        return checks.integer("environment", "OCTAVO_NUM_THREADS", int(setting), 1, MAX_THREADS)
    own = _allowed_cpus(0)
    ranks = max(int(n) if (n := os.environ.get(name, "")).isdecimal() else 1 for name in _RANKS_ON_HOST)
    if ranks <= 1:
        threads = round(min(len(own), cgroup_quota()))
    else:
        # The ranks on a host share their launcher's CPUs, of which it may have bound each to only some.
        shared = min(len(own | _allowed_cpus(os.getppid())), cgroup_quota())
        threads = min(len(own), int(shared / ranks))
    return min(max(threads, 1), MAX_THREADS)


def get_num_threads() -> int:
    """The threads that a CPU call uses, the caller's included."""
    global _threads
    if _threads is None:
        _threads = default_threads()
    return _threads


def set_num_threads(n: int) -> None:
    """Use `n` threads from the next call on. Results do not depend on it."""
    global _threads
    _threads = checks.integer("set_num_threads", "n", n, 1, MAX_THREADS)
