"""The emulator is only worth its verdicts if it is right about the hardware and can say no."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from octavo.core.cuda.launch import Kernel
from octavo.core.records import Floats, Ints
from tests import test_attention, test_linear
from tests.emulator import KernelFault, build

pytestmark = pytest.mark.cuda

GOLDEN = json.loads((Path(__file__).parent / "data" / "mma_fragments.json").read_text())


class Probe(NamedTuple):
    given: Ints
    out: Floats


def probe(cuda, rewrite, body, given=(0,), struct="int* given; float* out;", **launch):
    source = f"""#include "common.cuh"
        struct A {{ {struct} }};
        KERNEL probe(const A a) {{ int lane = threadIdx.x; {body} }}"""
    gpu = rewrite(lambda kernel: {**build.sources(kernel._replace(name="mix")), "probe.cu": source})
    kernel = Kernel(
        "quant", "probe", Probe, **{"threads": 32, "shared_bytes": 512, "least_arch": 80, **launch}
    )
    out = cuda.put(np.zeros((32, 4), np.float32))
    gpu.run(kernel.over(1, Probe(cuda.put(np.asarray(given).view(np.int32)), out)))
    return cuda.get(out)


@pytest.mark.parametrize("dtype", test_attention.DTYPES[1:], ids=str)
def test_mma_has_the_hardwares_fragments(cuda, rewrite, rng, dtype):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((16, 16), (8, 16)))
    in_a, in_b, in_c = (tuple(np.moveaxis(GOLDEN[f"mma_m16n8k16.{name}"], -1, 0)) for name in "ABC")
    body = f"""const int* r = a.given + 6 * lane; unsigned x[4]; float c[4] = {{1, 1, 1, 1}};
        for (int i = 0; i < 4; ++i) x[i] = r[i];
        mma<{int(dtype != np.float16)}>(c, x, r[4], r[5]);
        for (int i = 0; i < 4; ++i) a.out[4 * lane + i] = c[i];"""
    got = probe(cuda, rewrite, body, np.concatenate([a[in_a], b[in_b]], axis=1))
    assert (got == (a.astype(float) @ b.astype(float).T + 1)[in_c]).all()


@pytest.mark.parametrize("transposed", [0, 1])
def test_ldmatrix_has_the_hardwares_fragments(cuda, rewrite, transposed):
    body = f"""u16* row = (u16*)shared_memory() + 8 * (31 - lane); unsigned m[4];
        for (int i = 0; i < 8; ++i) row[i] = 8 * lane + i;
        __syncthreads(); load_matrices<{transposed}>(m, row);
        for (int i = 0; i < 4; ++i) a.out[4 * lane + i] = __uint_as_float(m[i]);"""
    want = np.array(GOLDEN["ldmatrix_x4_trans" if transposed else "ldmatrix_x4"]) @ [8, 1]
    assert (probe(cuda, rewrite, body).view(np.uint16) == want).all()


def test_new_memory_is_poisoned(cuda, rewrite):
    assert np.isnan(probe(cuda, rewrite, "a.out[lane] = ((float*)shared_memory())[lane];")[:8]).all()
    assert np.isnan(cuda.get(cuda.cupy.empty((3,), np.float16))).all()


def test_threads_run_in_several_orders(cuda, rewrite):
    assert len({probe(cuda, rewrite, "a.out[0] = lane;", threads=128)[0, 0] for _ in range(6)}) >= 3


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        # The pool may put the two ints of `given` right after `out`.
        ("a.out[99 + lane] = 0;", {}, "out of bounds in global memory"),
        ("a.out[0] = a.given[2];", {}, "out of bounds in global memory"),
        ("shared_memory()[481 + lane] = 0;", {}, "out of bounds in shared memory"),
        ("uint4 v = *(uint4*)(a.out + 1); a.out[8 + lane] = v.x + v.y + v.z + v.w;", {}, "misaligned"),
        ("a.out[8 + lane] = load_once(a.out + 2).x;", {}, "misaligned"),
        ("copy_async(shared_memory() + 8, a.out, true);", {}, "misaligned"),
        ("int* s = (int*)shared_memory(); s[lane] = 1; a.out[lane] = s[31 - lane];", {}, "race"),
        ("if (lane) a.out[lane] = lanes_sum(1);", {}, "only part of a warp"),
        ("if (lane < 32) __syncthreads();", {"threads": 64}, "only part of a block"),
        ("", {"threads": 2048}, "illegal launch"),
        ("", {"shared_bytes": 100 << 10}, "cannot give a block"),
    ],
)
def test_faults_are_reported(cuda, rewrite, body, launch, message):
    with pytest.raises(KernelFault, match=message):
        probe(cuda, rewrite, body, **launch)


@pytest.mark.parametrize(
    "struct", ["float* given; float* out;", "float* out; int* given;", "int* given; float* out; i64 n;"]
)
def test_arguments_must_match_the_kernels_signature(cuda, rewrite, struct):
    with pytest.raises(build.BuildError, match="the record and the struct differ"):
        probe(cuda, rewrite, "", struct=struct)


def streamed_product(cuda, rng):
    test_linear.check(cuda, rng, 12, 64, 2200, dtype=np.float16)


def tiled_product(cuda, rng):
    test_linear.test_every_kernel(cuda, rng, 200, np.dtype(np.float16), 8)


def tensor_core_attention(cuda, rng):
    test_attention.test_every_kernel(cuda, rng, np.dtype(np.float16), 64, False, None)


PLANTED = {
    "barrier": (tiled_product, "linear_tiled.cu", "__syncthreads();  // tile i has landed", "//"),
    "barrier-2": (
        tensor_core_attention,
        "attend_mma.cu",
        "meet_and_add(scores[0], shared);  // the values",
        "//",
    ),
    "warp-barrier": (tensor_core_attention, "attend_decode.cu", "__syncwarp();  // every lane is done", "//"),
    "no-wait": (tiled_product, "linear_tiled.cu", "wait_for_copies<STAGES - 2>();", ""),
    "short-wait": (streamed_product, "linear_stream.cu", "copies<STAGES - 2>", "copies<STAGES - 1>"),
    "too-early": (
        streamed_product,
        "linear_stream.cu",
        "wait_for_previous_kernel();\n  if (!for_x",
        "if (!for_x",
    ),
    "first-arrival": (streamed_product, "common.cuh", "blocks - 1) == blocks - 1", "blocks - 1) == 0"),
    "fragment": (streamed_product, "fragments.cuh", "pair % 2 * 2 + row", "pair % 2 + row * 2"),
    "fragment-2": (
        tensor_core_attention,
        "products.cuh",
        "v[2 * i], v[2 * i + 1]",
        "v[2 * i + 1], v[2 * i]",
    ),
    "bound": (tiled_product, "linear_tiled.cu", "within_k && i < tokens", "within_k && i <= tokens"),
    "bound-2": (tensor_core_attention, "band.cuh", "key >= hi", "key > hi"),
}


@pytest.mark.parametrize(("test", "file", "old", "new"), PLANTED.values(), ids=PLANTED)
def test_a_planted_bug_turns_a_test_red(cuda, rewrite, rng, test, file, old, new):
    def mutated(kernel):
        files = build.sources(kernel)
        if file in files:
            assert files[file].count(old) == 1 or pytest.fail(f"{file} no longer has {old!r}")
            files[file] = files[file].replace(old, new)
        return files

    test(cuda, rng)
    rewrite(mutated)
    with pytest.raises((KernelFault, AssertionError)):
        test(cuda, rng)
