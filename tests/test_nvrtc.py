"""Every kernel builds for every supported chip, and holds the instructions that it was written for."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.nvrtc, pytest.mark.process]

# KiB of shared memory for one block, from the CUDA programming guide's table of compute capabilities.
CHIPS = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
LOADS_IN_FLIGHT = r"(?s)(LDG\.(?:(?!BRA|LDG\.).)*){8}"  # eight, with no branch between them


def python(*args):
    """In a process of its own, where the emulator has not taken CuPy's place."""
    return subprocess.run(
        [sys.executable, *args], check=True, stdout=subprocess.PIPE, text=True, timeout=1800
    ).stdout


@pytest.mark.parametrize("arch", CHIPS)
def test_every_kernel_builds_within_the_chips_limits(arch):
    rows = [line.split() for line in python("-m", "octavo", "compile", "--arch", arch).splitlines()[1:]]
    names = {label.partition("-")[0] for label, *_ in rows}
    sources = {path.stem for path in Path(__file__).parent.parent.glob("octavo/*/cuda/*.cu")}
    assert names == sources - ({"linear_tiled", "attend_mma"} if arch == "sm_75" else set())
    for label, registers, shared, spilled in rows:
        assert 0 < int(registers) * int(label.split("-")[1]) <= 65536, label
        assert int(shared) <= CHIPS[arch] << 10, label
        assert int(spilled) == 0, label


@pytest.mark.parametrize(
    ("label", "wanted"),
    [
        ("linear_stream-256-CODE=4-DTYPE=1-TOKENS=8", [r"HMMA\.16816\.F32", r"LDG\.E\S*\.128", "PRMT"]),
        (
            "linear_stream-256-CODE=5-DTYPE=2-TOKENS=16",
            [r"HMMA\.16816\.F32\.BF16", r"LDG\.E\S*\.128", "LOP3"],
        ),
        ("linear_stream-256-CODE=4-DTYPE=0-TOKENS=8", ["FFMA", r"LDG\.E\S*\.128"]),
        (
            "linear_tiled-128-CODE=4-DTYPE=1-TOKENS=112",
            [r"HMMA\.16816\.F32", r"LDGSTS\S*\.128", r"LDS\.128", LOADS_IN_FLIGHT],
        ),
        ("norm_rows-512", [LOADS_IN_FLIGHT]),
        (
            "attend_mma-128-DTYPE=1-DIM=128-INT8=0-ADJUSTED=0",
            [r"HMMA\.16816\.F32", r"LDGSTS\S*\.128", r"LDSM\.16\.MT88\.4", LOADS_IN_FLIGHT],
        ),
        (
            "attend_mma-32-DTYPE=2-DIM=128-INT8=1-ADJUSTED=0",
            [r"HMMA\.16816\.F32\.BF16", r"LDGSTS\S*\.128", r"LDSM\.16\.M88\.4"],
        ),
    ],
)
def test_the_disassembly(tmp_path, label, wanted):
    cubin = tmp_path / "kernel.cubin"
    python("-c", f"""
from pathlib import Path
from octavo.compiling import all_kernels, compiler
(kernel,) = (k for k in all_kernels(80) if k.label.startswith({label!r}))
Path({str(cubin)!r}).write_bytes(compiler.build(kernel, 80).cubin)
""")  # fmt: skip
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    nvdisasm = next(path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm"))
    code = subprocess.run([nvdisasm, cubin], check=True, capture_output=True, text=True).stdout
    for pattern in wanted:
        assert re.search(pattern, code), pattern
    assert not re.search(r"\b(LDL|STL|ATOM|RED)\b", code)
