import warnings

import numpy as np
import pytest
import torch

import octavo as ov
from tests import oracles
from tests.attending import F16, F32, attention, normal, tolerance
from tests.compare import BF16, DTYPES, assert_same_bits, assert_within


def filled(values, dim=4, dtype=F32):
    """(1, tokens, 1, dim), each token's vector holding one number."""
    return np.repeat(np.array(values, dtype).reshape(1, -1, 1, 1), dim, axis=3)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_kernel(backend, rng, dtype, dim, int8, softcap):
    cache = ov.KVCache(1, 1, dim, 300, dtype="int8" if int8 else dtype, device=backend.device)
    cache.append(*map(backend.put, normal(rng, 2, 1, 230, 1, dim)))
    for tokens in (35, 1):
        q, (k, v) = (
            normal(rng, 1, tokens, 4, dim, dtype=dtype),
            normal(rng, 2, 1, tokens, 1, dim, dtype=dtype),
        )
        got = attention(backend, q, k, v, cache=cache, softcap=softcap)
        want, _ = oracles.attend(q[0], *map(backend.get, cache.read(0)), causal=True, softcap=softcap)
        assert_within(got[0], want, tolerance(backend, dtype) / 3)


@pytest.mark.parametrize(("tokens", "keys", "dim"), [(1, 4096, 128), (700, 700, 64), (1, 20000, 256)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_full_size(backend, rng, tokens, keys, dim, dtype):
    if backend.small and (tokens > 1 or dtype != F16):
        pytest.skip("full sizes need a real GPU")
    q, (k, v) = normal(rng, 1, tokens, 4, dim, dtype=dtype), normal(rng, 2, 1, keys, 1, dim, dtype=dtype)
    cache = ov.KVCache(1, 1, dim, keys, dtype=dtype, device=backend.device)
    got = attention(backend, q, k, v, cache=cache)
    assert_within(got[0], oracles.attend(q[0], k[0], v[0], causal=True)[0], tolerance(backend, dtype))


def test_more_sequences_than_a_grid_dimension_holds(backend, rng):
    q, k, v = normal(rng, 3, 70000, 1, 1, 16, dtype=F16)
    if backend.small:  # the emulator has time for the append only
        cache = ov.KVCache(70000, 1, 16, 1, page_size=1, device=backend.device)
        cache.append(backend.put(k), backend.put(v))
        assert_same_bits(backend.get(cache.read(69999)[1]), v[-1])
    else:
        assert_same_bits(attention(backend, q, k, v), v)


@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths"])
def test_one_length_without_the_other_warns_of_padded_self_attention(backend, rng, name):
    q, k, v = normal(rng, 3, 1, 6, 1, 8)
    with pytest.warns(UserWarning, match=f"{name} without .* pass both") as caught:
        got = attention(backend, q, k, v, causal=True, **{name: [4]})
    assert caught[0].filename.endswith("attending.py")  # the caller's line
    queries, keys = (4, 6) if name == "q_lengths" else (6, 4)
    want, _ = oracles.attend(q[0, :queries], k[0, :keys], v[0, :keys], causal=True)
    assert_within(got[0, :queries], want, 1e-5)
    with warnings.catch_warnings(action="error"):
        attention(backend, q, k, v, q_lengths=[4], kv_lengths=[4])
        attention(backend, q[:, :5], k, v, **{name: [4]})
        attention(backend, q, k, v, q_lengths=[4], cache=ov.KVCache(1, 1, 8, 6, device=backend.device))


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "additive"])
def test_against_torch(backend, rng, kind):
    q, k, v = normal(rng, 2, 33, 6, 32), *normal(rng, 2, 2, 33, 2, 32)
    mask = {"bool": rng.random((2, 1, 33, 33)) < 0.8, "additive": normal(rng, 6, 33, 33)}.get(kind)
    want = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(x).transpose(1, 2) for x in (q, k, v)),
        attn_mask=None if mask is None else torch.from_numpy(mask),
        is_causal=kind == "causal",
        scale=0.3,
        enable_gqa=True,
    )
    assert_within(
        attention(backend, q, k, v, mask=mask, causal=kind == "causal", scale=0.3), want.transpose(1, 2), 1e-5
    )


