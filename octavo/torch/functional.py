"""`attention`, for modules that are to be compiled, exported or run under autocast."""

import torch

from octavo.attention.fused import fused_attention
from octavo.torch.modes import plain, refuse_gradients, runs_directly


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`octavo.fused_attention` without a cache, as the operator `torch.ops.octavo.attention`.

    q is (batch, tokens, n_heads, head_dim), and k and v are (batch, keys, n_kv_heads, head_dim). v may be
    narrower, and the result is like q but as wide as v. Causal queries are the newest positions.
    """
    if runs_directly(q) and all(map(_is_ordinary, (k, v, mask, sinks))):
        return fused_attention(
            q, k, v, causal=causal, scale=scale, window=window, softcap=softcap, mask=mask, sinks=sinks
        )
    refuse_gradients("attention", q=q, k=k, v=v, mask=mask)
    return torch.ops.octavo.attention(q, k, v, mask, plain(sinks), causal, scale, window, softcap)


def _is_ordinary(tensor: torch.Tensor | None) -> bool:
    return tensor is None or (type(tensor) is torch.Tensor and not tensor.requires_grad)
