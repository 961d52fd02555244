"""Starting MPI jobs, and the programs that their ranks run: `python -m tests.ranks PROGRAM ARGUMENTS`."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo.core.device import device_named
from octavo.engine.model import engine_of
from octavo.engine.plan import make_plan
from octavo.parallel import ProcessMesh, TensorAttr, reshard
from octavo.parallel.group import world
from octavo.parallel.job import job
from tests.compare import BF16, assert_same_bits, assert_within
from tests.models import mean_kl, some_ids

EXACT = {"precision": "exact", "kv_dtype": "float32"}


def mpiexec(*arguments, timeout=300, typed=None):
    launcher = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    assert launcher, "mpiexec is neither beside Python nor on PATH; install the `mpi` extra"
    stdin = subprocess.DEVNULL if typed is None else subprocess.PIPE
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [launcher, *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], encoding="utf-8", **pipes) as process:
        try:
            out, err = process.communicate(typed, timeout)
        except BaseException:
            process.terminate()  # which, unlike a kill, mpiexec passes on to the ranks
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def launch(ranks, program, *arguments, timeout=300):
    encoded = json.dumps(arguments, default=str)
    return mpiexec(
        "-n", ranks, sys.executable, "-m", "tests.ranks", program.__name__, encoded, timeout=timeout
    )


def succeed(ranks, program, *arguments):
    done = launch(ranks, program, *arguments)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout.count("finished") == ranks


def _attributes(mesh):
    """Every way for a matrix to lie on the mesh. Sum and max do not commute, which two axes bring out."""
    axes = range(len(mesh.shape))
    reductions = [None, "sum", "max"] + ["avg"] * (len(axes) == 1)
    entries = [order for count in range(len(axes) + 1) for order in permutations(axes, count)]
    for rows, cols in product(entries, repeat=2):
        if not set(rows) & set(cols):
            free = [axis for axis in axes if axis not in rows + cols]
            for kinds in product(reductions, repeat=len(free)):
                partial = {axis: kind for axis, kind in zip(free, kinds, strict=True) if kind}
                yield TensorAttr(mesh, (rows, cols), partial)


def _block(whole, attr, rank):
    at = np.unravel_index(attr.mesh.process_ids.index(rank), attr.mesh.shape)
    for dim, entry in enumerate(attr.dims_mapping):
        for axis in np.atleast_1d(entry if entry != -1 else ()).tolist():
            step = -(-whole.shape[dim] // (attr.mesh.shape[axis] * attr.units[dim])) * attr.units[dim]
            whole = np.split(whole, [at[axis] * step, (at[axis] + 1) * step], dim)[1]
    return whole, at


def _local(whole, attr, rank):
    """A rank's block, differing along partial axes in a way that the reductions, first axis first, undo."""
    if rank not in attr.mesh.process_ids:
        return None
    block, at = _block(whole, attr, rank)
    for axis, kind in sorted(attr.partial.items(), reverse=True):
        size, index = attr.mesh.shape[axis], int(at[axis])
        if kind == "max":
            block = block - (index + 1) % size
        else:
            block = block * (kind == "avg" or index == size - 1) + (2 * index + 1 - size)
    return block.astype(whole.dtype)


def _check_reshard(whole, source, target):
    from mpi4py import MPI

    rank = job().rank
    got = reshard(_local(whole, source, rank), whole.shape, source, target)
    blocks = MPI.COMM_WORLD.allgather(got)
    if rank not in target.mesh.process_ids:
        assert got is None
        return
    want, at = _block(whole, target, rank)
    grid = np.reshape(target.mesh.process_ids, target.mesh.shape)
    peers = grid[tuple(slice(None) if axis in target.partial else i for axis, i in enumerate(at))]
    value = np.array([blocks[peer] for peer in peers.flat], np.float64).reshape(peers.shape + got.shape)
    for _, kind in sorted(target.partial.items()):
        value = {"sum": np.sum, "max": np.max, "avg": np.mean}[kind](value, axis=0)
    assert got.dtype == whole.dtype
    assert value.shape == want.shape, (source, target)
    assert (value == want).all(), (source, target)


def reshard_everything(grid):
    mesh = ProcessMesh(grid)
    attributes = list(_attributes(mesh))
    for source, target in product(attributes, repeat=2):
        _check_reshard(np.arange(35, dtype=np.float32).reshape(5, 7), source, target)
    split = [attr for attr in attributes if not attr.partial]
    for source, target in product(split, repeat=2):  # empty shards, and cuts that move
        target = TensorAttr(mesh, target.dims_mapping, units=(1, 4))
        _check_reshard(np.arange(9).reshape(1, 9), source, target)


