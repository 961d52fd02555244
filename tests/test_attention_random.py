"""Random combinations of shapes, layouts and options, against the oracle."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo as ov
from tests import oracles
from tests.attending import F16, F32, attention, normal, put_options, tolerance
from tests.compare import DTYPES, assert_within, rounding


class Draw:
    def __init__(self, data):
        self.data, self.rng = data, np.random.default_rng(data.draw(st.integers(0, 2**32 - 1)))

    def __call__(self, *options):
        return self.data.draw(st.sampled_from(options))


def draw_options(draw, batch, n_heads, tokens, keys):
    causal, rng = draw(True, False), draw.rng
    mask_shape = draw((batch, n_heads, tokens, keys), (batch, 1, 1, keys), (tokens, keys), (n_heads, 1, 1))
    return {
        "causal": causal,
        "scale": draw(None, None, 0.05),
        "window": draw(None, None, 1, 20, 270) if causal else None,
        "softcap": draw(None, None, 0, 1.5),
        "mask": draw(
            lambda: None,
            lambda: None,
            lambda: rng.random(mask_shape) < 0.7,
            lambda: normal(rng, *mask_shape, dtype=F16),
        )(),
        "alibi_slopes": draw(
            lambda: None,
            lambda: None,
            lambda: rng.random(n_heads) / 8,
            lambda: rng.random((batch, n_heads)) / 8,
        )(),
        "sinks": draw(lambda: None, lambda: None, lambda: normal(rng, n_heads))(),
    }


def check_row(backend, got, lse, row, q, k, v, options, dtype):
    """One sequence of a batch's result against the oracle; its padding must be 0 and -inf."""
    batch, tokens, n_heads = lse.shape
    mask, slopes = options["mask"], options["alibi_slopes"]
    if mask is not None:
        mask = np.broadcast_to(mask, (batch, n_heads, tokens, max(mask.shape[-1], len(k))))[
            row, :, : len(q), : len(k)
        ]
    if slopes is not None:
        slopes = np.broadcast_to(slopes, (batch, n_heads))[row]
    same = {name: options[name] for name in ("causal", "scale", "window", "softcap", "sinks")}
    want, want_lse = oracles.attend(q, k, v, mask=mask, slopes=slopes, **same)
    assert_within(got[row, : len(q)], want, tolerance(backend, dtype))
    assert_within(lse[row, : len(q)], want_lse, 2e-5 if backend.exact else tolerance(backend, dtype))
    assert not got[row, len(q) :].astype(float).any()
    assert (lse[row, len(q) :] == -np.inf).all()


