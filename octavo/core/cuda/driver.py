"""The calls that go to the CUDA driver itself, since CuPy lacks them or takes too long over them.

CuPy's launcher converts every argument on every call, and cannot ask for a launch that overlaps the one
before it. Here a launch is laid out once, and running it is a single foreign call. All of this needs the
GPU's context to be current.
"""

import ctypes
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from octavo.core.cuda.launch import EARLY_START, Kernel

# Values from cuda.h.
PROGRAMMATIC_STREAM_SERIALIZATION = 6
KERNEL_NODE_PORT_PROGRAMMATIC = 1
DEPENDENCY_TYPE_PROGRAMMATIC = 1
CAPTURE_MODE_RELAXED = 2
CAPTURE_STATUS_INVALIDATED = 2
USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
GRAPH_USER_OBJECT_MOVE = 1


class Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int64), ("value", c_uint32 * 16))


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", c_uint32),
    )


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )


class Edge(ctypes.Structure):
    """CUgraphEdgeData."""

    _fields_ = (
        ("from_port", ctypes.c_uint8),
        ("to_port", ctypes.c_uint8),
        ("type", ctypes.c_uint8),
        ("reserved", ctypes.c_uint8 * 5),
    )


_START_EARLY = Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
_EARLY_EDGE = Edge(KERNEL_NODE_PORT_PROGRAMMATIC, 0, DEPENDENCY_TYPE_PROGRAMMATIC)


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"CUDA cannot {action}: {(name.value or b'unknown error').decode()}")


def has_context() -> bool:
    """Whether the calling thread has used a GPU."""
    context = c_void_p()
    _check(library().cuCtxGetCurrent(byref(context)), "find the current context")
    return bool(context)


def copy_to_device(address: int, data: bytes, stream: int) -> None:
    """Queue a copy of a few bytes. The driver takes its own copy of them before it returns."""
    copy = library().cuMemcpyHtoDAsync_v2
    _check(copy(c_void_p(address), data, c_size_t(len(data)), c_void_p(stream)), "copy to the GPU")


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate, load kernels and poll events while some graph is being captured.

    In CUDA's default mode, which is PyTorch's too, each of those breaks every capture in the process.
    """
    mode = c_int(CAPTURE_MODE_RELAXED)
    exchange = library().cuThreadExchangeStreamCaptureMode
    failed = exchange(byref(mode))  # then the next real call fails too, and can say more
    try:
        yield
    finally:
        if not failed:
            exchange(byref(mode))


def is_undisturbed(stream: int) -> bool:
    """Whether work can be queued on a stream without joining or breaking a capture."""
    status = c_int()
    return not (library().cuStreamIsCapturing(c_void_p(stream), byref(status)) or status.value)


def capture_of(stream: int) -> tuple[int, c_void_p] | None:
    """The unique number and the graph of the capture that a stream is part of, if any."""
    status = c_int()
    number = c_uint64()
    graph = c_void_p()
    ask = library().cuStreamGetCaptureInfo_v2
    _check(ask(c_void_p(stream), byref(status), byref(number), byref(graph), None, None), "query a stream")
    if status.value == CAPTURE_STATUS_INVALIDATED:
        raise RuntimeError("an earlier error has broken the capture of this CUDA stream")
    return (number.value, graph) if status.value else None


class GraphWatch:
    """Tells when a graph, its copies and all their launches are gone.

    CUDA says so on a thread of its own, perhaps as Python exits, so it must not run Python code. It releases
    one of Python's low-level locks instead, which needs no interpreter.
    """

    _new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    _acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
    _release = ctypes.cast(ctypes.pythonapi["PyThread_release_lock"], c_void_p)

    def __init__(self, graph: c_void_p) -> None:
        self._lock = c_void_p(self._new_lock())  # never freed: CUDA's thread may still be inside it
        self._acquire(self._lock, False)
        self._gone = False
        token = c_void_p()
        create = library().cuUserObjectCreate
        _check(
            create(byref(token), self._lock, self._release, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC), "make a token"
        )
        _check(library().cuGraphRetainUserObject(graph, token, 1, GRAPH_USER_OBJECT_MOVE), "watch a graph")

    def gone(self) -> bool:
        self._gone = self._gone or bool(self._acquire(self._lock, False))
        return self._gone


class ReadyLaunch:
    """One launch, laid out for the driver. `words` holds its packed record, and may be rewritten between
    runs: the driver copies it. One thread runs it at a time.
    """

    def __init__(self, kernel: Kernel, function: int, blocks: int, arguments: bytes, arch: int) -> None:
        self._name = kernel.name
        self._function = function
        self.starts_early = kernel.starts_early and arch >= EARLY_START
        memory = bytearray(arguments)
        self.words = memoryview(memory).cast("q")
        self._config = Config((blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
        if self.starts_early:
            self._config.attributes = ctypes.pointer(_START_EARLY)
            self._config.attribute_count = 1
        self._parameters = (c_void_p * 1)(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        self._call = (byref(self._config), c_void_p(function), self._parameters, None)
        self._launch = library().cuLaunchKernelEx

    def run(self, stream: int) -> None:
        self._config.stream = stream
        if status := self._launch(*self._call):
            _check(status, f"launch {self._name}")

    def node(self) -> KernelNode:
        config = self._config
        return KernelNode(self._function, config.grid, config.block, config.shared_bytes, self._parameters)


class Graph:
    """Launches in a chain, as one executable graph.

    It is built node by node. Capturing a stream would be shorter, but while any capture lasts, a wait for the
    whole device fails on every thread of the process.
    """

    def __init__(self, launches: Sequence[ReadyLaunch]) -> None:
        cuda = library()
        graph = c_void_p()
        self._executable = c_void_p()
        _check(cuda.cuGraphCreate(byref(graph), 0), "make a graph")
        try:
            previous = None
            for launch in launches:
                node = c_void_p()
                added = cuda.cuGraphAddKernelNode_v2(
                    byref(node), graph, None, c_size_t(0), byref(launch.node())
                )
                _check(added, "add a kernel to a graph")
                if previous is not None:
                    _check(_connect(graph, previous, node, launch.starts_early), "order a graph's kernels")
                previous = node
            built = cuda.cuGraphInstantiateWithFlags(byref(self._executable), graph, c_uint64(0))
            _check(built, "instantiate a graph")
        finally:
            cuda.cuGraphDestroy(graph)
        weakref.finalize(self, _destroy, self._executable).atexit = False

    def run(self, stream: int) -> None:
        _check(library().cuGraphLaunch(self._executable, c_void_p(stream)), "launch a graph")


def _connect(graph: c_void_p, first: c_void_p, second: c_void_p, early: bool) -> int:
    cuda = library()
    if early and hasattr(cuda, "cuGraphAddDependencies_v2"):  # from the driver of CUDA 12.3
        return cuda.cuGraphAddDependencies_v2(
            graph, byref(first), byref(second), byref(_EARLY_EDGE), c_size_t(1)
        )
    return cuda.cuGraphAddDependencies(graph, byref(first), byref(second), c_size_t(1))


def _destroy(executable: c_void_p) -> None:
    """CUDA lets launches that are under way finish first."""
    with relaxed_capture():
        library().cuGraphExecDestroy(executable)
