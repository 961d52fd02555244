"""The mock's entry points: CuPy's bindings of CUDA, and the driver's functions that Octavo calls itself."""

import ctypes
from collections import deque
from types import SimpleNamespace

from octavo.core.cuda.launch import SHARED_LIMITS
from tests.emulator import kernels, memory, streams
from tests.emulator.streams import KernelFault, Work, fault, handles, named, thread, unsafe

# cuda:0 has the least shared memory of the chips with tensor cores; cuda:1 has no tensor cores.
GPUS = [(8, 6, 6), (7, 5, 2)]  # major, minor, multiprocessors
NOT_READY = 600
CAPTURE_IMPLICIT = 906
UNREGISTERED, PINNED, DEVICE = range(3)

early_starts = deque(maxlen=8)  # the latest attributes of launches, and data of a graph's edges
_objects = {}  # by handle: modules, functions, events, tokens and graphs


def _new(thing):
    handle = next(handles)
    _objects[handle] = thing
    return handle


def _forget(handle):
    del _objects[handle]


class _Token:
    """A user object: it calls its destructor once no graph and no launch of one refers to it."""

    def __init__(self, destroy, argument):
        self._destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)
        self._argument = argument

    def __del__(self):
        self._destroy(self._argument)


def _launch_graph(handle, stream):
    graph = _objects[handle]
    if any(allocation.is_freed for work in graph.work for allocation in work.allocations):
        raise fault("a graph was launched after memory that it uses had been freed")
    streams.log.append(("graph", stream or 0))
    for work in (*graph.work, Work(graph.tokens.copy)):  # the launch refers to the tokens until it ends
        named(stream, to_queue=True).queue(work)


def _copy(target, source, size, stream):
    """Ordinary host memory is read at once, and written only after a wait."""
    allocations = memory.touched((target, source))
    if not memory.region_of(source)[0]:
        source = ctypes.string_at(source, size)
    stream.queue(Work(lambda: ctypes.memmove(target, source, size), allocations))
    known, device = memory.region_of(target)
    memory.counts.downloads += device is None
    if not known:
        stream.synchronize()


class Runtime:
    """In place of the functions of `cupy_backends.cuda.api.runtime`."""

    def driverGetVersion(self):
        return 13000

    runtimeGetVersion = driverGetVersion

    def getDeviceCount(self):
        return len(GPUS)

    def getDevice(self):
        return thread.device

    def setDevice(self, device):
        thread.device = device
        streams.use_context()  # as from CUDA 12

    def _ensure_context(self):
        streams.use_context()

    def getDeviceProperties(self, device):
        major, minor, count = GPUS[device]
        return {
            "name": b"emulator",
            "major": major,
            "minor": minor,
            "multiProcessorCount": count,
            "warpSize": 32,
        }

    def deviceGetAttribute(self, attribute, device):
        return dict(zip((75, 76, 16), GPUS[device], strict=True)).get(attribute, 0)

    def deviceGetPCIBusId(self, device):
        return f"0000:0{device}:00.0"

    def deviceCanAccessPeer(self, device, peer):
        return 0

    def deviceSynchronize(self):
        if streams.captures:
            raise fault("a wait for the whole GPU during a capture", streams.captures)
        streams.finish_all()

    def malloc(self, size):
        unsafe("cudaMalloc")
        streams.use_context()
        return memory.reserve(size, thread.device)

    def hostAlloc(self, size, flags):
        unsafe("cudaHostAlloc")
        streams.use_context()
        return memory.reserve(size, None)

    def free(self, address):
        unsafe("cudaFree")
        memory.give_back(address)

    def freeHost(self, address):
        streams.finish_all()
        self.free(address)

    def pointerGetMemoryType(self, address):
        known, device = memory.region_of(address)
        return UNREGISTERED if not known else PINNED if device is None else DEVICE

    def pointerGetAttributes(self, address):
        from cupy_backends.cuda.api.runtime import PointerAttributes

        known, device = memory.region_of(address)
        return PointerAttributes(device or 0 if known else -2, address, 0, self.pointerGetMemoryType(address))

    def memcpyAsync(self, target, source, size, kind, stream):
        _copy(target, source, size, named(stream))

    def memsetAsync(self, address, value, size, stream):
        named(stream).queue(Work(lambda: ctypes.memset(address, value, size), memory.touched([address])))

    def streamCreateWithPriority(self, flags, priority):
        streams.use_context()
        handle = next(handles)
        streams.by_handle[handle] = streams.Stream(thread.device, not flags, handle)
        return handle

    def streamDestroy(self, handle):
        streams.by_handle["destroyed", handle] = streams.by_handle.pop(handle)  # its work still runs

    def streamSynchronize(self, stream):
        unsafe("a wait for a stream")
        named(stream).synchronize()

    def streamQuery(self, stream):
        unsafe("a query of a stream")
        named(stream).catch_up()
        return 0 if streams.is_reached(named(stream).after) else NOT_READY

    def streamWaitEvent(self, stream, event, flags=0):
        _objects[event].precede(named(stream))

    def streamBeginCapture(self, stream, mode=streams.RELAXED):
        named(stream).begin_capture(mode)

    def streamEndCapture(self, stream):
        capture = named(stream).end_capture()
        graph = SimpleNamespace(work=capture.work, tokens=capture.tokens)
        capture.work = capture.tokens = None
        return _new(graph)

    def streamIsCapturing(self, stream):
        return named(stream).capture is not None

    def eventCreateWithFlags(self, flags):
        return _new(streams.Event())

    def eventRecord(self, event, stream):
        _objects[event].record(named(stream))

    def eventQuery(self, event):
        return 0 if _objects[event].is_done() else NOT_READY

    def eventSynchronize(self, event):
        _objects[event].is_done(wait=True)

    def graphInstantiate(self, graph):
        return _new(_objects[graph])

    graphLaunch = staticmethod(_launch_graph)
    eventDestroy = graphDestroy = graphExecDestroy = staticmethod(_forget)


