"""Finding the GPUs. This imports without CuPy; the modules behind it do not."""

from typing import TYPE_CHECKING

from octavo.core.cuda.imports import import_cupy

if TYPE_CHECKING:
    from octavo.core.cuda.device import Cuda

_devices: dict[int | None, "Cuda"] = {}


def cuda_device(op: str, index: int | None) -> "Cuda":
    """GPU `index`, or the current one."""
    if index in _devices:
        return _devices[index]
    count = _count_devices(op)
    index = import_cupy().cuda.runtime.getDevice() if index is None else index
    if index >= count:
        raise ValueError(f"{op}: there is no cuda:{index}; this machine has {count} GPUs")
    from octavo.core.cuda.device import Cuda

    return _devices.get(index) or _devices.setdefault(index, Cuda(op, index))


def describe() -> str:
    """One line about the GPUs, or about why there are none."""
    try:
        gpus = [cuda_device("info", index) for index in range(_count_devices("info"))]
    except (ImportError, RuntimeError) as error:
        return f"not available ({str(error).removeprefix('info: ')})"
    return "; ".join(f"{gpu.name} {gpu.model} (sm_{gpu.arch})" for gpu in gpus)


def _count_devices(op: str) -> int:
    cupy = import_cupy()
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"{op}: CUDA needs an NVIDIA GPU and a driver as new as CuPy's CUDA; install one ({error})"
        ) from None
