"""Into and out of the quantized form: `quantize`, `permute`, `dequantize` and `embedding`."""

import numpy as np
from numpy.typing import DTypeLike

from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import CODES, DType, dtype_named
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import Array, ArrayLike, matrix
from octavo.quant import layouts
from octavo.quant.args import NEAREST, SEARCH, TRIALS, QuantizeArgs
from octavo.quant.kernels import kernels_for
from octavo.quant.stored import Contents, count_groups, decode_steps, home_of, permuted
from octavo.quant.weight import CODE_OF_BITS, GROUP_SIZES, QuantizedWeight

FLOAT_NAMES = ("float32", "float16", "bfloat16")


def quantize(
    w: ArrayLike, bits: int = 8, group_size: int | None = None, *, scale_dtype: DTypeLike = "float32"
) -> QuantizedWeight:
    """Quantize an (n, k) float matrix symmetrically, with a scale per row or per `group_size` columns.

    An int8 scale is the largest magnitude over 127. An int4 scale is searched for the least squared error,
    and may be negative. Scales are rounded to `scale_dtype` before the codes are chosen; ties go away from 0.
    """
    op = "quantize"
    bits = checks.one_of(op, "bits", bits, CODE_OF_BITS)
    group_size = checks.one_of(op, "group_size", group_size, GROUP_SIZES)
    dtype = dtype_named(op, "scale_dtype", scale_dtype, FLOAT_NAMES)
    with Call(op) as call:
        w = call.floats("w", w)
        if w.ndim != 2:
            raise ValueError(f"{op}: w must have shape (n, k); got {w.shape}")
        plain = quantize_plain(op, call.device, w, bits, group_size, dtype, SEARCH if bits == 4 else NEAREST)
        return permuted(plain, call.device.kind)


def quantize_plain(
    op: str, home: Device, w: Array, bits: int, group_size: int | None, scale_dtype: DType, rule: int
) -> QuantizedWeight:
    n, k = w.shape
    groups = count_groups(k, group_size)
    codes = home.empty((layouts.storage_bytes("plain", n, k, bits),), np.uint8)
    scales = home.zeros((n, groups), np.float32)
    trials = home.upload(np.array(TRIALS, np.float32))
    group = group_size or max(k, 1)
    args = QuantizeArgs(
        matrix(w), codes, scales, trials, len(TRIALS), n, k, group, groups, bits, CODES[scale_dtype], rule
    )
    home.run(kernels_for(home).quantize(args))
    finite = np.isfinite(seen := home.download(scales))
    if not finite.all():
        row, group = np.argwhere(~finite)[0]
        if np.isnan(seen[row, group]):
            raise ValueError(f"{op}: weights must be finite in float32; output {row} has NaN or infinity")
        raise ValueError(f"{op}: a scale of output {row} overflows {scale_dtype}; use float32 scales")
    packed = layouts.pack_scales(home, scales)
    return QuantizedWeight(
        Contents(home, "plain", codes, packed, (n, k), CODE_OF_BITS[bits], group_size, scale_dtype)
    )


def permute(qw: QuantizedWeight, layout: str) -> QuantizedWeight:
    """The same weight, on the same device, with its bytes in `layout`. Lossless."""
    checks.instance("permute", "qw", qw, QuantizedWeight)
    checks.one_of("permute", "layout", layout, layouts.LAYOUTS)
    layouts.check_holds("permute", layout, *qw.shape, qw.bits)
    return permuted(qw, layout)


def dequantize(qw: QuantizedWeight) -> Array:
    """The (n, k) float32 matrix that `qw` means, on its device."""
    home = home_of(checks.instance("dequantize", "qw", qw, QuantizedWeight))
    with home.current():
        out = home.empty(qw.shape, np.float32)
        home.run(decode_steps(qw, out))
        return out


def embedding(ids: IntegersLike, qw: QuantizedWeight) -> ArrayLike:
    """`dequantize(qw)[ids]` as float32, decoding only those rows. `ids` is an int, a list or an array.

    An id outside the table raises. In a CUDA graph, where the host cannot see the ids, it gives a row of NaN.
    """
    op = "embedding"
    n, k = checks.instance(op, "qw", qw, QuantizedWeight).shape
    with Call(op) as call:
        on_gpu = is_on_gpu(ids)
        if on_gpu or hasattr(ids, "__dlpack_device__"):
            ids = call.array("ids", ids)
        call.on("qw", home_of(qw))
        device = call.device
        if on_gpu:
            if not device.capturing():
                host_integers(op, "ids", ids, 0, n - 1)
            rows = device_integers(call, "ids", ids)
            rows = rows if rows.flags.c_contiguous else rows.copy()
        else:
            rows = device.upload(host_integers(op, "ids", ids, 0, n - 1).astype(np.int32))
        out = device.empty((rows.size, k), np.float32)
        device.run(decode_steps(qw, out, rows, caller_id_bytes=rows.dtype.itemsize if on_gpu else 0))
        return call.result(out.reshape(*rows.shape, k))
