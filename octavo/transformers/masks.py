"""The masks that transformers makes for `attn_implementation="octavo"`.

Each means the additive mask of eager attention, so a model that reads or edits its mask still works. The
common ones also say what they are made of, and are never written out unless something does read them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig, masking_utils

from octavo.torch.lazy import Lazy
from octavo.torch.modes import is_watched


class Pattern(NamedTuple):
    """The keys that each query sees, as `fused_attention` takes them."""

    causal: bool = False
    window: int | None = None
    mask: torch.Tensor | None = None


class PatternMask(Lazy):
    """A mask that is only its `pattern`, until an operation needs its elements and so might change them."""

    pattern: Pattern
    dense: torch.Tensor | None = None

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(PatternMask, PatternMask.written_out, (args, kwargs or {}))
        return function(*args, **kwargs)

    def written_out(self) -> torch.Tensor:
        if self.dense is None:
            with torch.inference_mode(self.is_inference()):
                dense = self.dense = self.compute()
            self.compute = lambda: dense
            self.pattern = Pattern(mask=dense)
        return self.dense


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> torch.Tensor:
    """As transformers' `eager_mask`. It is never None, which would leave causality to a guess."""
    write_out = partial(
        masking_utils.eager_mask,
        *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, dtype),
        **options | {"device": device, "allow_is_bidirectional_skip": False},
    )
    if is_watched():
        return write_out()
    if mask_function is masking_utils.bidirectional_mask_function:
        pattern = Pattern()
    elif not isinstance(q_offset, int) or q_offset + q_length != kv_offset + kv_length:
        return write_out()  # the queries are not the newest keys, as in a static cache
    elif mask_function is masking_utils.causal_mask_function:
        pattern = Pattern(causal=True)
    elif _is_sliding(options.get("config"), options):
        pattern = Pattern(causal=True, window=options["local_size"])
    else:
        return write_out()

    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, None, None, kv_offset : kv_offset + kv_length]
        if not real.all():
            pattern = pattern._replace(mask=real.bool())
    shape = (batch_size, 1, q_length, kv_length)
    mask = PatternMask("an attention mask", write_out, shape, dtype, torch.device(device))
    mask.pattern = pattern
    return mask


def _is_sliding(config: PreTrainedConfig | None, options: dict[str, Any]) -> bool:
    """Whether a mask is a causal window and nothing more.

    transformers allows a mask to be skipped only if nothing is laid over it. Chunks have a `local_size` too.
    """
    return (
        options.get("allow_is_causal_skip", False)
        and options.get("local_size") is not None
        and options["local_size"] == getattr(config, "sliding_window", None)
        and getattr(config, "attention_chunk_size", None) is None
    )
