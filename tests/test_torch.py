"""`octavo.torch`, against PyTorch running the dequantized weights."""

import copy
import io

import pytest

import octavo as ov
from tests.compare import assert_within

torch = pytest.importorskip("torch")
layers = pytest.importorskip("octavo.torch")
nn = torch.nn


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))


def swapped(module):
    return {
        name: layer for name, layer in module.named_modules() if isinstance(layer, layers.QuantizedLinear)
    }


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 32)])
def test_a_transformers_model(bits, group_size):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    twin, ids = copy.deepcopy(model), torch.randint(3, 96, (2, 7))
    assert layers.quantize_linears(model, bits, group_size, skip=["lm_head"], precision="exact") is model
    assert len(swapped(model)) == 14
    assert type(model.lm_head) is nn.Linear
    with torch.no_grad():
        for name, layer in swapped(model).items():
            qw, weight = layer.qweight, twin.get_submodule(name).weight
            assert (qw.bits, qw.group_size) == (bits, group_size)
            dense = ov.dequantize(qw)
            assert_within(dense, weight, weight.abs().max().item() * 2.0 ** (2 - bits))
            weight.copy_(torch.from_numpy(dense))
        assert_within(model(ids).logits, twin(ids).logits, 1e-4)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(ids, **options), twin.generate(ids, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_result_has_the_dtype_of_x(dtype):
    model, x = mlp(), torch.randn(3, 2, 64)
    want = model(x).detach()
    got = layers.quantize_linears(model).to(dtype)(x.to(dtype))
    assert got.dtype == dtype
    assert_within(got.float(), want, 0.02)


def test_activations_are_not_copied(monkeypatch):
    seen, steps = [], ov.quant.linear.linear_steps

    def spy(workspace, x, weight, out, **options):
        seen.extend([x.ctypes.data, out.ctypes.data])
        return steps(workspace, x, weight, out, **options)

    monkeypatch.setattr(ov.quant.linear, "linear_steps", spy)
    x = torch.randn(3, 128)[:, ::2]
    y = layers.quantize_linears(mlp())[0](x)
    assert seen == [x.data_ptr(), y.data_ptr()]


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


def test_shared_layers_stay_shared_and_skipped_ones_stay():
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict({"a": shared, "b": nn.Sequential(shared), "head": mlp(), "ahead": nn.Linear(8, 8)})
    layers.quantize_linears(model, skip=["head"])
    assert model.a is model.b[0]
    assert list(swapped(model)) == ["a", "ahead"]


def test_modules_that_read_float_weights_keep_them():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 4)).eval()
    assert list(swapped(layers.quantize_linears(model))) == ["1"]
    with torch.no_grad():
        assert model(torch.ones(1, 3, 8)).shape == (1, 3, 4)


def test_a_gradient_is_refused_unless_gradients_are_off():
    model, x = layers.quantize_linears(mlp()), torch.ones(64, requires_grad=True)
    with pytest.raises(ValueError, match=r"use torch\.no_grad"):
        model(x)
    with torch.no_grad():
        assert torch.equal(model(x), model(torch.ones(64)))


def test_an_error_changes_nothing():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    for options, error, message in [
        ({}, ValueError, "2: .*finite"),
        ({"bits": 3}, ValueError, "bits"),
        ({"skip": ["lm_head"]}, ValueError, "skip must name submodules; got 'lm_head'"),
        ({"skip": "2"}, TypeError, "skip must be a list"),
    ]:
        with pytest.raises(error, match=f"quantize_linears: {message}"):
            layers.quantize_linears(model, **options)
    assert not swapped(model)
    with pytest.raises(TypeError, match="cannot replace itself"):
        layers.quantize_linears(model[0])
