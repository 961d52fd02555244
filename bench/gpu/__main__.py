"""`python -m bench.gpu PAGE.md [PART ...]`: run the benchmarks, print the tables, and write the page."""

import sys
import traceback
from pathlib import Path

import cupy
import torch

from bench.gpu import attention, eager, formats, model, products, timing
from bench.gpu.timing import COPY

PARTS = {"products": products, "formats": formats, "attention": attention, "eager": eager, "model": model}


def introduction() -> str:
    bandwidth = 1 / timing.race({COPY: timing.copier()})[COPY]
    return (
        "# GPU benchmarks\n\n"
        f"`make gpu-bench` writes this page. These figures are from one {torch.cuda.get_device_name()}, with "
        f"CuPy {cupy.__version__} and PyTorch {torch.__version__}. A device-to-device copy moved "
        f"{bandwidth / 1e12:.2f} TB/s, counting bytes read and written. Contenders are checked, then take "
        f"turns for {timing.ROUNDS} rounds, and a figure is the median. Above 1x, Octavo is the faster. "
        "[CUDA](cuda.md#speed) says what limits each.\n"
    )


def main(page: str, *names: str) -> int:
    sections, failures = [introduction()], 0
    print(sections[0], flush=True)
    for name in names or PARTS:
        try:
            tables = [table.markdown() for table in PARTS[name].measure()]
        except Exception:  # one part's failure must not hide the others
            tables = [f"## {name}\n\nThis part failed.\n"]
            failures += 1
            traceback.print_exc()
        print(*tables, sep="\n", flush=True)
        sections += tables
        Path(page).write_text("\n".join(sections), "utf-8")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
