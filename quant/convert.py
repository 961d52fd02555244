"""Into and out of the quantized form: `quantize`, `permute`, `dequantize` and `embedding`."""

from math import prod

import numpy as np
from numpy.typing import DTypeLike

from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import CODES, dtype_named, dtype_of
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import Array, ArrayLike, matrix
from octavo.quant import layouts
from octavo.quant.args import NEAREST, OVERSHOOTS, SEARCH, QuantizeArgs
from octavo.quant.calibration import better_rows, calibrated, damping_for, hessian_of
from octavo.quant.format import CODE_OF_BITS, FLOAT_NAMES, GROUP_SIZES, Format, count_groups
from octavo.quant.kernels import kernels_for
from octavo.quant.packing import laid_out
from octavo.quant.parts import assemble, parts_of
from octavo.quant.rotation import rotated_on
from octavo.quant.stored import contents, decode_steps, home_of, permuted
from octavo.quant.weight import QuantizedWeight

ROTATED_ELEMENTS = 1 << 22  # held as float32 at a time


def quantize(
    w: ArrayLike,
    bits: int = 8,
    group_size: int | None = None,
    *,
    scale_dtype: DTypeLike = "float32",
    rotate: bool = False,
    inputs: ArrayLike | None = None,
) -> QuantizedWeight:
    """Quantize an (n, k) float matrix symmetrically, with a scale per row or per `group_size` columns.

    An 8-bit scale is the largest magnitude over 127. At 4, 5 or 6 bits it is searched for the least squared
    error, and may be negative. Scales are rounded to `scale_dtype` before the codes are chosen; ties go away
    from 0. `rotate` first mixes each run of 64 columns, which spreads the outliers of both the weight and the
    activations; `linear`, `embedding` and `dequantize` account for it.

    `inputs` are (tokens, k) samples of what the weight will multiply. Scales and codes are then chosen for
    the least error in the outputs, and no output is worse on the samples than without them. That work is
    done on the host, even for a weight on a GPU.
    """
    op = "quantize"
    format = checked_format(op, bits, group_size, scale_dtype, rotate)
    with Call(op) as call:
        w = call.floats("w", w)
        if w.ndim != 2:
            raise ValueError(f"{op}: w must have shape (n, k); got {w.shape}")
        if inputs is None:
            return quantize_as(op, call.device, w, format)
        x = call.floats("inputs", inputs)
        k = w.shape[1]
        if x.shape[-1:] != (k,):
            raise ValueError(f"{op}: inputs must have shape (tokens, {k}); got {x.shape}")
        call.device.refuse_capture(op, "calibration runs on the host")
        tokens = prod(x.shape[:-1])
        hessian = hessian_of(op, call.device.download(x).reshape(tokens, k))
        return quantize_calibrated(op, call.device, w, hessian, format, tokens)


def quantize_calibrated(
    op: str, home: Device, w: Array, hessian: np.ndarray, format: Format, tokens: int | None = None
) -> QuantizedWeight:
    """`quantize_as`, for inputs whose X.T @ X is a multiple of the host's float32 `hessian`.

    The fewer `tokens` X had for its width, the less it is trusted.
    """
    plain = parts_of(quantize_as(op, home, w, format))
    floats = home.download(w)
    ours = calibrated(op, floats, plain, hessian, damping_for(w.shape[1], tokens))
    return assemble(op, home, better_rows(floats, hessian, ours, plain))


def checked_format(
    op: str, bits: int, group_size: int | None, scale_dtype: DTypeLike, rotate: bool
) -> Format:
    """The format that the options of `quantize` ask for."""
    return Format(
        checks.one_of(op, "bits", bits, CODE_OF_BITS),
        checks.one_of(op, "group_size", group_size, GROUP_SIZES),
        dtype_named(op, "scale_dtype", scale_dtype, FLOAT_NAMES).name,
        rotated=checks.flag(op, "rotate", rotate),
    )


def quantize_as(op: str, home: Device, w: Array, format: Format, rule: int | None = None) -> QuantizedWeight:
    """Round an (n, k) float matrix on `home`, which must be current, to a format that has only scales."""
    assert list(format.planes) == ["scales"]
    assert format.table is None
    n, k = w.shape
    top = 1 << (format.bits - 1)
    groups = count_groups(k, format.group_size)
    scale_dtype = dtype_of(format.scale_dtype)
    codes = home.empty((n, k), np.uint8)
    scales = home.zeros((n, groups), np.float32)
    trials = home.upload(np.array([top - 1, *(-top - more for more in OVERSHOOTS)], np.float32))
    if rule is None:
        rule = NEAREST if format.bits == 8 else SEARCH
    step = max(ROTATED_ELEMENTS // max(k, 1) if format.rotated else n, 1)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        floats = rotated_on(home, w[rows]) if format.rotated else w
        args = QuantizeArgs(
            matrix(floats), codes[rows], scales[rows], trials, len(trials), len(floats), k,
            format.group_size or max(k, 1), groups, format.bits, CODES[scale_dtype], rule,
        )  # fmt: skip
        home.run(kernels_for(home).quantize(args))
    finite = np.isfinite(found := home.download(scales))
    if not finite.all():
        row, group = np.argwhere(~finite)[0]
        if np.isnan(found[row, group]):
            raise ValueError(f"{op}: weights must be finite in float32; output {row} has NaN or infinity")
        raise ValueError(f"{op}: a scale of output {row} overflows {scale_dtype}; use float32 scales")
    planes = {"scales": found.astype(scale_dtype, copy=False)}
    return QuantizedWeight(laid_out(op, home, "bytes", codes, (n, k), format, planes))


def permute(qw: QuantizedWeight, layout: str) -> QuantizedWeight:
    """The same weight, on the same device, with its bytes in `layout`. Lossless."""
    checks.instance("permute", "qw", qw, QuantizedWeight)
    checks.one_of("permute", "layout", layout, layouts.LAYOUTS)
    n, k = contents(qw).stored_shape
    layouts.check_holds("permute", layout, n, k, qw.bits)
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
