"""`linear` and `grouped_linear` in the formats that models load in, beside cuBLAS in float16."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import octavo as ov
from bench.gpu import timing
from bench.gpu.timing import COPY, Table, as_cupy, microseconds, normal
from octavo.core.device import device_named
from octavo.quant.format import Format
from octavo.quant.parts import Parts, assemble, take

FORMATS = {
    **{f"rotated int{bits}": Format(bits, 64, "float16", rotated=True) for bits in (8, 6, 5, 4)},
    "Q4_K": Format(4, 32, "int8", "uint8", unsigned=True),
    "Q6_K": Format(6, 16, "int8"),
    "IQ4_XS": Format(4, 32, "int8", table=tuple(range(-120, 128, 16))),
    "GPTQ": Format(4, 128, "float16", "uint8", zero_points=True, unsigned=True),
}
SHAPE = (4096, 14336)
SIZES = (1, 16, 64, 2048)
COPIES = 8  # even at 4 bits they are several times an H100's L2
EXPERT_FORMATS = ("rotated int8", "rotated int4", "Q4_K")
EXPERT_SHAPE = (1536, 2048)
EXPERTS = 128
TOP = 8
EXPERT_TOKENS = (1, 16, 512, 4096)


def _random_weight(format: Format, shape: tuple[int, int], seed: int = 0) -> ov.QuantizedWeight:
    rng = np.random.default_rng(seed)
    n, k = shape
    lowest = format.code_shift - (1 << format.bits - 1)
    codes = rng.integers(lowest, lowest + (1 << format.bits), shape, np.int8)
    planes = {}
    for name, plane in format.planes.items():
        low, high = (1, 16) if plane.dtype.kind in "iu" else (1e-4, 2e-4)
        planes[name] = rng.uniform(low, high, (n, plane.width(k))).astype(plane.dtype)
    parts = Parts(format, codes.view(np.uint8) if format.code_shift else codes, **planes)
    return assemble("the benchmark", device_named("the benchmark", "cuda"), parts)


def _meaning(weight: ov.QuantizedWeight) -> torch.Tensor:
    return torch.from_dlpack(ov.dequantize(weight)).float()


def _in_turn(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _race(ours: list[timing.Call], cublas: list[timing.Call], bytes_read: int | None) -> dict[str, str]:
    """The cells of one row. Each list is a graph of calls that read different weights."""
    times = timing.race(
        {
            "Octavo": (timing.cupy_graph(partial(_in_turn, ours)), len(ours)),
            "cuBLAS": (timing.torch_graph(partial(_in_turn, cublas)), len(cublas)),
            COPY: timing.copier(),
        }
    )
    return {
        "µs": microseconds(times["Octavo"]),
        "/ cuBLAS": f"{times['cuBLAS'] / times['Octavo']:.2f}x",
        "/ copy": f"{bytes_read * times[COPY] / times['Octavo']:.0%}" if bytes_read else "",
    }


def _linear_rows(name: str) -> Iterator[dict[str, str]]:
    n, k = SHAPE
    first = _random_weight(FORMATS[name], SHAPE)
    weights = [take(first, range(n)) for _ in range(COPIES)]
    dense = normal(COPIES, n, k)
    for m in SIZES:
        x = normal(m, k)
        out = normal(m, n)
        timing.assert_close(ov.linear(as_cupy(x), first), x.float() @ _meaning(first).T, 2e-3)
        ours = [partial(ov.linear, as_cupy(x), weight, out=as_cupy(out)) for weight in weights]
        cublas = [partial(torch.mm, x, matrix.T, out=out) for matrix in dense]
        yield {"format": name, "m": str(m), **_race(ours, cublas, first.nbytes if m <= 64 else None)}


def _grouped_rows(name: str) -> Iterator[dict[str, str]]:
    n, k = EXPERT_SHAPE
    weights = [_random_weight(FORMATS[name], EXPERT_SHAPE, seed) for seed in range(EXPERTS)]
    dense = normal(EXPERTS, n, k)
    for tokens in EXPERT_TOKENS:
        pairs = tokens * TOP
        used = min(pairs, EXPERTS)  # by each call
        x = normal(tokens, k)
        grouped_x = normal(used, pairs // used, k)
        ours = []
        cublas = []
        for first in range(0, EXPERTS, used):
            chosen = (first + torch.randperm(pairs, device=x.device) % used).int().reshape(tokens, TOP)
            ours.append(partial(ov.grouped_linear, as_cupy(x), weights, as_cupy(chosen)))
            cublas.append(partial(torch.bmm, grouped_x, dense[first : first + used].mT))
        want = torch.stack([_meaning(weights[expert]) @ x[-1].float() for expert in chosen[-1].tolist()])
        timing.assert_close(ours[-1]()[-1], want, 2e-3)
        bytes_read = used * weights[0].nbytes if pairs <= 64 * EXPERTS else None
        yield {"format": name, "tokens": str(tokens), **_race(ours, cublas, bytes_read)}


def measure() -> list[Table]:
    linear = (
        f"A weight of {SHAPE[0]} x {SHAPE[1]}, which is not in L2, and float16 x. Rotating x is part of the "
        "time. `/ cuBLAS` is the speed-up over float16 weights, and `/ copy` the rate at which the weight's "
        "bytes are read, as a share of a copy's bandwidth."
    )
    grouped = (
        f"Each token chooses {TOP} of {EXPERTS} experts of {EXPERT_SHAPE[0]} x {EXPERT_SHAPE[1]}, evenly. "
        "Octavo groups the tokens in the call; cuBLAS gets them already grouped, for one batched product."
    )
    return [
        Table("Formats", linear, [row for name in FORMATS for row in _linear_rows(name)]),
        Table("`grouped_linear`", grouped, [row for name in EXPERT_FORMATS for row in _grouped_rows(name)]),
    ]
