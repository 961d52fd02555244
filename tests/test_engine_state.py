"""A model and its executor through ordinary events: copies, forks, callbacks that raise, and `detach`."""

import asyncio
import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import weakref

import joblib
import numpy as np
import pytest

import octavo as ov
from octavo.engine.model import engine_of
from octavo.engine.network import Network
from octavo.quant.stored import contents
from tests.compare import assert_same_bits
from tests.models import altered, tiny
from tests.test_executor import FULL, PATIENCE, held
from tests.test_transformer import make_layers


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    file.seek(0)
    return joblib.load(file)


COPIERS = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "joblib": through_joblib,
}
each_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


@each_copier
@pytest.mark.parametrize(("family", "bits"), [("llama", 8), ("gpt2", None)])
def test_a_model_round_trips(backend, copier, family, bits):
    model = ov.load_model(tiny(family), bits=bits, device=backend.device)
    want = (model.logits([1, 2, 3]), model.generate("a", 2, chat=True), repr(model), model.nbytes)
    with ov.Executor(model, max_batch=1, capacity=8).prepare():
        other = copier(model)
    del model
    gc.collect()
    assert_same_bits(other.logits([1, 2, 3]), want[0])
    assert (other.generate("a", 2, chat=True), repr(other), other.nbytes) == want[1:]
    assert ov.Executor(other).state == "new"


@each_copier
def test_a_stack_that_has_run_round_trips(backend, rng, copier):
    stack = ov.TransformerStack(make_layers(backend, rng)[0], n_heads=4, n_kv_heads=2, rope=ov.Rotary(8))
    x = backend.put(rng.standard_normal((1, 3, stack._width), np.float32))
    cache = stack.new_cache(1, 8)
    want = backend.get(stack(x, cache=cache))
    other = copier(stack)
    del stack
    cache.reset()
    assert_same_bits(backend.get(other(x, cache=cache)), want)


@each_copier
def test_an_executor_and_a_cache_refuse_by_name(copier):
    model = ov.load_model(tiny())
    for value, name in [(ov.Executor(model), "an Executor"), (model.new_cache(4), "a StackCache")]:
        with pytest.raises(TypeError, match=f"{name} cannot be copied or pickled"):
            copier(value)


def test_a_damaged_saved_model_is_refused(tmp_path):
    ov.Executor(ov.load_model(tiny())).save(tmp_path / "saved")
    path = tmp_path / "saved/weights-00000.safetensors"
    whole = path.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    for place in np.linspace(start, len(whole) - 1, 12, dtype=int):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="does not match its checksum"):
            ov.load_model(tmp_path / "saved")


@pytest.mark.cuda
def test_loading_gives_back_the_memory_that_the_floats_passed_through(cuda):
    model = ov.load_model(tiny(hidden_size=256), device=cuda.device)
    assert model.vocab_size * 256 * 4 > 64 << 10  # large enough to be uploaded through pinned memory
    assert cuda.cupy.get_default_pinned_memory_pool().n_free_blocks() == 0


def test_small_mistakes_are_named(tmp_path):
    model = ov.load_model(tiny())
    with pytest.raises(ValueError, match="temperature"):
        model.generate([1], temperature=10**400)
    with pytest.raises(ValueError, match="rope_theta must be finite"):
        ov.load_model(altered(tiny(), tmp_path, without=["rope_parameters"], rope_theta=float("nan")))
    for kind in (np.uint8, np.uint64):
        cache = model.new_cache(kind(4), batch=kind(2))
        assert_same_bits(model.logits([1], cache=cache, row=kind(1)), model.logits([1]))
        assert cache.lengths.tolist() == [0, 1]
        assert model.generate([1], kind(2), top_k=kind(1), seed=kind(1)) == model.generate([1], 2)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_the_worker_outlives_whatever_a_callback_raises(error, caplog):
    def callback(_):
        raise error

    model = ov.load_model(tiny())
    with ov.Executor(model).prepare() as executor:
        with held(executor):
            futures = [executor.submit([token], 2) for token in (1, 2, 3)]
            futures[0].add_done_callback(callback)
        assert [future.result(PATIENCE) for future in futures] == model.generate([[1], [2], [3]], 2)
        assert executor.submit([4], 2).result(PATIENCE) == model.generate([4], 2)
    assert "a future's callback raised" in caplog.text


