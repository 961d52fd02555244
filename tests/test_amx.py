"""Products on Intel's matrix unit. Only the check of their assembly runs on a chip without one."""

import ctypes
import os
import re

import numpy as np
import pytest
from numba import uint8

import octavo as ov
from octavo.core.cpu import amx
from octavo.core.cpu.device import CPU
from octavo.core.cpu.jit import native
from octavo.core.cpu.pointers import cast
from octavo.core.cpu.target import HAS_AMX
from octavo.quant.parts import assemble
from tests.compare import assert_same_bits, assert_within
from tests.formats import FORMATS, meaning, product_bound, random_parts
from tests.processes import finish, start

needs_amx = pytest.mark.skipif(not HAS_AMX, reason="the target has no AMX")


@needs_amx
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("precision", ["int8", "fast"])
def test_the_unit_gives_the_bits_of_the_vectors(rng, name, precision):
    """Eight rows are left to vectors. Some pieces have only a block or two, and some a short last one."""
    for n, k in ((1, 5), (33, 80), (300, 208), (70, 1392)):
        parts = random_parts(rng, FORMATS[name], n, k)
        qw = assemble("test", CPU, parts)
        x = rng.standard_normal((264, k), np.float32) + 0.5
        want = np.concatenate([ov.linear(rows, qw, precision=precision) for rows in np.split(x, 33)])
        assert_within(want, x @ meaning(parts).T, product_bound(x, parts, precision))
        for m in (9, 16, 17, 48, 256, 264):
            assert_same_bits(ov.linear(x[:m], qw, precision=precision), want[:m])


@needs_amx
def test_every_16_bit_activation_is_split_into_its_two_bytes(rng):
    """Each row has the largest value, so it rounds to itself. Each output is one code times one value."""
    x = np.full((520, 128), 32767, np.float32)
    x[:, 1:] = np.resize(np.arange(-32767, 32768), (520, 127))
    codes = np.concatenate([np.eye(128, dtype=int) * code for code in (-128, 127)])
    qw = ov.QuantizedWeight.from_codes(codes, np.ones((256, 1), np.float32), bits=8, group_size=None)
    assert_within(ov.linear(x, qw, precision="fast"), x.astype(np.float64) @ codes.T, 0)


def exchange_shapes(old, new):
    amx.save_shapes(cast(old, uint8))
    amx.set_shapes(cast(new, uint8))


@needs_amx
def test_a_product_leaves_the_register_shapes_of_another_library(rng, threads):
    threads(1)
    exchange = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(native("test_shapes", exchange_shapes))
    qw, x = ov.quantize(rng.standard_normal((32, 64))), rng.standard_normal((16, 64), np.float32)
    original, theirs, found = np.zeros((3, amx.SHAPES_BYTES), np.uint8)
    theirs[[0, amx.WIDTHS_AT, amx.HEIGHTS_AT]] = 1, 12, 5
    exchange(original.ctypes.data, theirs.ctypes.data)
    ov.linear(x, qw)
    exchange(found.ctypes.data, original.ctypes.data)
    assert found.tolist() == theirs.tolist()


@needs_amx
@pytest.mark.process
def test_a_process_that_is_refused_the_unit_gets_the_same_bits(tmp_path):
    """Linux refuses where a signal's stack could not hold the registers. Both processes share a cache."""
    small_signal_stack = """
        import ctypes
        stack = ctypes.create_string_buffer(8192)
        record = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, 8192)
        assert ctypes.CDLL(None).sigaltstack(record, None) == 0
    """
    product = """
        import hashlib, numpy as np, octavo as ov
        from octavo.core.cpu.target import HAS_AMX
        x = np.random.default_rng(0).standard_normal((40, 200), np.float32)
        print(HAS_AMX, hashlib.sha256(ov.linear(x, ov.quantize(x, 8, 64))).hexdigest())
    """
    (allowed, want), _ = finish(start(product, tmp_path))
    (refused, got), _ = finish(start(small_signal_stack + product, tmp_path))
    assert (allowed, refused, got) == ("True", "False", want)


@pytest.mark.process
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it builds for another x86 chip")
def test_the_units_loop_keeps_its_totals_in_registers(tmp_path):
    """16-bit activations take the most of them."""
    code = """
        from octavo.core.cpu import target
        target.HAS_AMX = True
        from octavo.core.cpu.jit import libraries
        from octavo.core.dtypes import I4
        from octavo.quant.cpu.linear import product_of_shorts
        product_of_shorts[I4]
        open("kernel.s", "w").write(libraries.popitem()[1].get_asm_str())
    """
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni,+amx-tile,+amx-int8"
    chip = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    finish(start(code, tmp_path, **chip, OCTAVO_CACHE_DIR=tmp_path))
    functions = (tmp_path / "kernel.s").read_text().split("\n.Lfunc_end")
    (function,) = [function for function in functions if "tdpbssd" in function]
    assert "tdpbusd" in function
    assert not re.search(r"zmm\d+.*\(%rsp\)|\(%rsp\).*zmm\d+", function), "a vector was spilled"
