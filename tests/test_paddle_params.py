"""`load_params`, on files that paddlepaddle 3.3.1 wrote through data/make_paddle_params.py."""

import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from octavo.paddle import load_params
from tests.compare import BF16, assert_same_bits

DATA = Path(__file__).parent / "data"
SAVED = [
    ("linear_2.b_0", (3,), "float32"),
    ("linear_10.b_0", (3,), "float32"),
    ("linear_1.w_0", (2, 3), "float64"),
    ("Zeta", (130,), "float16"),
    ("codes", (2, 1, 4), "int32"),
    ("brain", (5,), BF16),
    ("steps", (), "int64"),
]


@pytest.fixture(params=["json", "pdmodel"])
def model(request, tmp_path):
    """The prefix, the program and the parameters of a copy."""
    paths = [tmp_path / f"model.v1.{suffix}" for suffix in (request.param, "pdiparams")]
    for path in paths:
        shutil.copyfile(DATA / f"paddle_params_{request.param}{path.suffix}", path)
    return tmp_path / "model.v1", *paths


def one_parameter(folder, record):
    (folder / "m.json").write_text(
        '{"program":{"regions":[{"blocks":[{"ops":[{"#":"p","A":[0,0,0,"w"]}]}]}]}}'
    )
    (folder / "m.pdiparams").write_bytes(record)
    return folder / "m"


def test_every_tensor_under_its_name(model):
    params = load_params(model[0])
    assert list(params) == sorted(name for name, _, _ in SAVED)
    for index, (name, shape, dtype) in enumerate(SAVED):
        want = np.array(np.arange(np.prod(shape)).reshape(shape) + 10 * index).astype(dtype)
        assert_same_bits(params[name], want)
    assert "x" not in params


def test_a_file_of_any_other_length_is_rejected(model):
    prefix, _, path = model
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"load_params: .*model\.v1\.pdiparams .* cut off"):
            load_params(prefix)
    path.write_bytes(whole + b"\0\0")
    with pytest.raises(ValueError, match="2 bytes after the program's 7 parameters"):
        load_params(prefix)


def test_a_file_that_changes_later_is_not_read(model):
    params = load_params(model[0])
    model[2].write_bytes(model[2].read_bytes()[:-1])
    with pytest.raises(ValueError, match="has changed"):
        params["Zeta"]


def test_a_damaged_or_missing_program(model):
    prefix, program, _ = model
    for damaged in (program.read_bytes()[:100], b"", b"[]"):
        program.write_bytes(damaged)
        with pytest.raises(ValueError, match="is not a Paddle program"):
            load_params(prefix)
    program.unlink()
    with pytest.raises(FileNotFoundError, match="neither exists"):
        load_params(prefix)


def test_two_programs_must_agree(tmp_path):
    shutil.copyfile(DATA / "paddle_params_pdmodel.pdmodel", tmp_path / "m.pdmodel")
    with pytest.raises(ValueError, match="name different parameters"):
        load_params(one_parameter(tmp_path, b""))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\1" + bytes(19), "version must be 0; got 1"),
        (bytes(4) + b"\xff" * 16, "cut off"),
        (bytes(16) + b"\xff" * 4, "a descriptor has at most"),
        (bytes(16) + b"\2\0\0\0\x08\x17", "dtype code .* got 23"),
        (bytes(16) + b"\x0d\0\0\0\x08\x05\x10" + b"\xff" * 9 + b"\1", "no array has shape"),
        (bytes(16) + b"\x0a\0\0\0\x08\x05\x10" + b"\xff" * 6 + b"\1", "cut off"),
    ],
)
def test_a_damaged_record(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"damaged at 'w': .*{message}"):
        load_params(one_parameter(tmp_path, record))


def test_data_is_read_only_on_lookup(tmp_path):
    head = struct.pack("<IQ3QIi", 0, 1, 16, 0, 2**21, 0, 7) + b"\x08\x15\x10\x80\x80\x80\x01"
    prefix = one_parameter(tmp_path, head + b"\7" * 2**21)
    tracemalloc.start()
    try:
        params = load_params(prefix)
        assert "w" in params
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert_same_bits(params["w"], np.full(2**21, 7, np.int8))
