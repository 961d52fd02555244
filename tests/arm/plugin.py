"""For pytest in the emulator. If OCTAVO_TEST_COMPILER names the host's Python, that compiles the kernels.

The emulated Numba then loads them from the kernel cache. It still compiles the thread pool's own functions.
"""

import os
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def _kernels_from_the_host():
    from octavo.core.cpu import jit, target

    assert target.HAS_SDOT, f"the emulator should be a chip with sdot; got {target.CPU_NAME}"
    if not (python := os.environ.get("OCTAVO_TEST_COMPILER")):
        yield
        return
    features = ",".join(f"+{feature}" for feature in target.FEATURES)
    environment = os.environ | {"NUMBA_CPU_NAME": target.CPU_NAME, "NUMBA_CPU_FEATURES": features}
    del environment["PYTHONPATH"]  # which has the packages for Arm
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    load = jit.Kernel._load

    def compile_and_load(kernel, variant):
        print(kernel._source.__module__, kernel._source.__name__, variant, file=host.stdin, flush=True)
        assert host.stdout.readline(), "the host's compiler has stopped"
        return load(kernel, variant)

    with (
        subprocess.Popen([python, "-m", "tests.arm.cross"], env=environment, **pipes) as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(jit.Kernel, "_load", compile_and_load)
        yield
