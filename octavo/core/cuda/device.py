"""A GPU as a `Device`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice, setDevice
from numpy.typing import DTypeLike

from octavo.core.cpu.device import CPU
from octavo.core.cuda import borrow, compiler, driver, streams
from octavo.core.cuda.launch import Kernel, Launch
from octavo.core.cuda.memory import Keeper
from octavo.core.cuda.scope import Scope, thread, torch_stream
from octavo.core.device import Device, Program, Shape, Slot, Stream, device_named
from octavo.core.dtypes import DType
from octavo.core.libraries import ALIGNMENT, LIBRARIES, is_tensor
from octavo.core.plans import eager_plans
from octavo.core.records import Array, pack, pointers

LEAST_ARCH = 75
DEFAULT_SHARED_LIMIT = 48 << 10
MAX_BLOCKS = 2**31 - 1
INLINE_COPY = 64 << 10  # bytes of ordinary host memory that the driver can queue without waiting for the GPU


class Cuda(Device):
    """Everything is queued on the calling thread's current stream for this GPU."""

    kind = "cuda"
    view = staticmethod(borrow.view)
    index_of = staticmethod(borrow.index_of)
    as_tensor = staticmethod(borrow.as_tensor)

    def __init__(self, op: str, index: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.index = index
        self.name = f"cuda:{index}"
        self.model: str = properties["name"].decode()
        self.arch: int = 10 * properties["major"] + properties["minor"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        if self.arch < LEAST_ARCH:
            raise RuntimeError(f"{op}: {self.model} is sm_{self.arch}; Octavo needs sm_{LEAST_ARCH} or later")
        self.keeper = Keeper(self.activated)
        self.before_waiting: list[Callable[[], None]] = []  # each waits for work that might never end
        self._functions: dict[Kernel, Any] = {}
        self._for_good = False

    # The current device and stream.

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Only make this the thread's GPU for a while."""
        before = getDevice()
        # Going back to a GPU that the thread never used would make a context there, which takes memory.
        stay = before == self.index or (self._for_good and not driver.has_context())
        setDevice(self.index)  # a new thread has no context until then
        try:
            yield
        finally:
            if not stay:
                setDevice(before)

    def make_current(self) -> None:
        self._for_good = True
        setDevice(self.index)

    def current(self) -> AbstractContextManager[Scope]:
        return self.following(None)

    def following(self, first: object) -> AbstractContextManager[Scope]:
        """The scope of a call whose first array is `first`, or that has none."""
        in_torch = is_tensor(first)
        scope = thread.scope
        if scope is not None and scope.index == self.index and (scope.in_torch or not in_torch):
            return nullcontext(scope)
        return self._new_scope(in_torch, has_arrays=first is not None)

    @contextmanager
    def _new_scope(self, in_torch: bool, has_arrays: bool) -> Iterator[Scope]:
        with self.activated():
            scope = Scope(self.index, self.keeper, in_torch)
            theirs = torch_stream(self.index) if in_torch or not has_arrays else None
            # With no array to say whose call this is, a stream or a capture chosen in PyTorch counts too.
            chosen = theirs is not None and theirs.ptr != streams.LEGACY
            follow = in_torch or (chosen and streams.is_capturing(theirs.ptr))  # type: ignore[union-attr]
            with scope.entered(theirs if follow else scope.cupy_stream):
                if chosen and not follow:
                    scope.share_with(theirs)
                yield scope

    def sibling(self, index: int) -> Device:
        return device_named("load_model", f"cuda:{index % cupy.cuda.runtime.getDeviceCount()}")

    def bus_id(self) -> str:
        return cupy.cuda.Device(self.index).pci_bus_id

    def stream(self) -> Stream:
        return get_current_stream(self.index)

    def stream_key(self) -> int:
        return streams.key_of(self.stream().ptr)

    def eager_key(self, handle: int) -> int | None:
        """The key of one of this GPU's streams, or None if it is being captured."""
        if handle <= streams.LEGACY:
            return streams.LEGACY
        return streams.key_of(handle) if driver.is_undisturbed(handle) else None

    def capturing(self) -> bool:
        return self.graph_store() is not None

    def graph_store(self) -> dict[Hashable, Any] | None:
        with self.current():
            capture = self.keeper.capture(self.stream())
        return None if capture is None else capture.store

    def synchronize(self) -> None:
        with self.current():
            if not self.capturing():
                self._wait_for_other_ranks()
                self.stream().synchronize()

    def _wait_for_other_ranks(self) -> None:
        for wait in self.before_waiting:
            wait()

    # Memory.

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        with self.current():
            return cupy.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Array:
        with self.current():
            return cupy.zeros(shape, dtype)

    def upload(self, host: np.ndarray) -> Array:
        with self.current():
            array = cupy.empty(host.shape, host.dtype)
            self.write(array, host)
        return array

    def write(self, array: Array, host: np.ndarray) -> None:
        with self.current():
            self.refuse_capture("this call", "it copies from the host")
            self.write_on(self.stream(), array, host)

    def write_on(self, stream: Stream, array: Array, host: np.ndarray) -> None:
        if not array.size:
            return
        if getDevice() != self.index:
            with self.activated():
                return self.write_on(stream, array, host)
        (address,) = self.keeper.lend(stream, (array,))
        if array.nbytes > INLINE_COPY:
            with driver.relaxed_capture():
                pinned = _pinned_like(array)
                pinned[...] = host
                array.data.copy_from_host_async(pinned.ctypes.data, array.nbytes, stream)
                self.keeper.hold(pinned, streams.mark(stream))
                self.keeper.sweep()
            return
        if host.shape != array.shape or host.dtype != array.dtype:
            host = np.broadcast_to(host.astype(array.dtype), array.shape)
        driver.copy_to_device(address, host.tobytes(), stream.ptr)

    def download(self, array: Array) -> np.ndarray:
        with self.current():
            self.refuse_capture("this call", "it copies to the host")
            self._wait_for_other_ranks()
            # Left to `get`, this copy would be made in a `with stream`, which changes the current one.
            return (array if array.flags.c_contiguous else array.copy()).get()

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        if not array.size:
            return super().start_download(array)
        with self.current():
            self.refuse_capture("this call", "it copies to the host")
            stream = self.stream()
            pinned = _pinned_like(array)
            self.keeper.lend(stream, (array,))
            array.data.copy_to_host_async(pinned.ctypes.data, array.nbytes, stream)
            copied = streams.mark(stream)
            self.keeper.hold(pinned, copied)

        def finish() -> np.ndarray:
            with driver.relaxed_capture():
                self._wait_for_other_ranks()
                copied.synchronize()
            return pinned.copy()

        return finish

    def uses(self, arrays: Sequence[Array]) -> None:
        stream = self.stream()
        if (capture := self.keeper.capture(stream)) is None:
            self.keeper.lend(stream, arrays)
        else:
            for array in arrays:
                capture.keep(array.data.mem)

    def addresses_for(self, stream: Stream, arrays: Sequence[Array]) -> list[int]:
        return self.keeper.lend(stream, arrays)

    def release(self) -> None:
        """It waits for the current stream only: a wait for the whole GPU would break any thread's capture."""
        with self.current():
            self.synchronize()
            eager_plans(self).clear()
            self.free_spare_memory()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def free_spare_memory(self) -> None:
        """Give the driver what lies unused in CuPy's pool."""
        with self.activated(), driver.relaxed_capture():
            self.keeper.sweep()
            cupy.get_default_memory_pool().free_all_blocks()

    def address(self, array: Array) -> int:
        return array.data.ptr

    def overlap(self, a: Array, b: Array) -> bool:
        """NumPy answers exactly from addresses and strides, without touching the memory."""
        return bool(a.size and b.size) and CPU.overlap(_as_if_on_host(a), _as_if_on_host(b))

    # Kernels.

    def program(self, steps: Sequence[Launch]) -> Program:
        return _Launches(self, steps)

    def rewritable(self, stream: Stream, steps: Sequence[Launch]) -> tuple[Callable[[], None], list[Slot]]:
        launches = self.lay_out(steps)
        handle = stream.ptr
        may_vanish = streams.may_vanish(stream)
        index = self.index

        def run() -> None:
            for launch in launches:
                launch.run(handle)
            if may_vanish:
                self.keeper.leave_trail(stream)

        def run_from_anywhere() -> None:
            if getDevice() == index:
                run()
            else:
                with self.activated():
                    run()

        slots = [
            Slot(launch.words, place, array)
            for launch, step in zip(launches, steps, strict=True)
            for place, array in pointers(step.args)
            if array is not None
        ]
        return run_from_anywhere, slots

    def lay_out(self, steps: Sequence[Launch]) -> list[driver.ReadyLaunch]:
        launches = []
        for kernel, blocks, args in steps:
            if blocks > MAX_BLOCKS:
                raise ValueError(
                    f"{kernel.name}: this size needs {blocks} blocks, and a launch has {MAX_BLOCKS}"
                )
            function = self._functions.get(kernel) or self.load(kernel)
            launches.append(
                driver.ReadyLaunch(kernel, function.ptr, blocks, pack(args, self.address), self.arch)
            )
        return launches

    def load(self, kernel: Kernel) -> Any:
        """Build a kernel, or take it from the disk cache, and load it."""
        with self.current():
            module = cupy.cuda.Module()
            module.load(compiler.build(kernel, self.arch).cubin)
            function = module.get_function(kernel.name)
            if kernel.shared_bytes > DEFAULT_SHARED_LIMIT:
                limit = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cupy.cuda.driver.funcSetAttribute(function.ptr, limit, kernel.shared_bytes)
        return self._functions.setdefault(kernel, function)


def _pinned_like(array: Array) -> np.ndarray:
    memory = cupy.cuda.alloc_pinned_memory(array.nbytes)
    return np.frombuffer(memory, np.uint8, array.nbytes).view(array.dtype).reshape(array.shape)


def _as_if_on_host(array: Array) -> np.ndarray:
    interface = {
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class _Launches:
    """The first run launches each kernel. A second makes them a graph, which later runs launch whole."""

    def __init__(self, gpu: Cuda, steps: Sequence[Launch]) -> None:
        self._gpu = gpu
        self._launches = gpu.lay_out(steps)
        self._arrays = [array for step in steps for _, array in pointers(step.args) if array is not None]
        self._streams: dict[int, Stream] = {}  # those that it has run on
        self._graph: driver.Graph | None = None

    def run(self) -> None:
        gpu = self._gpu
        with gpu.current():
            stream = gpu.stream()
            key = gpu.eager_key(stream.ptr)
            if key in self._streams and len(self._launches) > 1:
                self._graph = self._graph or driver.Graph(self._launches)
                self._graph.run(stream.ptr)
                return
            gpu.uses(self._arrays)
            if key is not None:
                self._streams[key] = stream
            for launch in self._launches:
                launch.run(stream.ptr)


class _CuPy:
    """CuPy as a `libraries.Library`."""

    def __init__(self) -> None:
        self._gpus: dict[int, Any] = {}

    def outline(self, array: Array) -> tuple[Hashable, int]:
        pointer = array.data
        address = pointer.ptr
        return (array.shape, array.strides, array.dtype, pointer.device_id, address % ALIGNMENT), address

    def strides(self, array: Array) -> Shape:
        return array.strides

    def site(self, array: Array) -> tuple[Device, int | None]:
        index = array.data.device_id
        gpu = self._gpus.get(index) or self._gpus.setdefault(index, device_named("CuPy", f"cuda:{index}"))
        return gpu, gpu.eager_key(get_current_stream(index).ptr)

    def empty(self, like: Array, shape: Shape, dtype: DType) -> tuple[Array, int]:
        gpu = self._gpus[like.data.device_id]
        if getDevice() == gpu.index:
            try:
                array = cupy.ndarray(shape, dtype)
                return array, array.data.ptr
            except MemoryError:
                pass  # within a scope, PyTorch is asked for its spare memory
        with gpu.following(like):
            array = cupy.ndarray(shape, dtype)
        return array, array.data.ptr


LIBRARIES[cupy.ndarray] = _CuPy()
