"""A user's own CUDA graph of a whole decode step, replayed for token after token."""

import numpy as np
import pytest

import octavo as ov
from tests.attending import F32, normal
from tests.compare import assert_same_bits, assert_within
from tests.emulator.tensors import Torch

pytestmark = pytest.mark.cuda

VOCAB, WIDTH, N_HEADS, HEAD_DIM = 50, 64, 2, 32
BATCH, CAPACITY, PAGE_SIZE = 2, 272, 16
PROMPT_LENGTHS = np.array(
    [254, 3]
)  # the first row soon enters a new page, and outgrows the least rotary table


class Decoder:
    """Two layers, as a user would write them. One rotates within attention, and the other before it."""

    def __init__(self, put, paged, dtype, convert):
        rng = np.random.default_rng(0)
        self.table = ov.quantize(put(normal(rng, VOCAB, WIDTH)))
        self.gain = put(1 + normal(rng, WIDTH) / 8)
        self.rope = ov.Rotary(HEAD_DIM)
        self.convert = convert
        self.all_pages = rng.permutation(BATCH * CAPACITY // PAGE_SIZE).astype(np.int32).reshape(BATCH, -1)
        self.pages = put(self.pages_for(PROMPT_LENGTHS)) if paged else None
        self.layers = []
        for _ in range(2):
            qkv, out = (ov.quantize(put(normal(rng, n, WIDTH) / 8)) for n in (WIDTH + 2 * HEAD_DIM, WIDTH))
            memory = put(normal(rng, 2, BATCH, CAPACITY, 1, HEAD_DIM, dtype=dtype))
            memory = memory.reshape(2, -1, PAGE_SIZE, 1, HEAD_DIM) if paged else memory
            cache = ov.KVCache.wrap(memory[0], memory[1], PROMPT_LENGTHS, block_table=self.pages)
            self.layers.append((qkv, out, cache))

    def pages_for(self, lengths):
        """The block table with only the pages that `lengths` tokens and one more need."""
        needed = np.arange(self.all_pages.shape[1]) * PAGE_SIZE <= lengths[:, None]
        return np.where(needed, self.all_pages, -1).astype(np.int32)

    def step(self, ids, lengths=None):
        """Logits. Without `lengths`, the caches keep their own on the host."""
        x = self.convert(ov.embedding(ids, self.table))
        for index, (qkv, out, cache) in enumerate(self.layers):
            projected = ov.linear(ov.rms_norm(x, self.gain), qkv).reshape(BATCH, 1, -1, HEAD_DIM)
            q, k, v = projected[:, :, :N_HEADS], projected[:, :, N_HEADS:-1], projected[:, :, -1:]
            if index:
                positions = (cache.lengths if lengths is None else lengths).reshape(BATCH, 1)
                q, k = (self.rope(part, positions, max_position=CAPACITY - 1) for part in (q, k))
            rope = None if index else self.rope
            attended = ov.fused_attention(q, k, v, cache=cache, rope=rope, cache_lengths=lengths)
            x = ov.linear(attended.reshape(BATCH, WIDTH), out, residual=x)
        return ov.linear(ov.layer_norm(x, self.gain), self.table)


def follow(put, get, captured, eager, ids, lengths, replay, logits, bound):
    """Decode greedily by replays, beside a twin that is called as usual."""
    tokens = np.array([7, 11])
    for step in range(4):
        ids[...] = put(tokens)
        lengths[...] = put((PROMPT_LENGTHS + step).astype(np.int32))
        if captured.pages is not None:
            for decoder in (captured, eager):
                decoder.pages[...] = put(decoder.pages_for(PROMPT_LENGTHS + step))
        replay()
        want = get(eager.step(put(tokens)))
        assert_within(get(logits), want, bound * abs(want).max())
        tokens = want.argmax(axis=1)
    good = get(logits).copy()
    for array, bad in ((lengths, CAPACITY), (lengths, -1), (ids, VOCAB), (ids, -1), (ids, 2**32)):
        kept = get(array).copy()
        array[1] = bad
        replay()
        assert np.isnan(get(logits)[1]).all()
        assert_within(get(logits)[0], good[0], bound * abs(good).max())
        array[...] = put(kept)


def capture(stream, function):
    function()  # compiles the kernels and uploads the rotary table
    stream.begin_capture()
    try:
        result = function()
    finally:
        graph = stream.end_capture()
    return result, lambda: graph.launch(stream)


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-3), (np.float16, 1e-2)])
def test_a_decode_step_in_a_cupy_graph(cuda, paged, dtype, bound):
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        captured, eager = (Decoder(cuda.put, paged, dtype, lambda x: x.astype(dtype)) for _ in range(2))
        ids, lengths = cuda.put(np.zeros(BATCH, np.int64)), cuda.put(PROMPT_LENGTHS.astype(np.int32))
        logits, replay = capture(stream, lambda: captured.step(ids, lengths))
        follow(cuda.put, cuda.get, captured, eager, ids, lengths, replay, logits, bound)


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_a_decode_step_in_a_torch_graph(cuda, paged):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch's graphs need a real GPU")

    def put(array):
        return torch.from_numpy(array).cuda()

    captured, eager = (Decoder(put, paged, np.float16, torch.Tensor.half) for _ in range(2))
    ids, lengths = put(np.zeros(BATCH, np.int64)), put(PROMPT_LENGTHS.astype(np.int32))
    captured.step(ids, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = captured.step(ids, lengths)
    follow(put, lambda x: x.cpu().numpy(), captured, eager, ids, lengths, graph.replay, logits, 1e-2)


def test_tensors_in_a_global_capture_over_the_mock_driver(cuda, rng, monkeypatch):
    """Without a GPU, this is what runs PyTorch's side of a capture."""
    if not cuda.small:
        pytest.skip("a real GPU is in use")
    pytorch = Torch(cuda.cupy, monkeypatch)
    weights, rope = normal(rng, VOCAB, 16), ov.Rotary(16)

    def put(array):
        return pytorch.put(cuda.put(array))

    def step(ids, positions, table, cache, lengths):
        x = ov.embedding(ids, table)
        turned = rope(x, positions, max_position=7)
        return ov.fused_attention(x, turned, x, cache=cache, rope=rope, cache_lengths=lengths)

    on_cpu = ov.quantize(weights), ov.KVCache(2, 1, 16, 8, dtype=F32), None
    pools = [put(np.zeros((4, 4, 1, 16), F32)) for _ in range(2)]
    cache = ov.KVCache.wrap(*pools, 0, block_table=put(np.array([[3, 0], [1, 2]])))
    ids, positions, lengths = (put(np.zeros(shape, np.int64)) for shape in ((2, 1, 1), (2, 1), 2))
    arguments = ids, positions, on_cpu[0].to(cuda.device), cache, lengths
    pytorch.get(step(*arguments))
    replay, out = pytorch.graph(lambda: step(*arguments))
    for position in range(6):
        tokens = rng.integers(0, VOCAB, (2, 1, 1))
        pytorch.view(ids)[...] = cuda.put(tokens)
        pytorch.view(positions)[...] = pytorch.view(lengths)[...] = position
        replay()
        assert_within(pytorch.get(out), step(tokens, position, *on_cpu), 1e-5)


def test_one_graph_serves_any_cut_of_a_packed_batch(cuda, rng):
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        q, k, v = (cuda.put(x) for x in normal(rng, 3, 40, 2, 16, dtype=np.float16))
        offsets, options = cuda.put(np.zeros(4, np.int32)), {"causal": True, "rope": ov.Rotary(16)}
        out, replay = capture(
            stream, lambda: ov.fused_attention(q, k, v, cu_seqlens=offsets, max_q_length=40, **options)
        )
        for cut in ([0, 5, 12, 40], [0, 0, 40, 40], [0, 39, 39, 40]):
            offsets[...] = cuda.put(np.array(cut, np.int32))
            replay()
            assert_within(
                cuda.get(out), cuda.get(ov.fused_attention(q, k, v, cu_seqlens=cut, **options)), 2e-3
            )


def test_a_graph_outlives_the_growth_of_its_rotary_table(cuda, rng):
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        q, rope = cuda.put(normal(rng, 1, 5, 1, 8)), ov.Rotary(8)
        want = cuda.get(ov.fused_attention(q, q, q, rope=rope))
        out, replay = capture(stream, lambda: ov.fused_attention(q, q, q, rope=rope))
        rope(q, cuda.put(np.arange(5)), max_position=1000)
        litter = [cuda.put(np.full((256, 2, 8), np.nan, F32)) for _ in range(4)]  # the old table's size
        replay()
        assert_same_bits(cuda.get(out), want)
        del litter


def test_a_call_that_needs_the_host_says_what_to_pass(cuda):
    with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
        x, zero = cuda.put(np.zeros((1, 1, 1, 8), F32)), cuda.put(np.zeros(1, np.int32))
        cache, rope = ov.KVCache(1, 1, 8, 4, device=cuda.device), ov.Rotary(8)
        stream.begin_capture()
        try:
            for call, advice in (
                (lambda: ov.fused_attention(x, x, x, cache=cache), "pass cache_lengths"),
                (lambda: ov.fused_attention(x, cache=cache, cache_lengths=[0]), "every length on the GPU"),
                (
                    lambda: ov.fused_attention(x, cache=cache, cache_lengths=zero, rope=rope),
                    "once beforehand",
                ),
                (lambda: rope(x, zero), "with max_position"),
            ):
                with pytest.raises(RuntimeError, match=f"cannot be captured in a CUDA graph: .*{advice}"):
                    call()
        finally:
            stream.end_capture()
    assert cache.lengths.tolist() == [0]
