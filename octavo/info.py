"""`show_config`."""

import platform

import numpy as np

from octavo.core import cache
from octavo.core.cpu.count import get_num_threads
from octavo.version import __version__


def show_config() -> None:
    """Print the versions, the back ends, the instruction set, the threads and where kernels are cached."""
    import numba

    from octavo.core.cpu import target
    from octavo.core.cuda.runtime import describe

    versions = f"Python {platform.python_version()}, NumPy {np.__version__}, Numba {numba.__version__}"
    lines = {
        "octavo": f"{__version__} ({versions})",
        "cpu": f"{target.instruction_set()} ({target.CPU_NAME})",
        "threads": get_num_threads(),
        "cuda": describe(),
        "kernel cache": cache.directories()[-1],
    }
    for name, value in lines.items():
        print(f"{name + ':':14}{value}")
