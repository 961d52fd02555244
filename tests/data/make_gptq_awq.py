"""Writes gptq_awq.npz: small layers as GPTQModel packs them, each with the weight that GPTQModel reads back.

Run it where `gptqmodel` is installed. It has too many dependencies for the tests to have it.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

WIDE, TALL = (64, 96), (96, 64)
# Name: shape, bits, group size, the least and the greatest zero point, and whether the columns are shuffled.
GPTQ = {
    "sym": (WIDE, 4, 32, (8, 8), False),
    "shuffled": (WIDE, 4, 32, (1, 15), True),
    "reshuffled": (WIDE, 4, 32, (1, 15), True),
    "tall": (TALL, 4, 32, (1, 15), True),
    "wrapped": (WIDE, 4, 32, (0, 15), False),
    "ragged": (WIDE, 4, 64, (1, 15), True),
    "bits2": (WIDE, 2, 16, (1, 3), False),
    "bits3": (WIDE, 3, 32, (1, 7), False),
    "bits8": (WIDE, 8, -1, (1, 255), False),
}


def some_scales(shape):
    """With few enough digits that their products with a code are exact in float16."""
    return (torch.randint(4, 8, shape) / 512).half()


def gptq(shape, bits, group_size, zero_range, shuffled):
    n, k = shape
    g_idx = (torch.randperm(k) if shuffled else torch.arange(k)) // (k if group_size < 0 else group_size)
    groups = int(g_idx.max()) + 1
    scales = some_scales((n, groups)).float()
    zeros = torch.randint(zero_range[0], zero_range[1] + 1, (n, groups)).float()
    linear = torch.nn.Linear(k, n, bias=False)
    linear.weight.data = scales[:, g_idx] * (torch.randint(0, 2**bits, shape) - zeros[:, g_idx])
    layer = TorchLinear(bits, group_size, zero_range == (8, 8), shuffled, k, n)
    layer.pack_original(linear, scales, zeros, g_idx.int())
    arrays = {name: getattr(layer, name).clone() for name in ("qweight", "scales", "g_idx")}
    arrays["qzeros_v2"] = layer.qzeros.clone()
    convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    arrays["qzeros"] = layer.qzeros.clone()
    convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    arrays["want"] = layer.dequantize_weight().T
    assert torch.equal(arrays["want"].float(), linear.weight.data)
    return arrays


def awq(shape):
    n, k = shape
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (rows, n // 8)).int() for rows in (k, k // 32))
    scales = some_scales((k // 32, n))
    want = dequantize_gemm(qweight, qzeros, scales, 4, 32).T
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "want": want}


torch.manual_seed(0)
layers = {name: gptq(*settings) for name, settings in GPTQ.items()} | {
    "awq": awq(WIDE),
    "awq_tall": awq(TALL),
}
flat = {
    f"{name}.{key}": a.contiguous().numpy() for name, arrays in layers.items() for key, a in arrays.items()
}
np.savez_compressed(Path(__file__).with_name("gptq_awq.npz"), **flat)
