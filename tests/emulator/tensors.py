"""PyTorch's CUDA side for a build that has none: its own CPU tensors, over the emulated GPU's memory."""

import ctypes
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace

import torch

from octavo.core.cuda import driver
from octavo.core.libraries import LIBRARIES, torch_library
from tests.emulator import memory

_own_streams = []  # PyTorch never destroys them


class Tensor(torch.Tensor):
    """Only Octavo and `Torch.view` may read it: PyTorch's own operations would not wait for its stream."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    device = "cuda:0"

    def get_device(self):
        return 0

    def __dlpack_device__(self):
        return 2, 0


class Torch:
    """Its current stream, allocator and graphs."""

    def __init__(self, cupy, monkeypatch):
        self._cupy = cupy
        self._empty = torch.empty
        self._graph_pool = None
        self.current = cupy.cuda.Stream.null
        self.allocations = []  # the address of each
        library = torch_library()
        monkeypatch.setitem(LIBRARIES, Tensor, library)
        monkeypatch.setattr(library, "current_stream", lambda index: self.current.ptr)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda index: self._describe_current())
        monkeypatch.setattr(torch, "empty", self.empty)

    def _describe_current(self):
        own = any(stream is self.current for stream in _own_streams)
        return SimpleNamespace(stream_id=1 if own else self.current.ptr)

    def new_stream(self):
        """One of PyTorch's own. Any other stream stands for a `torch.cuda.ExternalStream`."""
        _own_streams.append(self._cupy.cuda.Stream(non_blocking=True))
        return _own_streams[-1]

    def empty(self, shape, dtype, device):
        size = prod([shape] if isinstance(shape, int) else shape) * dtype.itemsize
        if str(device) == "cpu" or not size:
            tensor = self._empty(shape, dtype=dtype)
            return tensor if str(device) == "cpu" else tensor.as_subclass(Tensor)
        with driver.relaxed_capture():
            pointer = memory.allocate(size, self.current)
        self.allocations.append(pointer.ptr)
        if self._graph_pool is not None:
            self._graph_pool.append(pointer)
        buffer = (ctypes.c_char * size).from_address(pointer.ptr)
        buffer.pointer = pointer
        return torch.frombuffer(buffer, dtype=dtype).view(shape).as_subclass(Tensor)

    def view(self, tensor):
        """A contiguous tensor as a CuPy array."""
        cuda = self._cupy.cuda
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, 0), 0)
        return self._cupy.ndarray(tuple(tensor.shape), torch_library().numpy_dtypes[tensor.dtype], pointer)

    def put(self, array):
        """A copy of a CuPy array, made on the current stream."""
        tensor = self.empty(array.shape, torch_library().dtypes[array.dtype], "cuda")
        with self.current:
            self.view(tensor)[...] = array
        return tensor

    def get(self, tensor):
        assert type(tensor) is Tensor
        return self.view(tensor).get(self.current)

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def graph(self, function):
        """Capture as `torch.cuda.graph` does: in the global mode, with a pool that the graph holds."""
        pool = self._graph_pool = []
        with self.stream(self.new_stream()):
            self.current.begin_capture(0)
            try:
                result = function()
            finally:
                graph = self.current.end_capture()
                self._graph_pool = None
        return lambda pool=pool: graph.launch(self.current), result
