"""Values that are narrower than their keys, and heads of more than 256 channels."""

import numpy as np
import pytest

import octavo as ov
from tests import oracles
from tests.attending import F16, F32, attention, normal, tolerance
from tests.compare import BF16, assert_same_bits, assert_within, rounding


def tokens_of(rng, count, dim, value_dim, dtype, n_heads=4, n_kv_heads=1):
    shapes = ((n_heads, dim), (n_kv_heads, dim), (n_kv_heads, value_dim))
    return [normal(rng, 1, count, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype", "stored", "page_size"),
    [
        (192, 128, F16, F16, None),
        (192, 128, F16, F16, 16),
        (168, 70, F16, F16, 5),
        (192, 128, F16, "int8", 16),
        (64, 9, F16, F16, None),
        (576, 512, BF16, BF16, None),
        (576, 512, BF16, BF16, 16),
        (576, 576, F16, F16, 5),
        (576, 512, F16, "int8", 32),
        (257, 257, F16, "int8", None),
        (576, 512, F32, F32, None),
        (300, 201, F32, "int8", 3),
    ],
    ids=str,
)
def test_a_cache_in_prefill_and_decode(backend, rng, dim, value_dim, dtype, stored, page_size):
    past = 245 if dtype != F32 or not backend.small else 20
    cache = ov.KVCache(
        1, 1, dim, 290, dtype=stored, page_size=page_size, device=backend.device, value_dim=value_dim
    )
    cache.append(*map(backend.put, tokens_of(rng, past, dim, value_dim, dtype)[1:]))
    rope_dim = dim // 8 * 8
    for count in (19, 1):
        q, k, v = tokens_of(rng, count, dim, value_dim, dtype)
        k[..., -1] *= 8  # the outliers of an int8 key are then in its last channels
        positions = cache.lengths[0] + np.arange(count)
        got, lse = attention(backend, q, k, v, cache=cache, rope=ov.Rotary(rope_dim), return_lse=True)
        held = [backend.get(x) for x in cache.read(0)]
        for kept, new in zip(held, (oracles.rotate(k[0], positions, rope_dim), v[0]), strict=True):
            new = oracles.f64(new)
            step = abs(new).max(-1, keepdims=True) / 253 if stored == "int8" else rounding(stored) * abs(new)
            assert_within(kept[-count:], new, step + 1e-5)
        want, want_lse = oracles.attend(oracles.rotate(q[0], positions, rope_dim), *held, causal=True)
        assert_within(got[0], want, tolerance(backend, dtype))
        assert_within(lse[0], want_lse, 2e-5 if backend.exact else tolerance(backend, dtype))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (576, 512)])
def test_every_option_on_values_that_are_a_view_of_the_keys(backend, rng, dim, value_dim):
    q, k, _ = tokens_of(rng, 37, dim, value_dim, F16, n_kv_heads=2)
    slopes = np.float32([0.5, 0.1, 0.01, 0])
    sinks = normal(rng, 4)
    mask = rng.random((4, 37, 37)) < 0.8
    plain = {"causal": True, "window": 20, "softcap": 2.0, "scale": 0.1}
    keys = backend.put(k)
    terms = {"alibi_slopes": backend.put(slopes), "sinks": backend.put(sinks), "mask": backend.put(mask)}
    got = ov.fused_attention(backend.put(q), keys, keys[..., :value_dim], **plain, **terms)
    want, _ = oracles.attend(
        q[0], k[0], k[0, ..., :value_dim], slopes=slopes, sinks=sinks, mask=mask, **plain
    )
    assert_within(backend.get(got)[0], want, tolerance(backend, F16))


@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(192, 128, F16), (576, 512, BF16)], ids=str)
def test_a_packed_batch_on_the_callers_pages_with_lengths_on_the_device(backend, rng, dim, value_dim, dtype):
    q, k, v = (x[0] for x in tokens_of(rng, 24, dim, value_dim, dtype))
    pools = [backend.put(np.full((4, 16, 1, width), np.nan, dtype)) for width in (dim, value_dim)]
    table, offsets, lengths = (backend.put(np.int32(x)) for x in ([[3, 1], [0, 2]], [0, 21, 22], [0, 0]))
    cache = ov.KVCache.wrap(*pools, 0, block_table=table)
    got = attention(backend, q, k, v, cache=cache, cu_seqlens=offsets, cache_lengths=lengths, max_q_length=21)
    for span in (slice(0, 21), slice(21, 22)):
        want, _ = oracles.attend(q[span], k[span], v[span], causal=True)
        assert_within(got[span], want, tolerance(backend, dtype))
    assert_within(got[22:], np.zeros((2, 4, value_dim)), 0)


def test_wide_results_merge(backend, rng):
    q, k, v = map(backend.put, tokens_of(rng, 3, 576, 576, F16))
    parts = [ov.fused_attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(1), slice(1, 3))]
    want, _ = oracles.attend(*(backend.get(x)[0] for x in (q, k, v)))
    assert_within(backend.get(ov.merge_attention(*parts[0], *parts[1])[0])[0], want, tolerance(backend, F16))


@pytest.mark.parametrize(
    ("stored", "precision"), [(F16, "exact"), ("int8", "exact"), ("int8", "fast")], ids=str
)
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (576, 512)])
def test_the_bits_do_not_depend_on_chunks_pages_or_threads(rng, threads, dim, value_dim, stored, precision):
    q, k, v = tokens_of(rng, 280, dim, value_dim, F32, n_heads=2)
    results = []
    for count, page_size, cuts in ((1, None, [280]), (2, 16, [200, 275, 279, 280]), (2, 7, [279, 280])):
        threads(count)
        cache = ov.KVCache(1, 1, dim, 280, dtype=stored, page_size=page_size, value_dim=value_dim)
        spans = map(slice, [0, *cuts], cuts)
        parts = [
            ov.fused_attention(q[:, s], k[:, s], v[:, s], cache=cache, precision=precision) for s in spans
        ]
        results.append(np.concatenate(parts, axis=1))
        assert_same_bits(results[-1], results[0])
    assert_within(results[0][0], oracles.attend(q[0], *cache.read(0), causal=True)[0], 5e-4)


@pytest.mark.parametrize("count", [1, 20])
def test_integer_sums_over_the_widest_head_do_not_overflow(count):
    ones = np.ones((1, 20, 1, 576), np.float32)
    cache = ov.KVCache(1, 1, 576, 20, dtype="int8")
    cache.append(ones, ones)
    options = {"cache": cache, "causal": False, "precision": "fast", "return_lse": True}
    _, lse = ov.fused_attention(ones[:, :count], **options)
    assert_within(lse, np.full((1, count, 1), 24 + np.log(20)), 1e-4)
