"""What a test needs to know about the back end that it runs on."""

import os
from contextlib import suppress
from functools import cache

import numpy as np

from octavo.core.cuda import runtime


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
            return self.cupy.asarray(np.array(array, order="C"))

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()


@cache
def cuda_library():
    """(CuPy or its imitation, whether it is the imitation).

    OCTAVO_TEST_CUDA=emulator passes a GPU over, and OCTAVO_TEST_CUDA=gpu fails without one.
    """
    wanted = os.environ.get("OCTAVO_TEST_CUDA") or "any"
    if wanted not in ("any", "gpu", "emulator"):
        raise ValueError(f"OCTAVO_TEST_CUDA must be gpu or emulator; got {wanted!r}")
    if wanted != "emulator":
        with suppress(*(() if wanted == "gpu" else (ImportError, RuntimeError))):
            runtime.cuda_device("OCTAVO_TEST_CUDA=gpu", 0)
            return runtime.import_cupy(), False
    from tests import emulator

    emulator.install()
    return emulator.cupy, True
