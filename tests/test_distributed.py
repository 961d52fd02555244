"""Several ranks under a real mpiexec. What the ranks run and check is in ranks.py."""

import subprocess
import sys

import numpy as np
import pytest

import octavo as ov
from octavo.cli import main
from tests import ranks
from tests.models import REFERENCE_TEXT, SMOLLM, UNEVEN, altered, reference_ids, some_ids, tiny
from tests.ranks import launch, mpiexec, succeed

pytestmark = pytest.mark.process

DEGREES = {2: [(2, 1), (1, 2)], 3: [(3, 1), (1, 3)], 4: [(4, 1), (2, 2), (1, 4)]}  # (tensor, pipeline)
HANG = 60  # seconds, for a job that should fail as soon as it has started
GENERATE = (sys.executable, "-m", "octavo", "generate", "Hello", "--max-new-tokens", "12")


@pytest.fixture(scope="module")
def uneven():
    folder = tiny(**UNEVEN)
    ov.load_model(folder).generate([1, 2], 2)  # no job with a short time-out should have to compile
    return folder


@pytest.fixture(scope="module")
def saved(uneven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert main(["quantize", str(uneven), str(folder), "--bits", "4", "--group-size", "32"]) == 0
    return folder


@pytest.mark.parametrize("grid", [[0, 1], [2, 0, 1], [[0, 3], [2, 1]]], ids=str)
def test_reshard_makes_every_transition(grid):
    succeed(np.size(grid), ranks.reshard_everything, grid)


def test_reshard_between_meshes():
    succeed(3, ranks.reshard_between_meshes)


def test_reductions_take_dtypes_that_mpi_lacks():
    succeed(2, ranks.reduce_every_kind)


def test_a_wrong_block_ends_the_job():
    done = launch(2, ranks.reshard_a_wrong_block, timeout=HANG)
    assert done.returncode != 0
    assert "rank 1's block must have shape (2,)" in done.stderr


@pytest.fixture(scope="module")
def uneven_results(uneven, saved, tmp_path_factory):
    cases = [
        (uneven, {"group_size": 128}),
        (uneven, {"group_size": None, "bits": 4}),
        (saved, {}),
        (tiny("gpt2", n_layer=4, n_head=3, n_embd=96, shard="200KB"), {"group_size": 32}),
        (tiny("qwen3", num_hidden_layers=4, tie_word_embeddings=True, stored="bfloat16"), {"bits": None}),
    ]
    return ranks.save_one_ranks_results(tmp_path_factory.mktemp("one-rank") / "results", cases, some_ids(21))


@pytest.mark.guarded
@pytest.mark.parametrize("size", DEGREES)
def test_uneven_models_match_one_rank(uneven_results, size):
    succeed(size, ranks.match_one_rank, uneven_results, DEGREES[size])


@pytest.mark.model
@pytest.mark.parametrize(
    ("quantized", "jobs"),
    [(False, {2: DEGREES[2]}), (True, {3: DEGREES[3], 4: [(2, 2)]})],
    ids=["float", "saved"],
)
def test_smollm_matches_one_rank(tmp_path, quantized, jobs):
    model = tmp_path / "model" if quantized else SMOLLM
    if quantized:
        assert main(["quantize", SMOLLM, str(model)]) == 0
    results = ranks.save_one_ranks_results(tmp_path / "results", [(model, {})], reference_ids(SMOLLM, 24))
    for size, degrees in jobs.items():
        succeed(size, ranks.match_one_rank, results, degrees)


def test_ranks_sample_alike_and_hold_what_the_plan_says(uneven):
    succeed(4, ranks.serve_together, uneven, 2, 2)


@pytest.mark.parametrize("degrees", DEGREES[2], ids=str)
def test_ranks_steer_complete_and_score_alike(degrees):
    succeed(2, ranks.steer_together, tiny(), *degrees)


def test_ranks_chat_from_the_input_of_rank_0():
    flags = ("--model", tiny(), "--max-new-tokens", 5, "--precision", "exact", "--kv-dtype", "float32")
    command = (sys.executable, "-m", "octavo", "chat", *flags)
    alone = mpiexec("-n", 1, *command, typed="Hi\nAgain\n")
    together = mpiexec("-n", 2, *command, "--pipeline-parallel", 2, typed="Hi\nAgain\n")
    assert (together.returncode, together.stdout) == (0, alone.stdout)
    assert together.stderr.count("cut at 5 tokens") == 2


def test_threads_take_turns_with_a_model():
    succeed(2, ranks.share_among_threads, tiny())


@pytest.mark.parametrize("degrees", [(2, 1), (1, 2)], ids=["tensor", "pipeline"])
def test_ranks_guess_and_reuse_alike(uneven, degrees):
    succeed(2, ranks.guess_and_reuse, uneven, *degrees)


def test_stages_with_and_without_windows_reuse_alike():
    succeed(
        2, ranks.reuse_windows, tiny("qwen2", use_sliding_window=True, sliding_window=70, max_window_layers=1)
    )


def test_pipeline_stages_overlap(uneven):
    succeed(2, ranks.overlap_stages, uneven)


@pytest.mark.cuda
def test_gpu_ranks_match_the_cpu():
    succeed(2, ranks.match_on_cuda, tiny())


@pytest.mark.cuda
def test_nccl_ranks_keep_to_their_gpus_and_notice_one_that_exits():
    succeed(2, ranks.use_nccl, tiny())


def test_a_rank_reads_only_its_own_slices(uneven, saved):
    succeed(4, ranks.read_only_own_slices, uneven, 2, 2)
    succeed(3, ranks.read_only_own_slices, saved, 3, 1)


def test_bias_and_residual_are_added_once(tmp_path):
    def wire(arrays):  # the stream becomes (10 + 1, 10 + 1, 1, 0, ...), and the head shows it, normed
        for name, array in arrays.items():
            array[...] = "norm" in name
        arrays["model.embed_tokens.weight"][0, :3] = 10, 10, 1
        arrays["model.layers.0.self_attn.o_proj.bias"][0] = arrays["model.layers.0.mlp.down_proj.bias"][1] = 1
        np.fill_diagonal(arrays["lm_head.weight"], 1)

    folder = altered(tiny(attention_bias=True, mlp_bias=True), tmp_path, tensors=wire)
    stream = np.array([11, 11, 1] + [0] * 29)
    succeed(2, ranks.give_logits, folder, (stream / np.sqrt(np.mean(stream**2))).tolist())


@pytest.mark.parametrize("degrees", DEGREES[2])
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("kill", "signal 9"),
        ("raise", "a fault in the caller"),
        ("exit", "rank 1 exited"),
        ("differ", "ranks disagree about the prompts"),
    ],
)
def test_one_rank_failing_ends_the_job(uneven, degrees, how, cause):
    done = launch(2, ranks.fail_on_rank_1, uneven, *degrees, how, timeout=HANG)
    assert done.returncode != 0
    assert cause in done.stdout + done.stderr
    assert "finished" not in done.stdout


