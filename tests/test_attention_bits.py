"""A sequence's bits do not depend on its batch, its storage, or the calls before."""

import copy

import numpy as np
import pytest

import octavo as ov
from tests.attending import F32, attention, normal
from tests.compare import DTYPES, assert_same, assert_same_bits


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "exact"), ("float16", "exact"), ("int8", "exact"), ("int8", "fast")]
)
@pytest.mark.parametrize("options", [{}, {"window": 300, "softcap": 4.0}], ids=["plain", "window"])
def test_a_sequences_bits_depend_on_nothing_else(backend, rng, threads, dtype, precision, options):
    if precision == "fast" and not backend.exact:
        pytest.skip("a GPU has the same kernels for both precisions")
    options = {**options, "precision": precision}
    n, dim = (150, 16) if backend.small else (700, 40)
    q, (k, v), rope = normal(rng, 1, n, 6, dim), normal(rng, 2, 1, n, 2, dim), ov.Rotary(dim)

    def run(count, edges, batch=1, capacity=n, **paging):
        threads(count)
        cache, results = ov.KVCache(batch, 2, dim, capacity, dtype=dtype, device=backend.device, **paging), []
        for start, stop in zip([0, *edges], [*edges, n], strict=True):
            arrays = [
                np.concatenate([normal(rng, batch - 1, stop - start, *x.shape[2:]), x[:, start:stop]])
                for x in (q, k, v)
            ]
            lengths = [*rng.integers(0, stop - start + 1, batch - 1), stop - start]
            results.append(
                attention(
                    backend, *arrays, cache=cache, rope=rope, q_lengths=lengths, return_lse=True, **options
                )
            )
        return [np.concatenate([result[i][-1] for result in results]) for i in (0, 1)]

    want = run(1, [])
    for got in (
        run(4, [], batch=2 if backend.small else 9, capacity=2 * n),
        run(2, range(n - 4, n) if backend.small else range(1, n)),
        run(3, [2, 5, 16, 17, n - 30, n - 25, n - 2], page_size=16),
        run(16, [n - 9, n - 5, n - 1], batch=2, page_size=3),
        run(2, [n - 1], page_size=1),
    ):
        assert_same(backend, got[0], want[0], 1e-5)
        assert_same(backend, got[1], want[1], 1e-5)


ARRANGEMENTS = {
    "tokens first": lambda x: x,
    "heads first": lambda x: x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3),
    "backwards": lambda x: x[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
    "apart": lambda x: np.concatenate([x, x * np.nan], axis=3)[..., : x.shape[3]],
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("keys", "window"), [(5, None), (531, None), (790, 300)])
def test_the_callers_keys_give_the_caches_bits(rng, threads, arrange, dtype, keys, window):
    threads(2)
    q, (k, v) = normal(rng, 2, keys, 6, 48), normal(rng, 2, 2, keys, 3, 48, dtype=dtype)
    want = ov.fused_attention(q, k, v, cache=ov.KVCache(2, 3, 48, keys, dtype=dtype), window=window)
    k, v = arrange(k), arrange(v)
    assert_same_bits(ov.fused_attention(q, k, v, causal=True, window=window), want)
    for tokens in (1, 3):
        got = ov.fused_attention(q[:, -tokens:], cache=ov.KVCache.wrap(k, v, keys), window=window)
        assert_same_bits(got, want[:, -tokens:])


def test_the_callers_pages_and_broadcast_keys_give_the_caches_bits(rng):
    q, (k, v) = normal(rng, 1, 1, 4, 32), normal(rng, 2, 1, 320, 2, 32)
    order = rng.permutation(10)
    pools = (x.reshape(10, 32, 2, 32)[order] for x in (k, v))
    paged, own = (
        ov.KVCache.wrap(*pools, 300, block_table=[order.argsort()]),
        ov.KVCache(1, 2, 32, 300, dtype=F32),
    )
    own.append(k[:, :300], v[:, :300])
    assert_same_bits(ov.fused_attention(q, cache=paged), ov.fused_attention(q, cache=own))
    same = np.broadcast_to(k[:, :1], k.shape)
    assert_same_bits(ov.fused_attention(q, same, v), ov.fused_attention(q, same.copy(), v))


def test_a_repeated_call_uses_its_own_arrays_and_lengths(rng):
    """A decode call on a CPU cache is planned once, and again when the keys outgrow the plan."""
    q, (k, v), rope = normal(rng, 2, 600, 2, 8), normal(rng, 2, 2, 600, 2, 8), ov.Rotary(8)
    want = ov.fused_attention(q, k, v, cache=ov.KVCache(2, 2, 8, 600), rope=rope)
    cache = ov.KVCache(2, 2, 8, 600, page_size=16)
    same = np.zeros((2, 1, 2, 8), F32)
    ov.fused_attention(same, same, same, cache=cache, rope=rope)
    cache.reset()
    for t in range(600):
        got = ov.fused_attention(*(x[:, t : t + 1].copy() for x in (q, k, v)), cache=cache, rope=rope)
        assert_same_bits(got, want[:, t : t + 1])
    with pytest.raises(ValueError, match="overflow a cache of 600"):
        ov.fused_attention(same, same, same, cache=cache, rope=rope)
    cache.truncate([0, 1])
    short = ov.Rotary.from_tables(*np.ones((2, 2, 4)))
    ov.fused_attention(same, same, same, cache=cache, rope=short)
    with pytest.raises(ValueError, match="position 2 is past the rope tables"):
        ov.fused_attention(same, same, same, cache=cache, rope=short)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(cache)


def test_a_repeated_call_on_the_callers_arrays_still_refuses_overlap(rng):
    memory, (q, k, v) = np.zeros((2, 1, 8, 1, 16), F32), normal(rng, 3, 1, 3, 1, 16)
    cache, want = ov.KVCache.wrap(*memory, 0), ov.fused_attention(q, k, v, causal=True)
    for t in range(3):
        got = ov.fused_attention(*(x[:, t : t + 1] for x in (q, k, v)), cache=cache)
        assert_same_bits(got, want[:, t : t + 1])
    alike = np.lib.stride_tricks.as_strided(memory[1, :, 3:], (1, 1, 1, 16), v.strides)
    with pytest.raises(ValueError, match="v overlaps the cache"):
        ov.fused_attention(q[:, :1], k[:, :1], alike, cache=cache)
    assert cache.lengths.tolist() == [3]
