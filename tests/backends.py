"""What a test needs to know about the back end that it runs on."""

import numpy as np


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
