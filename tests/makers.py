"""Quantized layers from their makers' packages: each maker's tensors, and the weight that it reads back."""

import numpy as np
import pytest

from tests.models import DATA


def recorded(name):
    """A layer of GPTQ or AWQ; see data/make_gptq_awq.py."""
    with np.load(DATA / "gptq_awq.npz") as file:
        arrays = {key.partition(".")[2]: file[key] for key in file if key.startswith(f"{name}.")}
    return arrays, arrays.pop("want").astype(np.float32)


def mlx(w, **options):
    mx = pytest.importorskip("mlx.core")
    arrays = mx.quantize(mx.array(w), **options)
    want = np.array(mx.dequantize(*arrays, **options).astype(mx.float32))
    return dict(zip(("weight", "scales", "biases"), map(np.array, arrays), strict=False)), want


def compressed_tensors(w, bits, group_size, symmetric):
    """Also the layer's settings, as its config has them."""
    pytest.importorskip("compressed_tensors")
    import torch
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    strategy = "group" if group_size else "channel"
    args = QuantizationArgs(num_bits=bits, group_size=group_size, symmetric=symmetric, strategy=strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    groups = torch.from_numpy(w).reshape(len(w), -1, group_size or w.shape[1])
    scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), args)
    layer = {"weight": torch.from_numpy(w), "weight_scale": scale, "weight_zero_point": zero_point}
    packed = Compressor.compress(layer, scheme)
    want = Compressor.decompress(packed, scheme)["weight"].numpy()
    return {name: a.contiguous().numpy() for name, a in packed.items()}, want, scheme.model_dump(mode="json")
