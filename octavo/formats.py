"""Quantized weights to and from GGUF, ONNX Runtime's MatMulNBits and PyTorch's int8 product.

Nothing is quantized again: a conversion keeps every code and scale, or raises. Data stays on its device.
"""

from enum import Enum

import numpy as np

from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device
from octavo.core.dispatch import Call, tensor_call
from octavo.core.dtypes import FLOAT64
from octavo.core.records import Array, ArrayLike, Tensor
from octavo.quant.stored import home_of
from octavo.quant.weight import CODE_OF_BITS, QuantizedWeight

__all__ = [
    "from_gguf",
    "from_matmul_nbits",
    "from_torch_int8",
    "to_gguf",
    "to_matmul_nbits",
    "to_torch_int8",
]

_GGUF_BITS = {"Q8_0": 8, "Q4_0": 4}
_GGUF_WITH_ZERO_POINTS = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
_GGUF_BLOCK = 32  # codes, after a float16 scale
_LONGEST_GROUP = 128


def from_gguf(data: ArrayLike, tensor_type: str | Enum) -> QuantizedWeight:
    """A weight in groups of 32, with float16 scales, from a GGUF tensor of type "Q8_0" or "Q4_0".

    `data` is (n, bytes in a row) uint8, and is copied. The type is given by name or as gguf's enum.
    """
    op = "from_gguf"
    name = getattr(tensor_type, "name", tensor_type)
    if isinstance(name, str) and name in _GGUF_WITH_ZERO_POINTS:
        raise ValueError(f"{op}: zero points are not supported, and {name} has one in each block")
    bits = _GGUF_BITS[checks.one_of(op, "tensor_type", name, _GGUF_BITS)]
    size = 2 + _GGUF_BLOCK * bits // 8
    with Call(op) as call:
        data = _typed(call, "data", data, np.uint8)
        if data.ndim != 2 or data.shape[1] % size:
            raise ValueError(f"{op}: {name} data must have shape (n, blocks * {size}); got {data.shape}")
        n = len(data)
        count = data.shape[1] // size
        blocks = data.reshape(n, count, size)
        scales = blocks[:, :, :2].copy().reshape(n * count * 2).view(np.float16).reshape(n, count)
        codes = call.device.empty((n, count, _GGUF_BLOCK), np.uint8)
        if bits == 8:
            codes[...] = blocks[:, :, 2:]
        else:
            codes[:, :, :16] = (blocks[:, :, 2:] & 15) - 8
            codes[:, :, 16:] = (blocks[:, :, 2:] >> 4) - 8
        return _weight(call, codes.view(np.int8).reshape(n, count * _GGUF_BLOCK), scales, bits, _GGUF_BLOCK)


def to_gguf(qw: QuantizedWeight) -> Array:
    """The (n, bytes in a row) uint8 data of a Q8_0 tensor, or for int4 of a Q4_0 tensor.

    k must be a multiple of 32, and float16 must hold every scale: quantize with `scale_dtype="float16"`.
    """
    op = "to_gguf"
    n, k = checks.instance(op, "qw", qw, QuantizedWeight).shape
    home = home_of(qw)
    if k % _GGUF_BLOCK:
        raise ValueError(f"{op}: k must be a multiple of {_GGUF_BLOCK}; got {k}")
    count = k // _GGUF_BLOCK
    size = 2 + _GGUF_BLOCK * qw.bits // 8
    with home.current():
        scales = home.download(_block_scales(qw, _GGUF_BLOCK)).astype(np.float32)
        with np.errstate(over="ignore"):
            halves = scales.astype(np.float16)
        for row, block in np.argwhere(halves != scales)[:1]:
            raise ValueError(
                f"{op}: scales must be exact in float16, as with quantize(..., scale_dtype='float16'); "
                f"row {row} has {scales[row, block]}"
            )
        codes = qw.codes().view(np.uint8).reshape(n, count, _GGUF_BLOCK)
        blocks = home.empty((n, count, size), np.uint8)
        blocks[:, :, :2] = home.upload(halves.reshape(n * count).view(np.uint8).reshape(n, count, 2))
        blocks[:, :, 2:] = codes if qw.bits == 8 else _biased_nibbles(codes[:, :, :16], codes[:, :, 16:])
        return blocks.reshape(n, count * size)


