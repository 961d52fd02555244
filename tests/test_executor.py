"""The executor's life cycle, and its queued mode."""

import gc
import queue
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest

import octavo as ov
from octavo.engine.model import engine_of
from octavo.engine.network import Network, TokenPass
from tests.compare import assert_same_bits
from tests.models import VOCAB, altered, some_ids, tiny

PATIENCE = 60  # seconds, after which a wait counts as a hang
FULL = {"stop_at_eos": False}


@pytest.fixture
def model():
    return ov.load_model(tiny())


@contextmanager
def held(executor):
    """Keep the worker inside a future's callback, so that what is submitted meanwhile waits."""
    inside, release = threading.Event(), threading.Event()
    caller = threading.current_thread()

    def hold(_):
        if threading.current_thread() is not caller:
            inside.set()
            release.wait(PATIENCE)

    while not inside.is_set():
        future = executor.submit([1], 8, **FULL)
        future.add_done_callback(hold)
        future.result(PATIENCE)
        inside.wait(1)
    try:
        yield
    finally:
        release.set()


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens of each row, for each forward pass."""
    seen, forward = [], Network.start

    def recording(self, op, cache, segments, samplers):
        seen.append([len(segment.ids) for segment in segments])
        return forward(self, op, cache, segments, samplers)

    monkeypatch.setattr(Network, "start", recording)
    return seen


def test_life_cycle(backend):
    model = ov.load_model(tiny(), device=backend.device)
    want, executor = model.generate([1, 2], 2), ov.Executor(model, max_batch=1, capacity=16)
    for state, leave in [("new", executor.detach), ("detached", executor.reset), ("new", executor.reset)]:
        assert (executor.state, executor.free_pages) == (state, None)
        for call in (executor.run, executor.submit):
            with pytest.raises(RuntimeError, match=rf"is {state}; call prepare\(\)"):
                call([1])
        assert executor.prepare().state == "ready"
        assert executor.run([1, 2], 2) == want
        leave()
        leave()
    executor.detach()
    with pytest.raises(RuntimeError, match=r"detached; call its prepare\(\)"):
        model.generate([1])
    with executor.prepare():
        assert model.generate([1, 2], 2) == want
    assert executor.state == "new"


def test_one_executor_owns_a_model(model):
    first = ov.Executor(model).prepare()
    with pytest.raises(RuntimeError, match=r"reset\(\)"):
        ov.Executor(model)
    first.reset()
    with ov.Executor(model).prepare() as second:
        assert second.run(["a", "b"], 3) == model.generate(["a", "b"], 3)
    assert first.state == "replaced"
    with pytest.raises(RuntimeError, match="another Executor"):
        first.prepare()


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = ov.load_model(tiny())
        with ov.Executor(model).prepare() as executor:
            executor.run([1], 2)
            weight = weakref.ref(engine_of(model).network.weights["head"])
        del model, executor
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("bits", [8, 4, None])
def test_weights_come_back_and_save_while_detached(backend, tmp_path, bits):
    model = ov.load_model(tiny(), bits=bits, device=backend.device)
    want, executor = model.logits([1, 2, 3]), ov.Executor(model, max_batch=1, capacity=8)
    executor.weights_to_host()["norm"][:] = 0
    executor.detach()
    executor.save(tmp_path / "saved")
    up = executor.weights_to_host()["layers.1.up"]
    assert (up.shape, up.device, getattr(up, "bits", None)) == ((144, 32), "cpu", bits)
    assert_same_bits(ov.load_model(tmp_path / "saved", device=backend.device).logits([1, 2, 3]), want)
    executor.prepare()
    assert_same_bits(model.logits([1, 2, 3]), want)


@pytest.mark.process
def test_compile_only_loads_every_kernel_that_serving_needs():
    script = """if True:
        import sys, octavo as ov
        from octavo.core.cpu.jit import libraries
        executor = ov.Executor(ov.load_model(sys.argv[1]))
        assert executor.prepare(compile_only=True).state == "new"
        loaded = set(libraries)
        executor.prepare().run([[1] * 600, "text", [2]], 9)
        executor.run("text", 9, temperature=1.0)
        assert set(libraries) == loaded, set(libraries) - loaded
        executor.submit([1], 1000, stop_at_eos=False)  # exiting with work in flight must not crash
    """
    subprocess.run([sys.executable, "-c", script, tiny()], check=True, timeout=300)


@pytest.mark.parametrize("name", ["max_batch", "capacity", "page_size", "n_pages", "chunk", "max_queue"])
def test_bad_sizes_are_named(model, name):
    with pytest.raises(ValueError, match=name):
        ov.Executor(model, **{name: 0})


def test_requests_share_passes_and_prompts_are_chunked(model, passes):
    with ov.Executor(model, chunk=10).prepare() as executor:
        with held(executor):
            passes.clear()
            futures = [executor.submit(some_ids(size), 3, speculate=False, **FULL) for size in (4, 23)]
        wait(futures, PATIENCE)
    assert passes == [[4, 6], [1, 10], [1, 7], [1], [1]]


def test_a_bad_request_fails_only_its_own_future(tmp_path):
    def poison(arrays):  # token 9 overflows the residual stream
        arrays["transformer.wte.weight"][9] = arrays["transformer.wpe.weight"][2] = 2e38

    model = ov.load_model(altered(tiny("gpt2", tie_word_embeddings=False), tmp_path, tensors=poison))
    with ov.Executor(model).prepare() as executor:
        futures = [executor.submit(prompt, 1) for prompt in ([1], [VOCAB], None, [9, 9, 9], [2])]
        kinds = [type(future.exception(PATIENCE)) for future in futures[1:4]]
        assert kinds == [ValueError, TypeError, FloatingPointError]
        assert [futures[0].result(), futures[4].result()] == model.generate([[1], [2]], 1)
        with pytest.raises(TypeError, match="temprature"):
            executor.submit([1], temprature=1)


def test_the_executor_outlives_a_failed_pass(model, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    with ov.Executor(model, n_pages=4).prepare() as executor:
        with monkeypatch.context() as patch:
            patch.setattr(TokenPass, "run", exhausted)
            assert isinstance(executor.submit([1], 5).exception(PATIENCE), MemoryError)
        assert executor.free_pages == 4
        assert executor.run([1], 5) == model.generate([1], 5)


def test_a_full_pool_makes_requests_wait_and_an_oversized_one_is_refused(model, passes):
    prompts = [some_ids(20, seed) for seed in range(5)]
    want = model.generate(prompts, 13, **FULL)
    with ov.Executor(model, page_size=8, n_pages=4).prepare() as executor:
        passes.clear()
        assert executor.run(prompts, 13, **FULL) == want
        assert max(map(len, passes)) == 1
        with pytest.raises(ValueError, match="can never fit"):
            executor.submit(prompts[0], 14)


def test_the_queue_is_bounded_and_cancelling_makes_room(model):
    with ov.Executor(model, max_queue=2).prepare() as executor:
        with held(executor):
            first, second = executor.submit([1], 2), executor.submit([2], 2)
            with pytest.raises(queue.Full, match="2 requests"):
                executor.submit([3], 2, timeout=0.01)
            assert first.cancel()
            third = executor.submit([3], 2, timeout=0)
        assert [second.result(PATIENCE), third.result(PATIENCE)] == model.generate([[2], [3]], 2)
        assert not wait([first], PATIENCE).not_done


def test_cancelling_stops_a_running_request(model, monkeypatch):
    steps, forward = [], Network.start

    def cancelling(*args):
        steps.append(len(steps) == 3 and future.cancel())
        return forward(*args)

    with ov.Executor(model, n_pages=64).prepare() as executor:
        with held(executor):
            monkeypatch.setattr(Network, "start", cancelling)
            future = executor.submit([1], 1000, **FULL)
        assert not wait([future], PATIENCE).not_done
        assert (steps, executor.free_pages) == ([False, False, False, True], 64)


def test_shutdown_finishes_requests_unless_it_follows_an_error(model):
    executor = ov.Executor(model, max_batch=1)
    with executor.prepare():
        futures = [executor.submit([i], 20, **FULL) for i in range(6)]
    assert [len(future.result(0)) for future in futures] == [20] * 6
    executor.prepare()
    futures = [executor.submit([i], 1000, **FULL) for i in range(100)]
    with pytest.raises(KeyError), executor:
        raise KeyError
    assert futures[-1].cancelled()
    assert all(future.done() for future in futures)
    assert "octavo-executor" not in [thread.name for thread in threading.enumerate()]


def test_a_callback_cannot_deadlock_the_worker(model):
    outcomes = queue.Queue()

    def callback(_):
        for call in (executor.reset, lambda: executor.run([1], 1)):
            try:
                call()
            except RuntimeError as error:
                outcomes.put(str(error))
        outcomes.put(executor.submit([2], 2))

    with ov.Executor(model).prepare() as executor:
        with held(executor):
            executor.submit([1], 1).add_done_callback(callback)
        assert all("callback" in outcomes.get(timeout=PATIENCE) for _ in range(2))
        assert outcomes.get(timeout=PATIENCE).result(PATIENCE) == model.generate([2], 2)


@pytest.mark.unguarded
def test_eight_threads_submit_500_mixed_requests(model):
    rng, jobs = np.random.default_rng(0), []
    for i in range(500):
        prompt = f"request {i}" if i % 3 == 0 else some_ids(int(rng.integers(1, 90)), i)
        options = {"max_new_tokens": int(rng.integers(0, 12)), "temperature": i % 2 * 0.8, "seed": i}
        jobs.append(
            ([VOCAB], options, None) if i % 23 == 0 else (prompt, options, model.generate(prompt, **options))
        )

    def client(share):
        futures = []
        for i, (prompt, options, _) in enumerate(share):
            futures.append(executor.submit(prompt, timeout=PATIENCE, **options))
            if i % 4 == 3:
                futures[-1 - i % 3].cancel()
        assert not wait(futures, PATIENCE).not_done
        for future, (_, _, want) in zip(futures, share, strict=True):
            try:
                assert future.result() == want
            except ValueError:
                assert want is None
            except CancelledError:
                pass
        return sum(future.cancelled() for future in futures)

    def one_round():
        with ThreadPoolExecutor(8) as pool:
            assert 0 < sum(pool.map(client, [jobs[i::8] for i in range(8)])) <= 125
        assert executor.free_pages == 40
        engine_of(model).network.planner.forget(
            executor._queue.scheduler.cache.cache
        )  # a bounded few, whose sizes vary with the batching
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with ov.Executor(model, page_size=8, n_pages=40, chunk=32, max_queue=16).prepare() as executor:
        one_round()
        tracemalloc.start()
        try:
            before, after = one_round(), one_round()
        finally:
            tracemalloc.stop()
    assert after - before < 100_000  # keeping each request or its future would take over 500 kB