def reshard_between_meshes():
    meshes = [ProcessMesh(grid) for grid in ([0, 1], [2, 1], [2], [0, 1, 2])]
    for one, other in permutations(meshes, 2):
        for source, target in product(_attributes(one), _attributes(other)):
            _check_reshard(np.arange(15).reshape(5, 3).astype(BF16), source, target)


def reduce_every_kind():
    mesh, rank = ProcessMesh([0, 1]), job().rank
    whole = TensorAttr(mesh, (-1,))
    for kind, blocks, want in [
        ("sum", np.array([[1.5], [1.5]], np.float16), [3.0]),
        ("sum", np.array([[1.5], [1.5]], BF16), [3.0]),
        ("sum", np.array([[2**60], [1]]), [2**60 + 1]),
        ("prod", np.array([[2.0], [-3]]), [-6]),
        ("min", np.array([[2.0], [-3]]), [-3]),
        ("any", np.array([[0, 1], [0, 0]], bool), [False, True]),
        ("all", np.array([[1, 1], [0, 1]], bool), [False, True]),
    ]:
        owed, shape = TensorAttr(mesh, (-1,), {0: kind}), blocks.shape[1:]
        got = reshard(blocks[rank], shape, owed, whole)
        assert_same_bits(got, np.array(want, blocks.dtype))
        assert_same_bits(reshard(reshard(got, shape, whole, owed), shape, owed, whole), got)


def reshard_a_wrong_block():
    split = TensorAttr(ProcessMesh([0, 1]), (0,))
    reshard(np.ones(3), (5,), split, split)


def _in_pieces(model, ids):
    cache = model.new_cache(len(ids), page_size=16)
    return np.concatenate([model.logits(part, cache=cache) for part in np.split(ids, [len(ids) - 2, -1])])


def _prompts(ids):
    return [ids[:9], ids[:1], ids[3:5]]


def save_one_ranks_results(path, cases, ids):
    """What `match_one_rank` compares with. Every rank of every job would otherwise work it out again."""
    results = []
    for (folder, options), precise in product(cases, (EXACT, {})):
        alone = ov.load_model(folder, **options, **precise)
        answers = alone.generate(_prompts(ids), 3)
        results.append((folder, options, precise, alone.nbytes, alone.logits(ids), answers))
    path.write_bytes(pickle.dumps((ids, results)))
    return path


def match_one_rank(path, degrees):
    """Pipelines give one rank's bits. Tensor splits are within 1e-3 when exact, or else close in KL.

    Activations of 8 bits round afresh after any change. Two such runs each stray from the exact logits, and
    so twice as far from each other.
    """
    ids, results = pickle.loads(Path(path).read_bytes())
    for folder, options, precise, nbytes, want, answers in results:
        if precise:
            exact = want
        for tensor, pipeline in degrees:
            model = ov.load_model(
                folder, tensor_parallel=tensor, pipeline_parallel=pipeline, **options, **precise
            )
            got = model.logits(ids)
            assert model.nbytes < nbytes
            if not options:
                plan = make_plan("plan", folder, tensor_parallel=tensor, pipeline_parallel=pipeline)
                assert model.nbytes == plan.ranks[job().rank].weight_bytes
            assert_same_bits(_in_pieces(model, ids), got)
            if job().rank == 0:
                print(folder, precise, tensor, pipeline, np.abs(got - want).max(), mean_kl(want, got))
            if tensor == 1:
                assert_same_bits(got, want)
            elif precise:
                assert_within(got, want, 1e-3)
            elif engine_of(model).network.precision == "int8":
                assert mean_kl(want, got) <= 4 * mean_kl(exact, want)
            else:
                assert mean_kl(want, got) <= 1e-4
            if tensor == 1 or precise:
                assert model.generate(_prompts(ids), 3) == answers


def match_logits(path):
    """Both ways to split a model in two give these logits, in prefill and in decode."""
    ids, cases = pickle.loads(Path(path).read_bytes())
    for (folder, options, want), degree in product(cases, ("tensor_parallel", "pipeline_parallel")):
        model = ov.load_model(folder, **{degree: 2}, **options, **EXACT)
        assert_within(_in_pieces(model, ids), want, 2e-4)


def serve_together(folder, tensor, pipeline):
    from mpi4py import MPI

    degrees = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    model, prompts = ov.load_model(folder, **degrees), ["one", some_ids(600), "three"]
    assert model.nbytes == make_plan("plan", folder, **degrees).ranks[job().rank].weight_bytes
    unseeded = model.generate(prompts, 6, temperature=1.0)
    assert MPI.COMM_WORLD.allgather(unseeded) == [unseeded] * job().size
    with ov.Executor(model, max_batch=2, chunk=64).prepare() as executor:
        assert executor.run(prompts, 6) == model.generate(prompts, 6)