@pytest.mark.parametrize("fault", ["unreadable", "not a number", "config", "flag"])
def test_one_rank_with_other_files_or_flags_ends_the_job(uneven, tmp_path, fault):
    other, flags = altered(uneven, tmp_path), []
    if fault == "unreadable":
        (other / "model.safetensors").write_bytes(b"")
        cause = f"{other}/model.safetensors: truncated"
    elif fault == "not a number":
        other = altered(uneven, tmp_path, tensors=lambda arrays: arrays["model.norm.weight"].fill(np.nan))
        cause = "norm: weights must be finite"
    elif fault == "config":
        other, cause = altered(uneven, tmp_path, rms_norm_eps=0.5), "ranks disagree about eps"
    else:
        flags, cause = ["--top-k", "0"], "top_k"
    command = (*GENERATE, "--pipeline-parallel", 2, "--model")
    done = mpiexec("-n", 1, *command, uneven, ":", "-n", 1, *command, other, *flags, timeout=HANG)
    assert done.returncode != 0
    assert done.stderr.count(cause) == 1
    assert "Traceback" not in done.stderr


def test_a_rank_that_fails_before_loading_ends_the_job(uneven):
    evaluate = (sys.executable, "-m", "octavo", "eval", uneven, "--tensor-parallel", 2, "--text")
    done = mpiexec("-n", 1, *evaluate, REFERENCE_TEXT, ":", "-n", 1, *evaluate, "absent.txt", timeout=HANG)
    assert done.returncode != 0
    assert "absent.txt: No such file or directory (on rank 1)" in done.stderr
    script = "import sys, octavo; octavo.load_model(sys.argv[1], precision=sys.argv[2], tensor_parallel=2)"
    load = (sys.executable, "-c", script, uneven)
    done = mpiexec("-n", 1, *load, "fast", ":", "-n", 1, *load, "high", timeout=HANG)
    assert done.returncode != 0
    assert "precision must be one of" in done.stderr


def test_the_command_line_prints_on_rank_0_only(uneven):
    flags = ("--model", uneven, "--precision", "exact", "--kv-dtype", "float32")
    done = mpiexec("-n", 4, *GENERATE, *flags, "--tensor-parallel", 2, "--pipeline-parallel", 2)
    assert done.returncode == 0, done.stderr
    want = ov.load_model(uneven, **ranks.EXACT).generate("Hello", 12, chat=True)
    assert done.stdout == want.replace("\r\n", "\n").replace("\r", "\n") + "\n"
    assert done.stderr.count("GB/s") == 1


def test_the_degrees_must_match_the_job(uneven):
    done = mpiexec("-n", 3, *GENERATE, "--model", uneven, "--tensor-parallel", 2, timeout=HANG)
    assert done.returncode != 0
    assert done.stderr.count("need mpiexec -n 2; this job has 3") == 1


def test_a_single_process_never_imports_mpi(uneven):
    script = """if True:
        import sys, octavo as ov, octavo.parallel
        from octavo.cli import main
        assert main(["generate", "Hi", "--model", sys.argv[1], "--max-new-tokens", "2"]) == 0
        assert main(["plan", sys.argv[1], "--tensor-parallel", "2", "--pipeline-parallel", "2"]) == 0
        assert main(["generate", "", "--raw", "--model", sys.argv[1]]) == 1
        ov.Executor(ov.load_model(sys.argv[1])).prepare().run("Hi", 2)
        assert "mpi4py" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, uneven], check=True, timeout=300)
