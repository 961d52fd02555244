"""Saving and loading the state of `octavo.torch`'s layers."""

import copy
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import octavo as ov
from octavo import torch as layers
from octavo.quant.format import Format
from octavo.quant.parts import Parts, assemble
from octavo.quant.stored import home_of
from tests.torch_modules import IDS, Tied, assert_near, mlp


def test_the_state_dict_and_copies_carry_the_weights():
    model, other, x = (
        layers.quantize_linears(mlp(), 4, 32),
        layers.quantize_linears(mlp(1)),
        torch.randn(2, 64),
    )
    assert not torch.equal(other(x), model(x))
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))


@torch.no_grad()
def test_a_tie_is_saved_once_and_loads_as_a_tie(tmp_path):
    model, other = (layers.quantize_linears(Tied(), embeddings=True) for _ in range(2))
    safetensors.torch.save_model(model, tmp_path / "file")
    assert sum(key.endswith("codes") for key in safetensors.torch.load_file(tmp_path / "file")) == 3
    safetensors.torch.load_model(other, tmp_path / "file")
    assert other.head.qweight is other.table.qweight
    assert torch.equal(other(IDS), model(IDS))


def test_a_released_state_dict_has_floats_for_a_conv1d():
    from transformers.pytorch_utils import Conv1D

    saved, fresh = (nn.Sequential(Conv1D(32, 64)) for _ in range(2))
    layers.quantize_linears(fresh)
    fresh.load_state_dict(saved.state_dict())
    layers.quantize_linears(saved)
    assert (ov.dequantize(fresh[0].qweight) == ov.dequantize(saved[0].qweight)).all()


@torch.no_grad()
@pytest.mark.parametrize("assign", [True, False])
def test_a_released_state_dict_of_a_tied_model_loads(assign):
    model, other = Tied(), copy.deepcopy(layers.quantize_linears(Tied()))
    state = model.state_dict()
    for name in ("inner", "head"):
        layer = layers.QuantizedLinear(ov.quantize(state.pop(f"{name}.weight")))
        state[f"{name}._extra_state"] = layer.get_extra_state()
    other.load_state_dict(state, assign=assign)
    assert other.head.weight is other.table.weight
    assert_near(other(IDS), model(IDS))


def test_a_subclass_may_extend_the_released_extra_state():
    class Noted(layers.QuantizedLinear):
        note = None

        def get_extra_state(self):
            return {"weight": super().get_extra_state(), "note": self.note}

        def set_extra_state(self, state):
            super().set_extra_state(state["weight"])
            self.note = state["note"]

    saved = Noted(ov.quantize(torch.randn(8, 64)))
    saved.note = "kept"
    for state in (saved.state_dict(), {"_extra_state": saved.get_extra_state()}):
        other = Noted(ov.quantize(torch.ones(8, 64)))
        other.load_state_dict(state)
        assert other.note == "kept"
        assert torch.equal(other.weight, saved.weight)


@torch.no_grad()
def test_assigning_a_state_dict_gives_embeddings_its_dtype():
    model = layers.quantize_linears(Tied().bfloat16(), embeddings=True, skip=["inner"])
    with torch.device("meta"):
        empty = layers.quantize_linears(Tied(), embeddings=True, skip=["inner"])
    empty.load_state_dict(model.state_dict(), assign=True)
    assert empty(IDS).dtype == torch.bfloat16
    assert torch.equal(empty(IDS), model(IDS))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "record",
    [
        torch.jit.trace,
        lambda m, x: torch.export.export(m, (x,)).module(),
        lambda m, _: torch.fx.symbolic_trace(m),
    ],
    ids=["trace", "export", "fx"],
)
def test_a_graph_follows_its_model_to_a_new_state_or_raises(record):
    model, other = (layers.quantize_linears(mlp(seed)) for seed in range(2))
    x = torch.randn(2, 64)
    graph = record(model, x)
    taken = model[0].qweight
    values = ov.dequantize(taken)
    model.load_state_dict(other.state_dict())
    assert torch.equal(graph(x), other(x))
    assert torch.equal(model(x), other(x))
    assert (ov.dequantize(taken) == values).all()
    model.load_state_dict(layers.quantize_linears(mlp(), rotate=True).state_dict())
    with pytest.raises((ValueError, RuntimeError), match="the packed codes must be"):
        graph(x)


