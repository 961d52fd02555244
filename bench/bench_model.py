"""Whole models beside llama.cpp, CTranslate2 and transformers."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import octavo as ov
from bench import ceiling, peers
from bench.accuracy import LARGER, budget_folder
from bench.conftest import CEILING, OURS, settle
from bench.gguf_files import gguf_file
from tests.models import mean_kl

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
ROUNDS = 9


def llama_cpp_engines(path):
    return {
        f"llama.cpp | flash attention {'on' if flash else 'off'}": peers.Isolated(peers.LlamaCpp, path, flash)
        for flash in (True, False)
    }


def closing(engines):
    yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture(scope="module")
def smol():
    return snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def engines(smol, tmp_path_factory):
    yield from closing(
        {
            OURS: peers.Isolated(peers.Octavo, smol),
            **llama_cpp_engines(gguf_file(SMOL, "Q8_0")),
            "CTranslate2": peers.Isolated(peers.CTranslate2, SMOL, tmp_path_factory.mktemp("ctranslate2")),
            "transformers": peers.Isolated(peers.Transformers, smol),
        }
    )


def calibrated(name, budget):
    """The folder of a model with a budget. Making it takes minutes, so it is kept."""
    folder = budget_folder(name, budget)
    if not folder.exists():
        ov.Executor(ov.load_model(name, budget=budget)).save(folder)
    return folder


def bench_accuracy(record, smol, engines):
    ids = ov.load_model(smol).encode((ROOT / "tests/data/reference.txt").read_text())[:512]

    def measure():
        logits = {name: engine.call(peers.logits, ids) for name, engine in engines.items()}
        truth = logits.pop("transformers")
        found = {name: mean_kl(truth, theirs) for name, theirs in logits.items()}
        assert max(found.values()) < 1, "an engine is not running the model"
        return found

    record("accuracy", "SmolLM2-135M", measure)


def race_engines(race, table, row, engines, contenders, rounds=ROUNDS):
    race(table, row, contenders, rounds, also_settle=[partial(e.call, settle) for e in engines.values()])


def race_decode(race, row, engines, prompt, count):
    """Each turn takes `count` more tokens of one long answer."""
    contenders = {}
    for name, engine in engines.items():
        if engine.kind is not peers.CTranslate2:
            engine.call(peers.begin, prompt, (ROUNDS + 1) * count + 1)
            contenders[name] = partial(engine.call, peers.take, count), count
        elif len(prompt) == 1:
            contenders[name] = partial(engine.call, peers.begin, prompt, count), count
    if len(prompt) == 1:
        contenders |= ceiling.contenders(CEILING, engines[OURS].call(peers.weight_bytes))
    race_engines(race, "decode", row, engines, contenders)


def bench_decode(race, engines):
    race_decode(race, "SmolLM2-135M", engines, [100], 24)


def bench_decode_after_2048_tokens(race, engines, rng):
    race_decode(race, "SmolLM2-135M, after 2048 tokens", engines, rng.integers(100, 40000, 2048).tolist(), 12)


@pytest.fixture
def engines_int8_cache(smol):
    """llama.cpp is shown at the better of its float16 and its 8-bit cache."""
    path = gguf_file(SMOL, "Q8_0")
    theirs = llama_cpp_engines(path)
    theirs["llama.cpp | Q8_0 cache"] = peers.Isolated(peers.LlamaCpp, path, True, True)
    yield from closing({OURS: peers.Isolated(peers.Octavo, smol, kv_dtype="int8"), **theirs})


def bench_decode_from_an_int8_cache(race, engines_int8_cache, rng):
    prompt = rng.integers(100, 40000, 2048).tolist()
    race_decode(race, "SmolLM2-135M, after 2048 tokens, int8 cache", engines_int8_cache, prompt, 12)


def race_prefill(race, row, engines, rng, rounds):
    prompt = rng.integers(100, 40000, 512).tolist()
    contenders = {
        name: (partial(engine.call, peers.begin, prompt, 1), 512) for name, engine in engines.items()
    }
    race_engines(race, "prefill", f"{row}, 512 tokens", engines, contenders, rounds)


def bench_prefill(race, engines, rng):
    race_prefill(race, "SmolLM2-135M", engines, rng, 7)


@pytest.fixture(scope="module", params=[None, 4.9], ids=["default", "budget"])
def larger(request):
    """A row's name, and the 1.7B model beside llama.cpp's type of about the same size."""
    budget = request.param
    recipe = "Q4_K_M" if budget else "Q8_0"
    ours = peers.Isolated(peers.Octavo, calibrated(LARGER, budget) if budget else LARGER)
    row = f"SmolLM2-1.7B, budget {budget} beside {recipe}" if budget else "SmolLM2-1.7B"
    for engines in closing({OURS: ours, **llama_cpp_engines(gguf_file(LARGER, recipe))}):
        yield row, engines


def bench_larger_decode(race, larger):
    race_decode(race, *larger, [100], 8)


def bench_larger_prefill(race, larger, rng):
    race_prefill(race, *larger, rng, 3)


def bench_queued_requests(race, smol):
    with ov.Executor(ov.load_model(smol, reuse_bytes=0), capacity=128).prepare() as executor:

        def serve(count):
            futures = [
                executor.submit([100 + i], 48, stop_at_eos=False, speculate=False) for i in range(count)
            ]
            assert all(len(future.result()) == 48 for future in futures)

        race(
            "serving",
            "8 queued requests against 1",
            {OURS: (lambda: serve(8), 8 * 48), "alone": (lambda: serve(1), 48)},
            7,
        )


@pytest.fixture(scope="module")
def saved(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    subprocess.run(
        [sys.executable, "-m", "octavo", "quantize", smol, folder], check=True, capture_output=True
    )
    subprocess.run(
        [sys.executable, "-m", "octavo", "generate", "Hello", "--model", folder],
        check=True,
        capture_output=True,
    )
    return folder


def bench_start(record, saved):
    def first_token():
        command, start = (
            [sys.executable, "-m", "octavo", "generate", "Hello", "--model", saved],
            time.perf_counter(),
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
        return {OURS: seconds}

    record("start", "saved SmolLM2-135M, process start to first token", first_token, rounds=5)


def bench_first_run(record, smol, tmp_path):
    def cold():
        command, start = (
            [sys.executable, "-m", "octavo", "generate", "Hello", "--model", smol, "--max-new-tokens", "1"],
            time.perf_counter(),
        )
        subprocess.run(
            command, check=True, capture_output=True, env={**os.environ, "OCTAVO_CACHE_DIR": str(tmp_path)}
        )
        return {OURS: time.perf_counter() - start}

    record("start", "the first run on a machine: compile, quantize and one token", cold)


def bench_memory(record, saved):
    code = f"""
