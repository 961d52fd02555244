"""Weight-only quantized linear layers and fused attention with a KV cache, on CPUs and NVIDIA GPUs."""

from octavo.attention.cache import KVCache
from octavo.attention.fused import fused_attention, merge_attention
from octavo.attention.rotary import Rotary
from octavo.core.cpu.count import get_num_threads, set_num_threads
from octavo.engine.answers import Completion
from octavo.engine.executor import Executor
from octavo.engine.loading import load_model
from octavo.engine.model import Model
from octavo.info import show_config
from octavo.quant.convert import dequantize, embedding, permute, quantize
from octavo.quant.files import load, save
from octavo.quant.grouped import grouped_linear
from octavo.quant.linear import linear
from octavo.quant.weight import QuantizedWeight
from octavo.transformer.norms import layer_norm, rms_norm
from octavo.transformer.stack import TransformerStack
from octavo.version import __version__ as __version__

__all__ = [
    "Completion",
    "Executor",
    "KVCache",
    "Model",
    "QuantizedWeight",
    "Rotary",
    "TransformerStack",
    "dequantize",
    "embedding",
    "fused_attention",
    "get_num_threads",
    "grouped_linear",
    "layer_norm",
    "linear",
    "load",
    "load_model",
    "merge_attention",
    "permute",
    "quantize",
    "rms_norm",
    "save",
    "set_num_threads",
    "show_config",
]
