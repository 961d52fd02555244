"""The operators `torch.ops.octavo.*`. Saved graphs name them, so their schemas never change."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from octavo.attention.fused import fused_attention
from octavo.core.dispatch import tensor_call
from octavo.quant import convert
from octavo.quant.stored import home_of
from octavo.torch.modes import autocast, plain
from octavo.torch.tensors import described, packed_product

WEIGHT = "Tensor codes, Tensor scales, Tensor? columns, str description"  # as in `tensors.Packed`
AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")

_library = torch.library.Library("octavo", "DEF")


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    columns: Tensor | None,
    description: str,
    bias: Tensor | None,
    precision: str,
) -> Tensor:
    return packed_product("linear", codes, scales, columns, description).run(x, bias, precision)


def _linear_outline(
    x: Tensor, codes: Tensor, scales: Tensor, columns: Any, description: str, *_: Any
) -> Tensor:
    n, k = described("linear", description).shape
    torch._check(
        x.ndim > 0 and x.shape[-1] == k,
        lambda: f"linear: x must have shape (..., {k}) for a weight of shape {(n, k)}; got {tuple(x.shape)}",
    )
    return x.new_empty((*x.shape[:-1], n))


def _embedding(ids: Tensor, *weight: Any) -> Tensor:
    return convert.embedding(ids, packed_product("embedding", *weight).weight)


def _embedding_outline(ids: Tensor, codes: Tensor, scales: Tensor, columns: Any, description: str) -> Tensor:
    return ids.new_empty((*ids.shape, described("embedding", description).shape[1]), dtype=torch.float32)


def _dequantize(*packed: Any) -> Tensor:
    weight = packed_product("dequantize", *packed).weight
    with tensor_call("dequantize", home_of(weight)) as call:
        return call.result(convert.dequantize(weight))


def _dequantize_outline(codes: Tensor, scales: Tensor, columns: Any, description: str) -> Tensor:
    return codes.new_empty(described("dequantize", description).shape, dtype=torch.float32)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    return fused_attention(plain(q), plain(k), plain(v), mask=plain(mask), sinks=plain(sinks), **options)


def _attention_outline(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _refuse_backward(name: str, *_: Any) -> NoReturn:
    raise ValueError(f"{name}: a gradient is needed, but Octavo only infers; use torch.no_grad()")


def _under_autocast(operator: Callable[..., Tensor], count: int, *args: Any) -> Tensor:
    operands = [autocast(operand) for operand in args[:count]]
    with torch.autocast("cuda" if args[0].is_cuda else "cpu", enabled=False):
        return operator(*operands, *args[count:])


def _mapped(
    operator: Callable[..., Tensor], by_row: bool, info: Any, axes: tuple[int | None, ...], *args: Any
) -> tuple[Tensor, int]:
    """For `torch.vmap`: one call if only the rows of the first argument vary, or else a call each."""
    if by_row and all(axis is None for axis in axes[1:]):
        return operator(args[0].movedim(axes[0], 0), *args[1:]), 0
    calls = (
        [
            value if axis is None else value.select(axis, i).contiguous()
            for value, axis in zip(args, axes, strict=True)
        ]
        for i in range(info.batch_size)
    )
    return torch.stack([operator(*call) for call in calls]), 0


def _register(
    name: str,
    parameters: str,
    kernel: Callable[..., Tensor],
    outline: Callable[..., Tensor],
    *,
    floats: int = 0,
    by_row: bool = False,
) -> None:
    """`floats` counts the leading arguments that autocast rounds, and that could ask for a gradient.

    `by_row` says that the first argument may have any leading axes.
    """
    _library.define(f"{name}({parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.octavo, name).default
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, outline, lib=_library)
    torch.library.register_vmap(operator, partial(_mapped, operator, by_row), lib=_library)
    if floats:
        torch.library.register_autograd(operator, partial(_refuse_backward, name), lib=_library)
        for key in AUTOCAST_KEYS:
            _library.impl(name, partial(_under_autocast, operator, floats), key)


_register(
    "linear",
    f"Tensor x, {WEIGHT}, Tensor? bias, str precision",
    _linear,
    _linear_outline,
    floats=1,
    by_row=True,
)
_register("embedding", f"Tensor ids, {WEIGHT}", _embedding, _embedding_outline, by_row=True)
_register("dequantize", WEIGHT, _dequantize, _dequantize_outline)
_register(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "bool causal, float? scale, int? window, float? softcap",
    _attention,
    _attention_outline,
    floats=3,
)
