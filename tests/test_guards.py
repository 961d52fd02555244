"""The guard pages of tests/guards.py catch what they are for. `make guarded` runs other tests under them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import octavo as ov
from octavo.core.cpu.device import CPU
from octavo.core.cpu.jit import Const, Kernel
from octavo.core.cpu.pointers import Pointer
from octavo.core.cpu.threads import SCRATCH_BYTES, Step
from octavo.core.records import Bytes

pytestmark = pytest.mark.process

ROOT = Path(__file__).parents[1]


def guarded(code, folder=ROOT):
    environment = {**os.environ, "OCTAVO_TEST_GUARDS": "1", "PYTHONPATH": str(ROOT)}
    code = f"import resource, tests; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {code}"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


class PeekArgs(NamedTuple):
    source: Bytes  # None for the scratch
    offset: int
    out: Bytes


@Kernel
def peek(a: PeekArgs, first: int, last: int, scratch: Pointer, from_scratch: Const) -> None:
    a.out[0] = (scratch if from_scratch else a.source)[a.offset]


def byte_at(source, offset):
    out = np.zeros(1, np.uint8)
    CPU.run([Step(peek[int(source is None)], PeekArgs(source, offset, out), 1)])
    return int(out[0])


def outcome(source, offset):
    """The byte that a kernel reads, in a forked child, or "fault"."""
    if (child := os.fork()) == 0:
        os._exit(byte_at(source, offset))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return "fault" if status == -signal.SIGSEGV else status


def peek_around():
    middle = np.arange(100, dtype=np.uint8)[10:20]  # its neighbours in memory can be read
    byte_at(middle, 0)
    assert [outcome(middle, offset) for offset in (-1, 0, 9, 10)] == ["fault", 10, 19, "fault"]
    assert [outcome(middle[::-3], offset) for offset in (-10, -9, 0, 1)] == ["fault", 10, 19, "fault"]
    assert [outcome(middle[:0], offset) for offset in (-1, 0, 5000)] == ["fault"] * 3
    assert (
        byte_at(None, 0) == byte_at(None, SCRATCH_BYTES - 1) == byte_at(CPU.empty((3,), np.uint8), 2) == 255
    )
    assert [outcome(None, offset) for offset in (-1, SCRATCH_BYTES)] == ["fault"] * 2


def test_one_byte_outside_an_array_faults_and_new_memory_is_poisoned():
    done = guarded("from tests.test_guards import peek_around; peek_around()")
    assert (done.returncode, done.stderr.count("Traceback")) == (0, 0), done.stderr


EMPTY_SHARE = """
import numpy as np, octavo as ov
from octavo.quant.stored import decode_steps, home_of
table = ov.quantize(np.zeros((0, 64), np.float32), 8, 32)  # a rank's share of a small vocabulary
rows = np.ones((2, 64), np.float32)
home_of(table).run(decode_steps(table, rows, np.full(2, -1, np.int32)))  # -1 is another rank's token
assert not rows.any()
"""


def test_reading_the_scales_of_an_empty_share_is_caught(tmp_path):
    """The release did, for tokens of other ranks, and now and then every logit was NaN."""
    done = guarded(f"exec({EMPTY_SHARE!r})")
    assert (done.returncode, done.stderr.count("Traceback")) == (0, 0), done.stderr
    shutil.copytree(Path(ov.__file__).parent, tmp_path / "octavo")
    kernel = tmp_path / "octavo/quant/cpu/decode.py"
    source = kernel.read_text()
    for right, wrong in [("d.scaled and row >= 0", "d.scaled"), ("+ row // PANEL", "+ max(row, 0) // PANEL")]:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    kernel.write_text(source)
    assert guarded(f"exec({EMPTY_SHARE!r})", tmp_path).returncode == -signal.SIGSEGV
