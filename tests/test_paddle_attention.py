"""Paddle's attention-only operators, against a float64 evaluation of one row at a time."""

import numpy as np
import pytest

from octavo import paddle
from tests.compare import DTYPES, assert_same_bits, assert_within, rounding

H, D = 4, 8


def rotate(u, cos, sin, neox, sections=1):
    """u is (tokens, heads, D), and the tables (tokens, D)."""
    j, run = np.arange(D), D // sections if neox else 2
    first = j % run < run // 2
    partner = np.where(first, j + run // 2, j - run // 2)
    return u * cos[:, None] + np.where(first, -1, 1) * u[..., partner] * sin[:, None]


def split(qkv, groups):
    return np.split(qkv.astype(np.float64).reshape(len(qkv), -1, D), [H, H + groups], axis=1)


def attend(q, k, v, mask):
    """q is (tokens, H, D); k and v are (key heads, keys, D); mask broadcasts to (H, tokens, keys)."""
    k, v = (np.repeat(a, H // len(a), axis=0) for a in (k, v))
    terms = np.exp(np.einsum("ihd,hjd->hij", q, k) / D**0.5 + mask)
    return np.einsum("hij,hjd->ihd", terms / terms.sum(-1, keepdims=True), v).reshape(len(q), H * D)


def assert_close(got, want, dtype):
    """NaN marks the slots that must stay unwritten."""
    assert got.dtype == dtype
    got = got.astype(np.float64)
    assert (np.isnan(got) == np.isnan(want)).all()
    assert_within(np.nan_to_num(got), np.nan_to_num(want), max(16 * rounding(dtype), 1e-5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("groups", "lengths", "sections", "neox"),
    [(4, None, 0, False), (2, [0, -1, 17], 1, False), (1, [5, 19, 2], 2, True), (4, [3, 3, -5], 1, True)],
)
def test_masked_multihead_attention(backend, rng, dtype, groups, lengths, sections, neox):
    slots, put = lengths or [11] * 3, backend.put
    x = rng.standard_normal((3, (H + 2 * groups) * D)).astype(dtype)
    bias = rng.standard_normal((3, H, D) if groups == H else (H + 2 * groups, D)).astype(dtype) / dtype.type(
        4
    )
    mask = rng.standard_normal((3, H, 1, max(slots) + 1)).astype(dtype)
    tables = rng.uniform(-1, 1, (2, 3, 1, 1, D)).astype(np.float32)
    cache = rng.standard_normal((2, 3, groups, 20, D)).astype(dtype)
    for row, slot in enumerate(slots):
        cache[:, row, :, max(slot, 0) :] = np.nan
    want, want_cache, given = np.zeros((3, H * D)), cache.astype(np.float64), put(cache)
    for row, slot in enumerate(slots):
        if slot >= 0:
            q, k, v = split(x[row : row + 1].astype(np.float64) + bias.ravel().astype(np.float64), groups)
            if sections:
                q, k = (rotate(u, *tables[:, row, 0], neox, sections) for u in (q, k))
            want_cache[:, row, :, slot] = k[0], v[0]
            seen = want_cache[:, row, :, : slot + 1]
            want[row] = attend(q, *seen, mask[row, ..., : slot + 1].astype(np.float64))
    out, same = paddle.masked_multihead_attention(
        put(x),
        given,
        put(bias),
        put(mask),
        sequence_lengths=lengths and put(np.array(lengths, np.int32)[:, None]),
        rotary_tensor=put(tables),
        rotary_emb_dims=sections,
        use_neox_rotary_style=neox,
    )
    assert same is given
    assert_close(backend.get(out), want, dtype)
    assert_close(backend.get(given), want_cache, dtype)


def block_arguments(rng, groups=H, dtype=np.float32):
    """A decode row, a prompt, an idle row, two decoded tokens across a block's end, and a finished row."""
    this_time = np.array([1, 6, 0, 2, 1])
    tables = np.full((5, 3), -1)
    tables[0], tables[1, :2], tables[3, :2] = [7, 2, 5], [0, 8], [4, 1]
    cached, pools = np.array([9, 0, 0, 3, 0]), np.full((2, 9, groups, 4, D), np.nan, dtype)
    for row, length in enumerate(cached):
        for t in range(length):
            pools[:, tables[row, t // 4], :, t % 4] = rng.standard_normal((2, groups, D))
    return {
        "qkv": rng.standard_normal((10, (H + 2 * groups) * D)).astype(dtype),
        "key_cache": pools[0],
        "value_cache": pools[1],
        "seq_lens_encoder": np.array([0, 6, 0, 0, 0])[:, None],
        "seq_lens_decoder": cached[:, None],
        "seq_lens_this_time": this_time[:, None],
        "padding_offsets": None,
        "cum_offsets": None,
        "cu_seqlens_q": np.cumsum([0, *this_time]),
        "cu_seqlens_k": None,
        "block_tables": tables,
        "block_size": 4,
    }


def put_arrays(backend, args):
    return {name: backend.put(a) if isinstance(a, np.ndarray) else a for name, a in args.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("groups", "masked", "rope_shape", "neox"),
    [
        (4, False, None, False),
        (2, True, (5, D // 2), False),
        (1, False, (1, D // 2), True),
        (4, True, (1, D), True),
    ],
)
def test_block_multihead_attention(backend, rng, dtype, groups, masked, rope_shape, neox):
    args = block_arguments(rng, groups, dtype)
    qkv = args["qkv"].astype(np.float64)
    if masked:
        args["mask"] = rng.standard_normal((5, 1, 12, 12)).astype(np.float32)
        args["tgt_mask"] = rng.standard_normal((5, 1, 1, 12)).astype(np.float32)
        args["qkv_bias"] = rng.uniform(-0.5, 0.5, qkv.shape[1]).astype(dtype)
        qkv += args["qkv_bias"].astype(np.float64)
    if rope_shape:
        args["rope_emb"] = tables = rng.uniform(-1, 1, (2, rope_shape[0], 12, 1, rope_shape[1])).astype(
            np.float32
        )
        if rope_shape[1] < D:
            tables = np.tile(tables, 2) if neox else np.repeat(tables, 2, axis=-1)
        tables = np.broadcast_to(tables[:, :, :, 0], (2, 5, 12, D))

    want, pools = np.zeros((10, H * D)), np.stack([args["key_cache"], args["value_cache"]]).astype(np.float64)
    for row, start, past, count in ((0, 0, 9, 1), (1, 1, 0, 6), (3, 7, 3, 2)):
        keys = past + count
        q, k, v = split(qkv[start : start + count], groups)
        if rope_shape:
            q, k = (rotate(u, *tables[:, row, past:keys], neox) for u in (q, k))
        slots = [pools[:, args["block_tables"][row, t // 4], :, t % 4] for t in range(keys)]
        for i in range(count):
            slots[past + i][...] = k[i], v[i]
        mask = np.where(np.tri(count, keys, past), 0, -np.inf)
        if masked:
            mask = mask + args["tgt_mask"][row, :, :, :keys] if past else args["mask"][row, :, :count, :keys]
        want[start : start + count] = attend(q, *np.stack(slots, axis=2), mask)

    given = put_arrays(backend, args)
    out, *same = paddle.block_multihead_attention(**given, use_neox_style=neox)
    assert all(a is given[name] for a, name in zip(same, ("qkv", "key_cache", "value_cache"), strict=True))
    assert_close(backend.get(out), want, dtype)
    assert_close(np.stack([backend.get(pool) for pool in same[1:]]), pools, dtype)
    assert_same_bits(backend.get(same[0]), args["qkv"])


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({name: ONE}, f"{name} is not supported")
            for name in ("cum_offsets", "beam_cache_offset", "qkv_out_scale", "out_shift", "out_smooth")
        ),
        ({"out_scale": 0.5}, "out_scale must not be positive"),
        ({"compute_dtype": "bf16"}, "compute_dtype .* 'bf16'"),
        ({"sequence_lengths": None}, "both are None"),
        ({"sequence_lengths": [1, 4]}, "at position 4 overflow a cache of 4"),
        ({"src_mask": np.zeros((2, 1, 1, 2), np.float32)}, "src_mask must cover"),
        ({"x": np.ones((2, 7 * D), np.float32)}, "x must hold"),
        ({"x": np.ones((3, 8 * D), np.float32)}, "2 rows; got 3"),
        ({"bias": ONE}, "bias must have shape"),
    ],
)
def test_bad_masked_input_writes_nothing(backend, change, message):
    args = {"x": np.ones((2, 8 * D), np.float32), "cache_kv": np.zeros((2, 2, 2, 4, D), np.float32)}
    args = put_arrays(backend, args | {"sequence_lengths": [1, 2]} | change)
    with pytest.raises(ValueError, match=f"masked_multihead_attention: .*{message}"):
        paddle.masked_multihead_attention(**args)
    assert not backend.get(args["cache_kv"]).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({name: ONE}, f"{name} is not supported")
            for name in (
                *("pre_key_cache", "pre_value_cache", "qkv_out_scale", "out_shift", "out_smooth"),
                *(f"cache_{part}_{way}_scales" for part in "kv" for way in ("quant", "dequant")),
            )
        ),
        ({"use_dynamic_cachekv_quant": True}, "use_dynamic_cachekv_quant is not supported"),
        ({"out_scale": 1}, "out_scale must not be positive"),
        ({"block_size": 64}, "block_size=64"),
        ({"block_tables": np.arange(15).reshape(5, 3)}, "page id 9 in a pool of 9"),
        ({"block_tables": np.zeros((5, 3), int)}, "uses page 0 twice"),
        ({"seq_lens_decoder": [12, 0, 0, 3, 0]}, "at position 12 overflow a cache of 12"),
        ({"seq_lens_decoder": [9, 1, 0, 3, 0]}, "row 1 has 1, 6 and 6"),
        ({"cu_seqlens_q": [0, 1, 7, 7, 9, 11]}, "cu_seqlens_q must run from 0"),
        ({"tgt_mask": np.zeros((5, 1, 1, 9), np.float32)}, "tgt_mask must cover"),
        ({"rope_emb": np.ones((2, 1, 9, 1, D // 2), np.float32)}, "10 or more"),
    ],
)
def test_bad_block_input_writes_nothing(backend, rng, change, message):
    args = block_arguments(rng) | change
    given = put_arrays(backend, args)
    with pytest.raises(ValueError, match=f"block_multihead_attention: .*{message}"):
        paddle.block_multihead_attention(**given)
    for name in ("key_cache", "value_cache"):
        assert backend.get(given[name]).tobytes() == args[name].tobytes()
