"""Timing on a GPU. Contenders replay as CUDA graphs, so that none pays for Python, and they take turns."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import cupy
import torch

Call = Callable[[], object]

ROUNDS = 7
SECONDS_A_ROUND = 0.01
COPY = "copy"
COPIED_BYTES = 1 << 30


class Table(NamedTuple):
    heading: str
    about: str
    rows: list[dict[str, str]]

    def markdown(self) -> str:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        lines = [names, ["---"] + ["---:"] * (len(names) - 1)]
        lines += [[row.get(name, "") for name in names] for row in self.rows]
        cells = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"## {self.heading}\n\n{self.about}\n\n{cells}"


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def as_cupy(tensor: torch.Tensor) -> cupy.ndarray:
    return cupy.from_dlpack(tensor)


def assert_close(got: torch.Tensor | cupy.ndarray, want: torch.Tensor, limit: float) -> None:
    """A contender is checked before it is timed: every element, against the largest."""
    error = torch.from_dlpack(got).float().reshape(want.shape) - want.float()
    assert (error.abs() <= limit * want.float().abs().max()).all()


def cupy_graph(call: Call) -> Call:
    call()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        call()
        graph = stream.end_capture()
    return graph.launch


def torch_graph(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def copier() -> tuple[Call, float]:
    """A contender whose unit of work is a byte of a device-to-device copy. Reading and writing both count."""
    source, target = normal(2, COPIED_BYTES // 2)
    return lambda: target.copy_(source), 2 * COPIED_BYTES


def seconds(call: Call, repeats: int = 1) -> float:
    """Of one call, by the GPU's clock."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # so that the GPU is busy, and the host ahead of it, when the clock starts
    start.record()
    for _ in range(repeats):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / repeats


def race(contenders: dict[str, tuple[Call, float]]) -> dict[str, float]:
    """The median seconds for a unit of work. A contender is a call, and the units that it does."""
    repeats = {name: max(round(SECONDS_A_ROUND / seconds(call)), 1) for name, (call, _) in contenders.items()}
    rounds = [
        {name: seconds(call, repeats[name]) / units for name, (call, units) in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: median(times[name] for times in rounds) for name in contenders}


def host_seconds(call: Call, repeats: int = 200) -> float:
    """How long the host takes to queue one call, the driver's time included."""
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        rounds.append((time.perf_counter() - start) / repeats)
    return median(rounds)


def microseconds(duration: float) -> str:
    return f"{duration * 1e6:,.1f}" if duration < 1e-3 else f"{duration * 1e6:,.0f}"
