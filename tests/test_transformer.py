import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo as ov
from octavo.attention.kernels import kernels_for
from octavo.core.device import device_named
from tests import oracles
from tests.compare import DTYPES, assert_same, assert_same_bits, assert_within, rounding


@pytest.mark.parametrize("width", [1, 15, 16, 33, 576, 20001])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norms(backend, rng, width, dtype):
    x, (weight, bias) = (
        (rng.standard_normal((2, 1, 2 * width)) + 3).astype(dtype),
        rng.standard_normal((2, width), np.float32),
    )
    view = backend.put(x)[..., ::2]
    for got, want in (
        (ov.rms_norm(view, backend.put(weight), 1e-3), oracles.norm(x[..., ::2], weight, eps=1e-3)),
        (
            ov.layer_norm(view, backend.put(weight), backend.put(bias), 1e-3),
            oracles.norm(x[..., ::2], weight, bias, 1e-3, True),
        ),
    ):
        assert got.dtype == dtype
        assert_within(backend.get(got), want, 3e-6 + (rounding(dtype) + 2e-7) * abs(want))


def test_norms_of_extreme_rows(backend):
    x = np.array([[0, 0], [3e30, -4e30], [3e-30, 4e-30], [1e6, 1e6 + 1], [np.nan, 1]], np.float32)
    for got, centred in (
        (ov.rms_norm(backend.put(x), None, 0), False),
        (ov.layer_norm(backend.put(x), None, None, 0), True),
    ):
        got = backend.get(got)
        assert_within(got[:4], [[0, 0], *oracles.norm(x[1:4], eps=0, centred=centred)], 1e-6)
        assert np.isnan(got[4]).all()
    assert ov.rms_norm(backend.put(x[:0]), None).shape == (0, 2)
    with pytest.raises(ValueError, match=r"rms_norm: weight must have shape \(2,\)"):
        ov.rms_norm(backend.put(x), backend.put(np.ones(3)))
    with pytest.raises(ValueError, match="eps must be at least 0"):
        ov.layer_norm(backend.put(x), None, eps=-1)