class Modules:
    """In place of the functions of `cupy_backends.cuda.api.driver`.

    An image is the path of a library that g++ built, or the source of one of CuPy's own kernels.
    """

    def moduleLoadData(self, image):
        unsafe("loading a module")
        return _new(image.decode())

    def moduleGetFunction(self, module, name):
        image = _objects[module]
        return _new((kernels.Imitated if "__global__" in image else kernels.Emulated)(image, name))

    moduleUnload = staticmethod(_forget)

    def funcSetAttribute(self, function, attribute, size):
        major, minor, _ = GPUS[thread.device]
        if attribute != 8 or size > SHARED_LIMITS[10 * major + minor] << 10:
            raise KernelFault(f"this GPU cannot give a block {size} bytes of shared memory")
        _objects[function].shared_limit = size

    def launchKernel(self, function, *launch):
        *sizes, shared_bytes, stream, parameters, _ = launch
        parameters = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        work = _objects[function].work(sizes[:3], sizes[3:], shared_bytes, parameters)
        named(stream, to_queue=True).queue(work)


class Driver:
    """In place of libcuda. Handles must come as ctypes objects, since a bare int would be cut to 32 bits."""

    def cuCtxGetCurrent(self, context):
        context._obj.value = thread.has_context

    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread.mode, mode._obj.value = mode._obj.value, thread.mode

    def cuStreamIsCapturing(self, handle, status):
        stream = named(handle.value)
        status._obj.value = 0 if stream.capture is None else 1 + stream.capture.broken
        return CAPTURE_IMPLICIT if stream.crosses_capture() else 0

    def cuStreamGetCaptureInfo_v2(self, handle, status, number, graph, dependencies, count):
        if capture := named(handle.value).capture:
            number._obj.value = graph._obj.value = capture.number
        return self.cuStreamIsCapturing(handle, status)

    def cuUserObjectCreate(self, token, argument, destroy, references, flags):
        assert (references, flags) == (1, 1)
        token._obj.value = _new(_Token(destroy.value, argument.value))

    def cuGraphRetainUserObject(self, graph, token, references, flags):
        assert (references, flags) == (1, 1)
        (capture,) = (c for c in streams.captures if c.number == graph.value)
        capture.tokens.append(_objects.pop(token.value))

    def cuMemcpyHtoDAsync_v2(self, target, data, size, stream):
        assert len(data) == size.value
        assert thread.has_context
        at = target.value
        (allocation,) = memory.touched([at])
        assert at + len(data) <= allocation.stop
        named(stream.value, to_queue=True).queue(
            Work(lambda: ctypes.memmove(at, data, len(data)), (allocation,))
        )

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config = config._obj
        kernel = _objects[function.value]
        work = kernel.work(config.grid, config.block, config.shared_bytes, parameters)
        early_starts.extend((a.id, a.value[0]) for a in config.attributes[: config.attribute_count])
        streams.log.append((kernel.name, config.stream or 0))
        named(config.stream, to_queue=True).queue(work)

    def cuGraphCreate(self, graph, flags):
        graph._obj.value = _new({})

    def cuGraphAddKernelNode_v2(self, node, graph, dependencies, count, kernel):
        assert count.value == 0
        kernel = kernel._obj
        work = _objects[kernel.function].work(
            kernel.grid, kernel.block, kernel.shared_bytes, kernel.parameters
        )
        node._obj.value = next(handles)
        _objects[graph.value][node._obj.value] = (work, [])

    def cuGraphAddDependencies(self, graph, first, second, count):
        assert count.value == 1
        _objects[graph.value][second._obj.value][1].append(first._obj.value)

    def cuGraphAddDependencies_v2(self, graph, first, second, edge, count):
        early_starts.append(bytes(edge._obj))
        self.cuGraphAddDependencies(graph, first, second, count)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        """Nodes run as far from the order in which they were added as their edges allow."""
        unsafe("instantiating a graph")
        nodes = _objects[graph.value]
        ordered = {}
        while len(ordered) < len(nodes):
            ready = (
                n for n in reversed(nodes) if n not in ordered and all(p in ordered for p in nodes[n][1])
            )
            node = next(ready)
            ordered[node] = nodes[node][0]
        executable._obj.value = _new(SimpleNamespace(work=list(ordered.values()), tokens=[]))

    def cuGraphLaunch(self, executable, stream):
        _launch_graph(executable.value, stream.value)

    def cuGraphDestroy(self, graph):
        unsafe("destroying a graph")
        _forget(graph.value)

    cuGraphExecDestroy = cuGraphDestroy
