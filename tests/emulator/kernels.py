"""Running kernels: Octavo's in the emulator, and CuPy's own, which are known by name, in NumPy."""

import ctypes
import itertools
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.emulator import build, memory, streams
from tests.emulator.streams import KernelFault, Work

C_TYPES = {
    "bool": np.bool_,
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short": np.int16,
    "unsigned short": np.uint16,
    "int": np.int32,
    "unsigned int": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}

_orders = itertools.count()  # forward, backward and shuffled in turn, for blocks, warps and lanes


class Emulated:
    """One of Octavo's kernels, built by g++."""

    def __init__(self, path, name):
        self._machine = build.machine()
        self._library = ctypes.CDLL(path)
        self.name = name
        self.device = streams.thread.device
        self.shared_limit = 48 << 10

    def _constant(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def work(self, grid, block, shared_bytes, parameters):
        """It may touch only live allocations, on its own GPU, that its arguments point into.

        One argument may be a table of addresses, which must be complete, as the weights that it lists are.
        """
        blocks, threads = grid[0], block[0]
        if self.device != streams.thread.device or not streams.thread.has_context:
            raise streams.fault(f"{self.name} was launched while its GPU was not current")
        legal = 0 < blocks < 2**31 and threads == self._constant("threads") and threads in range(32, 1025, 32)
        if not legal or shared_bytes > self.shared_limit or (*grid[1:], *block[1:]) != (1, 1, 1, 1):
            raise KernelFault(
                f"{self.name}: illegal launch of {blocks} x {threads} with {shared_bytes} shared bytes"
            )
        packed = ctypes.string_at(parameters[0], self._constant("argument_bytes"))
        words = memoryview(packed).cast("q").tolist()
        if (slot := self._constant("table_slot")) >= 0:
            for table in memory.touched([words[slot]]):
                words += memoryview(ctypes.string_at(words[slot], table.stop - words[slot])).cast("q")
        allocations = memory.touched(words)

        def run():
            bounds = np.array([(a.start, a.stop) for a in allocations], np.int64)
            entry = ctypes.cast(self._library.entry, ctypes.c_void_p)
            launch = (
                entry,
                packed,
                blocks,
                threads,
                shared_bytes,
                bounds.ctypes.data,
                len(bounds),
                next(_orders),
            )
            if fault := self._machine.launch(*launch):
                raise KernelFault(f"{self.name}: {fault.decode()}")

        return Work(run, allocations)


class Imitated:
    """An elementwise kernel or a reduction of CuPy's, whose source says what its parameters are."""

    def __init__(self, source, name):
        self.name = name
        self._reduces = "_out_ind" in source
        self._aliases = {alias: kind for kind, alias in re.findall(r"typedef (.*?) (\w+);", source)}
        signature = re.search(rf"__global__ void {name}\((.*?)\)\s*{{", source, re.DOTALL)[1]
        self._parameters = [text.strip() for text in re.findall(r"(?:[^,<]|<[^>]*>)+", signature)]
        operation = name.removeprefix("cupy_").partition("__")[0]
        self._function = np.copy if operation in ("copy", "fill") else getattr(np, operation, None)
        if self._function is None:
            raise NotImplementedError(f"the mock driver does not know CuPy's kernel {name}")

    def _dtype(self, name):
        return np.dtype(C_TYPES[self._aliases.get(name, name)])

    def work(self, grid, block, shared_bytes, parameters):
        inputs = []
        outputs = []
        for index, text in enumerate(self._parameters):
            if array := re.search(r"CArray<(.*?), (\d+)", text):
                view = _view(parameters[index], self._dtype(array[1]), int(array[2]))
                (inputs if text.startswith("const") else outputs).append(view)
            elif "CIndexer" not in text and "_block_stride" not in text:
                dtype = self._dtype(text.removeprefix("const ").rpartition(" ")[0])
                inputs.append(np.frombuffer(ctypes.string_at(parameters[index], dtype.itemsize), dtype)[0])
        (out,) = outputs

        def run():
            with np.errstate(all="ignore"):
                if self._reduces:  # over the leading axes
                    out[...] = self._function(inputs[0].reshape(-1, out.size), axis=0).reshape(out.shape)
                else:
                    kinds = (f"in{i}_type" for i in itertools.count())
                    cast = [
                        x.astype(self._dtype(k)) if k in self._aliases else x
                        for x, k in zip(inputs, kinds, strict=False)
                    ]
                    out[...] = np.asarray(self._function(*cast)).astype(out.dtype)

        return Work(run, memory.touched(a.ctypes.data for a in (*inputs, out) if isinstance(a, np.ndarray)))


def _view(address, dtype, ndim):
    """What a CArray describes: it holds a pointer, a size, the shape and the strides."""
    data, _, *words = memoryview(ctypes.string_at(address, 16 + 16 * ndim)).cast("q")
    interface = {
        "data": (data, False),
        "shape": tuple(words[:ndim]),
        "strides": tuple(words[ndim:]),
        "typestr": f"|V{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
