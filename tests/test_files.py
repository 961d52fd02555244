"""`save` and `load`, and saved model folders."""

import json
import os
import signal
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import octavo as ov
from octavo.cli import main
from octavo.quant.files import TensorFile
from tests.compare import BF16, assert_same_bits, assert_within
from tests.models import DATA, altered, edit_json, some_ids, tiny

V1_FILE, V1_MODEL = DATA / "weights-v1.safetensors", DATA / "model-v1"


def python(script, *args):
    command = [sys.executable, "-c", f"if True:\n{script}", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("shape", "group_size", "layout", "scale_dtype"),
    [
        ((5, 131), 64, "plain", "float32"),
        ((33, 1), None, "cpu", "bfloat16"),
        ((16, 128), 32, "paddle-sm80", "float16"),
        ((17, 65), 128, "cuda", "float32"),
        ((0, 32), 32, "cpu", "float32"),
        ((3, 0), None, "cpu", "float32"),
    ],
)
def test_weights_round_trip(backend, rng, tmp_path, bits, shape, group_size, layout, scale_dtype):
    qw = ov.quantize(rng.standard_normal(shape), bits, group_size, scale_dtype=scale_dtype)
    ov.save(tmp_path / "w", {"w": ov.permute(qw.to(backend.device), layout)})
    back = ov.load(tmp_path / "w", backend.device)["w"]
    assert (back.shape, back.bits, back.group_size) == (shape, bits, group_size)
    assert_same_bits(backend.get(back.codes()), qw.codes())
    assert_same_bits(backend.get(back.scales()), qw.scales())
    ov.save(tmp_path / "from-cpu", {"w": qw})
    for name, array in load_file(tmp_path / "from-cpu").items():
        assert_same_bits(load_file(tmp_path / "w")[name], array)


def test_arrays_round_trip(tmp_path):
    grid = np.arange(24).reshape(4, 6)
    arrays = {"strided": grid.T[::2], "scalar": np.array(2.5), "empty": np.zeros((0, 3)), "é.codes": grid > 3}
    arrays |= {"half": np.array([65504, 6e-8], np.float16), "brain": np.array([1.5, 131072], BF16)}
    ov.save(str(tmp_path / "a"), arrays)
    back = ov.load(tmp_path / "a")
    assert back.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same_bits(back[name], array)
    ov.save(tmp_path / "a", {})
    assert ov.load(tmp_path / "a") == {}


def test_the_version_1_file_still_loads_and_is_what_save_writes(tmp_path):
    tensors = ov.load(V1_FILE)
    assert ov.dequantize(tensors["int8"]).tolist() == [[-64, 0.5, 63.5], [-4, 0, 6]]
    assert ov.dequantize(tensors["int4"]).tolist() == [[*range(-8, 8), *range(-8, 8), -0.75]]
    assert tensors["bias"].tolist() == [1.5, -2]
    ov.save(tmp_path / "again", tensors)
    again = load_file(tmp_path / "again")
    for name, array in load_file(V1_FILE).items():
        assert_same_bits(again[name], array)


def test_the_version_1_folder_still_loads():
    model = ov.load_model(V1_MODEL, precision="exact", kv_dtype="float32")
    assert_within(model.logits(model.encode("octavo")), np.load(DATA / "model-v1-logits.npy"), 1e-4)


def described(**changes):
    return json.dumps({"int8": {"shape": [2, 3], "bits": 8, "group_size": None} | changes})


@pytest.mark.parametrize(
    ("metadata", "arrays", "cause"),
    [
        ({"octavo.version": "3"}, {}, "version 3 is newer"),
        ({"octavo.version": "one"}, {}, "unknown format version"),
        ({"octavo.weights": "{"}, {}, "inconsistent metadata"),
        ({"octavo.weights": "[1]"}, {}, "inconsistent metadata"),
        ({"octavo.weights": described(bits=3)}, {}, "bits"),
        ({"octavo.weights": described(group_size=48)}, {}, "group_size"),
        ({"octavo.weights": described(shape=[2, -3])}, {}, "shape"),
        ({"octavo.weights": described(shape=[2**30, 2**30])}, {}, r"int8\.codes must be"),
        ({"octavo.weights": described(bits=4)}, {}, r"int8\.codes must be U8"),
        ({"octavo.checksums": "[1]"}, {}, "damaged checksums"),
        ({"octavo.checksums": "{}"}, {}, "only one of the header and the checksums names bias"),
        ({}, {"int8.scales": None}, r"int8\.scales .* found nothing"),
        ({}, {"int8.scales": np.ones((2, 2), np.float32)}, r"int8\.scales must be"),
        ({}, {"int8.scales": np.full((2, 1), np.nan, np.float32)}, "finite"),
        ({}, {"int8": np.ones(1)}, "both a weight and an array"),
    ],
)
def test_an_inconsistent_file_is_named_with_the_cause(tmp_path, metadata, arrays, cause):
    with safe_open(V1_FILE, "np") as file:
        metadata = file.metadata() | metadata
    arrays = {name: array for name, array in (load_file(V1_FILE) | arrays).items() if array is not None}
    save_file(arrays, tmp_path / "bad.safetensors", metadata)
    with pytest.raises(ValueError, match=rf"bad\.safetensors: .*{cause}"):
        ov.load(tmp_path / "bad.safetensors")


