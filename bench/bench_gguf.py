"""SmolLM2-1.7B as Q4_K_M, made by llama.cpp's quantizer: Octavo and llama.cpp on the same file."""

import subprocess
import sys
import time

import pytest

from bench import peers
from bench.accuracy import LARGER, truths
from bench.bench_model import closing, llama_cpp_engines, race_decode, race_prefill
from bench.conftest import OURS
from bench.gguf_files import gguf_file
from tests.models import mean_kl

ROW = "SmolLM2-1.7B, Q4_K_M"
PEAK = """
import sys
from bench.processes import peak_megabytes
import octavo as ov
model = ov.load_model(sys.argv[1])
print(model.nbytes / 1e6, peak_megabytes())
"""


@pytest.fixture(scope="module")
def path():
    return gguf_file(LARGER, "Q4_K_M")


@pytest.fixture(scope="module")
def engines(path):
    yield from closing({OURS: peers.Isolated(peers.Octavo, path), **llama_cpp_engines(path)})


@pytest.fixture(scope="module")
def command(path):
    """It has run once, so its kernels are cached."""
    words = [sys.executable, "-m", "octavo", "generate", "Hello", "--model", path, "--max-new-tokens", "4"]
    subprocess.run(words, check=True, capture_output=True)
    return words


def bench_gguf_start(record, command):
    def first_token():
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
        return {OURS: seconds}

    record("start", f"{ROW}, process start to first token", first_token, rounds=3)


@pytest.fixture(scope="module")
def megabytes(path, command):
    """Of the weights, and of the whole process at its peak."""
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", PEAK, path]).split()]


def bench_gguf_weights(record, path, megabytes):
    record("memory", f"{ROW}, weights", lambda: {OURS: megabytes[0], "the file": path.stat().st_size / 1e6})


def bench_gguf_peak(record, megabytes):
    record("memory", f"{ROW}, loading, beyond its weights", lambda: {OURS: megabytes[1] - megabytes[0]})


def bench_gguf_accuracy(record, engines):
    ids, truth = truths(LARGER)[0]
    record(
        "accuracy", ROW, lambda: {n: mean_kl(truth, e.call(peers.logits, ids)) for n, e in engines.items()}
    )


def bench_gguf_decode(race, engines):
    race_decode(race, ROW, engines, [100], 8)


def bench_gguf_prefill(race, engines, rng):
    race_prefill(race, ROW, engines, rng, 3)
