"""One suite for every back end: a test that takes `backend` runs on the CPU, and on a GPU or the emulator."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import octavo as ov
from octavo.core.cuda import compiler
from octavo.core.device import device_named
from tests import CORES_A_WORKER
from tests.backends import CpuBackend, CudaBackend, finish_test

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
ov.set_num_threads(max(min(CORES_A_WORKER, ov.get_num_threads()), 2))  # with one, the pool would go untested


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def backend(request):
    return CpuBackend() if request.param == "cpu" else CudaBackend()


@pytest.fixture(scope="session")
def cuda():
    return CudaBackend()


@pytest.fixture(autouse=True)
def _finished():
    yield
    finish_test()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = ov.get_num_threads()
    yield ov.set_num_threads
    ov.set_num_threads(before)


@pytest.fixture
def rewrite(cuda, monkeypatch):
    """Has the emulator build kernels from sources that a function has changed."""
    if not cuda.small:
        pytest.skip("a real GPU is in use")
    from tests.emulator import build

    gpu = device_named("test", cuda.device)

    def install(sources):
        def rebuild(kernel, arch):
            return compiler.Binary(build.build(kernel, arch, sources(kernel)).encode(), 0, 0, 0)

        monkeypatch.setattr(gpu, "_functions", {})
        gpu.release()  # of plans that launch the kernels built so far
        monkeypatch.setattr(compiler, "build", rebuild)
        return gpu

    return install
