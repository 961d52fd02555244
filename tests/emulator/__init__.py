"""An emulated GPU, for the tests only: it runs the product's .cu files through the product's launchers.

`install` swaps two things: CuPy, for the small imitation here, and NVRTC, for g++ with another ptx.cuh.
"""

import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np

from octavo.core.cuda import compiler, driver, runtime
from octavo.core.cuda.launch import SHARED_LIMITS
from tests.emulator import arrays, build, streams

# cuda:0 has the least shared memory of the chips with tensor cores; cuda:1 has no tensor cores.
GPUS = [(8, 6, 6), (7, 5, 2)]  # major, minor, multiprocessors
_orders = itertools.count()  # forward, backward and shuffled in turn, for blocks, warps and lanes
_machine_lock = threading.Lock()
_functions = {}


class KernelFault(Exception):
    pass


class Function:
    def __init__(self, path, name):
        self._machine, self._library, self._name = build.machine(), ctypes.CDLL(path), name
        self._device, self.shared_limit, self.ptr = streams.state.device, 48 << 10, id(self)
        _functions[self.ptr] = self

    def _constant(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        stream = stream or streams.current()
        streams.check_stream(stream, self._device)
        ((blocks,), (threads,)), struct = (grid, block), args[0]
        if (
            len(args) != 1
            or not isinstance(struct, np.ndarray)
            or (struct.size, struct.nbytes) != (1, self._constant("argument_bytes"))
        ):
            raise KernelFault(f"{self._name}: the arguments do not match the kernel's signature")
        legal = 0 < blocks < 2**31 and threads == self._constant("threads") and threads in range(32, 1025, 32)
        if not legal or shared_mem > self.shared_limit:
            raise KernelFault(
                f"{self._name}: illegal launch of {blocks} x {threads} with {shared_mem} shared bytes"
            )
        packed = struct.tobytes()
        streams.log.append((self._name, stream.ptr))
        stream.queue(lambda: self._run(packed, blocks, threads, shared_mem))

    def _run(self, packed, blocks, threads, shared_bytes):
        """A kernel may touch only live allocations, on its own GPU, that its arguments point into."""
        words = np.frombuffer(packed, np.int64)
        spans = np.array(
            [(start, stop) for start, (stop, gpu) in arrays.allocations.copy().items() if gpu == self._device]
        ).reshape(-1, 2)
        bounds = np.ascontiguousarray(
            spans[((words >= spans[:, :1]) & (words < spans[:, 1:])).any(axis=1)], np.int64
        )
        with _machine_lock:
            entry = ctypes.cast(self._library.entry, ctypes.c_void_p)
            fault = self._machine.launch(
                entry, packed, blocks, threads, shared_bytes, bounds.ctypes.data, len(bounds), next(_orders)
            )
        if fault:
            raise KernelFault(f"{self._name}: {fault.decode()}")


def _launch(config, function, parameters, extra):
    config, function = config._obj, _functions[function.value]
    packed = ctypes.string_at(parameters[0], function._constant("argument_bytes"))
    struct, stream = np.frombuffer(packed, f"V{len(packed)}"), streams.by_handle.get(config.stream)
    function(config.grid[:1], config.block[:1], (struct,), config.shared_bytes, stream)


class Module:
    def load(self, cubin):
        self._path = cubin.decode()

    def get_function(self, name):
        return Function(self._path, name)


def _set_shared_limit(handle, attribute, size):
    major, minor, _ = GPUS[streams.state.device]
    if attribute != 8 or size > SHARED_LIMITS[10 * major + minor] << 10:
        raise KernelFault(f"this GPU cannot give a block {size} bytes of shared memory")
    _functions[handle].shared_limit = size


def _properties(index):
    return {
        "name": b"emulator",
        **dict(zip(("major", "minor", "multiProcessorCount"), GPUS[index], strict=True)),
    }


cupy = SimpleNamespace(
    ndarray=arrays.ndarray,
    empty=lambda shape, dtype: arrays.allocate(shape, dtype, 0xFF),
    zeros=lambda shape, dtype: arrays.allocate(shape, dtype, 0),
    asarray=arrays.copy_of,
    from_dlpack=lambda tensor: tensor.array,
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    get_default_pinned_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    cuda=SimpleNamespace(
        Device=streams.Device,
        Stream=streams.Stream,
        Module=Module,
        get_current_stream=streams.current,
        alloc_pinned_memory=streams.alloc_pinned_memory,
        driver=SimpleNamespace(
            funcSetAttribute=_set_shared_limit, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8
        ),
        runtime=SimpleNamespace(
            getDeviceCount=lambda: len(GPUS),
            getDevice=lambda: streams.state.device,
            setDevice=lambda index: None,
            getDeviceProperties=_properties,
        ),
    ),
)

nvrtc_build = compiler.build  # the real one


def install():
    runtime.import_cupy = lambda: cupy
    driver.library = lambda: SimpleNamespace(cuLaunchKernelEx=_launch)
    runtime.import_nccl = lambda: None
    compiler.build = lambda kernel, arch: compiler.Binary(build.build(kernel, arch).encode(), 0, 0, 0)
