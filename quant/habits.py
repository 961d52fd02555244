"""What NumPy's users expect of a matrix, for a `QuantizedWeight` and its transpose.

Products run the kernel and rows are cut from the codes, so neither makes a dense copy. `np.asarray` makes
one. Anything else raises, and says what to call.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from octavo.core.dispatch import is_array, to_host
from octavo.core.dtypes import FLOAT32
from octavo.core.records import Array, ArrayLike

DENSE = "call octavo.dequantize(qw) for a dense matrix"


class Operations:
    """These are built on `QuantizedWeight`, so it cannot import them; linear.py sets them."""

    linear: ClassVar[Callable[..., ArrayLike]]
    dequantize: ClassVar[Callable[..., Array]]
    embedding: ClassVar[Callable[..., ArrayLike]]
    take: ClassVar[Callable[..., Any]]


class Matrix:
    """What a weight and its transpose share."""

    shape: Any
    ndim = 2
    dtype = FLOAT32  # of the dense matrix

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # as any object is, even with no rows

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        weight = self.T if isinstance(self, Transposed) else self
        if copy is False:
            raise ValueError(f"a QuantizedWeight is packed, so an array of it must be a copy; {DENSE}")
        dense = Operations.dequantize(weight)
        if not isinstance(dense, np.ndarray):
            raise TypeError('a QuantizedWeight on a GPU does not move unasked; call qw.to("cpu") first')
        return (dense if weight is self else dense.T).astype(FLOAT32 if dtype is None else dtype, copy=False)

    def __matmul__(self, x: ArrayLike) -> ArrayLike:
        return _product(self, x)

    def __rmatmul__(self, x: ArrayLike) -> ArrayLike:
        return _product(x, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> ArrayLike:
        if ufunc.__name__ != "matmul" or method != "__call__":
            _refuse(ufunc.__name__)
        (out,) = options.pop("out", (None,))
        if options:
            _refuse(f"matmul with {', '.join(options)}")
        return _product(inputs[0], inputs[1], out)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, options: Mapping[str, Any]
    ) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size", "transpose") and (len(args), len(options)) == (1, 0):
            return getattr(self, "T" if name == "transpose" else name)
        if name == "matmul" or (name == "dot" and len(args) >= 2 and np.ndim(args[1]) <= 2):
            return _product(*args, **options)
        _refuse(name)

    def _refuse_arithmetic(self, *_: object) -> NoReturn:
        _refuse("arithmetic on its elements")

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = __abs__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = _refuse_arithmetic


class Rows(Matrix):
    """A weight itself, whose rows can be chosen."""

    def __getitem__(self, index: Any) -> Any:
        """A slice, a list or a mask of rows as a new weight, with the same codes. One row as float32."""
        if isinstance(index, tuple):
            if len(index) != 2 or not (
                index[1] is Ellipsis or (type(index[1]) is slice and index[1] == slice(None))
            ):
                raise TypeError(f"a QuantizedWeight takes an index of rows only; {DENSE}")
            index = index[0]
        if isinstance(index, slice):
            return Operations.take(self, range(len(self))[index])
        rows = np.arange(len(self))[
            to_host("a QuantizedWeight", "the index", index) if is_array(index) else index
        ]
        if rows.ndim > 1:
            raise TypeError(
                "a QuantizedWeight takes a list of rows; call octavo.embedding(ids, qw) for more axes"
            )
        return Operations.take(self, rows) if rows.ndim else Operations.embedding(int(rows), self)


class Transposed(Matrix):
    """`qw.T`, for `x @ qw.T`."""

    def __init__(self, weight: Rows) -> None:
        self.T = weight
        self.shape = weight.shape[::-1]

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("an index of its transpose")


def _product(a: Any, b: Any, out: ArrayLike | None = None) -> ArrayLike:
    """`a @ b`, where the sum must run along the weight's rows, as they are packed."""
    linear = Operations.linear
    if isinstance(b, Transposed) and not isinstance(a, Matrix):
        return linear(a, b.T, out=out)
    if isinstance(a, Rows) and is_array(b):
        if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[1]:
            raise ValueError(
                f"qw @ x: x must be ({a.shape[1]},) or (..., {a.shape[1]}, m); got {tuple(b.shape)}"
            )
        if b.ndim == 1:
            return linear(b, a, out=out)
        result = linear(b.swapaxes(-1, -2), a, out=None if out is None else out.swapaxes(-1, -2))
        return result.swapaxes(-1, -2) if out is None else out
    raise TypeError(
        f"a QuantizedWeight multiplies an array as x @ qw.T or qw @ x; for other products, {DENSE}"
    )


def _refuse(name: str) -> NoReturn:
    raise TypeError(f"a QuantizedWeight does not take {name}; {DENSE}")
