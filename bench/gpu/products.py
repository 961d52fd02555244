"""`linear` beside cuBLAS in float16."""

from collections.abc import Iterator

import torch

import octavo as ov
from bench.gpu import timing
from bench.gpu.timing import COPY, Table, as_cupy, microseconds, normal

ROTATED_BYTES = 1 << 30  # of float16 weights, so that even as int4 they are five times an H100's L2
SHAPES = {
    (4096, 4096): (1, 2, 4, 8, 16, 32, 64, 128, 512, 4096),
    (28672, 4096): (1, 16, 64, 2048),
    (4096, 14336): (1, 16, 64, 2048),
}


def _rows(n: int, k: int, sizes: tuple[int, ...]) -> Iterator[dict[str, str]]:
    w = normal(n, k) / k**0.5
    count = ROTATED_BYTES // w.nbytes + 1
    dense = [w.clone() for _ in range(count)]
    quantized = {f"int{bits}": [ov.quantize(as_cupy(w), bits, 64) for _ in dense] for bits in (8, 4)}
    copier = timing.copier()
    for m in sizes:
        x = normal(m, k)
        our_x, out = as_cupy(x), normal(m, n)
        our_out = as_cupy(out)

        def cublas(x=x, out=out) -> None:
            for matrix in dense:
                torch.mm(x, matrix.T, out=out)

        contenders = {"cuBLAS": (timing.torch_graph(cublas), count), COPY: copier}
        for name, weights in quantized.items():
            meaning = torch.from_dlpack(ov.dequantize(weights[0])).float()
            timing.assert_close(ov.linear(our_x, weights[0]), x.float() @ meaning.T, 2e-3)

            def ours(weights=weights, x=our_x, out=our_out) -> None:
                for weight in weights:
                    ov.linear(x, weight, out=out)

            contenders[name] = timing.cupy_graph(ours), count
        times = timing.race(contenders)
        row = {"n x k": f"{n} x {k}", "m": str(m), "cuBLAS, µs": microseconds(times["cuBLAS"])}
        for name, weights in quantized.items():
            row[f"{name}, µs"] = microseconds(times[name])
            row[f"{name} / cuBLAS"] = f"{times['cuBLAS'] / times[name]:.2f}x"
            row[f"{name} / copy"] = f"{weights[0].nbytes * times[COPY] / times[name]:.0%}" if m <= 64 else ""
        yield row


def measure() -> list[Table]:
    about = (
        "Float16 x, and groups of 64. A graph multiplies by many weights in turn, so none is in L2, and each "
        "product waits for the one before it. `/ cuBLAS` is the speed-up over float16 weights, and `/ copy` "
        "the rate at which codes and scales are read, as a share of a copy's bandwidth."
    )
    return [Table("`linear`", about, [row for (n, k), sizes in SHAPES.items() for row in _rows(n, k, sizes)])]
