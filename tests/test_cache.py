import copy
import io
import pickle

import joblib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo as ov
from octavo.attention.cache import rows_of
from tests import oracles
from tests.compare import assert_same_bits, assert_within


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@given(st.integers(0, 2**32 - 1), st.sampled_from([None, 1, 3, 16]))
def test_any_history_of_appends_forks_and_truncations(backend, seed, page_size):
    rng, n_pages = np.random.default_rng(seed), page_size and 60 // page_size
    cache = ov.KVCache(
        3, 1, 4, 40, dtype="float32", page_size=page_size, n_pages=n_pages, device=backend.device
    )
    rows = [np.empty((0, 1, 4), np.float32)] * 3
    for action in rng.choice(["append", "append", "fork", "truncate"], 14):
        if action == "append":
            new, counts, free = normal(rng, 3, 12, 1, 4), rng.integers(0, 13, 3), cache.free_pages
            try:
                cache.append(backend.put(new), backend.put(-new), lengths=counts)
                rows = [
                    np.concatenate([old, more[:n]]) for old, more, n in zip(rows, new, counts, strict=True)
                ]
            except ValueError as error:
                overflows = any(len(old) + n > 40 for old, n in zip(rows, counts, strict=True))
                assert ("overflow a cache of 40" if overflows else "the page pool is exhausted") in str(error)  # noqa: PT017
                assert cache.free_pages == free
        elif action == "fork":
            source, target = rng.integers(0, 3, 2)
            cache.fork(source, target)
            rows[target] = rows[source]
        else:
            rows = [row[: rng.integers(len(row) // 2, len(row) + 1)] for row in rows]
            cache.truncate([len(row) for row in rows])
        for index, want in enumerate(rows):
            k, v = map(backend.get, cache.read(index))
            assert_same_bits(k, want)
            assert_same_bits(v, -want)
    cache.reset()
    assert (cache.lengths.tolist(), cache.free_pages) == ([0, 0, 0], n_pages)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_fork_shares_pages_until_it_writes(backend, rng, dtype):
    cache = ov.KVCache(3, 2, 8, 64, dtype=dtype, page_size=16, n_pages=5, device=backend.device)
    k, new = backend.put(normal(rng, 1, 40, 2, 8)), backend.put(normal(rng, 3, 1, 2, 8))
    cache.append(k, k, rows=[0])
    before = backend.get(cache.read(0)[0])
    cache.fork(0, 1)
    cache.fork(0, 2)
    assert cache.free_pages == 2
    cache.append(new, new)  # two copies of the last page; its last user keeps it
    assert cache.free_pages == 0
    for row in range(3):
        held = backend.get(cache.read(row)[0])
        assert_same_bits(held[:40], before)
        assert_within(held[40], backend.get(new)[row, 0], 0.02)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("tokens", [1, 17])
def test_dropped_tokens_leave_no_trace(backend, rng, dtype, page_size, tokens):
    k, v, q = normal(rng, 3, 2, 32, 2, 16)
    results = []
    for junk in (0, np.nan):
        for row, length in enumerate((5, 17)):
            k[row, length:] = v[row, length:] = junk
        cache = ov.KVCache(2, 2, 16, 32, dtype=dtype, page_size=page_size, device=backend.device)
        cache.append(backend.put(k), backend.put(v))
        cache.truncate([5, 17])
        queries = np.repeat(q[:, :tokens], 2, axis=2).astype(np.float16)
        results.append(backend.get(ov.fused_attention(backend.put(queries), cache=cache, causal=False)))
    assert_same_bits(*results)


def test_overflow_changes_nothing(backend, rng):
    memory = backend.put(normal(rng, 2, 2, 8, 1, 4))
    before, new = backend.get(memory).copy(), backend.put(normal(rng, 2, 2, 1, 4))
    cache = ov.KVCache.wrap(memory[0], memory[1], [0, 7])
    for call in (lambda: cache.append(new, new), lambda: ov.fused_attention(new, new, new, cache=cache)):
        with pytest.raises(ValueError, match="2 new tokens at position 7 overflow a cache of 8"):
            call()
    cache.lengths[:] = 0
    assert cache.lengths.tolist() == [0, 7]
    assert_same_bits(backend.get(memory), before)


def test_an_append_into_a_slice_reaches_its_parent(backend, rng):
    parent = backend.put(np.zeros((3, 2, 10, 2, 16), np.float16))
    cache = ov.KVCache.wrap(
        parent[1:2, :, 2:, 0, ::2].transpose(0, 2, 1, 3), parent[1:2, :, 2:, 1, ::2].transpose(0, 2, 1, 3), 3
    )
    k, v = normal(rng, 2, 1, 2, 2, 8).astype(np.float16)
    cache.append(backend.put(k), backend.put(v))
    want = np.zeros(parent.shape, np.float16)
    want[1, :, 5:7, 0, ::2], want[1, :, 5:7, 1, ::2] = k[0].transpose(1, 0, 2), v[0].transpose(1, 0, 2)
    assert_same_bits(backend.get(parent), want)


def test_the_callers_block_table_is_read_and_checked_by_every_call(backend, rng):
    pool, table = (
        backend.put(np.zeros((2, 4, 2, 1, 4), np.float32)),
        backend.put(np.array([[3, -1], [0, -1]], np.int32)),
    )
    cache, new = ov.KVCache.wrap(pool[0], pool[1], 2, block_table=table), backend.put(normal(rng, 2, 1, 1, 4))
    for pages, message in (
        ((1, -1), "page id -1 in a pool of 4"),
        ((1, 4), "page id 4 in a pool of 4"),
        ((1, 1), "page 1 twice"),
        ((1, 3), "page 3 twice"),
    ):
        table[:, 1] = backend.put(np.array(pages, np.int32))
        with pytest.raises(ValueError, match=message):
            cache.append(new, new)
    assert not backend.get(pool).any()
    table[1, 1] = 2
    cache.append(new, new)
    assert_same_bits(backend.get(pool)[0, 1:3, :1].copy(), backend.get(new))
    with pytest.raises(ValueError, match="share them in its block_table"):
        cache.fork(0, 1)


def test_arrays_that_overlap_a_wrapped_cache_are_refused(backend):
    memory = backend.put(np.zeros((2, 1, 8, 1, 4), np.float32))
    with pytest.raises(ValueError, match="k overlaps v"):
        ov.KVCache.wrap(memory[0], memory[0], 0)
    cache, q = ov.KVCache.wrap(memory[0], memory[1], 2), backend.put(np.zeros((1, 2, 1, 4), np.float32))
    with pytest.raises(ValueError, match="v overlaps the cache"):
        cache.append(q, memory[1, :, 1:3])
    with pytest.raises(ValueError, match="out overlaps the cache"):
        ov.fused_attention(q, cache=cache, out=memory[1, :, :2])


USES = {
    "attend": lambda cache, x: ov.fused_attention(x, x, x, cache=cache),
    "attend at given lengths": lambda cache, x: ov.fused_attention(x, x, x, cache=cache, cache_lengths=0),
    "append": lambda cache, x: cache.append(x, x),
    "fork": lambda cache, x: cache.fork(0, 1),
    "read": lambda cache, x: cache.read(0),
}
MOVES = {
    "resize_": lambda tensor: tensor.resize_(2, 4096, 1, 4),
    "set_": lambda tensor: tensor.set_(torch.zeros(2, 8, 1, 4)),
    "its storage freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "its base resized": lambda tensor: tensor._base.resize_(4096, 8, 1, 4),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_wrapped_tensor_that_lost_its_memory_is_refused(use, move):
    k, v, x = torch.zeros(2, 8, 1, 4), torch.zeros(3, 8, 1, 4)[1:], np.ones((2, 1, 1, 4), np.float32)
    cache = ov.KVCache.wrap(k, v, 0)
    for _ in range(2):
        use(cache, x)
    move(v)
    with pytest.raises(ValueError, match="the wrapped v was resized or moved"):
        use(cache, x)


@pytest.mark.parametrize("name", USES)
def test_a_wrapped_array_that_changed_is_refused(name):
    k, v, x = np.zeros((2, 8, 1, 4), "f4"), np.zeros((2, 8, 1, 4), "f4"), np.ones((2, 1, 1, 4), "f4")
    cache = ov.KVCache.wrap(k, v, 0)
    for _ in range(2):
        USES[name](cache, x)
    k.flags.writeable = False
    ov.fused_attention(x, cache=cache)  # reading is still fine
    if name != "read":
        with pytest.raises(ValueError, match="the wrapped k is read-only"):
            USES[name](cache, x)
    k.flags.writeable = True
    v.resize((2, 4096, 1, 4), refcheck=False)
    with pytest.raises(ValueError, match="the wrapped v was resized or moved"):
        USES[name](cache, x)


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    file.seek(0)
    return joblib.load(file)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_joblib]
)
def test_a_rotary_can_be_copied_and_a_cache_refuses(backend, rng, clone):
    x = backend.put(normal(rng, 1, 5, 1, 8))
    for rope in (ov.Rotary(8, interleaved=True), ov.Rotary.from_tables(*normal(rng, 2, 5, 4))):
        size = len(pickle.dumps(rope))
        want = backend.get(ov.fused_attention(x, x, x, rope=rope))
        assert len(pickle.dumps(rope)) == size  # nothing of the device comes along
        assert_same_bits(backend.get(ov.fused_attention(x, x, x, rope=clone(rope))), want)
    with pytest.raises(TypeError, match="a KVCache cannot be copied or pickled"):
        clone(ov.KVCache(1, 1, 8, 4, page_size=2, device=backend.device))


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("q_dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("dtype", "largest", "beyond"),
    [
        ("float16", 65519.0, 65520.0),
        ("bfloat16", 3.396e38, 3.397e38),
        ("float32", 3.4e38, 1e39),
        ("int8", 3.4e38, 1e39),
    ],
)
def test_a_key_that_the_cache_cannot_hold_gives_nan(backend, dtype, largest, beyond, q_dtype, softcap):
    """As infinity it would score -inf against this query, and leave a finite result from the other keys."""
    q, k, v = np.zeros((2, 1, 1, 16), q_dtype), np.zeros((2, 300, 1, 16)), np.ones((2, 300, 1, 16))
    q[..., 0], k[:, 1, 0, 0] = -1e-4, (largest, beyond)
    cache = ov.KVCache(2, 1, 16, 300, dtype=dtype, device=backend.device)
    got = backend.get(ov.fused_attention(*map(backend.put, (q, k, v)), cache=cache, softcap=softcap))
    assert_within(got[0], v[0, :1], 2e-3)
    assert np.isnan(got[1]).all()


def test_a_value_that_the_cache_cannot_hold_is_not_finite(backend):
    q, v = np.zeros((1, 2, 1, 16), np.float32), np.zeros((1, 2, 1, 16), np.float32)
    v[0, 1, 0, 3] = 7e4
    cache = ov.KVCache(1, 1, 16, 2, device=backend.device)
    got = backend.get(ov.fused_attention(*map(backend.put, (q, q, v)), cache=cache))
    assert (np.isfinite(got) == (v == 0)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_int8_survives_key_outliers(backend, rng, dtype):
    q, (k, v) = normal(rng, 1, 16, 1, 64).astype(dtype), normal(rng, 2, 1, 256, 1, 64)
    k[..., 7] += 200
    cache = ov.KVCache(1, 1, 64, 256, dtype="int8", device=backend.device)
    cache.append(backend.put(k), backend.put(v))
    got, (want, _) = (
        backend.get(ov.fused_attention(backend.put(q), cache=cache, causal=False))[0],
        oracles.attend(q[0], k[0], v[0]),
    )
    assert np.linalg.norm(got - want) < 0.012 * np.linalg.norm(want)


def test_an_int8_token_is_encoded_on_its_own(backend, rng):
    k = normal(rng, 1, 3, 2, 32)
    k[0, 1], k[0, 2] = 0, k[0, 2] * 1e6
    cache, alone = (
        ov.KVCache(1, 2, 32, 3, dtype="int8", device=device) for device in (backend.device, "cpu")
    )
    cache.append(backend.put(k), backend.put(k))
    for token in range(3):
        alone.reset()
        alone.append(k[:, token : token + 1], k[:, token : token + 1])
        for together, single in zip(cache.read(0), alone.read(0), strict=True):
            assert_within(backend.get(together)[token], single[0], 0)
    assert not backend.get(cache.read(0)[0])[1].any()
    assert np.isfinite(backend.get(ov.fused_attention(backend.put(k[:, :1]), cache=cache))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_offsets_beyond_32_bits(backend, rng, dtype):
    """The last page of a 2.2 GB int8 pool. Memory that is never touched is never committed."""
    big, small = (
        ov.KVCache(1, 8, 128, 64, dtype="int8", page_size=64, n_pages=n, device=backend.device)
        for n in (33000, 1)
    )
    rows_of(big).pages._free.reverse()
    q, k, v = map(backend.put, normal(rng, 3, 1, 2, 8, 128).astype(dtype))
    assert_same_bits(*(backend.get(ov.fused_attention(q, k, v, cache=cache)) for cache in (big, small)))
    codes = rows_of(big).layers[0].v
    assert backend.get(codes[32999, :2]).any()
    for page in (0, 231, 32998):
        assert not backend.get(codes[page]).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ov.KVCache(1, 1, 577, 4), "head_dim must be from 1 to 576"),
        (lambda: ov.KVCache(1, 1, 8, 4, value_dim=9), "value_dim must be from 1 to 8"),
        (lambda: ov.KVCache(1, 0, 8, 4), "n_kv_heads must be from 1"),
        (lambda: ov.KVCache(1, 1, 8, -1), "capacity must be from 0"),
        (lambda: ov.KVCache(1, 1, 8, 4, dtype="float64"), "dtype must be one of"),
        (lambda: ov.KVCache(1, 1, 8, 4, n_pages=3), "n_pages needs a page_size"),
        (lambda: ov.KVCache(1, 1, 8, 4, page_size=0), "page_size must be from 1"),
        (lambda: ov.KVCache(2, 1, 8, 4).truncate(1), "row 0 holds 0 tokens; cannot keep 1"),
        (lambda: ov.KVCache(2, 1, 8, 4).truncate([0]), r"lengths must have shape \(2,\)"),
        (lambda: ov.KVCache(2, 1, 8, 4).read(2), "row must be from 0 to 1"),
        (lambda: ov.KVCache(2, 1, 8, 4).fork(0, -1), "dst must be from 0 to 1"),
        (lambda: ov.KVCache.wrap(*np.zeros((2, 1, 4, 1, 8)), 5), "lengths must be from 0 to 4"),
        (lambda: ov.KVCache.wrap(*[np.broadcast_to(0.0, (1, 4, 1, 8))] * 2, 0), "k is read-only"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
