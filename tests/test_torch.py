"""`octavo.torch`, against PyTorch running the dequantized weights."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import octavo as ov
from octavo import torch as layers
from octavo.quant.stored import contents
from tests.compare import assert_within
from tests.torch_modules import IDS, Tied, assert_near, mlp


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


@torch.no_grad()
def test_a_layer_takes_its_input_by_pytorchs_name_too():
    floats = nn.Sequential(nn.Embedding(16, 64), nn.Linear(64, 8))
    table, layer = layers.quantize_linears(floats, embeddings=True)
    x = table(input=torch.arange(3))
    assert torch.equal(x, table(torch.arange(3)))
    for got in (layer(input=x), layer(x=x), torch.fx.symbolic_trace(layer)(x)):
        assert torch.equal(got, layer(x))
    with pytest.raises(TypeError, match="not both"):
        layer(x, input=x)
    with pytest.raises(TypeError, match="x must be a Tensor"):
        layer()


def test_activations_are_not_copied(monkeypatch):
    seen, steps = [], ov.quant.linear.linear_steps

    def spy(workspace, x, weight, out, **options):
        seen.extend([x.ctypes.data, out.ctypes.data])
        return steps(workspace, x, weight, out, **options)

    monkeypatch.setattr(ov.quant.linear, "linear_steps", spy)
    x = torch.randn(3, 128)[:, ::2]
    y = layers.quantize_linears(mlp())[0](x)
    assert seen == [x.data_ptr(), y.data_ptr()]


@torch.no_grad()
def test_a_repeated_call_notices_whatever_has_changed(monkeypatch):
    first, second = (layers.quantize_linears(mlp(seed))[0] for seed in (0, 1))

    def check(layer, x):
        want = ov.linear(x.clone(), layer.qweight, layer.bias.clone(), precision=layer.precision)
        for _ in range(2):
            assert torch.equal(layer(x), want)

    x = torch.randn(2, 64)
    for other in (x, x + 1, x[:1], x.double(), x.T.contiguous().T, torch._neg_view(x)):
        check(first, other)
        check(second, other)  # which shares its plans
    for change in (
        lambda: first.bias.mul_(2),
        lambda: setattr(first.bias, "data", first.bias.half()),
        lambda: setattr(first, "precision", "exact"),
        lambda: first.load_state_dict(second.state_dict()),
    ):
        change()
        check(first, x)
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(first, x).result(), first(x))
    monkeypatch.setattr("octavo.torch.products.linear", None)
    check(first, x + 2)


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


@pytest.mark.parametrize(
    ("options", "replaced"),
    [
        ({}, {"inner"}),
        ({"embeddings": "tied"}, {"table", "inner", "head"}),
        ({"embeddings": True}, {"table", "places", "inner", "head"}),
        ({"embeddings": True, "skip": ["head"]}, {"places", "inner"}),
    ],
)
def test_tied_layers_are_quantized_together_or_not_at_all(options, replaced):
    model = Tied()
    want = model(IDS)
    layers.quantize_linears(model, **options)
    assert {name for name, layer in model.named_children() if hasattr(layer, "qweight")} == replaced
    for same in (model, copy.deepcopy(model), copy.deepcopy(model).double().float()):
        if "head" in replaced:
            assert same.head.qweight is same.table.qweight
        else:
            assert same.head.weight is same.table.weight
        with torch.no_grad():
            assert_near(same(IDS), want)


def test_the_bias_may_be_read_and_written_as_a_plain_tensor():
    original = nn.Linear(64, 8)
    layer = layers.quantize_linears(nn.Sequential(original))[0]
    assert (layer.bias.numpy() == original.bias.detach().numpy()).all()
    assert original.bias.requires_grad
    layer.bias.zero_()
    assert not layer(torch.zeros(1, 64)).any()
    layer.bias = torch.ones(8)
    assert (layer(torch.zeros(1, 64)) == 1).all()


def test_the_buffers_are_the_weights_memory_and_go_with_the_layer():
    layer = layers.QuantizedLinear(qw := ov.quantize(torch.ones(32, 64), 4, 32))
    assert [b.data_ptr() for b in layer.buffers()] == [array.ctypes.data for array in contents(qw).arrays]
    assert sum(b.nbytes for b in layer.buffers()) == qw.nbytes
    swap = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    torch.func.functional_call(layer, swap, torch.ones(64))
    layer(torch.ones(64))
    alive = [weakref.ref(value) for value in (contents(qw).data, *swap.values())]
    del layer, qw, swap
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


@torch.no_grad()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parent_may_read_the_weight_but_not_write_it(mode):
    layer, x = layers.quantize_linears(mlp()).bfloat16()[0], torch.randn(2, 64).bfloat16()
    dense, weight = torch.from_numpy(ov.dequantize(layer.qweight)).bfloat16(), layer.weight
    with mode():
        assert (weight.shape, weight.dtype, weight.device) == (dense.shape, dense.dtype, dense.device)
        assert torch.equal(nn.functional.linear(x, weight, layer.bias), layer(x))
        for read in (lambda w: x @ w.T, lambda w: w.chunk(2)[1].reshape(-1)[3:] * 1, lambda w: w.float()):
            assert torch.equal(read(weight), read(dense))
        for write in (
            lambda: weight.mul_(2),
            lambda: weight.data.zero_(),
            lambda: weight.T[0].fill_(1),
            lambda: weight.__setitem__(0, 1),
            lambda: torch.add(dense, 1, out=weight),
            lambda: setattr(weight, "data", dense),
        ):
            with pytest.raises(RuntimeError, match="cannot be changed in place"):
                write()
    with pytest.raises(TypeError, match="can only be tied"):
        layer.weight = nn.Parameter(dense)


@torch.no_grad()
def test_hooks_go_with_the_layer():
    model, x = mlp(), torch.randn(2, 64)
    plain = model(x)
    model[0]._gain = 3
    handles = [
        model[0].register_forward_pre_hook(lambda layer, args: args[0] * layer._gain),
        model[2].register_forward_hook(lambda layer, args, kwargs, y: -y, with_kwargs=True),
    ]
    want = model(x)
    assert len(swapped(layers.quantize_linears(model))) == 2
    assert_near(model(x), want)
    for handle in handles:
        handle.remove()
    assert_near(model(x), plain)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: setattr(layer, "forward", lambda x: x[:, :32]),
        lambda layer: layer.register_buffer("gain", torch.ones(1)),
    ],
)
def test_a_layer_that_does_more_than_multiply_stays(change):
    model = mlp()
    change(model[0])
    assert list(swapped(layers.quantize_linears(model))) == ["2"]


@torch.no_grad()
def test_calibration_lowers_the_error_of_the_outputs(monkeypatch):
    model = mlp().train()
    mixing = torch.randn(6, 64)
    *batches, x = torch.randn(5, 100, 6) @ mixing + 0.05 * torch.randn(5, 100, 64)
    rounded = layers.quantize_linears(copy.deepcopy(model), 4, 32)
    calibrated = layers.quantize_linears(copy.deepcopy(model), 4, 32, calibration=iter(batches))
    assert (calibrated(x) - model(x)).norm() < 0.6 * (rounded(x) - model(x)).norm()
    assert calibrated.training

    monkeypatch.setattr("octavo.torch.calibrating.ROUND_BYTES", 1)
    mappings = [{"input": batch} for batch in batches]
    assert torch.equal(layers.quantize_linears(mlp(), 4, 32, calibration=mappings)(x), calibrated(x))
    for bad, error, message in [
        ([], ValueError, "no batches"),
        (x, TypeError, "list"),
        ([x / 0], ValueError, "finite"),
    ]:
        with pytest.raises(error, match=message):
            layers.quantize_linears(model, calibration=bad)
    assert not swapped(model)
    assert not model[0]._forward_pre_hooks