def test_a_file_cut_anywhere_or_of_another_kind_is_refused(tmp_path):
    whole, path = V1_FILE.read_bytes(), tmp_path / "cut"
    others = [whole + b"\0", b"\xff" * 8 + whole[8:], b"\x80\x04\x95 a pickle", b"version https://git-lfs"]
    for content in [*(whole[:size] for size in range(len(whole))), *others]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut: truncated, or not a safetensors file"):
            ov.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ov.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="path"):
        ov.load(1)


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path):
    path = tmp_path / "flipped"
    ov.save(path, ov.load(V1_FILE) | {"scalar": np.array(2.5, BF16), "empty": np.zeros((2, 0))})
    whole = path.read_bytes()

    def contents():
        dense = {
            name: ov.dequantize(value) if isinstance(value, ov.QuantizedWeight) else value
            for name, value in ov.load(path).items()
        }
        return {
            name: (array.dtype, array.shape, array.tobytes()) for name, array in dense.items() if array.size
        }

    want = contents()
    header = 8 + int.from_bytes(whole[:8], "little")
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        if index >= header:
            with pytest.raises(ValueError, match=r"flipped: damaged.* does not match its checksum"):
                contents()
        else:
            with suppress(ValueError):
                assert contents() == want, whole[index - 20 : index + 1]


def test_a_part_is_checked_against_the_blocks_that_it_touches(rng, tmp_path):
    path = tmp_path / "w"
    matrix = rng.standard_normal((700, 1000), np.float32)  # 262 rows fit in 1 MiB
    ov.save(path, {"m": matrix})
    with safe_open(path, "np") as file:
        written = json.loads(file.metadata()["octavo.checksums"])
    assert written == {"m": [zlib.crc32(block) for block in np.split(matrix, [262, 524])]}
    damaged = bytearray(path.read_bytes())
    damaged[-400 * 4000] ^= 1  # in row 300
    path.write_bytes(damaged)
    file = TensorFile("load", path)
    assert_same_bits(file.array("m", range(5, 262), range(10, 20)), matrix[5:262, 10:20])
    assert_same_bits(file.array("m", range(524, 700), range(1000)), matrix[524:])
    for rows in (range(263), range(300, 301), range(523, 700)):
        with pytest.raises(ValueError, match="m does not match its checksum"):
            file.array("m", rows, range(10))


def test_a_folder_whose_weights_end_in_zeros_is_refused(tmp_path):
    ov.Executor(ov.load_model(V1_MODEL)).save(tmp_path)
    path = tmp_path / "weights-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-500] + bytes(500))
    with pytest.raises(ValueError, match=r"weights-00000\.safetensors: damaged"):
        ov.load_model(tmp_path)