def test_detach_ends_a_stream_and_frees_the_weights_under_it(backend):
    model = ov.load_model(tiny(), device=backend.device)
    want = model.generate([1], 4, **FULL)
    started, unstarted = model.stream([1], 9, **FULL), model.stream([1], 9, **FULL)
    assert [next(started), next(started)] == want[:2]
    weight = weakref.ref(contents(engine_of(model).network.weights["head"]).data)
    executor = ov.Executor(model, max_batch=1, capacity=8)
    executor.detach()
    assert (weight() is None) == (backend.device != "cpu")
    with pytest.raises(RuntimeError, match=r"stream: .* is detached"):
        next(unstarted)
    executor.prepare()
    with pytest.raises(RuntimeError, match=r"stream: .* was detached"):
        next(started)
    assert model.generate([1], 4, **FULL) == want


def test_detach_waits_for_a_generate_call(monkeypatch):
    model = ov.load_model(tiny())
    want, executor, start = model.generate([1], 30, **FULL), ov.Executor(model), Network.start
    detaching = threading.Thread(target=executor.detach)

    def starting(*args):
        if detaching.ident is None:
            detaching.start()
            while executor.state != "detached":
                detaching.join(0.001)
        assert detaching.is_alive()
        return start(*args)

    monkeypatch.setattr(Network, "start", starting)
    assert model.generate([1], 30, **FULL) == want
    detaching.join(PATIENCE)
    assert not detaching.is_alive()


def test_an_executors_stream_keeps_its_limits_and_cancels_when_dropped():
    model, prompts = ov.load_model(tiny()), ["one", [2], "three"]
    with ov.Executor(model, max_batch=1, capacity=1000, max_queue=1).prepare() as executor:
        assert list(executor.stream(prompts, 5)) == sorted(model.stream(prompts, 5), key=lambda pair: pair[0])
        with pytest.raises(ValueError, match=r"stream: .* can never fit"):
            executor.stream([1], 1001)
        stream = executor.stream([1], 1000, **FULL)
        assert next(stream) == model.generate([1], 1)[0]
        with_pages = executor.free_pages
        del stream
        assert executor.run([2], 2) == model.generate([2], 2)
        assert with_pages <= executor.free_pages == 63


FORKING = """if True:
    import os, signal, sys, threading, time, warnings
    import octavo as ov
    warnings.simplefilter("ignore")

    def in_child(check):
        if (pid := os.fork()) == 0:
            signal.alarm(200)
            try:
                check()
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


@needs_fork
@pytest.mark.process
def test_a_child_forked_from_a_busy_executor_works():
    script = """
    model = ov.load_model(sys.argv[1])
    want = model.generate([3], 4)
    executor = ov.Executor(model, max_batch=2).prepare()
    busy = [executor.submit([1], 1000, stop_at_eos=False) for _ in range(200)]
    threading.Thread(target=model.generate, args=([[1]] * 64, 1000), daemon=True).start()

    def check():
        assert "forked" in str(busy[-1].exception())
        assert executor.run([3], 4) == executor.submit([3], 4).result() == model.generate([3], 4) == want
        assert executor.free_pages == 128
        executor.detach()

    for _ in range(8):
        in_child(check)
    assert len(busy[0].result()) == 1000
    os._exit(0)
    """
    subprocess.run([sys.executable, "-c", FORKING + script, tiny()], check=True, timeout=300)


@needs_fork
@pytest.mark.process
@pytest.mark.parametrize(
    "moment", ["'numba' in sys.modules", "cache.compiled"], ids=["importing", "compiling"]
)
def test_a_child_forked_during_a_first_call_works(tmp_path, moment):
    script = f"""
    import numpy as np
    from octavo.core import cache
    x = np.ones((2, 8), np.float32)
    threading.Thread(target=ov.rms_norm, args=(x, None), daemon=True).start()
    while not ({moment}):
        time.sleep(0.001)
    in_child(lambda: np.testing.assert_array_equal(ov.rms_norm(x, None, 0), x))
    os._exit(0)
    """
    environment = os.environ | ({"OCTAVO_CACHE_DIR": str(tmp_path)} if "compiled" in moment else {})
    subprocess.run([sys.executable, "-c", FORKING + script], check=True, timeout=300, env=environment)
