"""Attention with Llama-3-8B's heads, beside PyTorch's FlashAttention-2 and cuDNN."""

from functools import partial

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo as ov
from bench.gpu import timing
from bench.gpu.timing import COPY, Call, Table, as_cupy, microseconds, normal

HEADS, KV_HEADS, DIM = 32, 8, 128
PAGE = 16
ROTATED_BYTES = 400 << 20  # of caches, so that none is in L2
PEERS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
DECODE_BATCHES = {
    "16 x 32,768": [32768] * 16,
    "1 x 32,768": [32768],
    "1 x 2,048": [2048],
    "64 x 2,048": [2048] * 64,
    "1 x 32,768 and 63 x 512": [32768] + [512] * 63,
}


def _pytorch(peer: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(PEERS[peer]):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=causal, enable_gqa=True
        )
    return out.transpose(1, 2)


def _in_turn(calls: list[Call]) -> Call:
    return lambda: [call() for call in calls]


def _race(ours: list[Call], peers: dict[str, list[Call]]) -> dict[str, float]:
    """Each contender has a call for each of several caches."""
    contenders = {"Octavo": (timing.cupy_graph(_in_turn(ours)), len(ours)), COPY: timing.copier()}
    for peer, calls in peers.items():
        try:
            want = calls[0]()
        except RuntimeError as error:
            print(f"{peer} has no kernel for this: {error}")
            continue
        timing.assert_close(ours[0](), want, 4e-3)
        contenders[peer] = timing.torch_graph(_in_turn(calls)), len(calls)
    return timing.race(contenders)


def _speed_ups(times: dict[str, float]) -> dict[str, str]:
    return {f"/ {peer}": f"{times[peer] / times['Octavo']:.2f}x" for peer in PEERS if peer in times}


def _packed_flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: list[int]) -> Call:
    """FlashAttention-2 over sequences that lie end to end, which is PyTorch's way with a ragged batch."""
    q_starts = torch.arange(len(lengths) + 1, device="cuda", dtype=torch.int32)
    k_starts = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    forward = torch.ops.aten._flash_attention_forward
    return lambda: forward(q[:, 0], k, v, q_starts, k_starts, 1, max(lengths), 0.0, False, False)[0]


def _decode_row(name: str, lengths: list[int]) -> dict[str, str]:
    batch, tokens = len(lengths), sum(lengths)
    q = normal(batch, 1, HEADS, DIM)
    layers = [normal(2, tokens, KV_HEADS, DIM)]
    layers += [layers[0].clone() for _ in range(ROTATED_BYTES // layers[0].nbytes)]

    # Our cache has the same keys, in pages that lie in a random order.
    order = torch.randperm(tokens // PAGE, device="cuda")
    pages = order.argsort().int().split([length // PAGE for length in lengths])
    table = as_cupy(torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True))
    pools = [layer.view(2, -1, PAGE, KV_HEADS, DIM)[:, order].contiguous() for layer in layers]
    caches = [ov.KVCache.wrap(as_cupy(k), as_cupy(v), 0, block_table=table) for k, v in pools]
    held = cupy.asarray(lengths, cupy.int32)
    ours = [partial(ov.fused_attention, as_cupy(q), cache=cache, cache_lengths=held) for cache in caches]

    if len(set(lengths)) == 1:
        padded = [layer.view(2, batch, -1, KV_HEADS, DIM) for layer in layers]
        peers = {peer: [partial(_pytorch, peer, q, k, v, False) for k, v in padded] for peer in PEERS}
    else:
        peers = {"FlashAttention-2": [_packed_flash(q, k, v, lengths) for k, v in layers]}
    times = _race(ours, peers)
    row = {"keys": name, "Octavo, µs": microseconds(times["Octavo"])}
    row["/ copy"] = f"{layers[0].nbytes * times[COPY] / times['Octavo']:.0%}"
    return row | _speed_ups(times)


def _prefill_row(batch: int, tokens: int) -> dict[str, str]:
    q, k, v = (normal(batch, tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    ours = partial(ov.fused_attention, as_cupy(q), as_cupy(k), as_cupy(v), causal=True)
    times = _race([ours], {peer: [partial(_pytorch, peer, q, k, v, True)] for peer in PEERS})
    operations = 2 * batch * HEADS * DIM * tokens**2
    row = {"tokens": f"{batch} x {tokens:,}", "Octavo, µs": microseconds(times["Octavo"])}
    row["TFLOP/s"] = f"{operations / times['Octavo'] / 1e12:.0f}"
    return row | _speed_ups(times)


def measure() -> list[Table]:
    decode = (
        f"{HEADS} query and {KV_HEADS} key heads of {DIM}, in float16. Octavo reads shuffled pages of {PAGE} "
        "keys, and checks the lengths and the page table on the GPU. PyTorch's kernels read contiguous keys."
    )
    prefill_sizes = ((1, 512), (1, 2048), (4, 2048), (1, 8192), (1, 32768))
    return [
        Table("Decode attention", decode, [_decode_row(*batch) for batch in DECODE_BATCHES.items()]),
        Table("Causal prefill attention", "The same heads.", [_prefill_row(*size) for size in prefill_sizes]),
    ]