def make_layers(
    backend,
    rng,
    count=2,
    storage=8,
    gated=True,
    biased=True,
    head_norms=False,
    heads=(4, 2, 8),
    width=40,
    inner=24,
):
    """Layers for the stack, and the dense weights that they mean."""
    n_heads, n_kv_heads, dim = heads
    shapes = {
        "qkv": ((n_heads + 2 * n_kv_heads) * dim, width),
        "out": (width, n_heads * dim),
        "up": (inner << gated, width),
        "down": (width, inner),
    }
    given, dense = [], []
    for _ in range(count):
        plain = {name: rng.standard_normal(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        plain |= {name: rng.uniform(0.5, 1.5, width) for name in ("attn_norm", "ffn_norm")}
        plain |= {f"{name}_bias": rng.standard_normal(len(w)) / 4 for name, w in plain.items() if biased}
        plain |= {name: rng.uniform(0.5, 1.5, dim) for name in ("q_norm", "k_norm") if head_norms}
        layer = {name: backend.put(w) for name, w in plain.items()}
        for name in shapes:
            if storage in (8, 4):
                layer[name] = ov.quantize(layer[name], storage, 32)
                plain[name] = backend.get(ov.dequantize(layer[name]))
            else:
                plain[name] = plain[name].astype(storage)
                layer[name] = backend.put(plain[name])
        given.append(layer)
        dense.append(plain)
    return given, dense


@settings(max_examples=40)
@given(st.data())
def test_random_stacks(backend, data):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    rng, heads = (
        np.random.default_rng(data.draw(st.integers(0, 2**32 - 1))),
        draw((4, 2, 8), (3, 3, 6), (2, 1, 32)),
    )
    shared = {
        "n_heads": heads[0],
        "n_kv_heads": heads[1],
        "activation": draw("swiglu", "geglu", "gelu", "gelu_tanh", "relu", "silu", None),
        "pre_norm": draw(True, False),
        "residual_scale": draw(1.0, 1.4),
        "eps": draw(1e-5, 1e-2),
        "window": draw(None, 3),
        "softcap": draw(None, 2.0),
        "scale": draw(None, 0.2),
    }
    norm, rope_dim, precision = draw("rms", "layer"), draw(None, heads[2], 4), draw("exact", "fast")
    gated = shared["activation"] in ("swiglu", "geglu")
    layers, dense = make_layers(
        backend, rng, draw(1, 2), draw(8, 4, *DTYPES), gated, draw(True, False), draw(False, True), heads
    )
    stack = ov.TransformerStack(
        layers, norm=norm, rope=rope_dim and ov.Rotary(rope_dim), precision=precision, **shared
    )
    x, lengths = rng.standard_normal((3, 7, 40), np.float32), draw([7, 7, 7], [7, 0, 4])
    if draw(False, True):
        got = backend.get(stack(backend.put(x), lengths=lengths))
    else:
        cache, rows = stack.new_cache(4, 7, dtype="float32", page_size=draw(None, 2)), [3, 0, 1]
        parts = [(0, 5), (5, 6), (6, 7)]
        pieces = [
            stack(backend.put(x[:, a:b]), cache=cache, rows=rows, lengths=np.clip(lengths, a, b) - a)
            for a, b in parts
        ]
        got = np.concatenate(list(map(backend.get, pieces)), axis=1)
    for row, length in enumerate(lengths):
        assert not got[row, length:].any()
        if length:
            want = oracles.layers(
                x[row, :length], dense, norm_kind=norm, rope_dim=rope_dim, causal=True, **shared
            )
            assert_within(got[row, :length], want, (5e-6 if precision == "exact" else 2e-4) * abs(want).max())


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_stacks_precision_reaches_attention(backend, rng, monkeypatch, precision):
    kernels = kernels_for(device_named("test", backend.device))
    attend, asked = kernels.attend, []
    monkeypatch.setattr(kernels, "attend", lambda *args: asked.append(args[-1]) or attend(*args))
    layers, _ = make_layers(backend, rng, 2, 8)
    stack = ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, precision=precision)
    stack(backend.put(np.ones((1, 3, 40), np.float32)), cache=stack.new_cache(1, 3, dtype="int8"))
    assert asked == [precision] * 2


@pytest.mark.parametrize("storage", [8, 4, "same"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("tokens", [3, 12, 20, 70])
def test_16_bit_activations_and_weights(backend, rng, storage, dtype, tokens):
    layers, dense = make_layers(backend, rng, 1, dtype if storage == "same" else storage)
    stack, x = (
        ov.TransformerStack(layers, n_heads=4, n_kv_heads=2),
        rng.standard_normal((1, tokens, 40)).astype(dtype),
    )
    got = backend.get(stack(backend.put(x), cache=stack.new_cache(1, tokens, dtype=dtype)))
    want = oracles.layers(x[0], dense, n_heads=4, n_kv_heads=2, causal=True)
    assert got.dtype == dtype
    assert_within(got[0], want, 6 * rounding(dtype) * abs(want).max())


def test_the_stack_gives_the_bits_of_the_public_operations(backend, rng):
    (layers, _), rope = make_layers(backend, rng, biased=False), ov.Rotary(8)
    x = h = backend.put(rng.standard_normal((2, 5, 40), np.float32))
    for w in layers:
        qkv = ov.linear(ov.rms_norm(h, w["attn_norm"]), w["qkv"]).reshape(2, 5, 8, 8)
        o = ov.fused_attention(qkv[:, :, :4], qkv[:, :, 4:6], qkv[:, :, 6:], rope=rope, causal=True)
        h = ov.linear(o.reshape(2, 5, 32), w["out"], residual=h)
        h = ov.linear(
            ov.linear(ov.rms_norm(h, w["ffn_norm"]), w["up"], activation="swiglu"), w["down"], residual=h
        )
    assert_same(
        backend,
        backend.get(ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, rope=rope)(x)),
        backend.get(h),
        1e-5,
    )


def test_a_prefix_can_be_stored_or_forked(backend, rng):
    stack = ov.TransformerStack(
        make_layers(backend, rng)[0], n_heads=4, n_kv_heads=2, rope=ov.Rotary(8), window=[None, 4]
    )
    x, cache = backend.put(rng.standard_normal((1, 9, 40), np.float32)), stack.new_cache(3, 9, page_size=4)
    stack(x[:, :6], cache=cache, rows=[0])
    keys, values = zip(*(cache.read(layer, 0) for layer in range(2)), strict=True)
    cache.append([k[None] for k in keys], [v[None] for v in values], rows=[1])
    cache.fork(0, 2)
    want, *others = (backend.get(stack(x[:, 6:], cache=cache, rows=[row])) for row in range(3))
    for got in others:
        assert_same_bits(got, want)


def test_a_mask_without_causality(backend, rng):
    (layers, dense), x = make_layers(backend, rng), rng.standard_normal((2, 6, 40), np.float32)
    mask = rng.standard_normal((2, 4, 6, 6), np.float32)
    got = ov.TransformerStack(layers, n_heads=4, n_kv_heads=2, precision="exact")(
        backend.put(x), causal=False, mask=backend.put(mask)
    )
    for row in range(2):
        assert_within(
            backend.get(got)[row],
            oracles.layers(x[row], dense, n_heads=4, n_kv_heads=2, mask=mask[row]),
            3e-5,
        )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"down": None}, {}, r"layers\[1\] has no 'down'"),
        ({"gate": np.ones(3)}, {}, r"layers\[1\]\['gate'\] is not one of"),
        ({"out": np.ones((32, 40))}, {}, r"layers\[1\]\['out'\] must have shape \(40, 32\)"),
        ({"qkv_bias": np.ones(40)}, {}, r"\['qkv_bias'\] must have shape \(64,\)"),
        ({}, {"activation": "gelu"}, r"\['down'\] must have shape \(40, 48\)"),
        ({}, {"n_kv_heads": 3}, "n_heads must be a multiple"),
        ({}, {"norm": "batch"}, "norm must be one of"),
        ({}, {"window": [4]}, "window must have an entry for each of 2 layers"),
    ],
)
def test_bad_layers_are_named(backend, rng, change, options, message):
    layers, _ = make_layers(backend, rng)
    layers[1] |= {name: w if w is None else backend.put(w) for name, w in change.items()}
    with pytest.raises(ValueError, match=message):
        ov.TransformerStack(layers, **{"n_heads": 4, "n_kv_heads": 2, **options})


def test_bad_calls_change_nothing(backend, rng):
    layers, _ = make_layers(backend, rng)
    rope = ov.Rotary.from_tables(*np.ones((2, 5, 4)))
    stack, other = (
        ov.TransformerStack(some, n_heads=4, n_kv_heads=2, rope=rope) for some in (layers, layers[:1])
    )
    cache, x = stack.new_cache(1, 4), backend.put(np.zeros((1, 6, 40), np.float32))
    for message, call in {
        "5 new tokens at position 0 overflow": lambda: stack(x[:, :5], cache=cache),
        "position 5 is past the rope tables": lambda: stack(x),
        "x must have shape": lambda: stack(x[..., :8], cache=cache),
        "the cache must have": lambda: other(x[:, :1], cache=cache),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.lengths.tolist() == [0]
