"""Paddle's inference operators, with its arguments and results, on Octavo's kernels. Paddle is not needed."""

from octavo.paddle.attention import block_multihead_attention, masked_multihead_attention
from octavo.paddle.caches import cache_from_gpu_layout, cache_to_gpu_layout
from octavo.paddle.params import load_params
from octavo.paddle.transformer import fused_multi_transformer
from octavo.paddle.weight_only import (
    apply_per_channel_scale,
    from_weight,
    to_weight,
    weight_dequantize,
    weight_only_linear,
    weight_quantize,
)

__all__ = [
    "apply_per_channel_scale",
    "block_multihead_attention",
    "cache_from_gpu_layout",
    "cache_to_gpu_layout",
    "from_weight",
    "fused_multi_transformer",
    "load_params",
    "masked_multihead_attention",
    "to_weight",
    "weight_dequantize",
    "weight_only_linear",
    "weight_quantize",
]
