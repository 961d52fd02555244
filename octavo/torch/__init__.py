"""PyTorch's layers on Octavo's kernels; see docs/pytorch.md. `octavo` alone does not import PyTorch."""

import octavo
from octavo.quant.habits import Transposed
from octavo.torch import operators  # noqa: F401 (which registers them)
from octavo.torch.breaks import break_graphs_at
from octavo.torch.functional import attention
from octavo.torch.layers import QuantizedEmbedding, QuantizedLinear
from octavo.torch.replacing import quantize_linears

__all__ = ["QuantizedEmbedding", "QuantizedLinear", "attention", "quantize_linears"]

break_graphs_at([*(getattr(octavo, name) for name in octavo.__all__), Transposed])
