import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import octavo as ov
from tests import oracles
from tests.compare import DTYPES, assert_same, assert_within, rounding


@pytest.mark.parametrize(
    ("interleaved", "want"), [(False, (0.5403, 0, 0.8415, 0)), (True, (0.5403, 0.8415, 0, 0))]
)
def test_the_two_conventions(backend, interleaved, want):
    x = backend.put(np.array([1, 0, 0, 0], np.float32))
    assert_within(backend.get(ov.Rotary(4, interleaved=interleaved)(x, 1)), want, 1e-4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [2, 24, 38])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_whole_and_partial_rotation(backend, rng, interleaved, dim, dtype):
    x, positions = rng.standard_normal((2, 3, 2, 38)).astype(dtype), np.array([[0, 5, 131071], [7, 7, 10**9]])
    got = backend.get(ov.Rotary(dim, 5e5, interleaved=interleaved)(backend.put(x), positions))
    want = np.stack(
        [oracles.rotate(row, where, dim, 5e5, interleaved) for row, where in zip(x, positions, strict=True)]
    )
    assert got.dtype == dtype
    assert_within(got, want, 1e-6 + rounding(dtype) * abs(want))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 512,
        },
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "beta_fast": 16.0,
            "truncate": False,
            "mscale": 0.7,
            "mscale_all_dim": 1.0,
        },
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "attention_factor": 1.5,
        },
    ],
)
def test_scalings_match_transformers(backend, scaling):
    config = LlamaConfig(
        hidden_size=64,
        num_attention_heads=1,
        max_position_embeddings=2048,
        rope_parameters={**scaling, "rope_theta": 1e4},
    )
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
    angles = 50 * oracles.f64(frequencies)
    got = ov.Rotary(64, scaling=scaling)(backend.put(np.repeat([1.0, 0.0], 32)), 50)
    assert_within(backend.get(got), gain * np.concatenate([np.cos(angles), np.sin(angles)]), 1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_equals_unfused_with_the_callers_tables(backend, rng, interleaved):
    angles = np.arange(9)[:, None] / 1e4 ** (np.arange(6) / 6)
    given = ov.Rotary.from_tables(
        backend.put(np.cos(angles)), backend.put(np.sin(angles)), interleaved=interleaved
    )
    computed, (q, k, v) = (
        ov.Rotary(12, interleaved=interleaved),
        map(backend.put, rng.standard_normal((3, 1, 9, 2, 16), np.float32)),
    )
    want = ov.fused_attention(computed(q, np.arange(9)), computed(k, np.arange(9)), v, causal=True)
    assert_same(
        backend, backend.get(ov.fused_attention(q, k, v, rope=given, causal=True)), backend.get(want), 1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ov.Rotary(5), "dim must be even"),
        (lambda: ov.Rotary(4, 0), "theta must be above 0"),
        (lambda: ov.Rotary(4, scaling={"rope_type": "longrope"}), "rope_type must be one of"),
        (lambda: ov.Rotary(4, scaling={"factor": 2}), "rope_type must be one of"),
        (lambda: ov.Rotary(4, scaling={"rope_type": "linear"}), "needs factor"),
        (
            lambda: ov.Rotary(4, scaling={"type": "linear", "factor": 2, "beta_fast": 1}),
            "does not support beta_fast",
        ),
        (lambda: ov.Rotary(4)(np.ones((3, 2, 4)), [1, 2]), r"positions must broadcast to \(3,\)"),
        (lambda: ov.Rotary(4)(np.ones(4), -1), "positions must be from 0"),
        (lambda: ov.Rotary.from_tables(np.ones((3, 2)), np.ones((3, 3))), "cos and sin must both be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