def test_a_later_token_that_is_nan_does_not_reach_earlier_ones(rng):
    q, k, v = normal(rng, 3, 1, 40, 1, 16)
    want = ov.fused_attention(q[:, :33], k[:, :33], v[:, :33], causal=True)
    k[:, 33] = v[:, 33] = np.nan
    got = ov.fused_attention(q, k, v, causal=True)
    assert_same_bits(got[:, :33], want)
    assert np.isnan(got[:, 33:]).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestKnownValues:
    def test_queries_are_the_newest_positions(self, backend, dtype):
        got = attention(
            backend,
            filled([0, 0], 8, dtype),
            filled([1] * 5, 8, dtype),
            filled(range(1, 6), 8, dtype),
            causal=True,
        )
        assert_within(got, filled([2.5, 3], 8), 1e-6)

    def test_a_window_counts_the_querys_own_key(self, backend, dtype):
        q, k, v = (filled(x, 8, dtype) for x in ([0], [1] * 6, range(1, 7)))
        assert_within(attention(backend, q, k, v, causal=True, window=3), filled([5], 8), 1e-6)

    def test_large_scores_do_not_overflow(self, backend, dtype):
        assert_within(
            attention(backend, *(filled(x, 128, dtype) for x in ([40], [40, 40], [1, 3]))),
            filled([2], 128),
            1e-6,
        )

    def test_a_hidden_key_stays_hidden(self, backend, dtype):
        q, k, v = (filled(x, 8, dtype) for x in ([0], [0, 0], [2, 100]))
        assert_within(attention(backend, q, k, v, softcap=1, mask=np.array([True, False])), filled([2], 8), 0)
        assert_within(attention(backend, q, k, v, mask=np.array([-1e6, -np.inf])), filled([2], 8), 0)

    def test_lse_is_a_natural_log_and_halves_merge(self, backend, dtype):
        q, k, v = (backend.put(filled(x, 8, dtype)) for x in ([0], [1] * 4, [1, 2, 3, 6]))
        halves = [ov.fused_attention(q, k[:, i : i + 2], v[:, i : i + 2], return_lse=True) for i in (0, 2)]
        for o, lse in (
            ov.fused_attention(q, k, v, return_lse=True),
            ov.merge_attention(*halves[0], *halves[1]),
        ):
            assert_within(backend.get(o), filled([3], 8), 1e-6)
            assert_within(backend.get(lse), [[[np.log(4)]]], 1e-6)

    def test_nothing_to_attend_to(self, backend, dtype):
        cache = ov.KVCache(2, 1, 8, 4, dtype=dtype, device=backend.device)
        v = backend.put(np.repeat(filled([1, 2, 3], 8), 2, axis=0))
        cache.append(v, v, lengths=[0, 3])
        o, lse = ov.fused_attention(backend.put(np.zeros((2, 1, 1, 8), dtype)), cache=cache, return_lse=True)
        assert_within(backend.get(o), np.concatenate([filled([0], 8), filled([2], 8)]), 1e-6)
        assert_within(backend.get(lse).ravel(), [-np.inf, np.log(3)], 1e-6)
        merged, total = map(backend.get, ov.merge_attention(o, lse, o, lse))
        assert_within(merged, backend.get(o), 1e-6)
        assert_within(total.ravel(), [-np.inf, np.log(6)], 1e-6)

    def test_nan_in_a_query_stays_in_its_head(self, backend, rng, dtype):
        q, k, v = normal(rng, 3, 1, 3, 2, 8, dtype=dtype)
        q[0, 1, 0, 3] = np.nan
        bad = np.isnan(attention(backend, q, k, v).astype(float))
        assert bad[0, 1, 0].all()
        assert bad.sum() == 8


def test_merging_uneven_parts(backend, rng):
    q, (k, v) = normal(rng, 2, 3, 4, 20), normal(rng, 2, 2, 50, 2, 20)
    parts = [
        ov.fused_attention(*map(backend.put, (q, k[:, s], v[:, s])), return_lse=True)
        for s in (slice(7), slice(7, 50))
    ]
    o, lse = map(backend.get, ov.merge_attention(*parts[0], *parts[1]))
    for row in range(2):
        want, want_lse = oracles.attend(q[row], k[row], v[row])
        assert_within(o[row], want, 1e-5)
        assert_within(lse[row], want_lse, 1e-5)


@pytest.mark.filterwarnings("ignore:.*pass both")
def test_scalars_and_lengths_of_any_type(backend, rng):
    q, k, v = normal(rng, 3, 2, 4, 1, 8)
    want = attention(backend, q, k, v, scale=2.0, kv_lengths=[2, 4])
    for scale, dtype in ((2, np.int32), (np.float32(2), np.int64), (np.int8(2), np.uint8)):
        assert_same_bits(attention(backend, q, k, v, scale=scale, kv_lengths=np.array([2, 4], dtype)), want)
    assert_same_bits(
        attention(backend, *map(oracles.f64, (q, k, v)), scale=2, kv_lengths=[2, 4]), oracles.f64(want)
    )


