"""Every kernel builds for the supported chips, and holds the instructions that it was written for.

Each variant is built for sm_90 and for one other chip; of the products, only enough to cover each choice.
With OCTAVO_TEST_CHIPS=all every variant is built for every chip.
"""

import heapq
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

from octavo.compiling import all_kernels
from octavo.core.cuda import compiler
from tests.emulator import nvrtc_build

pytestmark = pytest.mark.nvrtc

# KiB of shared memory for one block, from the CUDA programming guide's table of compute capabilities.
CHIPS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TAKING_TURNS = (80, 86, 89, 100, 120)
LOADS_IN_FLIGHT = r"(?s)(LDG\.(?:(?!BRA|LDG\.).)*){8}"  # eight, with no branch between them
NAMES = sorted({kernel.name for kernel in all_kernels(90)})


@pytest.mark.parametrize("arch", CHIPS)
def test_every_kernel_fits_the_chips_shared_memory(arch):
    assert max(kernel.shared_bytes for kernel in all_kernels(arch)) <= CHIPS[arch] << 10


def test_every_source_is_a_kernel():
    assert set(NAMES) == {path.stem for path in Path(__file__).parents[1].glob("octavo/*/cuda/*.cu")}


def covering(products):
    """A few variants that have each type of code, of x and of block, among both the plain and the general."""

    def choices(kernel):
        macros = dict(kernel.defines)
        block = (kernel.threads, macros["TOKENS"], macros["ROUTED"])
        return {
            (macros["GENERAL"], *choice) for choice in enumerate((macros["CODE"], macros["DTYPE"], block))
        }

    missing = set().union(*map(choices, products))
    while missing:
        best = max(products, key=lambda kernel: len(choices(kernel) & missing))
        missing -= choices(best)
        yield best


@pytest.mark.parametrize("name", NAMES)
def test_every_variant_builds_without_spills(name):
    everything = os.environ.get("OCTAVO_TEST_CHIPS") == "all"
    variants = [kernel for kernel in all_kernels(90) if kernel.name == name]
    if name in ("linear_stream", "linear_tiled") and not everything:
        variants = covering(variants)
    for index, kernel in enumerate(variants):
        turn = TAKING_TURNS[(index + NAMES.index(name)) % len(TAKING_TURNS)]
        for arch in CHIPS if everything else (75, 90, turn):
            if kernel.runs_on(arch):
                binary = nvrtc_build(kernel, arch)
                assert 0 < binary.registers * kernel.threads <= 65536, (kernel.label, arch)
                assert binary.spilled_bytes == 0, (kernel.label, arch)


def test_a_chip_that_nvrtc_does_not_know_gets_the_newest_ptx():
    (kernel,) = (kernel for kernel in all_kernels(990) if kernel.name == "mix")
    newest = max(compiler.import_nvrtc().getSupportedArchs())
    ptx = nvrtc_build(kernel, 990).cubin
    assert f".target sm_{newest}".encode() in ptx
    assert ptx.endswith(b"\0")
    with pytest.raises(RuntimeError, match="cannot build for sm_10, only from"):
        nvrtc_build(kernel, 10)


def disassembly(tmp_path, label):
    (kernel,) = (kernel for kernel in all_kernels(90) if kernel.label.startswith(label))
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(nvrtc_build(kernel, 90).cubin)
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    nvdisasm = next(path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm"))
    return subprocess.run([nvdisasm, "-c", cubin], check=True, capture_output=True, text=True).stdout


STREAMS = [r"LDGSTS\S*\.128", r"(?s)LDGSTS.*UBLKPF.*ACQBULK"]  # weights are asked for before the wait
WANTED = {
    "linear_stream-256-CODE=4-DTYPE=1-TOKENS=8-GENERAL=0": [r"HMMA\.16816\.F32", "PRMT", *STREAMS],
    "linear_stream-256-CODE=9-DTYPE=1-TOKENS=8-GENERAL=1": [r"HMMA\.16816\.F32", "SHFL", *STREAMS],
    "linear_stream-256-CODE=5-DTYPE=2-TOKENS=16": [r"HMMA\.16816\.F32\.BF16", "LOP3", *STREAMS],
    "linear_fma-256-CODE=4": ["FFMA", r"LDG\.E\S*\.128"],
    "linear_tiled-128-CODE=4-DTYPE=1-TOKENS=112": [r"HMMA\.16816\.F32", r"LDGSTS\S*\.128", LOADS_IN_FLIGHT],
    "norm_rows-512": [LOADS_IN_FLIGHT],
    "append-128-CHANNELS=4": [LOADS_IN_FLIGHT],
    "attend_mma-128-DTYPE=1-DIM=128-INT8=0-ADJUSTED=0": [r"LDGSTS\S*\.128", r"LDSM\.16\.MT88\.4"],
    "attend_decode-128-DTYPE=2-DIM=128-INT8=1-ADJUSTED=0": [r"HMMA\.16816\.F32\.BF16", r"LDGSTS\S*\.128"],
}


@pytest.mark.parametrize("label", WANTED)
def test_the_disassembly(tmp_path, label):
    code = disassembly(tmp_path, label)
    for pattern in WANTED[label]:
        assert re.search(pattern, code), pattern
    assert not re.search(r"\b(LDL|STL)\b|\b(ATOM|RED)\S*\.F(16|32)", code)


def fewest_instructions_a_turn(code, least_copies):
    """The shortest way from the first HMMA back to it that starts so many copies; and its number of HMMA."""
    lines = re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(.*?);", code, re.MULTILINE)
    labels = {label: index for index, (label, _) in enumerate(lines) if label}
    products = [index for index, (_, text) in enumerate(lines) if "HMMA" in text]
    # Dijkstra's search, over (line, copies started, products done), from the first HMMA back to it.
    frontier, seen = [(0, products[0], 0, 0)], set()
    while frontier:
        length, line, copies, done = heapq.heappop(frontier)
        if line == products[0] and done:
            if copies == least_copies:
                return length, done
            continue
        if (line, copies) in seen or line >= len(lines):
            continue
        seen.add((line, copies))
        text = lines[line][1]
        state = min(copies + ("LDGSTS" in text), least_copies), done + ("HMMA" in text)
        branch = re.search(r"BRA.*(\.L_x_\d+)", text)
        following = [labels[branch[1]]] if branch else []
        if not re.match(r"(BRA|EXIT)\b(?!.*,)", text):
            following.append(line + 1)
        for target in following:
            heapq.heappush(frontier, (length + bool(text), target, *state))
    raise AssertionError("the products are not in a loop")


def test_prefill_attention_spends_few_instructions_on_each_product(tmp_path):
    """Away from the mask's edge, which is the short way round the loop."""
    code = disassembly(tmp_path, "attend_mma-128-DTYPE=1-DIM=128-INT8=0-ADJUSTED=0")
    instructions, products = fewest_instructions_a_turn(code, 8)  # a thread's share of the keys and values
    assert products == code.count("HMMA")
    assert instructions <= 6 * products


@pytest.mark.parametrize(
    ("label", "copies", "most"),
    [("CODE=4-DTYPE=1-TOKENS=8-GENERAL=0", 5, 180), ("CODE=9-DTYPE=1-TOKENS=8-GENERAL=1", 4, 290)],
)
def test_decoding_spends_few_instructions_on_a_stage(tmp_path, label, copies, most):
    """A warp's share is one tile of two panels, in int8 and in 6 bits, here in groups of 64."""
    instructions, products = fewest_instructions_a_turn(
        disassembly(tmp_path, f"linear_stream-256-{label}"), copies
    )
    assert products == 8
    assert instructions <= most
