"""Files that release 0.1.0 wrote, which every later one must open. tests/data/README.md describes them."""

import numpy as np
import pytest
import torch

import octavo as ov
from octavo.core.cpu.target import HAS_FMA
from octavo.torch import QuantizedLinear, quantize_linears
from tests.compare import assert_same_bits, assert_within
from tests.models import DATA

RELEASED = DATA / "released"
WANT = dict(np.load(RELEASED / "want.npz"))


def test_the_weight_file(backend):
    weights = ov.load(RELEASED / "weights.safetensors", backend.device)
    assert_same_bits(backend.get(weights.pop("plain")), np.arange(6, dtype=np.int16))
    assert weights.keys() == WANT.keys() - {"logits_int8", "logits_int4", "torch"}
    for name, weight in weights.items():
        assert_same_bits(backend.get(ov.dequantize(weight)), WANT[name])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_model_folders(kind):
    logits = ov.load_model(RELEASED / f"model-{kind}").logits([3, 1, 4, 1, 5])
    # They were recorded with fused multiply-adds. Without them, the release itself is 2.5e-4 away.
    assert_within(logits, WANT[f"logits_{kind}"], 1e-4 if HAS_FMA else 2.0**-10)


def test_the_state_dict():
    module = quantize_linears(torch.nn.Sequential(torch.nn.Linear(64, 8)), 8, 32)
    module.load_state_dict(torch.load(RELEASED / "state_dict.pt", weights_only=True))
    assert_within(module(torch.ones(1, 64)), WANT["torch"], 1e-5)


def test_the_pickled_module():
    module = torch.load(RELEASED / "module.pt", weights_only=False)
    assert isinstance(module[0], QuantizedLinear)
    assert_within(module(torch.ones(1, 64)), WANT["torch"], 1e-5)