def share_among_threads(folder):
    """Threads that make the same call all get the answer. Calls in different orders raise on every rank."""
    import pytest

    model = ov.load_model(folder, tensor_parallel=2)
    other = ov.load_model(folder, tensor_parallel=2, bits=4)
    calls = [lambda _: model.generate([1, 2], 6, stop_at_eos=False), lambda _: model.logits([1, 2]).tobytes()]
    with ThreadPoolExecutor(3) as pool:
        for call in calls:
            assert list(pool.map(call, range(9))) == [call(0)] * 9
    streams = [model.stream([token], 4, stop_at_eos=False) for token in (1, 2)]
    for pair in (
        calls,
        [lambda _, s=s: next(s) for s in streams],
        [calls[1], lambda _: other.logits([1, 2])],
    ):
        with pytest.raises(RuntimeError, match="their threads, must make calls in one order"):
            pair[job().rank](0)
    assert list(model.stream([1, 2], 6, stop_at_eos=False)) == calls[0](0)


def guess_and_reuse(folder, tensor, pipeline):
    """The ranks' pages differ in size, so the same bound keeps more of them on some than on others."""
    from octavo.engine import costs, speculation
    from octavo.engine.network import Network

    speculation.draft_cost = lambda *_: 0.02
    costs.MARGIN["cpu"] = 0.5
    degrees = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    model, prompt = ov.load_model(folder, reuse_bytes=400_000, **degrees, **EXACT), some_ids(200)
    options = {"stop_at_eos": False, "temperature": 0.2, "seed": 1}
    want = model.complete(prompt, 24, speculate=False, **options)
    fed, logits = [], Network.logits
    Network.logits = lambda *args: fed.extend(part.wanted for part in args[-1]) or logits(*args)
    for draft in (None, ov.load_model(folder), ov.load_model(folder, **degrees)):
        fed.clear()
        got = model.complete(prompt, 24, draft=draft, **options)
        assert (got.ids, got.cached_tokens) == (want.ids, 64)
        assert draft is None or max(fed) > 1
    with ov.Executor(model, max_batch=2).prepare() as executor:
        assert executor.run([prompt] * 3, 24, draft=draft, **options) == [want.ids] * 3


def reuse_windows(folder):
    """The first stage keeps every page of a text, and the second only some windows."""
    model = ov.load_model(folder, pipeline_parallel=2, **EXACT)
    alone = ov.load_model(folder, reuse_bytes=0, **EXACT)
    text = some_ids(1000)
    prompts = [text, text, text[:330] + some_ids(400, 1), text[:330] + some_ids(400, 2)]
    got = [model.complete(prompt, 4, stop_at_eos=False) for prompt in prompts]
    assert [one.cached_tokens for one in got] == [0, 960, 0, 320]
    assert [one.ids for one in got] == alone.generate(prompts, 4, stop_at_eos=False)


def read_only_own_slices(folder, tensor, pipeline):
    from octavo.quant.files import TensorFile

    sizes, array = [], TensorFile.array

    def counted(*args):
        sizes.append((block := array(*args)).nbytes)
        return block

    TensorFile.array = counted
    ov.load_model(folder, tensor_parallel=tensor, pipeline_parallel=pipeline)
    mine = sum(sizes)
    sizes.clear()
    ov.load_model(folder)
    assert mine < 0.6 * sum(sizes), (mine, sum(sizes))


def give_logits(folder, want):
    model = ov.load_model(folder, bits=None, tensor_parallel=2, **EXACT)
    assert_within(model.logits([0])[0, : len(want)], want, 1e-5)


def overlap_stages(folder):
    """The second stage holds its first piece until the first stage has computed the next."""
    from mpi4py import MPI

    from octavo.parallel.group import Group

    model, send, receive, calls = ov.load_model(folder, pipeline_parallel=2), Group.send, Group.receive, []

    def sending(*args):
        calls.append(1)
        if len(calls) == 2:
            MPI.COMM_WORLD.send("computed", 1)
        send(*args)

    def receiving(*args):
        receive(*args)
        calls.append(1)
        if len(calls) == 1:
            assert MPI.COMM_WORLD.recv(source=0) == "computed"

    Group.send, Group.receive = sending, receiving
    model.logits(some_ids(20))
    assert len(calls) == 2


