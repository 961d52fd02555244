"""What the scheduler promises besides its tokens: few plans, memory that follows the work, and a busy GPU."""

import gc
import itertools
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo.attention.cache import rows_of
from octavo.engine import engine, token_cache
from octavo.engine.model import engine_of
from octavo.engine.network import Flight, Network, Segment, TokenPass
from octavo.engine.sampling import Choice
from octavo.engine.shapes import GREEDY_ONLY, PASS_TOKENS, shape_for
from tests.compare import assert_same, assert_same_bits
from tests.models import CONTEXT, EOS, scripted, some_ids, tiny
from tests.test_model import NEAR

FULL = {"stop_at_eos": False, "speculate": False}


@pytest.fixture
def planned(monkeypatch):
    """The shape of each pass that is planned."""
    shapes, init = [], TokenPass.__init__

    def recording(self, *args):
        shapes.append(args[-1])
        init(self, *args)

    monkeypatch.setattr(TokenPass, "__init__", recording)
    return shapes


def kept_bytes(model):
    return sum(idle.nbytes for idle in engine_of(model)._idle)


@pytest.mark.parametrize("kind", PASS_TOKENS)
def test_a_shape_bounds_its_pass_and_wastes_little(rng, kind):
    shapes = set()
    for _ in range(2000):
        counts = [1] * rng.integers(0, 40) + rng.integers(1, 150, rng.integers(0, 4)).tolist() or [1]
        total, wanted = sum(counts), int(rng.integers(0, len(counts) + 1))
        shape = shape_for(kind, counts, wanted, 256, GREEDY_ONLY)
        assert total <= shape.tokens <= max(total + 7, total * 9 / 8)
        assert wanted <= shape.wanted <= shape.tokens
        assert shape.picks == (wanted < total)
        assert shape.extent.batch >= len(counts)
        assert shape.extent.queries == shape.extent.new >= max(counts)
        shapes.add(shape.tokens)
    assert len(shapes) < 64


def test_plans_outlive_a_call_and_serve_many_lengths(planned):
    model = ov.load_model(tiny())
    prompts = [some_ids(length, length) for length in range(5, 65)]
    first = [model.generate(prompt, 3, **FULL) for prompt in prompts]
    assert len(planned) == 9  # prompts in steps of 8, and one decode step
    assert [list(model.stream(prompt, 3, **FULL)) for prompt in prompts] == first
    assert len(planned) == 9
    for prompt, answer in list(zip(prompts, first, strict=True))[::7]:
        assert model.logits(prompt + answer[:-1])[-3:].argmax(axis=1).tolist() == answer


def test_a_plan_serves_only_passes_that_it_fits(planned, threads):
    """Each call differs from the one before in one thing that a plan depends on."""
    model = ov.load_model(tiny())
    threads(1)
    model.generate([1], 1)
    for prompt, options in [([[1], [2]], {}), ([1, 2], {}), ([1, 2], {"temperature": 1}), ([1] * 256, {})]:
        count = len(planned)
        model.generate(prompt, 1, **options)
        assert len(planned) == count + 1
    model.generate([1] * 256, 2, **FULL)
    assert [shape.extent.keys for shape in planned[-2:]] == [256, 512]
    threads(2)
    model.generate([1], 1)
    assert planned[-1] == planned[0]


def test_a_prepared_executor_has_planned_its_decode_steps(planned):
    with ov.Executor(ov.load_model(tiny())).prepare() as executor:
        planned.clear()
        futures = [executor.submit([1], count, **FULL) for count in range(20, 28)]
        assert [len(future.result()) for future in futures] == list(range(20, 28))
    assert not planned


