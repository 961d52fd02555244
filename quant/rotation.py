"""The rotation of a weight's columns, which spreads each outlier over a run of 64.

A run becomes H @ (signs * run) / 8, where H is Sylvester's Hadamard matrix. That is orthogonal, so a product
of rotated activations with a rotated weight is unchanged. A last run of fewer than 64 columns stays as it is.
"""

import numpy as np

from octavo.core.device import Device, device_named
from octavo.core.records import Array, matrix
from octavo.quant.args import RUN, RotateArgs
from octavo.quant.kernels import kernels_for

__all__ = ["RUN", "rotate", "rotated_on", "unrotate"]


def rotated_on(home: Device, x: Array, inverse: bool = False) -> Array:
    """A new float32 array from a 2-D float one on `home`, which must be current."""
    out = home.empty(x.shape, np.float32)
    if out.size:
        home.run(kernels_for(home).rotate(RotateArgs(matrix(x), matrix(out), len(x), x.shape[1], inverse)))
    return out


def _on_host(x: np.ndarray, inverse: bool) -> np.ndarray:
    rows = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
    return rotated_on(device_named("rotate", "cpu"), rows, inverse).reshape(x.shape)


def rotate(x: np.ndarray) -> np.ndarray:
    """Floats (..., k) in the rotated basis, as a new float32 array."""
    return _on_host(x, False)


def unrotate(x: np.ndarray) -> np.ndarray:
    """The inverse of `rotate`."""
    return _on_host(x, True)
