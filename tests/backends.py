"""What a test needs to know about the back end that it runs on."""

import os
import sys
from functools import cache

import numpy as np

from octavo.core.cuda import driver, runtime
from octavo.core.cuda.imports import import_cupy
from octavo.core.plans import eager_plans
from tests import emulator

_SPIN = 'extern "C" __global__ void spin() { for (auto start = clock64(); clock64() - start < 2e8;); }'


class CpuBackend:
    device = "cpu"
    exact = True  # the same bits whatever the batch; elsewhere, to a tolerance
    small = False  # the emulator runs only small sizes

    def put(self, array):
        """A copy of a NumPy array on the device. Slice it afterwards to get a strided view."""
        return np.array(array, order="C")

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array


class CudaBackend:
    """A real GPU if there is one, and otherwise the emulator."""

    exact = False

    def __init__(self, index=0):
        self.device, self.index = f"cuda:{index}", index
        self.cupy, self.small = cuda_library()

    def put(self, array):
        with self.cupy.cuda.Device(self.index):
            return self.cupy.asarray(np.array(array, order="C"), blocking=True)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()

    def new_stream(self):
        """A stream that does not wait for the default one."""
        return self.cupy.cuda.Stream(non_blocking=True)

    def stall(self, stream):
        """Hold a stream's later work back for a while, as the mock driver always does."""
        if not self.small:
            self.cupy.RawKernel(_SPIN, "spin")((1,), (1,), (), stream=stream)


@cache
def uses_emulator():
    """OCTAVO_TEST_CUDA=emulator passes a GPU over, and OCTAVO_TEST_CUDA=gpu never does without one."""
    wanted = os.environ.get("OCTAVO_TEST_CUDA")
    if wanted not in (None, "", "gpu", "emulator"):
        raise ValueError(f"OCTAVO_TEST_CUDA must be gpu or emulator; got {wanted!r}")
    if wanted:
        return wanted == "emulator"
    try:
        return driver.library().cuInit(0) != 0
    except OSError:
        return True


@cache
def cuda_library():
    """(CuPy, whether the mock driver is beneath it)."""
    if uses_emulator():
        return emulator.install(), True
    runtime.cuda_device("the tests need a GPU", 0)
    return import_cupy(), False


def finish_test():
    """Fail if the work that a test left queued goes wrong, and keep its plans from the next."""
    if "octavo.core.cuda.device" in sys.modules:
        if uses_emulator():
            emulator.settle()
        for index in range(import_cupy().cuda.runtime.getDeviceCount()):
            eager_plans(runtime.cuda_device("tests", index)).clear()


class _MockFirst:
    """An import hook: whichever test first imports CuPy, the mock driver is in place by then."""

    def find_spec(self, name, path, target=None):
        if name == "cupy" and uses_emulator():
            emulator.replace_cuda()


sys.meta_path.insert(0, _MockFirst())