def test_plans_go_with_their_cache():
    model = ov.load_model(tiny())
    cache = model.new_cache(8)
    model.logits([1], cache=cache)
    keys = weakref.ref(rows_of(cache).layers[0].k)
    gc.disable()
    try:
        del cache
        assert keys() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_changes_no_sequence(backend, family):
    """Three rows and 13 tokens fill no class, and the rows of the cache differ from the lines of the pass."""
    model = ov.load_model(tiny(family), device=backend.device)
    network, cache = engine_of(model).network, model.new_cache(16, batch=5, page_size=4)
    prompts = {4: some_ids(9), 0: [5], 2: some_ids(3, 1)}
    prefill = network.logits("test", cache, [Segment(row, ids, 1) for row, ids in prompts.items()])
    decode = network.logits("test", cache, [Segment(row, [7], 1) for row in prompts])
    alone = np.stack([model.logits([*ids, 7])[-2:] for ids in prompts.values()], axis=1)
    assert_same(backend, np.stack([prefill, decode]), alone, NEAR)
    assert cache.lengths.tolist() == [2, 0, 4, 0, 10]


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_a_cache_grows_under_running_requests(backend, monkeypatch, kv_dtype):
    prompts = [some_ids(length, length) for length in (15, 2, 16)]
    want = ov.load_model(tiny(), kv_dtype=kv_dtype, device=backend.device).generate(prompts, 4, **FULL)
    monkeypatch.setattr(engine, "PAGE_SIZE", 16)
    monkeypatch.setattr(token_cache, "FIRST_TOKENS", 1)
    monkeypatch.setattr(token_cache, "HEADROOM", 1)
    model, sizes = ov.load_model(tiny(), kv_dtype=kv_dtype, device=backend.device), []
    got = [[] for _ in prompts]
    for index, token in model.stream(prompts, 4, **FULL):
        got[index].append(token)
        (session,) = engine_of(model)._sessions
        sizes.append(session.scheduler.cache.nbytes)
    assert got == want
    assert sizes[0] < sizes[-1]


def test_memory_follows_the_tokens_not_their_limit_and_is_given_back(tmp_path, monkeypatch):
    model = ov.load_model(scripted(tmp_path, [1, 2, 3, EOS]), reuse_bytes=0)
    token_bytes = 2 * 2 * 2 * 16 * 2  # layers, keys and values, heads, channels, float16
    assert model.generate([[1]] * 16, CONTEXT) == [[2, 3]] * 16
    assert 0 < kept_bytes(model) <= 16 * engine.PAGE_SIZE * token_bytes
    monkeypatch.setattr(engine, "KEPT_BYTES", kept_bytes(model))
    model.generate([[1] * 900] * 2, 2)
    assert kept_bytes(model) == 0


def test_a_dropped_stream_frees_its_rows(backend):
    model = ov.load_model(tiny(), device=backend.device)
    want = model.generate([3, 4], 3, **FULL)
    stream = model.stream([[1], [2]], 50, **FULL)
    assert len(list(itertools.islice(stream, 4))) == 4
    del stream
    (idle,) = engine_of(model)._idle
    assert not idle.cache.lengths.any()
    assert model.generate([3, 4], 3, **FULL) == want


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 5}], ids=["greedy", "top_p"]
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_gpu_gets_the_next_step_before_the_last_is_read(cuda, monkeypatch, family, options):
    model, prompts = ov.load_model(tiny(family), device=cuda.device), [[1, 2], [3], [4, 5, 6]]
    with monkeypatch.context() as patch:
        patch.setattr(Network, "follow", lambda *_: None)
        want = model.generate(prompts, 5, **FULL, **options)
    gpu, log = engine_of(model).device, []

    def note(owner, name, word):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: log.append(word) or method(*args))

    note(type(gpu), "write", "up")
    note(type(gpu), "start_download", "down")
    note(TokenPass, "__init__", "plan")
    note(Flight, "choices", "wait")
    note(sys.modules["octavo.core.cuda.driver"].Graph, "run", "graph")
    assert model.generate(prompts, 5, **FULL, **options) == want
    step = ["up", "graph", "down"]
    assert log == [*step, "wait", *step, *[*step, "wait"] * 3, "wait"]


