"""`fused_attention` beside PyTorch's SDPA, with 32 query and 8 key heads of 128. Decode runs out of cache."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import octavo as ov
from bench import ceiling
from bench.conftest import CEILING, OURS, assert_close
from octavo.attention.cache import rows_of
from tests.models import mean_kl

HEADS, KV_HEADS, DIM = 32, 8, 128
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE_TEXT = Path(__file__).parent.parent / "tests/data/reference.txt"
CACHES = {  # name -> (dtype, precision)
    OURS: ("int8", "fast"),
    "float16 cache": ("float16", "fast"),
    "int8 cache, exact": ("int8", "exact"),
}


def operands(rng, tokens, keys):
    return rng.standard_normal((1, tokens, HEADS, DIM), np.float32), *rng.standard_normal(
        (2, 1, keys, KV_HEADS, DIM), np.float32
    )


def heads_first(x, dtype):
    return torch.from_numpy(x).transpose(1, 2).to(dtype).contiguous()


def decoder(q, k, v, cache_options=(), scattered=False, **options):
    """Calls over enough caches that none stays in the CPU's, and their number."""
    keys = k.shape[1]
    count = max(ceiling.BYTES // (min(keys, 8 * options.get("window", keys)) * KV_HEADS * DIM * 4), 2)
    caches = [ov.KVCache(1, KV_HEADS, DIM, keys, **dict(cache_options)) for _ in range(count)]
    for cache in caches:
        if scattered:  # as a pool is after many requests
            np.random.default_rng(0).shuffle(rows_of(cache).pages._free)
        cache.append(k, v)
    return lambda: [ov.fused_attention(q, cache=cache, **options) for cache in caches], count


@pytest.mark.parametrize("keys", [4096, 32768])
def bench_decode(race, rng, keys):
    q, k, v = operands(rng, 1, keys)
    contenders = {OURS: decoder(q, k, v)}
    count, want = contenders[OURS][1], contenders[OURS][0]()[0]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        pairs = [(heads_first(k, dtype), heads_first(v, dtype)) for _ in range(count)]
        plain = heads_first(q, dtype)
        for form, query in (("grouped", plain), ("folded", plain.view(1, KV_HEADS, -1, DIM))):
            assert_close(sdpa(query, *pairs[0], enable_gqa=True), want, 0.02)
            contenders[f"torch | {dtype} {form}"] = (
                lambda x=query, kv=pairs: [sdpa(x, *p, enable_gqa=True) for p in kv],
                count,
            )
    contenders |= ceiling.contenders(CEILING, keys * KV_HEADS * DIM * 4)
    race("decode attention", f"{keys} keys", contenders, rounds=7)


@pytest.mark.parametrize("tokens", [2048, 8192])
def bench_prefill(race, rng, tokens):
    q, k, v = operands(rng, tokens, tokens)
    theirs, work = [heads_first(x, torch.float32) for x in (q, k, v)], 2 * tokens**2 * HEADS * DIM / 1e9
    contenders = {
        OURS: (lambda: ov.fused_attention(q, k, v, causal=True), work),
        "torch float32": (lambda: sdpa(*theirs, is_causal=True, enable_gqa=True).transpose(1, 2), work),
    }
    if tokens == 2048:
        assert_close(*(call() for call, _ in contenders.values()), 1e-5)
    race("prefill attention", f"{tokens} tokens", contenders, rounds=9 if tokens == 2048 else 3)


@pytest.mark.parametrize(
    ("row", "keys", "cache_options", "options"),
    [
        ("pages of 16, 4096 keys", 4096, {"page_size": 16}, {}),
        ("pages of 16 in random order, 4096 keys", 4096, {"page_size": 16}, {"scattered": True}),
        (
            "softcap, ALiBi, mask and sinks, 4096 keys",
            4096,
            {},
            {
                "softcap": 30.0,
                "alibi_slopes": np.full(HEADS, 1e-4),
                "mask": np.ones(4096, bool),
                "sinks": np.zeros(HEADS),
            },
        ),
    ],
)
def bench_decode_options(race, rng, row, keys, cache_options, options):
    arrays = operands(rng, 1, keys)
    race(
        "options",
        row,
        {OURS: decoder(*arrays, cache_options, **options), "plain": decoder(*arrays)},
        rounds=21,
    )


def race_caches(race, row, contenders, rounds):
    """Each call returns a list of results, which are checked against those of the float16 cache."""
    want = contenders["float16 cache"][0]()[0]
    for call, _ in contenders.values():
        assert_close(call()[0], want, 0.02)
    race("int8 cache", row, contenders, rounds)


def bench_int8_cache_decode(race, rng):
    arrays = operands(rng, 1, 8192)
    contenders = {
        name: decoder(*arrays, {"dtype": dtype}, precision=precision)
        for name, (dtype, precision) in CACHES.items()
    }
    race_caches(race, "decode attention, 8192 keys, calls/s", contenders, rounds=21)


def bench_int8_cache_prefill(race, rng):
    q, k, v = operands(rng, 4096, 4096)

    def prefiller(dtype, precision):
        cache = ov.KVCache(1, KV_HEADS, DIM, 4096, dtype=dtype)

        def prefill():
            cache.reset()
            return [ov.fused_attention(q, k, v, cache=cache, precision=precision)]

        return prefill, 4096

    contenders = {name: prefiller(*settings) for name, settings in CACHES.items()}
    race_caches(race, "prefill attention, 4096 tokens, tokens/s", contenders, rounds=5)


@pytest.fixture(scope="module")
def models():
    """SmolLM2-135M with each cache, and 2048 tokens of text."""
    loaded = {
        name: ov.load_model(SMOL, kv_dtype=CACHES[name][0], reuse_bytes=0) for name in (OURS, "float16 cache")
    }
    return loaded, loaded[OURS].encode(REFERENCE_TEXT.read_text("utf-8"))[:2048]


def bench_int8_cache_model(race, models):
    loaded, prompt = models
    rounds, count = 21, 12

    def stepper(model):
        tokens = model.stream(prompt, (rounds + 1) * count + 1, stop_at_eos=False, speculate=False)
        next(tokens)
        return lambda: list(islice(tokens, count)), count

    contenders = {name: stepper(model) for name, model in loaded.items()}
    race("int8 cache", "SmolLM2-135M decode after 2048 tokens, tokens/s", contenders, rounds)


def bench_int8_cache_accuracy(record, models):
    """With 16-bit activations. 8-bit ones round anew after any change, which would hide the cache's error."""
    _, prompt = models

    def logits(name):
        return ov.load_model(SMOL, kv_dtype=CACHES[name][0], precision="fast").logits(prompt)

    row = 'SmolLM2-135M at "fast", mean KL from the float16 cache over 2048 tokens'
    record("int8 cache", row, lambda: {OURS: mean_kl(logits("float16 cache"), logits(OURS))})


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["tokens first", "heads first"])
def bench_wrapped_arrays(race, rng, axes):
    q, k, v = operands(rng, 1, 4096)
    plain, count = decoder(q, k, v)
    caches = [
        ov.KVCache.wrap(
            *(x.transpose(axes).astype(np.float16, order="C").transpose(axes) for x in (k, v)), 4096
        )
        for _ in range(count)
    ]

    def wrapped():
        return [ov.fused_attention(q, cache=cache) for cache in caches]

    row = f"the caller's arrays, {'tokens' if axes[1] == 1 else 'heads'} first, 4096 keys"
    race("options", row, {OURS: (wrapped, count), "plain": (plain, count)})


def bench_a_window_skips_hidden_keys(race, rng):
    long, short = (decoder(*operands(rng, 1, keys), window=512) for keys in (32768, 4096))
    race(
        "options",
        "window of 512 at 32768 keys; plain is the same at 4096",
        {OURS: long, "plain": short},
        rounds=21,
    )


@pytest.mark.parametrize("tokens", [2048, 20480])
def bench_prefill_memory(record, tokens):
    code = f"""
import numpy as np, octavo as ov
from bench.processes import peak_megabytes
q, k, v, out = np.ones((4, 1, {tokens}, 1, {DIM}), np.float32)
ov.fused_attention(q[:, :1], k[:, :1], v[:, :1])
before = peak_megabytes()
ov.fused_attention(q, k, v, causal=True, out=out)
print(peak_megabytes() - before)
"""
    run = [sys.executable, "-c", code]
    record(
        "memory",
        f"prefill attention of {tokens} tokens, beyond inputs and outputs",
        lambda: {OURS: float(subprocess.check_output(run))},
    )
