"""The tensors of a safetensors file, as arrays that are read when they are sliced."""

import numpy as np

from octavo.core.dtypes import DType
from octavo.quant.files import DTYPES, TensorFile


class Slab:
    """The tensor `name` of a file; or with `index`, that matrix of a stack."""

    def __init__(self, file: TensorFile, name: str, index: int | None = None) -> None:
        self.file = file
        self.name = name
        self.entry = file.entries[name]
        self._outer = [] if index is None else [range(index, index + 1)]
        self.shape = self.entry.shape[len(self._outer) :]

    @property
    def dtype(self) -> DType:
        return DTYPES.get(self.entry.dtype, np.dtype(np.void))

    def read(self, *spans: range) -> np.ndarray:
        """A range of each axis."""
        return self.file.array(self.name, *self._outer, *spans).reshape([len(span) for span in spans])

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        slices = index if isinstance(index, tuple) else (index, *[slice(None)] * (len(self.shape) - 1))
        return self.read(*(range(size)[part] for size, part in zip(self.shape, slices, strict=True)))