def match_on_cuda(folder):
    """Without a GPU of its own and NCCL for each rank, transfers go through host memory."""
    from tests.backends import CudaBackend

    backend, mesh = CudaBackend(), ProcessMesh([0, 1])
    half = backend.put(np.full(1, 1.5, np.float16))
    total = reshard(half, (1,), TensorAttr(mesh, (-1,), {0: "sum"}), TensorAttr(mesh, (-1,)))
    assert_same_bits(backend.get(total), np.full(1, 3, np.float16))
    want = ov.load_model(folder, group_size=32, **EXACT).logits(some_ids(5))
    for degree in ("tensor_parallel", "pipeline_parallel"):
        model = ov.load_model(folder, group_size=32, device="cuda", **{degree: 2}, **EXACT)
        assert_within(model.logits(some_ids(5)), want, 1e-4)


def use_nccl(folder):
    """Each rank has an emulated GPU of its own, and NCCL's transfers are work on its stream."""
    os.environ["OCTAVO_TEST_CUDA"] = "emulator"
    from tests.backends import CudaBackend
    from tests.emulator import nccl, streams

    CudaBackend()
    nccl.install(job().mpi)
    want = ov.load_model(folder, group_size=32, **EXACT).logits(some_ids(5))
    for degree in ("tensor_parallel", "pipeline_parallel"):
        nccl.transfers.clear()
        model = ov.load_model(folder, group_size=32, device="cuda", **{degree: 2}, **EXACT)
        assert_within(model.logits(some_ids(5)), want, 1e-4)
        assert nccl.transfers
    gpu = device_named("test", "cuda")
    worker = threading.Thread(target=gpu.synchronize)  # a new thread's current GPU is the first
    worker.start()
    worker.join()
    assert streams.contexts == {job().rank}
    if job().rank == 1:
        return
    streams.PATIENCE = float("inf")
    array = gpu.zeros((4,), np.float32)
    world().sum_in_place(gpu, array)
    with pytest.raises(RuntimeError, match="rank 1 exited while rank 0 was waiting"):
        gpu.download(array)
    assert not gpu.download(array).any()  # the stream is free again
    with pytest.raises(RuntimeError, match="rank 1 exited"):
        world().sum_in_place(gpu, array)


def steer_together(folder, tensor, pipeline):
    alone = ov.load_model(folder, **EXACT)
    model = ov.load_model(folder, tensor_parallel=tensor, pipeline_parallel=pipeline, **EXACT)
    prompts = [[{"role": "user", "content": "<|end|>"}], "text", [1, 2]]
    options = {"temperature": 0.7, "min_p": 0.1, "seed": 2, "repetition_penalty": 1.5, "logit_bias": {7: 2.0}}
    options |= {"stop": "e", "logits_processor": lambda ids, logits: logits * ids.shape[1] ** 0.1}
    want = alone.complete(prompts, 6, logprobs=2, **options)
    with ov.Executor(model, capacity=64).prepare() as executor:
        for runner in (model, executor):
            for got, one in zip(runner.complete(prompts, 6, logprobs=2, **options), want, strict=True):
                assert (got.text, got.ids, got.finish_reason) == (one.text, one.ids, one.finish_reason)
                assert_within(np.array(got.logprobs), np.array(one.logprobs), 1e-4)
    assert "".join(model.stream(prompts[0], 6, **options)) == want[0].text
    pairs = [("one", " two"), ([5], some_ids(9))]
    assert_within(np.concatenate(model.score(pairs)), np.concatenate(alone.score(pairs)), 1e-4)

    with pytest.raises(RuntimeError, match="must do the same on every rank"):
        model.generate([1], 3, logits_processor=lambda ids, logits: -logits if job().rank else logits)
    with pytest.raises(ZeroDivisionError if job().rank else RuntimeError):
        model.generate([1], 3, logits_processor=lambda ids, logits: logits + 1 / (job().rank - 1))
    with pytest.raises(ValueError, match="disagree about the options"):
        model.generate([1], 3, logit_bias={job().rank: 1.0})
    with pytest.raises(ValueError, match="disagree about the pairs"):
        model.score([([1], [job().rank])])
    assert model.generate([1], 3) == alone.generate([1], 3)


def fail_on_rank_1(folder, tensor, pipeline, how):
    model = ov.load_model(folder, tensor_parallel=tensor, pipeline_parallel=pipeline)
    prompt = [2 if how == "differ" and job().rank == 1 else 1]
    for count, _ in enumerate(model.stream(prompt, 50, stop_at_eos=False)):
        if count == 3 and job().rank == 1:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "raise":
                raise KeyError("a fault in the caller")
            sys.exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print("finished")
