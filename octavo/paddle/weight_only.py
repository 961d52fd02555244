"""Paddle's weight-only operators. Its float weights are (k, n), the transpose of a QuantizedWeight."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from octavo.core import checks
from octavo.core.dispatch import Call
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, dtype_named
from octavo.core.records import Array, ArrayLike
from octavo.paddle.arguments import precision_for
from octavo.quant import layouts
from octavo.quant.args import PADDLE
from octavo.quant.convert import quantize_as
from octavo.quant.format import FLOAT_NAMES, Format, count_groups
from octavo.quant.linear import linear
from octavo.quant.memo import Memo
from octavo.quant.stored import contents, decode_steps, home_of, permuted
from octavo.quant.weight import QuantizedWeight, exportable, from_bytes

ALGO_BITS = {"weight_only_int8": 8, "weight_only_int4": 4, "llm.int8": 8}
ARCHS = (None, 70, 75, 80, 86, 89, 90, 100)
GROUP_SIZES = (-1, 64, 128)

_permuted = Memo()


class _Format(NamedTuple):
    """How to read Paddle's bytes, which say nothing about themselves."""

    bits: int
    layout: str
    group_size: int | None

    @classmethod
    def of(cls, op: str, algo: str, arch: int | None, group_size: int) -> "_Format":
        bits = ALGO_BITS[checks.one_of(op, "algo", algo, ALGO_BITS)]
        layout = "paddle-sm70" if checks.one_of(op, "arch", arch, ARCHS) == 70 else "paddle-sm80"
        size = checks.one_of(op, "group_size", group_size, GROUP_SIZES)
        return cls(bits, "plain" if algo == "llm.int8" else layout, None if size == -1 else size)

    def read(self, call: Call, data: Array, scale: Array) -> QuantizedWeight:
        op, home = call.op, call.device
        if data.dtype != np.int8:
            raise TypeError(f"{op}: the quantized weight must be int8; got {data.dtype}")
        if data.ndim != 2:
            raise ValueError(f"{op}: the quantized weight must be 2-D; got shape {data.shape}")
        n, k = len(data) * 8 // self.bits, data.shape[1]
        layouts.check_holds(op, self.layout, n, k, self.bits)
        groups = count_groups(k, self.group_size)
        shape = (n,) if self.group_size is None else (groups, n)
        if scale.shape != shape:
            raise ValueError(
                f"{op}: an int{self.bits} weight of shape {data.shape} with "
                f"group_size={self.group_size or -1} needs a scale of shape {shape}; got {scale.shape}"
            )
        if not data.flags.c_contiguous or home.address(data) % 16:
            data = data.copy()
        raw, scales = data.reshape(data.size).view(np.uint8), scale.reshape(groups, n).T
        return from_bytes(op, home, self.layout, raw, scales, (n, k), self.bits, self.group_size)

    def write(self, qw: QuantizedWeight) -> tuple[Array, Array]:
        n, k = qw.shape
        rows = n * self.bits // 8
        data = contents(permuted(qw, self.layout)).data[: rows * k].view(np.int8).reshape(rows, k)
        scales = qw.scales().T
        return data.copy(), (scales[0] if self.group_size is None else scales).copy()


def weight_quantize(
    x: ArrayLike, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
) -> tuple[ArrayLike, ArrayLike]:
    """The int8 bytes and the scale that Paddle's CPU kernel gives for a (k, n) float16 or bfloat16 matrix.

    The bytes are (n, k), or (n / 2, k) for int4, in the layout of `arch`; None means 80. The scale is (n,)
    or (groups, n), in the dtype of x, or float32 for "llm.int8".
    """
    op = "weight_quantize"
    form = _Format.of(op, algo, arch, group_size)
    with Call(op) as call:
        x = call.array("x", x)
        if x.dtype not in (FLOAT16, BFLOAT16):
            raise TypeError(f"{op}: x must be float16 or bfloat16; got {x.dtype}")
        if x.ndim != 2 or x.shape[1] % 16:
            raise ValueError(f"{op}: x must have shape (k, n) with n a multiple of 16; got {x.shape}")
        layouts.check_holds(op, form.layout, x.shape[1], x.shape[0], form.bits)
        scale_dtype = FLOAT32 if algo == "llm.int8" else x.dtype
        format = Format(form.bits, form.group_size, scale_dtype.name)
        data, scale = form.write(quantize_as(op, call.device, x.T, format, PADDLE))
        return call.result(data), call.result(scale)


