"""Lengths, positions and page tables on the device. A bad one raises on the CPU, and gives NaN on a GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octavo as ov
from tests import oracles
from tests.attending import F16, F32, attention, normal, tolerance
from tests.backends import CpuBackend
from tests.compare import assert_same_bits, assert_within

PAGES = np.array([[5, 2, 7], [0, 4, -1], [6, -1, -1]])  # of 4 tokens, in a pool of 8
PAST = np.array([9, 3, 0])


def refused_on_the_cpu(backend, message):
    return pytest.raises(ValueError, match=message) if backend.device == "cpu" else nullcontext()


def rows_of(pool, pages=PAGES):
    """(k or v, row, token, head, dim)."""
    return pool[:, pages].reshape(2, len(pages), -1, *pool.shape[-2:])


@pytest.mark.parametrize("integers", [np.int32, np.int64, np.int16])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_mixed_batch_on_the_callers_pages(backend, rng, layout, dtype, integers):
    before = normal(rng, 2, 8, 4, 2, 16, dtype=dtype)
    pool, table = backend.put(before), backend.put(PAGES.T.astype(integers)).T
    cache = ov.KVCache.wrap(pool[0], pool[1], 0, block_table=table)
    rows, counts = np.array([2, 0, 1]), np.array([4, 1, 3])
    q, (k, v) = normal(rng, 3, 4, 4, 16, dtype=dtype), normal(rng, 2, 3, 4, 2, 16, dtype=dtype)
    real = np.arange(4) < counts[:, None]
    lengths = {"cache_lengths": PAST[rows], "rows": rows}
    lengths |= {"q_lengths": counts} if layout == "padded" else {"cu_seqlens": np.cumsum([0, *counts])}
    got, lse = attention(
        backend,
        *(x if layout == "padded" else x[real] for x in (q, k, v)),
        cache=cache,
        rope=ov.Rotary(16),
        return_lse=True,
        **{name: value.astype(integers) for name, value in lengths.items()},
    )
    if layout == "padded":
        assert not got[~real].any()
        assert (lse[~real] == -np.inf).all()
        got, lse = got[real], lse[real]
    held, wanted = oracles.f64(rows_of(before)), []
    for i, (row, count) in enumerate(zip(rows, counts, strict=True)):
        new = np.arange(PAST[row], PAST[row] + count)
        held[:, row, new] = oracles.rotate(k[i, :count], new, 16), v[i, :count]
        turned = oracles.rotate(q[i, :count], new, 16)
        wanted.append(oracles.attend(turned, *held[:, row, : new[-1] + 1], causal=True))
    bound = tolerance(backend, dtype)
    assert_within(got, np.concatenate([pair[0] for pair in wanted]), bound)
    assert_within(lse, np.concatenate([pair[1] for pair in wanted]), bound)
    in_use = np.repeat(PAGES >= 0, 4, axis=1)
    assert_within(rows_of(backend.get(pool))[:, in_use], held[:, in_use], bound)
    assert cache.lengths.tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_caller_takes_over_the_lengths_after_a_prefill(backend, rng, dtype):
    cache, twin = (ov.KVCache(2, 1, 16, 300, dtype=dtype, device=backend.device) for _ in range(2))
    prefix, rope = backend.put(normal(rng, 2, 200, 1, 16)), ov.Rotary(16)
    for one in (cache, twin):
        one.append(prefix, prefix, lengths=[200, 3])
    for step in range(3):
        arrays = normal(rng, 3, 2, 1, 1, 16, dtype=F16)[: 1 if step == 2 else 3]
        options = {"rope": rope, "window": 150, "mask": rng.random((2, 1, 1, 256)) < 0.9}
        got = attention(
            backend, *arrays, cache=cache, cache_lengths=twin.lengths, max_kv_length=256, **options
        )
        assert_within(got, attention(backend, *arrays, cache=twin, **options), 0 if backend.exact else 2e-3)
    assert cache.lengths.tolist() == [200, 3]


def test_a_padded_batch_without_a_cache(backend, rng):
    q, (k, v) = normal(rng, 3, 9, 2, 8), normal(rng, 2, 3, 6, 1, 8)
    options = {"q_lengths": np.array([9, 0, 2]), "kv_lengths": np.array([4, 6, 0]), "rope": ov.Rotary(8)}
    got = attention(backend, q, k, v, max_q_length=9, return_lse=True, **options)
    for mine, want in zip(got, attention(backend, q, k, v, return_lse=True, **options), strict=True):
        assert_within(mine, want, 1e-6)


SHORT_ROPE = ov.Rotary.from_tables(*np.ones((2, 6, 4)))
FAULTS = {  # each spoils the sequence at index 1 alone
    "a negative length": ({"cache_lengths": [1, -1, 2]}, "cache_lengths must be from 0"),
    "a length that wraps in 32 bits": ({"cache_lengths": [1, 2**32 + 1, 2]}, "cache_lengths must be from 0"),
    "the largest length": ({"cache_lengths": [1, 2**63 - 1, 2]}, "cache_lengths must be from 0"),
    "a full row": ({"cache_lengths": [1, 11, 2]}, "overflow a cache of 12"),
    "keys past their bound": ({"cache_lengths": [1, 4, 2], "max_kv_length": 5}, "max_kv_length is 5"),
    "queries past their bound": ({"q_lengths": [1, 2, 1], "max_q_length": 1}, "max_q_length is 1"),
    "queries past the array": ({"q_lengths": [2, 3, 2]}, "q_lengths must be from 0 to 2"),
    "negative queries": ({"q_lengths": [2, -2, 2]}, "q_lengths must be from 0 to 2"),
    "a row past the cache": ({"rows": [0, 3, 2]}, "rows must be from 0 to 2"),
    "a negative row": ({"rows": [0, -1, 2]}, "rows must be from 0 to 2"),
    "a position past the tables": ({"cache_lengths": [1, 5, 2], "rope": SHORT_ROPE}, "past the rope tables"),
    "a page that is not there": ({"cache_lengths": [1, 7, 2]}, "page id -1 in a pool of 8"),
    "a page past the pool": ({"page": 8}, "page id 8 in a pool of 8"),
    "a page that wraps in 32 bits": ({"page": 2**32 + 1}, "block_table must be from"),
    "a write to its own first page": ({"page": 0}, "uses page 0 twice"),
    "a write to another's page": ({"page": 5, "cache_lengths": [5, 3, 2]}, "uses page 5 twice"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_bad_value_spoils_only_its_own_sequence(backend, rng, fault, message):
    before, arrays = normal(rng, 2, 8, 4, 1, 8), normal(rng, 3, 3, 2, 1, 8)
    options = {"cache_lengths": [1, 3, 2], "q_lengths": [2, 2, 2], "rows": [0, 1, 2], **fault}
    options = {name: np.array(value) if isinstance(value, list) else value for name, value in options.items()}
    page = options.pop("page", 4)

    def run(pool, chosen, page):
        table = backend.put(PAGES)
        cache = ov.KVCache.wrap(pool[0], pool[1], 0, block_table=table)
        table[1, 1] = page
        own = {name: x[chosen] if isinstance(x, np.ndarray) else x for name, x in options.items()}
        return attention(backend, *arrays[:, chosen], cache=cache, return_lse=True, **own)

    pool, twin = backend.put(before), backend.put(before)
    with refused_on_the_cpu(backend, message):
        results = run(pool, [0, 1, 2], page)
        for got, want in zip(results, run(twin, [0, 2], 4), strict=True):
            assert np.isnan(got[1]).all()
            assert_within(got[[0, 2]], want, 1e-6)
    assert_same_bits(backend.get(pool), backend.get(twin))


def test_a_row_that_is_named_twice_takes_no_token(backend, rng):
    memory, arrays = backend.put(np.zeros((2, 3, 4, 1, 8), F32)), normal(rng, 3, 3, 1, 1, 8)
    options = {"cache": ov.KVCache.wrap(memory[0], memory[1], 0), "cache_lengths": np.zeros(3, int)}
    with refused_on_the_cpu(backend, "rows must differ"):
        got = attention(backend, *arrays, rows=np.array([1, 0, 1]), **options)
        assert np.isnan(got[[0, 2]]).all()
        assert_within(got[1], arrays[2, 1], 1e-6)
    assert not backend.get(memory)[:, 1:].any()


@pytest.mark.parametrize("offsets", [[1, 5, 12], [0, 7, 5], [0, 5, 13], [0, -3, 12], [0, 2**40, 12]], ids=str)
def test_bad_offsets_spoil_the_whole_batch(backend, rng, offsets):
    with refused_on_the_cpu(backend, "cu_seqlens must"):
        got = attention(backend, *normal(rng, 3, 12, 1, 8), cu_seqlens=np.array(offsets), max_q_length=12)
        assert np.isnan(got).all()


def test_a_packed_sequence_past_its_bound(backend, rng):
    arrays = normal(rng, 3, 12, 1, 8)
    with refused_on_the_cpu(backend, "max_q_length is 5, but a sequence has 6"):
        got = attention(backend, *arrays, cu_seqlens=np.array([0, 5, 11, 12]), max_q_length=5)
        assert np.isnan(got[5:11]).all()
        assert_within(got[:5], oracles.attend(*arrays[:, :5])[0], 1e-5)
        assert_within(got[11], arrays[2, 11], 1e-6)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 3)], ids=str)
def test_rotary_positions_on_the_device(backend, rng, shape):
    x, positions, rope = backend.put(normal(rng, 2, 3, 2, 12)), rng.integers(0, 700, shape), ov.Rotary(8)
    got = rope(x, backend.put(positions), max_position=699)
    assert_same_bits(backend.get(got), backend.get(rope(x, positions)))


@pytest.mark.parametrize("position", [-1, 11, 2**32 + 1])
def test_a_bad_position_spoils_only_its_own_token(backend, rng, position):
    x = normal(rng, 3, 1, 8)
    with refused_on_the_cpu(backend, "positions must be from 0 to 10"):
        got = backend.get(
            ov.Rotary(8)(backend.put(x), backend.put(np.array([10, position, 0])), max_position=10)
        )
        assert np.isnan(got[1]).all()
        assert_within(got[[0, 2]], oracles.rotate(x[[0, 2]], [10, 0], 8), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_lengths": np.zeros(3, int)}, r"cache_lengths must have shape \(2,\)"),
        ({"cache_lengths": np.zeros(2)}, "cache_lengths must hold integers"),
        ({"cache": None}, "cache_lengths counts the tokens in a cache, and there is none"),
        ({"page_size": 4}, "a page pool of its own keeps its own lengths"),
        ({"max_q_length": 2}, "max_q_length is 2, but a sequence has 3 tokens"),
        ({"max_kv_length": -1}, "max_kv_length must be from 0"),
        ({"max_kv_length": 8.0}, "max_kv_length must be an integer"),
    ],
)
def test_what_the_host_can_see_is_refused_everywhere(backend, options, message):
    options = {"cache_lengths": np.zeros(2, int), **options}
    cache = ov.KVCache(2, 1, 8, 8, page_size=options.pop("page_size", None), device=backend.device)
    with pytest.raises((ValueError, TypeError), match=message):
        attention(backend, *np.zeros((3, 2, 3, 1, 8), F32), **{"cache": cache, **options})


@pytest.mark.cuda
@given(st.integers(0, 2**32 - 1))
def test_the_gpu_accepts_and_refuses_what_the_cpu_does(cuda, seed):
    """Random lengths and pages, some of them bad. The emulator also checks every access."""
    rng = np.random.default_rng(seed)
    batch, tokens, page_size = rng.integers(1, 4), rng.choice([1, 5, 20]), rng.choice([1, 3, 16])
    width, dtype = -(-40 // page_size), rng.choice([F32, F16])

    def spoiled(values):
        if rng.random() < 0.2:
            values.flat[rng.integers(values.size)] = rng.choice([-1, 0, 2, 39, 41, 1000, -(2**31), 2**31 - 1])
        return values

    counts = rng.integers(0, tokens + 1, batch)
    options = {"cache_lengths": spoiled(rng.integers(0, 21, batch)), "rope": ov.Rotary(8)}
    options["rows"] = spoiled(rng.permutation(3)[:batch])
    options["window"] = rng.choice([None, 4])
    options["max_kv_length"] = rng.choice([None, None, 24])
    q, (k, v) = (
        normal(rng, batch, tokens, 2, 16, dtype=dtype),
        normal(rng, 2, batch, tokens, 1, 16, dtype=dtype),
    )
    if rng.random() < 0.5:
        options |= {"cu_seqlens": spoiled(np.cumsum([0, *counts])), "max_q_length": tokens}
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
    else:
        options["q_lengths"] = spoiled(counts)
    before = normal(rng, 2, 3 * width, page_size, 1, 16, dtype=dtype)
    table = spoiled(rng.permutation(3 * width).reshape(3, width))
    arrays = (q, k, v) if rng.random() < 0.8 else (q,)

    def run(backend):
        pool = backend.put(before)
        cache = ov.KVCache.wrap(pool[0], pool[1], 0, block_table=backend.put(table))
        return *attention(backend, *arrays, cache=cache, return_lse=True, **options), backend.get(pool)

    results = run(cuda)
    assert not np.isnan(results[2]).any()
    try:
        wanted = run(CpuBackend())
    except ValueError:
        # A packed sequence without tokens has no result in which to show its fault.
        has_empty = "cu_seqlens" in options and (np.diff(options["cu_seqlens"]) == 0).any()
        assert np.isnan(results[0]).any() or has_empty
    else:
        for got, want in zip(results, wanted, strict=True):
            assert_within(got, want, tolerance(cuda, dtype))
