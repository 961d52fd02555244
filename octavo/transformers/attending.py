"""The function behind `attn_implementation="octavo"`."""

from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from octavo.torch.functional import attention
from octavo.torch.lazy import computed
from octavo.torch.modes import autocast, is_watched, refuse_gradients
from octavo.transformers.cache import Cached
from octavo.transformers.masks import Pattern, PatternMask

OP = 'attn_implementation="octavo"'

# What transformers may ask of attention, and Octavo cannot do.
UNSUPPORTED = {
    "head_mask": "a mask for heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "continuous batching",
}


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From (batch, heads, tokens, head_dim) tensors to (batch, tokens, heads, head_dim).

    As in eager attention, only the mask tells of windows and packed sequences, so their arguments go unused.
    """
    if dropout:
        raise ValueError(f"{OP}: dropout is {dropout}, but Octavo only infers; call model.eval()")
    # GPT-2 and others do not pass `output_attentions` on, but it shows in what transformers is collecting.
    if output_attentions or (not is_watched() and "attentions" in (_active_collector.get() or ())):
        raise ValueError(
            f'{OP}: the weights of attention are never formed; use "eager" for output_attentions'
        )
    for name, feature in UNSUPPORTED.items():
        if others.get(name) is not None:
            raise ValueError(f"{OP}: {feature} is not supported; got the argument {name}")

    if type(attention_mask) is PatternMask:
        causal, window, mask = attention_mask.pattern
    else:
        causal, window, mask = _pattern(module, attention_mask, is_causal, query.shape[2], key.shape[2])
    if position_bias is not None:
        mask = _biased(mask, position_bias)
    if s_aux is not None:
        sinks = s_aux
    q = query.transpose(1, 2)
    options: dict[str, Any] = {
        "causal": causal,
        "scale": scaling,
        "window": window,
        "softcap": softcap,
        "mask": mask,
    }

    if type(key) is Cached and key.layer.holds(key, value) and not is_watched():
        refuse_gradients(OP, query=query, position_bias=position_bias)
        return key.layer.attend(autocast(q), sinks=None if sinks is None else sinks.detach(), **options), None
    k = computed(key).transpose(1, 2)
    v = computed(value).transpose(1, 2)
    return attention(q, k, v, sinks=sinks, **options), None


def _pattern(
    module: torch.nn.Module, mask: torch.Tensor | None, is_causal: bool | None, queries: int, keys: int
) -> Pattern:
    """What is meant by a mask that is an ordinary tensor, or by none."""
    if mask is not None:
        if mask.ndim < 3:  # a mask of padding, which would broadcast along the wrong axis
            raise ValueError(f"{OP}: a mask must be (batch, heads, queries, keys); got {tuple(mask.shape)}")
        return Pattern(mask=mask)
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if causal and queries not in (1, keys):
        raise ValueError(f"{OP}: {queries} causal queries over {keys} keys need a mask, to align them")
    return Pattern(causal)


def _biased(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