def weight_dequantize(
    x: ArrayLike,
    scale: ArrayLike,
    algo: str = "weight_only_int8",
    out_dtype: DTypeLike = "float16",
    group_size: int = -1,
    *,
    arch: int | None = None,
) -> ArrayLike:
    """The (k, n) matrix that `weight_quantize`'s results mean. As in Paddle, `scale` decides its dtype."""
    op = "weight_dequantize"
    form = _Format.of(op, algo, arch, group_size)
    dtype_named(op, "out_dtype", out_dtype, FLOAT_NAMES)
    with Call(op) as call:
        x, scale = call.array("x", x), call.floats("scale", scale)
        qw = form.read(call, x, scale)
        out = call.device.empty(qw.shape[::-1], scale.dtype)
        call.device.run(decode_steps(qw, out.T))
        return call.result(out)


def weight_only_linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    weight_scale: ArrayLike | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
) -> ArrayLike:
    """`x @ W + bias` for x of shape (..., k), where `weight` and `weight_scale` come from `weight_quantize`.

    The weight is permuted once, and again only if its contents change.
    """
    op = "weight_only_linear"
    algo = "weight_only_" + checks.one_of(op, "weight_dtype", weight_dtype, ("int8", "int4"))
    form = _Format.of(op, algo, arch, group_size)
    with Call(op) as call:
        x = call.floats("x", x)
        pair = call.array("weight", weight), call.floats("weight_scale", weight_scale)
        qw = _permuted.get(op, call.device, weight, pair, form, lambda: form.read(call, *pair))
        n, k = qw.shape
        if x.shape[-1:] != (k,):
            raise ValueError(f"{op}: x must have shape (..., {k}); got {x.shape}")
        return call.result(linear(x, qw, call.optional("bias", bias, (n,)), precision=precision_for(x.dtype)))


def apply_per_channel_scale(x: ArrayLike, scales: ArrayLike) -> ArrayLike:
    """`x * scales` for x of shape (m, k) and scales of shape (k,), rounded once to the dtype of x."""
    op = "apply_per_channel_scale"
    with Call(op) as call:
        x = call.floats("x", x)
        if x.ndim != 2:
            raise ValueError(f"{op}: x must have shape (m, k); got {x.shape}")
        scales = call.floats("scales", scales, x.shape[1:])
        wide = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        with np.errstate(over="ignore", invalid="ignore"):
            product = x.astype(wide, copy=False) * scales.astype(wide, copy=False)
            return call.result(product.astype(x.dtype, copy=False))


def to_weight(
    weight: ArrayLike,
    scale: ArrayLike,
    algo: str = "weight_only_int8",
    arch: int | None = None,
    group_size: int = -1,
) -> QuantizedWeight:
    """The results of `weight_quantize`, for these same options, as an (n, k) QuantizedWeight. Lossless."""
    form = _Format.of("to_weight", algo, arch, group_size)
    with Call("to_weight") as call:
        return form.read(call, call.array("weight", weight), call.floats("scale", scale))


def from_weight(
    qw: QuantizedWeight, algo: str | None = None, arch: int | None = None
) -> tuple[ArrayLike, ArrayLike]:
    """Paddle's bytes and scale for `qw`, on its device. Lossless. `algo` defaults to weight-only."""
    op = "from_weight"
    checks.one_of(op, "the weight's bits", exportable(op, qw).bits, (8, 4))
    form = _Format.of(op, f"weight_only_int{qw.bits}" if algo is None else algo, arch, qw.group_size or -1)
    if form.bits != qw.bits:
        raise ValueError(f"{op}: {algo} holds int{form.bits} codes; got int{qw.bits}")
    n, k = qw.shape
    layouts.check_holds(op, form.layout, n, k, qw.bits)
    with home_of(qw).current():
        return form.write(qw)
