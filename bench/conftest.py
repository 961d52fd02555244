"""The `race` fixture: contenders take turns, so that a noisy machine slows them all alike."""

import time

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

import octavo as ov

OURS, CEILING = "Octavo", "ceiling"


@pytest.fixture(scope="session", autouse=True)
def _equal_threads():
    torch.set_num_threads(ov.get_num_threads())
    with threadpool_limits(ov.get_num_threads()), torch.inference_mode():
        yield


def settle():
    """Wait until the last contender's thread pool has stopped spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


@pytest.fixture
def race(benchmark):
    """Times `contenders`, name -> (call, work done by one call), and records work / seconds for each round.

    pytest-benchmark times the first; the others run, and are timed, before each of its rounds.
    """

    def run(table, row, contenders, rounds=9, also_settle=()):
        (first, (call, work)), *others = contenders.items()
        rates = {name: [] for name in contenders}
        for warm_up, _ in contenders.values():
            warm_up()

        def quiet():
            for wait in (settle, *also_settle):
                wait()

        def take_turns():
            for name, (other, amount) in others:
                quiet()
                start = time.perf_counter()
                other()
                rates[name].append(amount / (time.perf_counter() - start))
            quiet()

        benchmark.pedantic(call, setup=take_turns, rounds=rounds)
        rates[first] = [work / seconds for seconds in benchmark.stats.stats.data]
        benchmark.extra_info.update(table=table, row=row, rates=rates)

    return run


@pytest.fixture
def record(benchmark):
    """For figures that a function measures itself, such as memory. It returns name -> value."""

    def run(table, row, measure, rounds=1):
        results = []
        benchmark.pedantic(lambda: results.append(measure()), rounds=rounds)
        benchmark.extra_info.update(
            table=table, row=row, rates={name: [r[name] for r in results] for name in results[0]}
        )

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_close(got, want, limit):
    """A contender is checked before it is timed."""
    got, want = (np.asarray(x.float() if isinstance(x, torch.Tensor) else x, np.float64) for x in (got, want))
    assert np.linalg.norm(got.ravel() - want.ravel()) <= limit * np.linalg.norm(want)
