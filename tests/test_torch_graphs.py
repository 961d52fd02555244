"""Every way that PyTorch has of recording or transforming a model gives the eager result, or refuses."""

import io

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import octavo as ov
from octavo.torch import attention, quantize_linears
from tests import oracles
from tests.compare import assert_within

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 64)
        self.norm = nn.LayerNorm(64)
        self.qkv = nn.Linear(64, 96)
        self.out = nn.Linear(32, 8, bias=False)

    def forward(self, ids):
        qkv = self.qkv(self.norm(self.table(ids))).unflatten(-1, (3, 2, 16))
        mixed = attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], causal=True, window=3)
        return self.out(mixed.flatten(2).to(self.out.weight.dtype))


def block(seed=0):
    torch.manual_seed(seed)
    return quantize_linears(Block().eval(), 8, 32, embeddings=True)


def draw(*shape):
    return torch.randint(16, shape)


def through_file(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


def exported(model, ids, **options):
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    with torch.enable_grad():
        program = torch.export.export(model, (ids,), dynamic_shapes=shapes, **options)
    return through_file(torch.export.save, torch.export.load, program).module()


RECORDERS = {
    "compile": lambda model, ids: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
    "export": exported,
    "strict export": lambda model, ids: exported(model, ids, strict=True),
    "jit.trace": lambda model, ids: through_file(torch.jit.save, torch.jit.load, torch.jit.trace(model, ids)),
    "fx": lambda model, ids: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, ids: make_fx(model)(ids),
}


@torch.no_grad()
@pytest.mark.parametrize("name", RECORDERS)
def test_a_recorded_model_gives_the_same_bits(name):
    model = block()
    recorded = RECORDERS[name](model, draw(2, 5))
    for ids in [draw(2, 5)] + [draw(3, 7)] * (name != "make_fx"):
        assert torch.equal(recorded(ids), model(ids))


@torch.no_grad()
def test_a_compiled_model_follows_its_state():
    model, other, ids = block(), block(1), draw(2, 5)
    compiled = RECORDERS["compile"](model, ids)
    compiled(ids)
    model.load_state_dict(other.state_dict())
    assert torch.equal(compiled(ids), other(ids))


@torch.no_grad()
def test_octavos_own_functions_break_a_graph_and_refuse_a_trace():
    layer, x = block().out, torch.randn(2, 32)
    qw = layer.qweight

    def function(x):
        return ov.linear(x * 2, qw) + x @ qw.T

    compiled = torch.compile(function, backend="eager")
    for other in (x, x + 1):
        assert torch.equal(compiled(other), function(other))
    for name in ("jit.trace", "make_fx"):
        with pytest.raises(TypeError, match="cannot record"):
            RECORDERS[name](function, x)
    with pytest.raises(TypeError, match="cannot be scripted"):
        torch.jit.script(layer)


def test_the_operators_pass_opcheck():
    model, ops = block(), torch.ops.octavo
    weight = model.qkv.weight_parts.operands()
    q, k = torch.randn(2, 4, 3, 16).transpose(1, 2), torch.randn(2, 5, 2, 16)
    for operator, args in [
        (ops.linear, (torch.randn(64, 3).T, *weight, model.qkv.bias.detach(), "fast")),
        (ops.embedding, (draw(2, 3), *weight)),
        (ops.dequantize, weight),
        (ops.attention, (q, k, k + 1, torch.randn(3, 5), torch.randn(4), True, 0.2, 4, 9.0)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_an_operator_checks_its_tensors():
    codes, scales, columns, description = block().qkv.weight_parts.operands()
    for weight, message in [
        ((codes[:-64], scales, columns, description), "packed codes must be"),
        ((codes, scales.float(), columns, description), "packed scales must be"),
        ((codes, scales, torch.zeros(64, dtype=torch.int32), description), "packed columns must be None"),
        ((codes, scales, columns, description.replace("cpu", "cuda")), "packed for cuda"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch.ops.octavo.linear(torch.ones(64), *weight, None, "fast")


def test_attention_against_the_oracle():
    q, k, v = torch.randn(3, 1, 6, 2, 16)
    want, _ = oracles.attend(*(x[0].numpy() for x in (q, k, v)), causal=True, window=3, softcap=2.0)
    for queries in (q, nn.Parameter(q, requires_grad=False)):  # directly, and through the dispatcher
        assert_within(attention(queries, k, v, causal=True, window=3, softcap=2.0)[0], want, 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_dtype_that_pytorch_would(mode, dtype):
    layer, x = block().qkv, torch.randn(1, 2, 3, 64)
    with mode():
        want = layer(x.to(dtype))
        with torch.autocast("cpu", dtype):
            assert (layer(x).dtype, attention(x, x, x).dtype) == (dtype, dtype)
            assert torch.equal(layer(x), want)
            assert layer(x.double()).dtype == torch.float64


def test_autocast_within_a_compiled_model():
    model, ids = block(), draw(2, 5)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        got = RECORDERS["compile"](model, ids)(ids)
        assert got.dtype == torch.bfloat16
        assert torch.equal(got, model(ids))


@torch.no_grad()
def test_vmap_and_functional_calls():
    models, ids = [block(), block(1)], draw(3, 2, 5)
    assert torch.equal(torch.vmap(models[0])(ids), torch.stack([models[0](batch) for batch in ids]))

    def call(state):
        return torch.func.functional_call(models[0], state, ids[0])

    stacked = torch.func.stack_module_state(models)
    assert torch.equal(torch.vmap(call)(stacked), torch.stack([model(ids[0]) for model in models]))
    assert torch.equal(
        call(dict(models[1].named_buffers()) | dict(models[1].named_parameters())), models[1](ids[0])
    )
    with pytest.raises(AttributeError, match="named_buffers"):
        call(models[1].state_dict())


@torch.no_grad()
def test_fake_tensors_give_shapes():
    model = block()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(draw(2, 5)).shape == (2, 5, 8)


def test_no_derivative_is_silently_zero():
    layer, x = block().out, torch.ones(32)
    program = torch.export.export(layer, (x,)).module()
    for derive in (
        lambda: torch.func.grad(lambda x: layer(x).sum())(x),
        lambda: torch.func.jvp(layer, (x,), (x,)),
        lambda: torch.func.jacfwd(layer)(x),
        lambda: program(x.clone().requires_grad_()).sum().backward(),
        lambda: attention(*torch.ones(3, 1, 1, 1, 8, requires_grad=True)),
    ):
        with pytest.raises(ValueError, match="only infers"):
            derive()