def test_bad_arguments_write_nothing(tmp_path):
    qw = ov.quantize(np.ones((2, 2)))
    for tensors, cause in [
        ([qw], "mapping"),
        ({1: qw}, "name"),
        ({"w": [1.0]}, "'w' must be"),
        ({"w": np.array(["text"])}, "dtype"),
        ({"w": qw, "w.codes": np.ones(1)}, r"w\.codes"),
        ({"__metadata__": np.ones(1)}, "reserved"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            ov.save(tmp_path / "w", tensors)
    with pytest.raises(FileNotFoundError, match=r"cannot write .*absent"):
        ov.save(tmp_path / "absent" / "w", {})
    assert not list(tmp_path.iterdir())


def test_saving_over_a_file_keeps_its_mode_and_links(tmp_path):
    (real := tmp_path / "real").touch(0o640)
    (link := tmp_path / "link").symlink_to(real)
    ov.save(link, {"a": np.ones(1)})
    assert link.is_symlink()
    assert (real.stat().st_mode & 0o777, list(ov.load(real))) == (0o640, ["a"])


# A limit on file size stops a write halfway: with an error as on a full disk, or with a fatal signal.
LIMITED = """
    import resource, signal, sys, numpy as np, octavo as ov
    executor = ov.Executor(ov.load_model(sys.argv[3])) if sys.argv[3:] else None
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    executor.save(sys.argv[1]) if executor else ov.save(sys.argv[1], {"new": np.ones(100_000)})
"""


@pytest.mark.process
@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.parametrize("kind", ["file", "folder"])
def test_an_interrupted_write_leaves_what_was_there(tmp_path, kind, killed):
    path = tmp_path / "target"
    if kind == "file":
        path.write_bytes(V1_FILE.read_bytes())
    done = python(LIMITED, path, "SIG_DFL" if killed else "SIG_IGN", *([tiny()] if kind == "folder" else []))
    assert done.returncode == (-signal.SIGXFSZ if killed else 1), done.stderr
    assert path.read_bytes() == V1_FILE.read_bytes() if kind == "file" else not path.exists()
    if not killed:
        assert f"cannot write {path}" in done.stderr.splitlines()[-1]
        assert os.listdir(tmp_path) == (["target"] if kind == "file" else [])


@pytest.mark.parametrize(
    ("family", "flags", "options"),
    [
        ("llama", [], {}),
        ("qwen3", ["--bits", "4", "--group-size", "32"], {"bits": 4, "group_size": 32}),
        ("gpt2", ["--group-size", "row"], {"group_size": None}),
        ("qwen2", ["--bits", "float"], {"bits": None}),
    ],
)
def test_a_quantized_folder_gives_the_same_logits(tmp_path, monkeypatch, family, flags, options):
    monkeypatch.setattr("octavo.checkpoints.saving.SHARD_BYTES", 8000)
    source, out = tiny(family, stored="bfloat16"), tmp_path / "new" / "out"
    assert main(["quantize", str(source), str(out), *flags]) == 0
    assert len(list(out.glob("*.safetensors"))) > 1
    saved, direct = ov.load_model(out), ov.load_model(source, **options)
    assert_same_bits(saved.logits(some_ids(20)), direct.logits(some_ids(20)))
    assert saved.generate("Hi", 5, chat=True) == direct.generate("Hi", 5, chat=True)


def test_the_working_directory_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="a new folder inside it"):
        ov.Executor(ov.load_model(V1_MODEL)).save(".")


def test_a_saved_folder_refuses_what_contradicts_it(tmp_path):
    for options in ({"bits": 8}, {"bits": None}, {"group_size": 64}, {"keep_int8": ()}):
        with pytest.raises(ValueError, match=f"was saved with {next(iter(options))}"):
            ov.load_model(V1_MODEL, **options)
    for changes, cause in [
        ({"version": 3}, "version 3 is newer"),
        ({"bits": 8}, "not quantized as"),
        ({"without": ["files"]}, "files is missing"),
        ({"files": []}, "lacks the tensor"),
    ]:
        folder = altered(V1_MODEL, tmp_path)
        edit_json(folder / "octavo.json", **changes)
        with pytest.raises(ValueError, match=cause):
            ov.load_model(folder)
    with pytest.raises(FileExistsError, match="already exists"):
        ov.Executor(ov.load_model(V1_MODEL)).save(tmp_path)


@pytest.mark.process
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantizing_takes_the_same_memory_whatever_the_depth(tmp_path):
    script = """
    import sys
    from octavo.cli import main
    assert main(["quantize", *sys.argv[1:]]) == 0
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
    """

    def peak(source):
        done = python(script, source, tmp_path / f"out-{len(os.listdir(tmp_path))}")
        assert done.returncode == 0, done.stderr
        return int(done.stdout.split()[-1]) * 1024

    def deepen(arrays):  # 24 layers: 300 MB of float16, and 160 MB once quantized
        first = {name: array for name, array in arrays.items() if ".layers.0." in name}
        arrays.update({name.replace(".0.", f".{i}."): a for i in range(24) for name, a in first.items()})

    wide = tiny(hidden_size=1024, intermediate_size=2048, num_hidden_layers=1, stored="float16")
    deep = altered(wide, tmp_path, tensors=deepen, num_hidden_layers=24)
    assert main(["quantize", str(wide), str(tmp_path / "compiled")]) == 0  # compiling takes memory too
    assert peak(deep) - peak(wide) < 64e6  # a 32 MiB file waiting to be written, and a few 8 MB tensors


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "complex64"])
def test_rarer_types_are_read_as_pytorch_wrote_them(backend, tmp_path, name):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file as save_tensors

    values = [[0.5, 2.0], [4.0, 64.0]]
    save_tensors({"x": torch.tensor(values).to(getattr(torch, name))}, tmp_path / "x.safetensors")
    if backend.device != "cpu" and name != "complex64":
        with pytest.raises(ValueError, match=r"x is F8_E\w+, which CuPy lacks"):
            ov.load(tmp_path / "x.safetensors", backend.device)
        return
    x = backend.get(ov.load(tmp_path / "x.safetensors", backend.device)["x"])
    assert (x.dtype.name, x.astype(np.complex64).tolist()) == (name, values)


def test_a_file_that_is_replaced_between_reads_is_named(tmp_path):
    ov.save(tmp_path / "x.safetensors", {"x": np.ones(4)})
    file = TensorFile("test", tmp_path / "x.safetensors")
    ov.save(file.path, {"a": np.zeros(4), "x": np.ones(4)})
    with pytest.raises(ValueError, match=r"x\.safetensors: changed while it was being read"):
        file.array("x")