import atexit, sys
from bench.processes import peak_megabytes
from octavo.cli import main
atexit.register(lambda: print("\\n", peak_megabytes()))
sys.argv[1:] = ["generate", "Tell me a story.", "--model", {str(saved)!r}]
main()
"""
    weights = ov.load_model(saved).nbytes / 1e6
    row = "`octavo generate` on a saved SmolLM2-135M, beyond its weights"
    record(
        "memory",
        row,
        lambda: {OURS: float(subprocess.check_output([sys.executable, "-c", code]).split()[-1]) - weights},
    )


@pytest.fixture(scope="module")
def ranks():
    """(tokens/s, peak MB) for each round, on two ranks of one thread and on one rank of two."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with ExitStack() as stack:
        jobs = {}
        for name, count, launcher in ((OURS, 2, [mpiexec, "-n", "2"]), ("alone", 1, [])):
            command = [*launcher, sys.executable, "-m", "bench.processes", LARGER, str(count)]
            environment = {**os.environ, "OCTAVO_NUM_THREADS": str(2 // count)}
            jobs[name] = stack.enter_context(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
                )
            )

        def turn(job):
            time.sleep(0.4)  # idle ranks poll for a while before they nap
            print(file=job.stdin, flush=True)
            return json.loads(job.stdout.readline())

        rounds = [{name: turn(job) for name, job in jobs.items()} for _ in range(8)]
    return rounds[1:]


def bench_two_ranks(record, ranks):
    rounds = iter(ranks)
    row = "SmolLM2-1.7B, 2 ranks of 1 thread against 1 rank of 2"
    record("serving", row, lambda: {name: rate for name, (rate, _) in next(rounds).items()}, len(ranks))


def bench_memory_of_two_ranks(record, ranks):
    record(
        "memory",
        "SmolLM2-1.7B, the larger of 2 ranks",
        lambda: {name: peak for name, (_, peak) in ranks[-1].items()},
    )
