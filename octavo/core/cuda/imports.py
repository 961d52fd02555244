"""Importing CuPy and what it binds, with errors that say what to install."""

from typing import Any

INSTALL = "install Octavo's `cuda13` extra (or `cuda12`, for a CUDA 12 driver)"


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"CUDA needs CuPy: {INSTALL}") from error
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise ImportError(f"CUDA needs CuPy 14 or later, not {cupy.__version__}: {INSTALL}")
    return cupy


def import_nvrtc() -> Any:
    import_cupy()
    from cupy_backends.cuda.libs import nvrtc

    try:
        nvrtc.getVersion()
    except Exception as error:  # CuPy loads the library on first use, and its loader has errors of its own
        raise ImportError(f"CUDA needs NVRTC: {INSTALL}") from error
    return nvrtc


def import_nccl() -> Any:
    """CuPy's binding of NCCL, or None."""
    import_cupy()
    try:
        from cupy.cuda import nccl

        return nccl if nccl.available else None
    except ImportError:
        return None
