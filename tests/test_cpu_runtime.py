"""Threads, forks and the compile cache."""

import ctypes
import itertools
import linecache
import math
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import octavo as ov
from octavo.core import sources
from octavo.core.cpu import count, memory
from tests.compare import BF16, assert_same_bits
from tests.processes import finish, start

SMALL_JOB = (
    "import numpy as np, octavo as ov; from octavo.core import cache; "
    "y = ov.rms_norm(np.full((300, 64), 3.0), None, 0)"
)


def test_concurrent_callers_get_the_serial_results(rng, threads):
    threads(3)
    qw, xs = (
        ov.quantize(rng.standard_normal((512, 512))),
        rng.standard_normal((4, 2, 300, 1, 128), np.float32),
    )

    def work(x):
        return ov.linear(ov.fused_attention(np.repeat(x[:, :1], 4, axis=2), x, x).reshape(2, 512), qw)

    want = [work(x) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        for results, expected in zip(pool.map(lambda x: [work(x) for _ in range(50)], xs), want, strict=True):
            for got in results:
                assert_same_bits(got, expected)


def test_more_threads_than_cores_or_work(rng, threads):
    qw, x = ov.quantize(rng.standard_normal((100, 600))), rng.standard_normal((3, 600))
    want = x @ qw.T
    for n in (64, 1, 5, 2):
        threads(n)
        assert ov.get_num_threads() == n
        for _ in range(20):
            assert_same_bits(x @ qw.T, want)
    with pytest.raises(ValueError, match="n must be from 1"):
        threads(0)


def interrupted_in_the_runtime(line, function):
    """Whether `function` ran `line` lines of core/cpu/, and so was ended by a KeyboardInterrupt."""
    lines = itertools.count()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        # Python handles no signal between a `with` block and its exit, and ignores exceptions in a finalizer.
        if Path(file).parent != Path(count.__file__).parent or frame.f_code.co_name == "_stop":
            return None
        if event == "line" and "with " not in linecache.getline(file, frame.f_lineno) and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.unguarded
def test_the_pool_works_after_an_interrupt_at_any_line(rng, threads):
    from octavo.core.cpu.pool import current_pool
    from octavo.core.cpu.scheduler import EPOCH

    qw = ov.quantize(rng.standard_normal((256, 256)))
    x = rng.standard_normal((1, 256))
    want = x @ qw.T
    for line in itertools.count():
        threads(2)
        x @ qw.T
        threads(3)  # so that the interrupted call replaces the pool, and then uses it
        if not interrupted_in_the_runtime(line, lambda: x @ qw.T):
            break
        tables_posted = ctypes.c_int64.from_address(current_pool().board + 8 * EPOCH)
        before = tables_posted.value
        assert_same_bits(x @ qw.T, want)
        assert tables_posted.value == before + 1, f"line {line}"
    assert line > 30
    threads(1)
    x @ qw.T
    for thread in threading.enumerate():
        if re.fullmatch(r"octavo-\d+", thread.name):
            thread.join(60)  # one whose start was interrupted leaves by itself
            assert not thread.is_alive()


@pytest.mark.process
@pytest.mark.parametrize("layer", ["workqueue", "omp"])
def test_forked_children_work_even_if_forked_mid_call(tmp_path, layer):
    code = """
        import multiprocessing, threading, numpy as np, octavo as ov
        qw, x = ov.quantize(np.random.rand(512, 512)), np.random.rand(40, 512)
        want, stop = x @ qw.T, threading.Event()
        def busy():
            while not stop.is_set():
                x @ qw.T
        def child(_):
            return bool((x @ qw.T == want).all()), threading.active_count()
        threading.Thread(target=busy).start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*{f"{same},{threads}" for same, threads in pool.map(child, range(6))})
        stop.set()
    """
    assert finish(start(code, tmp_path, NUMBA_THREADING_LAYER=layer, OCTAVO_NUM_THREADS=3))[0] == ["True,3"]


@pytest.mark.process
def test_import_compiles_and_starts_nothing(tmp_path):
    code = """
        import sys, threading, octavo
        heavy = {"numba", "torch", "transformers", "cupy", "mpi4py"}
        print(threading.active_count(), *heavy & set(sys.modules))
    """
    assert finish(start(code, tmp_path))[0] == ["1"]


def test_no_shape_stride_layer_count_or_flag_compiles_anything_new(rng, monkeypatch):
    from octavo.core.cpu.jit import Kernel

    used, address = set(), Kernel.__getitem__  # other tests may have compiled everything already
    monkeypatch.setattr(Kernel, "__getitem__", lambda *key: used.add(key) or address(*key))

    def exercise(m, k, layers, dtype, prepare):
        def array(*shape):
            return prepare(rng.standard_normal(shape).astype(dtype))

        qw = ov.quantize(array(6 * m, k), 8, 32 if m % 2 else None)
        ov.linear(array(m, k), qw, array(6 * m), activation="swiglu" if m % 2 else None)
        ov.layer_norm(array(m, k), array(k), array(k))
        ov.embedding([0] * m, qw)
        ov.fused_attention(
            array(1, m, 2, k),
            array(1, 40 * m, 1, k),
            array(1, 40 * m, 1, k),
            cache=ov.KVCache(1, 1, k, 40 * m),
        )
        layer = {
            name: ov.quantize(array(n * k, k)) for name, n in (("qkv", 3), ("out", 1), ("up", 2), ("down", 1))
        }
        stack = ov.TransformerStack([layer] * layers, n_heads=1)
        stack(array(1, m, k), cache=stack.new_cache(1, m))

    def read_only(x):
        x.flags.writeable = False
        return x

    exercise(1, 32, 1, np.float32, np.asarray)
    before = set(used)
    for m in range(1, 21):
        exercise(
            m,
            7 * m,
            m % 4 + 1,
            (np.float32, np.float16, BF16)[m % 3],
            (read_only, np.asfortranarray, lambda x: x[..., ::-1])[m // 3 % 3],
        )
    assert used == before


@pytest.mark.process
def test_the_compile_cache(tmp_path):
    """On a copy of the package: cold starts together, reuse, a damaged entry, and an edit to a callee."""
    shutil.copytree(Path(ov.__file__).parent, tmp_path / "octavo")

    def run():
        code = f"{SMALL_JOB}; print(y.max(), len(cache.compiled))"
        return start(code, tmp_path, OCTAVO_CACHE_DIR=tmp_path / "cache", OCTAVO_NUM_THREADS=1)

    cold = [finish(process) for process in [run() for _ in range(3)]]
    assert [out[0] for out, _ in cold] == ["1.0"] * 3
    assert max(err.count("compiling kernels") for _, err in cold) == 1
    entries = [path for path in (tmp_path / "cache").glob("*/*") if path.suffix != ".lock"]
    assert sum(int(out[1]) for out, _ in cold) == len(entries), "each is compiled by one process"
    assert finish(run()) == (["1.0", "0"], "")
    (entry,) = (path for path in entries if path.name.startswith("transformer_"))
    entry.write_bytes(entry.read_bytes()[:-100])
    assert finish(run())[0] == ["1.0", "1"]
    for unrelated in ("engine/model.py", "attention/cpu/attend.py", "core/cuda/runtime.py"):
        with (tmp_path / "octavo" / unrelated).open("a") as file:
            file.write("# An edit.\n")
    assert finish(run())[0] == ["1.0", "0"]
    callee = tmp_path / "octavo" / "core" / "cpu" / "convert.py"
    callee.write_text(callee.read_text().replace("astype(x, float64))", "astype(x * 2.0, float64))"))
    assert finish(run())[0][0] == "2.0"


def test_a_kernel_is_keyed_on_its_constants_and_callees_wherever_they_are():
    files = sources.dependencies(sources.PACKAGE / "quant" / "cpu" / "linear.py")
    names = {file.relative_to(sources.PACKAGE).as_posix() for file in files}
    assert {"quant/args.py", "core/dtypes.py", "core/cpu/target.py", "core/cpu/dot.py"} <= names
    assert not [name for name in names if re.search("cuda|engine|attention", name)]


def test_a_file_that_changed_under_a_running_process_shares_no_kernel(tmp_path):
    files = [tmp_path / folder / "kernel.py" for folder in ("old", "moved", "edited")]
    for file in files:
        file.parent.mkdir()
        file.write_text("SCALE = 2")
    for file in files[:2]:
        os.utime(file, (0, 0))
    old, moved, edited = map(sources.digest, files)
    assert old == moved != edited


@pytest.mark.process
@pytest.mark.parametrize(("name", "made"), [("OCTAVO_CACHE_DIR", "kept"), ("XDG_CACHE_HOME", "kept/octavo")])
def test_a_tilde_in_the_cache_folder_is_the_home_folder(tmp_path, name, made):
    code = "from octavo.core import cache; print(*cache.directories())"
    environment = {"HOME": tmp_path / "home", "OCTAVO_CACHE_DIR": "", name: "~/kept"}
    assert finish(start(code, tmp_path, **environment))[0] == [str(tmp_path / "home" / made)]
    assert os.listdir(tmp_path) == ["home"]


# glibc then unmaps each large block that is freed, so a later use of it faults.
UNMAP_FREED = {"MALLOC_MMAP_THRESHOLD_": 65536}


@pytest.mark.process
def test_a_handler_at_exit_computes_after_the_workers_have_stopped(tmp_path):
    code = """
        import atexit
        atexit.register(lambda: print(threading.active_count(), (ov.rms_norm(x, None, 0) == 1).all()))
        import threading, numpy as np, octavo as ov
        x = np.full((300, 512), 2, np.float32)
        ov.rms_norm(x, None, 0)
        print(threading.active_count())
    """
    assert finish(start(code, tmp_path, OCTAVO_NUM_THREADS=2, **UNMAP_FREED))[0] == ["2", "1", "True"]


@pytest.mark.process
def test_a_daemon_thread_may_be_inside_a_kernel_at_exit(tmp_path):
    """It has no workers, since stopping them would wait for the kernel to end."""
    code = """
        import threading, time, numpy as np, octavo as ov
        qw = ov.quantize(np.ones((8192, 1024), np.float32))
        x = np.ones((8192, 1024), np.float32)
        ov.linear(x[:64], qw)
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # the kernel goes on while the interpreter is taken apart
        lingering = Lingering()
        threading.Thread(target=ov.linear, args=(x, qw), daemon=True).start()
        time.sleep(0.1)
        print("exiting")
    """
    assert finish(start(code, tmp_path, OCTAVO_NUM_THREADS=1, **UNMAP_FREED))[0] == ["exiting"]


@pytest.mark.process
def test_an_unwritable_home_falls_back_to_a_private_folder(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    nowhere = {"HOME": tmp_path / "file", "XDG_CACHE_HOME": "", "OCTAVO_CACHE_DIR": "", "TMPDIR": tmp_path}
    code = """
        from octavo.core import cache
        from octavo.core.cpu import pool, scheduler
        pool.compiled(scheduler.dismiss)  # the smallest of all
        print(len(cache.compiled))
    """
    assert [finish(start(code, tmp_path, **nowhere))[0] for _ in range(2)] == [["1"], ["0"]]
    (fallback,) = tmp_path.glob("octavo-*")
    fallback.chmod(0o777)  # code that others could have put there must not run
    assert finish(start(code, tmp_path, **nowhere))[0] == ["1"]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "200000 100000"}, 2),
        ({"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/docker/cpu.cfs_quota_us": "300000\n", "cpu/docker/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_cgroup_quotas(tmp_path, files, quota):
    for name, text in {**files, "self": "3:cpu,cpuacct:/docker\n2:memory:/other\n0::/pod/app\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count.cgroup_quota(tmp_path, tmp_path / "self") == quota


@pytest.mark.parametrize(
    ("own", "launcher", "quota", "environment", "want"),
    [
        (8, 8, math.inf, {}, 8),
        (3, 8, math.inf, {}, 3),
        (8, 8, 2, {}, 2),
        (8, 8, 0.3, {}, 1),
        (64, 64, math.inf, {"MPI_LOCALNRANKS": "4"}, 16),
        (8, 8, math.inf, {"MPI_LOCALNRANKS": "4"}, 2),  # unbound ranks in a cpuset
        (2, 8, math.inf, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 2),  # each bound to its share
        (8, 64, math.inf, {"LOCAL_WORLD_SIZE": "4"}, 8),
        (32, 64, math.inf, {"MPI_LOCALNRANKS": "4"}, 16),  # two to a socket
        (8, 8, 2, {"MPI_LOCALNRANKS": "4"}, 1),
        (8, 8, 2, {"OCTAVO_NUM_THREADS": "5"}, 5),
    ],
)
def test_the_default_thread_count_on_64_cores(monkeypatch, own, launcher, quota, environment, want):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else own), raising=False)
    monkeypatch.setattr(count, "cgroup_quota", lambda: quota)
    assert count.default_threads() == want


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_tensors_are_used_in_place(rng, dtype):
    qw, x = ov.quantize(torch.randn(8, 32).to(dtype)), torch.randn(32, 3).to(dtype).T
    want = torch.from_numpy(x.float().numpy() @ qw.T).to(dtype)
    out = torch.empty(3, 8, dtype=dtype)
    assert ov.linear(x, qw, out=out) is out
    assert all(torch.equal(got, want) for got in (out, x @ qw.T, ov.linear(x, qw)))
    with pytest.raises(ValueError, match="x needs a gradient"):
        ov.linear(x.clone().requires_grad_(), qw)


@pytest.mark.process
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it builds for other x86 chips")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction", "register"),
    [
        ("haswell", "+avx2,+fma,+f16c", "vpmaddwd", "ymm"),
        ("znver3", "+avx2,+fma,+f16c", "vpmaddubsw", "ymm"),
        ("znver4", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpbusd", "zmm"),
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni", "vpdpbusd", "ymm"),
        ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl", "vpmaddwd", "zmm"),
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni", "vpdpwssd", "ymm"),
        ("icelake-server", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpwssd", "zmm"),
    ],
)
def test_the_products_inner_loops_on_other_targets(tmp_path, cpu, features, instruction, register):
    """They are only compiled: the host may not be able to run them."""
    of_bytes = instruction in ("vpmaddubsw", "vpdpbusd")
    multiplies = "vpmaddubsw|vpdpbusd" if of_bytes else "vpmaddwd|vpdpwssd"
    code = f"""
        from octavo.core.cpu.jit import libraries
        from octavo.core.dtypes import I4, I8
        from octavo.quant.cpu.linear import product_of_bytes, product_of_shorts
        {"product_of_bytes[I4]" if of_bytes else "product_of_shorts[I8]"}
        open("kernel.s", "w").write(libraries.popitem()[1].get_asm_str())
    """
    finish(start(code, tmp_path, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, OCTAVO_CACHE_DIR=tmp_path))
    blocks = re.split(r"^\.LBB\w+:", (tmp_path / "kernel.s").read_text(), flags=re.MULTILINE)
    loops = [re.split(r"\n\tj\w+\t", block)[0] for block in blocks if re.search(multiplies, block)]
    assert len(loops) >= 4
    for loop in loops:
        products = re.findall(rf"({multiplies})\t.*%([xyz]mm)\d+\n", loop)
        assert set(products) == {(instruction, register)}
        assert not re.search(r"mm\d+.*\(%r[sb]p\)|\(%rsp\).*mm\d+", loop), "a vector was spilled"


def test_a_kernel_that_can_raise_is_refused():
    from octavo.core.cpu.jit import native

    def steps_by(step):
        for _ in range(0, 5, step):
            pass

    with pytest.raises(TypeError, match="can raise"):
        native("test_raising", steps_by)


def test_another_object_layout_is_refused():
    with pytest.raises(ImportError, match="object layout of NumPy"):
        memory.check_object_layout(data_field=memory.DATA_FIELD + 8)


@pytest.mark.parametrize(
    "value", [10**400, -(10**5000), Fraction(10**400, 3)], ids=["long", "longer", "ratio"]
)
def test_a_huge_number_is_named_like_any_other_bad_one(value):
    x = np.ones((1, 32), np.float32)
    with pytest.raises(ValueError, match="eps must be finite in float32"):
        ov.rms_norm(x, None, value)
    with pytest.raises(ValueError, match="n must be from 1 to 1024; got an integer of"):
        ov.set_num_threads(int(value))
    with pytest.raises(ValueError, match="bits must be one of"):
        ov.quantize(x, int(value))


def test_lasting_memory_is_zeroed_and_outlives_its_neighbours():
    arrays = [memory.lasting_zeros((size,), np.uint8) for size in (20000, 5 << 20, 20001) * 15]  # two slabs
    for value, array in enumerate(arrays):
        assert memory.address(array) == array.ctypes.data
        assert not array.any()
        array[:] = value
    views = {value: arrays[value][1:] for value in range(0, len(arrays), 2)}
    del arrays, array
    assert all((view == value).all() for value, view in views.items())