def test_out_and_empty_sizes(backend, rng):
    q, k, v = normal(rng, 3, 2, 4, 2, 8)
    parent = backend.put(np.zeros((2, 2, 4, 16), F32))
    out = parent[..., ::2].transpose(0, 2, 1, 3)
    assert ov.fused_attention(*map(backend.put, (q, k, v)), out=out) is out
    assert_same_bits(backend.get(out).copy(), attention(backend, q, k, v))
    assert not backend.get(parent)[..., 1::2].any()
    assert attention(backend, q[:0], k[:0], v[:0]).shape == (0, 4, 2, 8)
    assert attention(backend, q[:, :0], k, v).shape == (2, 0, 2, 8)
    assert not attention(backend, q, k[:, :0], v[:, :0], rope=ov.Rotary(8)).any()


Q, K = np.zeros((2, 3, 4, 8), F32), np.zeros((2, 3, 2, 8), F32)


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ((Q[0], K, K), {}, ValueError, "q must have shape"),
        ((Q, K), {}, ValueError, "pass both k and v"),
        ((Q, K, K[:, :2]), {}, ValueError, "v must have shape"),
        ((Q[..., :4], K[..., :4], K), {}, ValueError, "v must have shape .* or a narrower last axis"),
        ((Q, K, K[..., :0]), {}, ValueError, "v must have shape"),
        ((Q, K, K[..., :4]), {}, ValueError, r"the cache holds .* = \(2, 8, 8\); got \(2, 8, 4\)"),
        ((Q, K, K.astype(F16)), {}, TypeError, "k and v must have one dtype"),
        ((Q[:, :, :3], K, K), {}, ValueError, "n_heads must be a multiple of n_kv_heads"),
        ((Q, K[:1], K[:1]), {}, ValueError, "q and k must agree"),
        ((Q, K[:, :, :1], K[:, :, :1]), {}, ValueError, "the cache holds"),
        ((Q[:1], K[:1], K[:1]), {}, ValueError, "the batch has 1 rows and the cache 2"),
        ([np.zeros((2, 1, 2, 577))] * 3, {}, ValueError, "head_dim must be from 1 to 576"),
        ((Q, K, K), {"rows": [1, 1]}, ValueError, "rows must differ"),
        ((Q, K, K), {"rows": [0, 2]}, ValueError, "rows must be from 0 to 1"),
        ((Q, K, K), {"q_lengths": [1, 4]}, ValueError, "q_lengths must be from 0 to 3"),
        ((Q, K, K), {"q_lengths": [1.0, 2.0]}, TypeError, "q_lengths must hold integers"),
        ((Q, K, K), {"kv_lengths": [1, 1]}, ValueError, "kv_lengths is for calls without a cache"),
        ((Q, K, K), {"window": 2, "causal": False}, ValueError, "window needs causal"),
        ((Q, K, K), {"window": 0}, ValueError, "window must be from 1"),
        ((Q, K, K), {"softcap": -1}, ValueError, "softcap must be at least 0"),
        ((Q, K, K), {"scale": float("nan")}, ValueError, "scale must be finite"),
        ((Q, K, K), {"causal": "yes"}, TypeError, "causal must be True or False"),
        ((Q, K, K), {"mask": np.ones((3, 2), bool)}, ValueError, "mask must broadcast"),
        ((Q, K, K), {"mask": np.ones((3, 3), int)}, TypeError, "mask must be bool or float"),
        ((Q, K, K), {"alibi_slopes": np.ones(2)}, ValueError, "alibi_slopes must have shape"),
        ((Q, K, K), {"sinks": np.ones(2)}, ValueError, "sinks must have shape"),
        ((Q, K, K), {"rope": ov.Rotary(16)}, ValueError, "rope rotates 16 channels"),
        (
            (Q, K, K),
            {"rope": ov.Rotary.from_tables(*np.ones((2, 2, 4)))},
            ValueError,
            "position 2 is past the rope tables",
        ),
        ((Q, K, K), {"out": Q[:1]}, ValueError, "out must have shape"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(backend, arrays, options, error, message):
    cache = ov.KVCache(2, 2, 8, 8, page_size=2, device=backend.device)
    with pytest.raises(error, match=f"fused_attention: {message}"):
        attention(backend, *arrays, cache=cache, **options)
    assert (cache.lengths.tolist(), cache.free_pages) == ([0, 0], 8)