def from_matmul_nbits(
    B: ArrayLike,
    scales: ArrayLike,
    zero_points: ArrayLike | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
) -> QuantizedWeight:
    """An (N, K) weight, copied from the inputs and attributes of a symmetric MatMulNBits node.

    With `blocks` for ceil(K / block_size), B is (N, blocks, block_size * bits / 8) uint8, and `scales` is
    (N, blocks) or flat, in float32, float16 or bfloat16. `zero_points` must be None.
    """
    op = "from_matmul_nbits"
    _refuse_zero_points(op, zero_points)
    k = checks.integer(op, "K", K)
    n = checks.integer(op, "N", N)
    bits = checks.one_of(op, "bits", bits, CODE_OF_BITS)
    block = checks.integer(op, "block_size", block_size, 32)
    if block & (block - 1):
        raise ValueError(f"{op}: block_size must be a power of two; got {block}")
    count = ceil_div(k, block)
    size = block * bits // 8
    with Call(op) as call:
        data = _typed(call, "B", B, np.uint8)
        scales = _scales(call, scales, [(n, count), (n * count,)])
        if data.shape != (n, count, size):
            raise ValueError(f"{op}: B must have shape {(n, count, size)}; got {data.shape}")
        data = data.reshape(n, count * size)
        codes = call.device.empty((n, count * block), np.uint8)
        if bits == 8:
            codes[...] = data ^ 0x80
        else:
            codes[:, ::2] = (data & 15) - 8
            codes[:, 1::2] = (data >> 4) - 8
        group = min(block, _LONGEST_GROUP)
        scales = _repeated(call.device, scales.reshape(n, count), block // group, ceil_div(k, group))
        return _weight(call, codes.view(np.int8)[:, :k], scales, bits, group)


def to_matmul_nbits(qw: QuantizedWeight) -> tuple[Array, Array, dict[str, int]]:
    """`B`, `scales` and the attributes of a MatMulNBits node, as new arrays on the weight's device.

    B is (n, blocks, bytes in a block) uint8, and `scales` is (n, blocks), in the dtype of `qw.scales()`. The
    node wants them in its input's dtype.
    """
    n, k = checks.instance("to_matmul_nbits", "qw", qw, QuantizedWeight).shape
    home = home_of(qw)
    block = qw.group_size or _LONGEST_GROUP
    count = ceil_div(k, block)
    with home.current():
        codes = home.zeros((n, count * block), np.uint8)
        codes[:, :k] = qw.codes().view(np.uint8)
        data = codes ^ 0x80 if qw.bits == 8 else _biased_nibbles(codes[:, ::2], codes[:, 1::2])
        attributes = {"K": k, "N": n, "bits": qw.bits, "block_size": block}
        return data.reshape(n, count, block * qw.bits // 8), _block_scales(qw, block), attributes


def from_torch_int8(
    weight: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None = None
) -> QuantizedWeight:
    """A weight copied from the (n, k) int8 codes and (n,) scales of `torch._weight_int8pack_mm`."""
    op = "from_torch_int8"
    _refuse_zero_points(op, zero_points)
    if getattr(weight, "is_quantized", False):
        raise TypeError(f"{op}: weight must be plain int8, such as its int_repr(); got {weight.dtype}")
    with Call(op) as call:
        codes = _typed(call, "weight", weight, np.int8)
        if codes.ndim != 2:
            raise ValueError(f"{op}: weight must have shape (n, k); got {codes.shape}")
        n = len(codes)
        return _weight(call, codes, _scales(call, scales, [(n,), (n, 1)]), 8, None)


def to_torch_int8(qw: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The (n, k) int8 weight and its (n,) scales, as PyTorch tensors. A row must have one scale."""
    op = "to_torch_int8"
    home = home_of(checks.instance(op, "qw", qw, QuantizedWeight))
    with home.current():
        seen = home.download(qw.scales())
    if not seen.shape[1] or (seen != seen[:, :1]).any():
        raise ValueError(f"{op}: the format has one scale for each row; got groups of {qw.group_size}")
    with tensor_call(op, home) as call:
        return call.result(qw.codes()), call.result(qw.scales()[:, 0].copy())


def _refuse_zero_points(op: str, zero_points: object) -> None:
    if zero_points is not None:
        raise ValueError(
            f"{op}: zero points are not supported; got zero_points of type {type(zero_points).__name__}"
        )


def _typed(call: Call, name: str, value: ArrayLike, dtype: type) -> Array:
    array = call.array(name, value)
    if array.dtype != dtype:
        raise TypeError(f"{call.op}: {name} must be {dtype.__name__}; got {array.dtype}")
    return array


def _scales(call: Call, value: ArrayLike, shapes: list[tuple[int, ...]]) -> Array:
    scales = call.floats("scales", value)
    if scales.dtype == FLOAT64:
        raise TypeError(
            f"{call.op}: scales must be float32, float16 or bfloat16 to be kept exactly; got float64"
        )
    if scales.shape not in shapes:
        raise ValueError(f"{call.op}: scales must have shape {shapes[0]}; got {scales.shape}")
    return scales


def _weight(call: Call, codes: Array, scales: Array, bits: int, group_size: int | None) -> QuantizedWeight:
    if not np.isfinite(call.device.download(scales).astype(np.float32)).all():
        raise ValueError(f"{call.op}: scales must be finite; got NaN or infinity")
    return QuantizedWeight.from_codes(codes, scales, bits=bits, group_size=group_size)


def _biased_nibbles(low: Array, high: Array) -> Array:
    """Two int4 codes, viewed as uint8, in one byte as q + 8."""
    return ((low & 15) | (high << 4)) ^ 0x88


def _block_scales(qw: QuantizedWeight, block: int) -> Array:
    """A scale for every `block` columns, which divides the group size."""
    count = ceil_div(qw.shape[1], block)
    times = count if qw.group_size is None else qw.group_size // block
    return _repeated(home_of(qw), qw.scales(), times, count)


def _repeated(home: Device, scales: Array, times: int, count: int) -> Array:
    """The first `count` columns, once each has been repeated `times`."""
    n, groups = scales.shape
    out = home.empty((n, groups, times), scales.dtype)
    out[...] = scales.reshape(n, groups, 1)
    return out.reshape(n, groups * times)[:, :count].copy()