@settings(max_examples=80)
@given(st.data())
def test_random_combinations_on_the_callers_keys(backend, data):
    draw = Draw(data)
    rng, dtype = draw.rng, draw(*DTYPES)
    batch, n_kv_heads, group, dim = (
        draw(1, 2, 3),
        draw(1, 2),
        draw(1, 3, 4, 7),
        draw(1, 6, 16, 40, 64, 72, 128, 256),
    )
    tokens, keys = draw(1, 2, 5, 19), draw(1, 3, 17, 70, 300 if backend.small else 600)
    q, k, v = (
        normal(rng, batch, *shape, dim, dtype=dtype)
        for shape in ((tokens, n_kv_heads * group), *[(keys, n_kv_heads)] * 2)
    )
    q_lengths, kv_lengths = (
        draw(np.full(batch, n), rng.integers(0, n + 1, batch)).tolist() if draw(0, 1) else [n] * batch
        for n in (tokens, keys)
    )
    options = draw_options(draw, batch, n_kv_heads * group, tokens, keys)
    rope_dim, interleaved = draw(0, dim // 2 * 2, dim // 4 * 2) if dtype == F32 else 0, draw(False, True)
    for row in range(batch):
        k[row, kv_lengths[row] :] = v[row, kv_lengths[row] :] = q[row, q_lengths[row] :] = np.nan
    layout = draw((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1))  # each is its own inverse
    got, lse = map(
        backend.get,
        ov.fused_attention(
            *(backend.put(x.transpose(layout)).transpose(layout) for x in (q, k, v)),
            q_lengths=q_lengths,
            kv_lengths=kv_lengths,
            rope=ov.Rotary(rope_dim, interleaved=interleaved) if rope_dim else None,
            return_lse=True,
            **put_options(backend, options),
        ),
    )
    assert got.dtype == dtype
    for row, (n, length) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        row_q, row_k = q[row, :n], k[row, :length]
        if rope_dim:
            row_q = oracles.rotate(row_q, np.arange(length - n, length), rope_dim, interleaved=interleaved)
            row_k = oracles.rotate(row_k, np.arange(length), rope_dim, interleaved=interleaved)
        check_row(backend, got, lse, row, row_q, row_k, v[row, :length], options, dtype)


def draw_cache(draw, backend, rows, n_kv_heads, dim, capacity, dtype):
    page_size = draw(None, None, 1, 3, 16, 48)
    if dtype == "int8" or draw(True, True, False):
        return ov.KVCache(
            rows, n_kv_heads, dim, capacity, dtype=dtype, page_size=page_size, device=backend.device
        )
    per_row = -(-capacity // (page_size or capacity))
    table = None if page_size is None else draw.rng.permutation(rows * per_row).reshape(rows, per_row)
    shape, axes = (rows * per_row, page_size or capacity, n_kv_heads, dim), draw((0, 1, 2, 3), (0, 2, 1, 3))
    k, v = (backend.put(np.full(shape, np.nan, dtype).transpose(axes)).transpose(axes) for _ in "kv")
    return ov.KVCache.wrap(k, v, 0, block_table=table)


@settings(max_examples=80)
@given(st.data())
def test_random_combinations_on_a_cache(backend, data):
    draw = Draw(data)
    rng, dtype = draw.rng, draw(*DTYPES)
    batch, n_kv_heads, group, dim = (
        draw(1, 2, 3),
        draw(1, 2),
        draw(1, 2, 3, 8),
        draw(2, 10, 32, 64, 80, 128, 256),
    )
    tokens, past = draw(1, 1, 3, 21), draw(0, 15, 64, 255, 300 if backend.small else 700)
    stored = draw(dtype, dtype, F16, "int8")
    cache = draw_cache(draw, backend, batch + 1, n_kv_heads, dim, past + tokens, stored)
    rows, before = rng.permutation(batch + 1)[:batch].tolist(), rng.integers(past // 2, past + 1, batch)
    old_k, old_v = normal(rng, 2, batch, past, n_kv_heads, dim)
    cache.append(backend.put(old_k), backend.put(old_v), rows=rows, lengths=before)
    q, (k, v) = (
        normal(rng, batch, tokens, n_kv_heads * group, dim, dtype=dtype),
        normal(rng, 2, batch, tokens, n_kv_heads, dim, dtype=dtype),
    )
    counts = rng.integers(0, tokens + 1, batch) if draw(False, True) else np.full(batch, tokens)
    options = draw_options(draw, batch, n_kv_heads * group, tokens, past + tokens)
    rope_dim, interleaved = draw(0, dim, dim // 4 * 2), draw(False, True)
    rope = ov.Rotary(rope_dim, 500.0, interleaved=interleaved) if rope_dim else None
    got, lse = attention(
        backend, q, k, v, cache=cache, rows=rows, q_lengths=counts, rope=rope, return_lse=True, **options
    )
    assert cache.lengths[rows].tolist() == (before + counts).tolist()
    assert cache.lengths.sum() == (before + counts).sum()
    for row, (start, n) in enumerate(zip(before, counts, strict=True)):
        row_q, row_k = q[row, :n], k[row, :n]
        if rope:
            row_q, row_k = (
                oracles.rotate(x, start + np.arange(n), rope_dim, 500.0, interleaved) for x in (row_q, row_k)
            )
        held = [backend.get(x) for x in cache.read(rows[row])]
        for kept, old, new in zip(held, (old_k, old_v), (row_k, v[row, :n]), strict=True):
            want = np.concatenate([old[row, :start], oracles.f64(new)])
            step = (
                abs(want).max(-1, keepdims=True) / 253 if stored == "int8" else rounding(stored) * abs(want)
            )
            assert_within(kept, want, step + 1e-6)
        check_row(backend, got, lse, row, row_q, *held, options, dtype)