def test_a_gpu_takes_longer_passes(backend, monkeypatch):
    sizes = []
    monkeypatch.setattr(TokenPass, "run", lambda self: sizes.append(self.shape.tokens))
    monkeypatch.setattr(Flight, "choices", lambda self: [Choice(0)] * 2)
    ov.load_model(tiny(), device=backend.device).generate([[1] * CONTEXT, [2] * CONTEXT], 1)
    assert sizes == ([512] * 4 if backend.device == "cpu" else [2048])


def test_rows_end_at_different_steps(backend, tmp_path):
    model = ov.load_model(scripted(tmp_path, [1, 2, 3, 4, 5, 6, EOS]), device=backend.device)
    assert model.generate([[1], [4], [6], [2]], 9) == [[2, 3, 4, 5, 6], [5, 6], [], [3, 4, 5, 6]]
    assert model.generate([3], 2) == [4, 5]


@pytest.mark.cuda
def test_a_stream_may_be_resumed_on_another_cuda_stream(cuda):
    model = ov.load_model(tiny(), device=cuda.device)
    want, got = model.generate([1], 6, **FULL), []
    pieces, sides = model.stream([1], 6, **FULL), [cuda.new_stream(), cuda.new_stream()]
    for index in range(6):
        with sides[index // 2 % 2]:
            got.append(next(pieces))
    assert got == want


@pytest.mark.cuda
def test_prepare_loads_the_kernels_of_every_size_of_pass(cuda, rng, monkeypatch):
    """Planning loads a pass's kernels, so these passes are only planned, and none may load a new one."""
    model = ov.load_model(tiny(), device=cuda.device)
    gpu = engine_of(model).device
    monkeypatch.setattr(gpu, "_functions", {})
    executor = ov.Executor(model, max_batch=40, chunk=300).prepare()
    loaded, network = set(gpu._functions), engine_of(model).network
    shapes = set()
    for _ in range(300):
        prompts = (2 ** rng.uniform(0, 7.2, rng.integers(0, 3))).astype(int).tolist()
        counts = [1] * int(2 ** rng.uniform(0, 5.3) - 1) + prompts or [1]
        wanted = len(counts) - int(rng.integers(0, 2))
        keys, searches = int(rng.choice([256, 512, 1024])), int(rng.integers(-1, 4))
        shapes.add(shape_for("cuda", counts, wanted, keys, searches))
        guessing = rng.integers(1, 17, rng.integers(1, 17)).tolist()
        shapes.add(shape_for("cuda", guessing, sum(guessing), keys, searches))
    network.load_kernels("test", executor._queue.scheduler.cache.cache, shapes)
    assert {kernel.label for kernel in gpu._functions.keys() - loaded} == set()


@pytest.mark.unguarded
def test_an_interrupt_at_every_line_of_generation_leaves_the_model_working(monkeypatch):
    monkeypatch.setattr(engine, "PAGE_SIZE", 2)
    monkeypatch.setattr(token_cache, "FIRST_TOKENS", 1)
    monkeypatch.setattr(token_cache, "HEADROOM", 1)
    model, prompts = ov.load_model(tiny()), [[1, 2], [3]]
    want, logits = model.generate(prompts, 2, **FULL), model.logits([1, 2, 3])
    files = {"scheduler.py", "token_cache.py", "pages.py", "cache.py"}
    for line in itertools.count():
        engine_of(model)._idle.clear()
        lines = itertools.count()

        def trace(frame, event, arg, line=line, lines=lines):
            if Path(frame.f_code.co_filename).name not in files or frame.f_code.co_name == "nbytes":
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            model.generate(prompts, 2, **FULL)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert model.generate(prompts, 2, **FULL) == want, f"line {line}"
    assert line > 100
    assert_same_bits(model.logits([1, 2, 3]), logits)
