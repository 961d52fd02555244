"""`precision="fast"` on an int8 cache: within the bound that docs/attention.md states, with the same bits."""

import numpy as np
import pytest

import octavo as ov
from tests import oracles
from tests.attending import attention, normal, tolerance
from tests.compare import assert_same_bits, assert_within

PAGING = {"contiguous": {}, "pages of 16": {"page_size": 16}, "pages of 5": {"page_size": 5}}
paging = pytest.mark.parametrize("pages", PAGING.values(), ids=PAGING)


def cache_of(k, v, **pages):
    batch, keys, heads, dim = k.shape
    cache = ov.KVCache(batch, heads, dim, keys, dtype="int8", **pages)
    cache.append(k, v)
    return cache


def fast(q, cache, **options):
    return ov.fused_attention(q, cache=cache, precision="fast", **options)


def assert_within_the_bound(q, cache, alibi_slopes=None, **options):
    """Against float64 on what the cache holds. The terms in 1e-6 are for the arithmetic in float32."""
    got, got_lse = fast(q, cache, return_lse=True, alibi_slopes=alibi_slopes, **options)
    q = q[0].astype(np.float64)
    k, v = (x.astype(np.float64) for x in cache.read(0))
    options = {"causal": True, "slopes": alibi_slopes, **options}
    want, want_lse = oracles.attend(q, k, v, **options)
    largest_values, _ = oracles.attend(q, k, abs(v).max(-1, keepdims=True), **options)
    key_norms = np.repeat(abs(k).sum(-1).max(0), q.shape[1] // k.shape[1])
    logit_error = options.get("scale", q.shape[-1] ** -0.5) * abs(q).max(-1) * key_norms * 2.0**-16
    assert_within(got_lse[0], want_lse, logit_error + 2e-6 * (1 + abs(np.nan_to_num(want_lse, neginf=0))))
    assert_within(got[0], want, (np.expm1(2 * logit_error[..., None]) + 2.0**-8) * largest_values)
    return got[0], want


@paging
@pytest.mark.parametrize("dim", [1, 7, 18, 40, 64, 80, 128, 200, 256])
def test_every_shape_of_tile(rng, dim, pages):
    """Roundings do not all fall one way, so on ordinary data the error is far inside the bound."""
    cache = cache_of(*normal(rng, 2, 1, 531, 2, dim), **pages)
    for tokens, group in ((1, 1), (1, 2), (1, 3), (1, 4), (3, 3), (13, 1), (290, 2)):
        got, want = assert_within_the_bound(normal(rng, 1, tokens, 2 * group, dim), cache)
        assert_within(got, want, 1e-4)


def options_for(rng, tokens, keys):
    keep = rng.random((4, tokens, keys)) < 0.7
    keep[0] = False
    keep[1, :, :256] = False
    return [
        {"causal": False},
        {"window": 1},
        {"window": 37},
        {"window": 300, "softcap": 2.0},
        {"scale": 1.5},
        {"mask": keep},
        {"mask": np.where(keep, normal(rng, *keep.shape), -np.inf).astype(np.float32)},
        {"alibi_slopes": np.float32([0.5, 0.1, 0.01, 0]), "sinks": np.float32([9, 0, -3, 2])},
    ]


@paging
@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_options(rng, threads, tokens, pages):
    threads(2)
    cache = cache_of(*normal(rng, 2, 1, 601, 2, 48), **pages)
    for options in options_for(rng, tokens, 601):
        got, want = assert_within_the_bound(normal(rng, 1, tokens, 4, 48), cache, **options)
        assert_within(got, want, 2e-3 if "scale" in options else 3e-4)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("tokens", [1, 40])
def test_outliers_in_queries_keys_and_values(rng, tokens, dim):
    q = normal(rng, 1, tokens, 4, dim)
    k, v = normal(rng, 2, 1, 400, 1, dim)
    q[..., 3] *= 10
    k[..., dim - 1] += 200
    k[0, np.arange(400), 0, rng.integers(0, dim - 1, 400)] = 15
    v[:, 7] *= 1000
    v[:, 300] = 0
    assert_within_the_bound(q, cache_of(k, v))


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_largest_sums_fit(tokens):
    """Every code of the queries, keys, weights and values is the largest, over a whole tile and head."""
    ones = np.ones((1, 512, 1, 256), np.float32)
    got, lse = fast(ones[:, :tokens], cache_of(-ones, ones), causal=False, return_lse=True)
    assert_within(got, ones[:, :tokens], 1e-6)
    assert_within(lse, np.full(lse.shape, np.log(512) - 16), 1e-5)


@pytest.mark.parametrize(("keys", "values"), [(2.0**-90, 2.0**100), (2.0**100, 2.0**-80)])
def test_the_range_of_float32_is_kept(rng, keys, values):
    q = normal(rng, 1, 5, 2, 64)
    k, v = normal(rng, 2, 1, 300, 1, 64)
    want = fast(q, cache_of(k, v)) * values
    assert_same_bits(fast(q / keys, cache_of(k * keys, v * values)), want)


def test_zeros(rng):
    k, v = normal(rng, 2, 1, 40, 1, 16)
    q = normal(rng, 1, 1, 2, 16)
    assert_within_the_bound(0 * q, cache_of(k, v))
    assert not fast(q, cache_of(0 * k, 0 * v)).any()


@paging
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3), ids=["q", "k", "v"])
def test_what_is_not_finite_reaches_just_the_queries_that_see_it(rng, operand, bad, pages):
    q, k, v = arrays = normal(rng, 3, 1, 300, 1, 32)
    want = fast(q, cache_of(k, v, **pages), window=20)
    arrays[operand, 0, 251, 0, 5] = bad
    seen = np.zeros(300, bool)
    seen[251 : 252 if operand == 0 else 271] = True
    cache = cache_of(k, v, **pages)
    whole = fast(q, cache, window=20)
    assert np.isnan(whole[:, seen]).all()
    assert_same_bits(whole[:, ~seen], want[:, ~seen])
    for last in (271, 270, 251, 250):  # each as a decode step, with the later tokens still in memory
        cache.truncate(last + 1)
        step = fast(q[:, last : last + 1], cache, window=20)
        np.testing.assert_array_equal(step[:, 0], whole[:, last])


def test_only_a_fast_call_on_an_int8_cache_rounds(rng):
    q = normal(rng, 1, 1, 4, 64)
    k, v = normal(rng, 2, 1, 300, 1, 64)
    cache = cache_of(k, v)
    exact = ov.fused_attention(q, cache=cache, precision="exact")
    assert (fast(q, cache) != exact).any()
    assert_same_bits(ov.fused_attention(q, cache=cache), exact)
    assert_within(exact[0], oracles.attend(q[0], *cache.read(0))[0], 1e-6)
    assert_same_bits(ov.fused_attention(q, k, v, precision="fast"), ov.fused_attention(q, k, v))


def test_both_back_ends_take_a_precision(backend, rng):
    q, k, v = normal(rng, 3, 1, 20, 2, 64, dtype=np.float16)
    cache = ov.KVCache(1, 2, 64, 40, dtype="int8", device=backend.device)
    with pytest.raises(ValueError, match=r"precision must be one of .*'int4'"):
        attention(backend, q, k, v, cache=cache, precision="int4")
    assert cache.lengths.tolist() == [0]
    got = attention(backend, q, k, v, cache=cache, precision="fast")
    want, _ = oracles.attend(q[0], *map(backend.get, cache.read(0)), causal=True)
    assert_within(got[0], want, tolerance(backend, q.dtype))
