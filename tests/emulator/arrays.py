"""Device memory. It is NumPy's underneath, but host code can reach it only as it could reach a GPU's."""

import operator
import weakref
from types import SimpleNamespace

import numpy as np

from tests.emulator import streams

ALIGNMENT = 256
allocations = {}  # start -> (stop, device)
counts = SimpleNamespace(allocations=0, downloads=0)


def allocate(shape, dtype, fill):
    """New memory is poisoned: NaN as any float, and -1 as an integer."""
    dtype, device = np.dtype(dtype), streams.state.device
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    raw = np.full(size + ALIGNMENT, fill, np.uint8) if fill else np.zeros(size + ALIGNMENT, np.uint8)
    host = np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
    if size:
        counts.allocations += 1
        allocations[host.ctypes.data] = host.ctypes.data + size, device
        weakref.finalize(raw, allocations.pop, host.ctypes.data, None)
    return ndarray(host, device)


def copy_of(host):
    array = allocate(np.shape(host), host.dtype, 0)
    array._host[...] = host
    return array


class ndarray:
    def __init__(self, host, device):
        self._host, self._device = host, device
        self.shape, self.strides, self.dtype, self.ndim = host.shape, host.strides, host.dtype, host.ndim
        self.size, self.nbytes, self.base = host.size, host.nbytes, None
        self.flags = SimpleNamespace(
            c_contiguous=host.flags.c_contiguous
        )  # like CuPy's, it has no `writeable`

    @property
    def data(self):
        return SimpleNamespace(
            ptr=self._host.ctypes.data if self.size else 0, copy_from_host_async=self._copy_in
        )

    def _copy_in(self, address, size, stream):
        assert self.flags.c_contiguous
        assert size == self.nbytes
        streams.check_stream(stream, self._device)
        self._host.reshape(-1).view(np.uint8)[...] = streams.pinned[address][:size]

    def _used(self):
        """The memory, for an operation that would launch a kernel."""
        assert self._device == streams.state.device, "an array was used while another GPU was current"
        return self._host

    def _derived(self, host):
        if self.size and not np.may_share_memory(host, self._host):
            self._used()
            return copy_of(host)
        view = ndarray(host, self._device)
        view.base = self if self.base is None else self.base
        return view

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was implicitly converted to NumPy")

    def __dlpack_device__(self):
        return 2, self._device

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._derived(self._host[index if any(i is ... for i in index) else (*index, ...)])

    def __setitem__(self, index, value):
        assert not isinstance(value, np.ndarray) or value.ndim == 0, (
            "a NumPy array was assigned to a device array"
        )
        with np.errstate(all="ignore"):
            self._used()[index] = value._used() if isinstance(value, ndarray) else value

    def get(self):
        assert not streams.current().recording, "a copy to the host during a capture"
        counts.downloads += 1
        return self._host.copy()

    def reshape(self, *shape):
        return self._derived(self._host.reshape(*shape))

    def transpose(self, *axes):
        return self._derived(self._host.transpose(*axes))

    T = property(transpose)

    def view(self, dtype):
        return self._derived(self._host.view(dtype))

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.flags.c_contiguous):
            return self
        with np.errstate(all="ignore"):
            return copy_of(self._used().astype(dtype))

    def copy(self):
        return copy_of(self._used())

    def min(self):
        return copy_of(self._used().min())

    def max(self):
        return copy_of(self._used().max())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def __matmul__(self, other):
        return NotImplemented

    __array_ufunc__ = None
    __hash__ = None


def _elementwise(function, reflected):
    def method(*operands):
        assert not any(isinstance(x, np.ndarray) for x in operands), "a NumPy array met a device array"
        values = [x._used() if isinstance(x, ndarray) else x for x in operands]
        with np.errstate(all="ignore"):
            return copy_of(function(*(values[::-1] if reflected else values)))

    return method


for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"):
    for _prefix in ("", "r"):
        setattr(
            ndarray, f"__{_prefix}{_name}__", _elementwise(getattr(operator, f"__{_name}__"), bool(_prefix))
        )
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _elementwise(getattr(operator, _name), False))
