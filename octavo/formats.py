"""Single quantized weights from GGUF, GPTQ, AWQ, compressed-tensors, MLX, ONNX Runtime and PyTorch, and back.

Nothing is quantized again: a conversion keeps every code and scale, or raises. Results keep their device.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial

import numpy as np

from octavo.checkpoints.gguf.blocks import QUANTIZED_TYPES, RUN_ELEMENTS
from octavo.checkpoints.packed.makers import Awq, CompressedTensors, Gptq, MatMulNBits, Mlx
from octavo.checkpoints.packed.packing import Packing
from octavo.checkpoints.sources import row_runs
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers, tensor_call
from octavo.core.dtypes import FLOAT64
from octavo.core.records import Array, ArrayLike, Tensor
from octavo.quant.parts import assemble_runs
from octavo.quant.stored import home_of
from octavo.quant.weight import QuantizedWeight, exportable

__all__ = [
    "from_awq",
    "from_compressed_tensors",
    "from_gguf",
    "from_gptq",
    "from_matmul_nbits",
    "from_mlx",
    "from_torch_int8",
    "to_gguf",
    "to_matmul_nbits",
    "to_torch_int8",
]

_GGUF_BLOCK = 32  # codes, after a float16 scale
_LONGEST_GROUP = 128


def from_gguf(data: ArrayLike, tensor_type: str | Enum) -> QuantizedWeight:
    """A weight from a GGUF tensor: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS or MXFP4.

    `data` is (n, bytes in a row) uint8, and is copied. The type is given by name or as gguf's enum.
    """
    op = "from_gguf"
    name = checks.one_of(op, "tensor_type", getattr(tensor_type, "name", tensor_type), QUANTIZED_TYPES)
    kind = QUANTIZED_TYPES[name]
    with Call(op) as call:
        data = _typed(call, "data", data, np.uint8)
        data = call.device.download(data)
        if data.ndim != 2 or data.shape[1] % kind.block_bytes:
            raise ValueError(
                f"{op}: {name} data must have shape (n, blocks * {kind.block_bytes}); got {data.shape}"
            )
        runs = row_runs(range(len(data)), data.shape[1] // kind.block_bytes * kind.block, RUN_ELEMENTS)
        return assemble_runs(op, call.device, len(data), (kind.parts(data[r.start : r.stop]) for r in runs))


def to_gguf(qw: QuantizedWeight) -> Array:
    """The (n, bytes in a row) uint8 data of a Q8_0 tensor, or for int4 of a Q4_0 tensor.

    k must be a multiple of 32, and float16 must hold every scale: quantize with `scale_dtype="float16"`.
    """
    op = "to_gguf"
    n, k = exportable(op, qw).shape
    home = home_of(qw)
    if (qw.group_size or _GGUF_BLOCK) % _GGUF_BLOCK:
        raise ValueError(f"{op}: a scale must serve {_GGUF_BLOCK} columns; got groups of {qw.group_size}")
    if k % _GGUF_BLOCK:
        raise ValueError(f"{op}: k must be a multiple of {_GGUF_BLOCK}; got {k}")
    count = k // _GGUF_BLOCK
    size = 2 + _GGUF_BLOCK * _exported_bits(qw) // 8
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
        blocks[:, :, 2:] = codes if qw.bits > 4 else _biased_nibbles(codes[:, :, :16], codes[:, :, 16:])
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
    """An (N, K) weight, copied from the inputs and attributes of a MatMulNBits node of 2, 4 or 8 bits.

    With `blocks` for ceil(K / block_size), B is (N, blocks, block_size * bits / 8) uint8, and `scales` is
    (N, blocks) or flat, in float32, float16 or bfloat16. `zero_points` are packed uint8, or such floats.
    """
    op = "from_matmul_nbits"
    shape = (checks.integer(op, "N", N), checks.integer(op, "K", K))
    maker = partial(MatMulNBits, shape=shape, bits=bits, block_size=block_size)
    return _unpacked(op, maker, {"B": B, "scales": scales}, zero_points=zero_points)


def from_gptq(
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None = None,
    *,
    bits: int = 4,
    group_size: int | None = 128,
    checkpoint_format: str = "gptq",
) -> QuantizedWeight:
    """An (n, k) weight, copied from the tensors of a GPTQ layer of 2, 3, 4 or 8 bits.

    `qweight` is (k * bits / 32, n) int32, `qzeros` (groups, n * bits / 32) int32, `scales` (groups, n) and
    `g_idx` (k,). The keywords are its config's: "gptq" stores each zero less 1, and "gptq_v2" as it is.
    """
    op = "from_gptq"
    maker = partial(Gptq, bits=bits, group_size=group_size, checkpoint_format=checkpoint_format)
    return _unpacked(op, maker, {"qweight": qweight, "qzeros": qzeros, "scales": scales}, g_idx=g_idx)


def from_awq(
    qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, *, group_size: int | None = 128
) -> QuantizedWeight:
    """An (n, k) weight, copied from the tensors of a 4-bit AWQ layer in the "gemm" layout.

    `qweight` is (k, n / 8) int32, `qzeros` (groups, n / 8) int32, and `scales` (groups, n).
    """
    op = "from_awq"
    maker = partial(Awq, group_size=group_size)
    return _unpacked(op, maker, {"qweight": qweight, "qzeros": qzeros, "scales": scales})


def from_compressed_tensors(
    weight_packed: ArrayLike,
    weight_scale: ArrayLike,
    weight_shape: ArrayLike | tuple[int, int],
    weight_zero_point: ArrayLike | None = None,
    weight_g_idx: ArrayLike | None = None,
    *,
    bits: int = 4,
    group_size: int | None = 128,
) -> QuantizedWeight:
    """A weight of `weight_shape`, copied from the tensors of a "pack-quantized" layer of 1 to 8 bits.

    `weight_packed` is (n, ceil(k * bits / 32)) int32, and `weight_scale` (n, groups). `group_size` is None
    for the "channel" strategy.
    """
    op = "from_compressed_tensors"
    sizes = host_integers(op, "weight_shape", weight_shape)
    if sizes.shape != (2,):
        raise ValueError(f"{op}: weight_shape must have shape (2,); got {sizes.shape}")
    maker = partial(CompressedTensors, shape=(int(sizes[0]), int(sizes[1])), bits=bits, group_size=group_size)
    needed = {"weight_packed": weight_packed, "weight_scale": weight_scale}
    return _unpacked(op, maker, needed, weight_zero_point=weight_zero_point, weight_g_idx=weight_g_idx)


def from_mlx(
    weight: ArrayLike,
    scales: ArrayLike,
    biases: ArrayLike | None = None,
    *,
    bits: int = 4,
    group_size: int = 64,
    mode: str = "affine",
) -> QuantizedWeight:
    """An (n, k) weight, copied from what `mlx.core.quantize` returns, in the mode "affine" or "mxfp4".

    `weight` is (n, k * bits / 32) uint32, and `scales` and `biases` are (n, groups).
    """
    op = "from_mlx"
    maker = partial(Mlx, bits=bits, group_size=group_size, mode=mode)
    return _unpacked(op, maker, {"weight": weight, "scales": scales}, biases=biases)


def to_matmul_nbits(qw: QuantizedWeight) -> tuple[Array, Array, dict[str, int]]:
    """`B`, `scales` and the attributes of a MatMulNBits node, as new arrays on the weight's device.

    B is (n, blocks, bytes in a block) uint8, and `scales` is (n, blocks), in the dtype of `qw.scales()`. The
    node wants them in its input's dtype.
    """
    n, k = exportable("to_matmul_nbits", qw).shape
    home = home_of(qw)
    block = qw.group_size or _LONGEST_GROUP
    count = ceil_div(k, block)
    with home.current():
        codes = home.zeros((n, count * block), np.uint8)
        codes[:, :k] = qw.codes().view(np.uint8)
        data = codes ^ 0x80 if qw.bits > 4 else _biased_nibbles(codes[:, ::2], codes[:, 1::2])
        attributes = {"K": k, "N": n, "bits": _exported_bits(qw), "block_size": block}
        return data.reshape(n, count, block * _exported_bits(qw) // 8), _block_scales(qw, block), attributes


def from_torch_int8(
    weight: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None = None
) -> QuantizedWeight:
    """A weight copied from the (n, k) int8 codes and (n,) scales of `torch._weight_int8pack_mm`."""
    op = "from_torch_int8"
    if zero_points is not None:
        raise ValueError(f"{op}: the format has no zero points; got a {type(zero_points).__name__}")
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
    home = home_of(exportable(op, qw))
    with home.current():
        seen = home.download(qw.scales())
    if not seen.shape[1] or (seen != seen[:, :1]).any():
        raise ValueError(f"{op}: the format has one scale for each row; got groups of {qw.group_size}")
    with tensor_call(op, home) as call:
        return call.result(qw.codes()), call.result(qw.scales()[:, 0].copy())


def _exported_bits(qw: QuantizedWeight) -> int:
    """Codes of 5 and 6 bits are widened."""
    return 4 if qw.bits == 4 else 8


def _unpacked(
    op: str, maker: Callable[..., Packing], needed: dict[str, ArrayLike], **optional: ArrayLike | None
) -> QuantizedWeight:
    """The weight that `maker` reads from host copies of these arrays, on their own device."""
    given = needed | {name: value for name, value in optional.items() if value is not None}
    with Call(op) as call:
        arrays = {name: call.array(name, value) for name, value in given.items()}
        on_host = {name: call.device.download(array) for name, array in arrays.items()}
        packing = maker(op, **dict.fromkeys(optional) | on_host)
        n = packing.shape[0]
        return assemble_runs(op, call.device, n, packing.parts(range(n)))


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
