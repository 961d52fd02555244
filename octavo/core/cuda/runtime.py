"""The CuPy seam: a GPU as a `Device`. No other module imports CuPy."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from octavo.core.cpu.device import CPU
from octavo.core.cuda.driver import ReadyLaunch
from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.device import Device, Program, Shape
from octavo.core.records import Array, pack

INSTALL = "install Octavo's `cuda13` extra (or `cuda12`, for a CUDA 12 driver)"
LEAST_ARCH = 75
DEFAULT_SHARED_LIMIT = 48 * 1024
MAX_BLOCKS = 2**31 - 1
LEGACY_STREAM = 1  # PyTorch calls it 0, which CuPy can be set to read as the per-thread stream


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


def _count_devices(op: str) -> int:
    cupy = import_cupy()
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"{op}: CUDA needs an NVIDIA GPU and a driver as new as CuPy's CUDA; install one ({error})"
        ) from None


def cuda_device(op: str, index: int | None) -> "Cuda":
    """GPU `index`, or the current one."""
    if index in _devices:
        return _devices[index]
    count = _count_devices(op)
    index = import_cupy().cuda.runtime.getDevice() if index is None else index
    if index >= count:
        raise ValueError(f"{op}: there is no cuda:{index}; this machine has {count} GPUs")
    return _devices.get(index) or _devices.setdefault(index, Cuda(op, index))


_devices: dict[int | None, "Cuda"] = {}


def describe() -> str:
    try:
        gpus = [cuda_device("info", index) for index in range(_count_devices("info"))]
    except (ImportError, RuntimeError) as error:
        return f"not available ({str(error).removeprefix('info: ')})"
    return "; ".join(f"{gpu.name} {gpu.model} (sm_{gpu.arch})" for gpu in gpus)


class Cuda(Device):
    """Everything is queued on the calling thread's current stream for this GPU."""

    kind = "cuda"

    def __init__(self, op: str, index: int) -> None:
        self._cupy = cupy = import_cupy()
        self.index, self.name = index, f"cuda:{index}"
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.model = properties["name"].decode()
        self.arch = 10 * properties["major"] + properties["minor"]
        self.multiprocessors = properties["multiProcessorCount"]
        if self.arch < LEAST_ARCH:
            raise RuntimeError(f"{op}: {self.model} is sm_{self.arch}; Octavo needs sm_{LEAST_ARCH} or later")
        self._functions: dict[Kernel, Any] = {}
        self._staged: deque[tuple[Any, Any]] = deque()  # pinned memory, until the event after its copy
        self._staged_lock = threading.Lock()
        self._captured: list[Sequence[Launch]] = []

    def current(self) -> AbstractContextManager[Any]:
        return self._cupy.cuda.Device(self.index)

    def sibling(self, index: int) -> Device:
        return cuda_device("load_model", index % _count_devices("load_model"))

    def owns(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def from_dlpack(self, value: Any) -> Array:
        return self._cupy.from_dlpack(value)

    @contextmanager
    def foreign_stream(self, handle: int) -> Iterator[None]:
        before, foreign = self.stream(), SimpleNamespace(__cuda_stream__=lambda: (0, handle or LEGACY_STREAM))
        try:
            with self._cupy.cuda.Stream.from_external(foreign):
                yield
        finally:
            before.use()  # leaving a `with` forgets a stream that the caller chose with `use`

    def stream(self) -> Any:
        return self._cupy.cuda.get_current_stream(self.index)

    def bus_id(self) -> str:
        return self._cupy.cuda.Device(self.index).pci_bus_id

    def empty(self, shape: Shape, dtype: Any) -> Array:
        with self.current():
            return self._cupy.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        with self.current():
            return self._cupy.zeros(shape, dtype)

    def upload(self, host: np.ndarray) -> Array:
        array = self.empty(host.shape, host.dtype)
        self.write(array, host)
        return array

    def write(self, array: Array, host: np.ndarray) -> None:
        self.refuse_capture("this call", "it copies from the host")
        if not array.size:
            return
        with self.current():
            self._drop_staged()
            pinned = self._cupy.cuda.alloc_pinned_memory(array.nbytes)
            np.frombuffer(pinned, np.uint8, array.nbytes).view(array.dtype).reshape(array.shape)[...] = host
            stream = self.stream()
            array.data.copy_from_host_async(pinned.ptr, array.nbytes, stream)
            self._staged.append((stream.record(), pinned))

    def _drop_staged(self) -> None:
        with self._staged_lock:
            while self._staged and self._staged[0][0].done:
                self._staged.popleft()

    def download(self, array: Array) -> np.ndarray:
        self.refuse_capture("this call", "it copies to the host")
        with self.current():
            return array.get()

    def synchronize(self) -> None:
        with self.current():
            if not self._capturing():
                self.stream().synchronize()

    def release(self) -> None:
        with self.current():
            self._cupy.cuda.Device(self.index).synchronize()
            self._cupy.get_default_memory_pool().free_all_blocks()
            self._drop_staged()
            self._cupy.get_default_pinned_memory_pool().free_all_blocks()

    def address(self, array: Array) -> int:
        return array.data.ptr

    def overlap(self, a: Array, b: Array) -> bool:
        """NumPy answers exactly from addresses and strides, without touching the memory."""

        def outline(array: Array) -> np.ndarray:
            interface = {
                "data": (array.data.ptr, True),
                "shape": array.shape,
                "strides": array.strides,
                "version": 3,
            }
            return np.asarray(
                SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{array.dtype.itemsize}"})
            )

        return bool(a.size and b.size) and CPU.overlap(outline(a), outline(b))

    def _capturing(self) -> bool:
        stream = self.stream()
        return bool(stream.ptr) and stream.is_capturing()

    def refuse_capture(self, op: str, reason: str) -> None:
        with self.current():
            if self._capturing():
                raise RuntimeError(f"{op} cannot be captured in a CUDA graph: {reason}")

    def _function(self, kernel: Kernel) -> Any:
        if (function := self._functions.get(kernel)) is None:
            from octavo.core.cuda import compiler

            module = self._cupy.cuda.Module()
            module.load(compiler.build(kernel, self.arch).cubin)
            function = module.get_function(kernel.name)
            if kernel.shared_bytes > DEFAULT_SHARED_LIMIT:
                driver = self._cupy.cuda.driver
                driver.funcSetAttribute(
                    function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
                )
            function = self._functions.setdefault(kernel, function)
        return function

    def program(self, steps: Sequence[Launch]) -> Program:
        return _Launches(self, steps)


class _Launches:
    """The first run launches each kernel. A second captures them as a graph, which later runs replay."""

    def __init__(self, gpu: Cuda, steps: Sequence[Launch]) -> None:
        self._gpu, self._steps, self._calls = gpu, steps, []
        self._ran, self._graph = False, None
        with gpu.current():
            for kernel, blocks, args in steps:
                if blocks > MAX_BLOCKS:
                    raise ValueError(
                        f"{kernel.name}: this size needs {blocks} blocks, and a launch has {MAX_BLOCKS}"
                    )
                function = gpu._function(kernel).ptr
                self._calls.append(ReadyLaunch(kernel, function, blocks, pack(args, gpu.address), gpu.arch))

    def _launch(self, stream: Any) -> None:
        self._gpu._cupy.cuda.runtime.setDevice(self._gpu.index)  # a new thread has no context until then
        for call in self._calls:
            call.run(stream.ptr)

    def run(self) -> None:
        gpu = self._gpu
        with gpu.current():
            if gpu._capturing():
                gpu._captured.append(
                    self._steps
                )  # the caller's graph will use these buffers for as long as it likes
                self._launch(gpu.stream())
            elif not self._ran or len(self._calls) < 2:
                self._launch(gpu.stream())
                self._ran = True
            else:
                if self._graph is None:
                    self._graph = self._capture()
                self._graph.launch(gpu.stream())

    def _capture(self) -> Any:
        recorder = self._gpu._cupy.cuda.Stream(non_blocking=True)
        recorder.begin_capture()
        try:
            self._launch(recorder)
        finally:
            graph = recorder.end_capture()
        return graph