@torch.no_grad()
@pytest.mark.parametrize("assign", [True, False])
def test_a_model_built_on_the_meta_device_loads_from_safetensors(assign):
    model, x = (
        layers.quantize_linears(mlp(), 5, 32, scale_dtype=torch.float16, rotate=True),
        torch.randn(2, 64),
    )
    assert model[0].qweight.format == Format(5, 32, "float16", rotated=True)
    with torch.device("meta"):
        empty = layers.quantize_linears(mlp(), 5, 32, scale_dtype="float16")
    assert empty(x.to("meta")).shape == (2, 8)
    assert [b.shape for b in empty.buffers()] == [b.shape for b in model.buffers()]
    if not assign:
        with pytest.raises(ValueError, match="has no values"):
            empty.to_empty(device="cpu")(x)
    empty.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())), assign=assign)
    assert torch.equal(empty(x), model(x))


def test_any_format_is_saved(rng):
    format = Format(4, 16, "int8", "uint8", unsigned=True)
    small = [rng.integers(0, 16, shape).astype(np.uint8) for shape in ((8, 64), (8, 4), (8, 4))]
    blocks = rng.random((2, 8, 1)).astype(np.float16)
    parts = Parts(format, small[0], small[1].view(np.int8), small[2], *blocks, rng.permutation(64))
    other = layers.QuantizedLinear(ov.quantize(torch.ones(8, 64)))
    layer = layers.QuantizedLinear(assemble("test", home_of(other.qweight), parts))
    other.load_state_dict(layer.state_dict())
    assert other.qweight.format == format
    assert torch.equal(other.weight, layer.weight)
    with pytest.raises(ValueError, match="use state_dict"):
        layer.get_extra_state()


def as_bytes(fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


FORMAT = {"version": 1, "shape": [2, 3], "format": {"bits": 4}, "layout": "plain", "columns": None}
SAVED = {  # as version 1 spells [[1, -2, 3], [-8, 7, 0]] times a scale for each row
    "format": as_bytes(FORMAT),
    "codes": torch.tensor([[0xE1, 0x03], [0x78, 0x00]], dtype=torch.uint8),
    "scales": torch.tensor([[2.0], [0.5]]),
}


def test_the_saved_layout_is_pinned():
    layer = layers.QuantizedLinear(ov.quantize(torch.ones(2, 3)))
    layer.load_state_dict({f"weight_parts.{name}": tensor for name, tensor in SAVED.items()})
    assert layer.weight.tolist() == [[2, -4, 6], [-4, 3.5, 0]]
    assert list(layer.state_dict()) == [f"weight_parts.{name}" for name in SAVED]
    assert torch.equal(layer.state_dict()["weight_parts.codes"], SAVED["codes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": as_bytes(FORMAT | {"version": 2})}, "upgrade Octavo"),
        ({"format": SAVED["format"][:9]}, "format is damaged"),
        ({"format": as_bytes(FORMAT | {"shape": [2, 4]})}, r"must be \(2, 3\); got \(2, 4\)"),
        ({"codes": SAVED["codes"][:1]}, "saved codes must be"),
        ({"scales": SAVED["scales"].half()}, "scales must be float32"),
        ({"scales": SAVED["scales"] * torch.nan}, "finite"),
        ({"scales": None}, "lacks its scales"),
    ],
)
def test_a_damaged_state_changes_nothing(change, message):
    layer = layers.QuantizedLinear(qw := ov.quantize(torch.ones(2, 3)))
    state = {f"weight_parts.{name}": value for name, value in (SAVED | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state)
    assert layer.qweight is qw
