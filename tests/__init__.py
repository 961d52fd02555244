"""Settings that must come before any test's imports, and that reach the ranks of an MPI job too."""

import os

CORES_A_WORKER = max((os.cpu_count() or 1) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)
# Left alone, PyTorch and BLAS take every core in every worker, and their idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", str(CORES_A_WORKER))

if os.environ.get("OCTAVO_TEST_GUARDS"):
    from tests import guards

    guards.install()
