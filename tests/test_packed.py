"""Packed batches: sequences that lie end to end, cut by `cu_seqlens`."""

from itertools import pairwise

import numpy as np
import pytest

import octavo as ov
from tests import oracles
from tests.attending import F16, F32, attention, normal, tolerance
from tests.compare import assert_same, assert_same_bits, assert_within

OFFSETS = [0, 5, 5, 6, 43, 60]


def packed(rng, tokens=OFFSETS[-1], dtype=F32):
    return [normal(rng, tokens, heads, 16, dtype=dtype) for heads in (4, 2, 2)]


@pytest.mark.parametrize("bounded", [False, True], ids=["host", "bounded"])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("kind", ["plain", "window", "rope", "adjusted"])
def test_each_sequence_is_as_if_alone(backend, rng, kind, dtype, bounded):
    q, k, v = packed(rng, dtype=dtype)
    slopes, sinks = rng.random((5, 4), F32), normal(rng, 4)
    options = {
        "plain": {},
        "window": {"causal": True, "window": 7},
        "rope": {"causal": True},
        "adjusted": {"softcap": 2.0, "sinks": sinks},
    }[kind]
    rope = ov.Rotary(8) if kind == "rope" else None
    got, lse = attention(
        backend,
        *(q, k, v),
        cu_seqlens=np.array(OFFSETS),
        max_q_length=40 if bounded else None,
        rope=rope,
        alibi_slopes=slopes if kind == "adjusted" else None,
        return_lse=True,
        **options,
    )
    assert (got.shape, lse.shape) == (q.shape, q.shape[:2])
    bound = tolerance(backend, dtype)
    for i, (start, stop) in enumerate(pairwise(OFFSETS)):
        own = [x[start:stop] for x in (q, k, v)]
        slope = slopes[i] if kind == "adjusted" else None
        turned = [oracles.rotate(x, np.arange(len(x)), 8) if rope else x for x in own[:2]]
        want, want_lse = oracles.attend(*turned, own[2], slopes=slope, **options)
        assert_within(got[start:stop], want, bound)
        assert_within(lse[start:stop], want_lse, bound)
        if backend.exact:
            arrays = (x[None] for x in own)
            alone = ov.fused_attention(*arrays, rope=rope, alibi_slopes=slope, return_lse=True, **options)
            assert_same_bits(got[start:stop], alone[0][0])
            assert_same_bits(lse[start:stop], alone[1][0])


@pytest.mark.parametrize("threads_used", [1, 4])
def test_long_sequences_keep_their_bits(rng, threads, threads_used):
    """Tiles of keys start from each sequence's own first token, wherever that lies in the batch."""
    threads(threads_used)
    offsets = [0, 3, 600, 601, 901]
    q, k, v = packed(rng, offsets[-1])
    got = ov.fused_attention(q, k, v, cu_seqlens=offsets, causal=True)
    for start, stop in pairwise(offsets):
        alone = ov.fused_attention(*(x[None, start:stop] for x in (q, k, v)), causal=True)
        assert_same_bits(got[start:stop], alone[0])


@pytest.mark.parametrize(("dtype", "page_size"), [("float32", None), ("float16", 4), ("int8", 16)])
def test_a_packed_batch_appends_to_its_rows_of_a_cache(backend, rng, dtype, page_size):
    cache, twin = (
        ov.KVCache(4, 2, 16, 64, dtype=dtype, page_size=page_size, device=backend.device) for _ in range(2)
    )
    rope, rows = ov.Rotary(16), [3, 0, 2]
    for offsets, appends in (([0, 9, 9, 30], True), ([0, 1, 18, 19], True), ([0, 2, 3, 3], False)):
        arrays = packed(rng, offsets[-1])[: 3 if appends else 1]
        got = attention(backend, *arrays, cu_seqlens=offsets, cache=cache, rows=rows, rope=rope)
        for row, (start, stop) in zip(rows, pairwise(offsets), strict=True):
            alone = attention(
                backend, *(x[None, start:stop] for x in arrays), cache=twin, rows=[row], rope=rope
            )
            assert_same(backend, got[start:stop], alone[0], 1e-5)
    assert cache.lengths.tolist() == [17, 0, 22, 10]


def test_slices_of_one_projection_and_a_strided_out(backend, rng):
    qkv, parent = normal(rng, 12, 8, 16), backend.put(np.full((12, 2, 4, 16), 7, F32))
    joined, out = backend.put(qkv), parent[:, 1]
    assert (
        ov.fused_attention(joined[:, :4], joined[:, 4:6], joined[:, 6:], cu_seqlens=[0, 5, 12], out=out)
        is out
    )
    want = attention(backend, *np.split(qkv, [4, 6], axis=1), cu_seqlens=[0, 5, 12])
    assert_same_bits(backend.get(parent)[:, 1].copy(), want)
    assert (backend.get(parent)[:, 0] == 7).all()


def test_with_a_bound_the_batch_may_end_in_padding(backend, rng):
    q, k, v = packed(rng, 12)
    want = attention(backend, q[:9], k[:9], v[:9], cu_seqlens=[0, 5, 9])
    q[9:] = k[9:] = v[9:] = np.nan
    got, lse = attention(backend, q, k, v, cu_seqlens=np.array([0, 5, 9]), max_q_length=5, return_lse=True)
    assert_same_bits(got[:9], want)
    assert not got[9:].any()
    assert (lse[9:] == -np.inf).all()


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_a_batch_with_no_tokens(backend, rng, offsets):
    assert attention(backend, *packed(rng, 0), cu_seqlens=offsets).shape == (0, 4, 16)


X = np.zeros((12, 2, 8), F32)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X, X, X), {"cu_seqlens": [1, 12]}, "cu_seqlens must start at 0; got 1"),
        ((X, X, X), {"cu_seqlens": [0, 7, 5, 12]}, "cu_seqlens must not decrease; got 5 after 7"),
        ((X, X, X), {"cu_seqlens": [0, 5, 11]}, "must end at the number of tokens, 12; got 11"),
        ((X, X, X), {"cu_seqlens": [0, 5, 13]}, "cu_seqlens must be from 0 to 12"),
        ((X, X, X), {"cu_seqlens": []}, r"must have shape \(sequences \+ 1,\)"),
        ((X, X, X), {"cu_seqlens": [[0, 12]]}, r"must have shape \(sequences \+ 1,\)"),
        ((X, X, X), {"cu_seqlens": [0, 5.0, 12]}, "cu_seqlens must hold integers"),
        ((X[None], X, X), {}, r"q must have shape \(tokens, n_heads, head_dim\)"),
        ((X, X[None], X[None]), {}, r"k must have shape \(tokens, n_kv_heads, head_dim\)"),
        ((X, X[:5], X[:5]), {}, "packed q and k must agree in tokens"),
        ((X, X, X[:5]), {}, r"v must have shape \(12, 2, 8\)"),
        ((X, X, X), {"q_lengths": [5, 7]}, "q_lengths and kv_lengths are for padded batches"),
        ((X, X, X), {"mask": np.ones((12, 12), bool)}, "a packed batch takes no mask"),
        ((X, X, X), {"max_q_length": 6}, "max_q_length is 6, but a sequence has 7 tokens"),
        ((X, X, X), {"out": X[None]}, r"out must have shape \(12, 2, 8\)"),
    ],
)
def test_bad_input_is_named(backend, arrays, options, message):
    with pytest.raises((ValueError, TypeError), match=f"fused_attention: .*{message}"):
        attention(backend, *arrays, **{"cu_seqlens": [0, 5, 12], **options})
