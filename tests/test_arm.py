"""What the kernels compile to for Arm, and a test of their products that is short enough for an emulator."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo.core.cpu.dot import SPLIT_SUMS
from octavo.core.dtypes import I4, I5, I8
from tests.compare import assert_within

# All that LLVM reports of a Graviton 2 that bears on the kernels. It leaves out "dotprod" for every host.
NEOVERSE_N1 = {"NUMBA_CPU_NAME": "neoverse-n1", "NUMBA_CPU_FEATURES": "+fp-armv8,+neon"}


def on_arm(arguments, environment, lines=""):
    command = [sys.executable, *arguments]
    options = {"input": lines, "stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | environment, **options
    ).stdout


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_int8_products_are_exact_at_every_height_of_tile(rng, bits):
    """Each block of x reaches the largest code, so x rounds to itself, and float32 holds every sum."""
    half = 1 << bits - 1
    codes = rng.integers(-half, half, (70, 704))
    x = rng.integers(-127, 128, (11, 704))
    x[:, ::16] = 127
    if bits == 8 and SPLIT_SUMS:  # without VNNI, x86 keeps x in 16 bits for whole bytes
        x[:, ::64] = 32767
        codes[:, ::64] //= 16
    qw = ov.QuantizedWeight.from_codes(codes, np.ones((70, 11), np.float32), bits=bits, group_size=64)
    for m in (1, 2, 3, 6, 11):
        assert_within(ov.linear(x[:m].astype(np.float32), qw, precision="int8"), x[:m] @ codes.T, 0)


@pytest.mark.process
def test_the_int8_products_use_sdot_and_do_not_spill(tmp_path):
    """Five bits take the most registers to decode."""
    kernels = "".join(f"octavo.quant.cpu.linear product_of_bytes {code}\n" for code in (I8, I4, I5))
    environment = NEOVERSE_N1 | {"OCTAVO_CACHE_DIR": str(tmp_path)}
    listings = on_arm(["-m", "tests.arm.cross", "--assembly"], environment, kernels).splitlines()
    assert len(listings) == 3
    for assembly in map(json.loads, listings):
        blocks = re.findall(
            r"^(\.LBB\w+):\n((?:(?!\.LBB\w+:).*\n)*?)\t[bct]\S*\t.*\1\n", assembly, re.MULTILINE
        )
        loops = [body for _, body in blocks if "sdot" in body]
        assert len(loops) >= 4  # one for each height of tile
        assert sum(loop.count("sdot") for loop in loops) == assembly.count("\tsdot")
        for loop in loops:
            assert not re.search(r"\bsp\b|\tst[rpu1-4]", loop), "a register was spilled"
            assert not re.search(r"\t[su]?m(ul|la)", loop), "a product was made without sdot"


@pytest.mark.process
def test_a_chip_without_sdot_is_not_given_it():
    code = "import tests.arm.cross as cross; cross.retarget(); from octavo.core.cpu import target as t; "
    chip = NEOVERSE_N1 | {"NUMBA_CPU_NAME": "cortex-a72"}  # a Raspberry Pi 4
    assert on_arm(["-c", code + "print(t.instruction_set())"], chip) == "NEON\n"
