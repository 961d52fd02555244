"""Exchange with other libraries, each of which is its own oracle."""

import numpy as np
import pytest

import octavo as ov
from octavo import formats
from octavo.core.cpu.device import CPU
from octavo.quant.format import Format
from octavo.quant.parts import assemble
from tests import makers
from tests.compare import DTYPES, assert_same_bits, assert_within
from tests.formats import FORMATS, random_parts

GGUF_TYPES = {8: "Q8_0", 6: "Q8_0", 4: "Q4_0"}
BLOCKS_OF_32 = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4")
BLOCKS_OF_256 = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")


def random_weight(backend, rng, bits, group, k, n=5, dtype=np.float16):
    """A weight with the full range of codes and scales of either sign or zero, and what it means."""
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, k)).astype(np.int8)
    codes[1, :2] = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    scales = rng.uniform(-1, 1, (n, -(-k // (group or k)))).astype(dtype)
    scales[0, 0] = 0
    qw = ov.QuantizedWeight.from_codes(backend.put(codes), backend.put(scales), bits=bits, group_size=group)
    return qw, codes * scales.astype(np.float32)[:, np.arange(k) // (group or k)]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_gguf_file_comes_in_and_goes_out_unchanged(backend, rng, tmp_path, bits):
    gguf = pytest.importorskip("gguf")
    kind, w = gguf.GGMLQuantizationType[GGUF_TYPES[bits]], rng.standard_normal((5, 96)).astype(np.float32)
    w[2, :32] = 0
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "llama")
    writer.add_tensor("w", gguf.quantize(w, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tensor,) = gguf.GGUFReader(tmp_path / "w.gguf").tensors
    data = tensor.data if backend.device == "cpu" else backend.put(tensor.data)
    qw = formats.from_gguf(data, tensor.tensor_type)
    assert (qw.bits, qw.group_size) == (bits, 32)
    assert_within(backend.get(ov.dequantize(qw)), gguf.dequantize(tensor.data, kind), 0)
    assert_same_bits(backend.get(formats.to_gguf(qw)), np.array(tensor.data))


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize("group", [None, 32, 64, 128])
def test_gguf_reads_ours(backend, rng, bits, group):
    gguf = pytest.importorskip("gguf")
    qw, want = random_weight(backend, rng, bits, group, 160)
    data = backend.get(formats.to_gguf(qw))
    assert_within(gguf.dequantize(data, gguf.GGMLQuantizationType[GGUF_TYPES[bits]]), want, 0)


@pytest.mark.parametrize("name", [*BLOCKS_OF_32, *BLOCKS_OF_256])
def test_we_read_each_gguf_type(backend, rng, monkeypatch, name):
    ggufs = pytest.importorskip("tests.ggufs")
    monkeypatch.setattr(formats, "RUN_ELEMENTS", 1)
    data = ggufs.random_blocks(rng, name, (35, 512))
    if name == "MXFP4":
        data[:3, 0] = 0, 1, 250
    qw = formats.from_gguf(backend.put(data), name)
    assert_within(backend.get(ov.dequantize(qw)), ggufs.gguf.dequantize(data, ggufs.Type[name]), 0)
    assert formats.from_gguf(backend.put(data[:0]), name).shape == (0, 512)


def put(backend, arrays):
    return {name: backend.put(array) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "bits", "group_size"),
    [
        ("sym", 4, 32),
        ("shuffled", 4, 32),
        ("wrapped", 4, 32),
        ("ragged", 4, 64),
        ("bits2", 2, 16),
        ("bits3", 3, 32),
        ("bits8", 8, -1),
    ],
)
def test_we_read_gptq(backend, name, bits, group_size):
    arrays, want = makers.recorded(name)
    arrays = put(backend, arrays)
    options = {"bits": bits, "group_size": group_size}
    newer = {"qzeros": arrays.pop("qzeros_v2"), "checkpoint_format": "gptq_v2"}
    assert_within(backend.get(ov.dequantize(formats.from_gptq(**arrays | newer, **options))), want, 0)
    if name == "wrapped":
        with pytest.raises(ValueError, match="from_gptq: qzeros has a zero point that wrapped round"):
            formats.from_gptq(**arrays, **options)
    else:
        assert_within(backend.get(ov.dequantize(formats.from_gptq(**arrays, **options))), want, 0)


def test_groups_of_any_sizes_are_kept(backend, rng):
    arrays, ordered = makers.recorded("bits2")
    del arrays["qzeros_v2"]
    groups = rng.integers(0, 5, 96).astype(np.int32)  # of uneven sizes, and the last is empty
    by_group = [
        ov.dequantize(formats.from_gptq(**arrays | {"g_idx": np.full(96, group)}, bits=2, group_size=16))
        for group in range(6)
    ]
    assert_within(np.choose(np.arange(96) // 16, by_group), ordered, 0)
    qw = formats.from_gptq(**put(backend, arrays | {"g_idx": groups}), bits=2, group_size=16)
    assert_within(backend.get(ov.dequantize(qw)), np.choose(groups, by_group), 0)


def test_we_read_awq(backend):
    arrays, want = makers.recorded("awq")
    assert_within(
        backend.get(ov.dequantize(formats.from_awq(**put(backend, arrays), group_size=32))), want, 0
    )


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"),
    [(4, 32, True), (4, 48, False), (8, None, False), (3, 24, False), (5, 96, True), (7, 32, True)],
)
def test_we_read_compressed_tensors(backend, rng, bits, group_size, symmetric):
    w = rng.standard_normal((11, 96), np.float32)
    arrays, want, _ = makers.compressed_tensors(w, bits, group_size, symmetric)
    qw = formats.from_compressed_tensors(**put(backend, arrays), bits=bits, group_size=group_size)
    assert_within(backend.get(ov.dequantize(qw)), want, 0)


@pytest.mark.parametrize(("bits", "mode"), [*((bits, "affine") for bits in (2, 3, 4, 5, 6, 8)), (4, "mxfp4")])
def test_we_read_mlx(backend, rng, bits, mode):
    options = {"bits": bits, "group_size": 32, "mode": mode}
    arrays, want = makers.mlx(rng.standard_normal((5, 96), np.float32), **options)
    assert_within(backend.get(ov.dequantize(formats.from_mlx(**put(backend, arrays), **options))), want, 0)


def onnx_runtime_weight(B, scales, attributes, zero_points=None):
    """The (n, k) matrix that a MatMulNBits node multiplies by."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make = onnx.helper
    inputs = {"B": B, "s": scales.astype(np.float32)} | ({} if zero_points is None else {"z": zero_points})
    node = make.make_node("MatMulNBits", ["x", *inputs], ["y"], domain="com.microsoft", **attributes)
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(
        make.make_graph([node], "g", [x], [y], weights), opset_imports=opsets, ir_version=10
    )
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": np.eye(attributes["K"], dtype=np.float32)})[0].T


@pytest.mark.parametrize("bits", [8, 5, 4])
@pytest.mark.parametrize(("group", "k"), [(None, 300), (16, 64), (64, 131), (128, 128)])
def test_onnx_runtime_reads_ours(backend, rng, bits, group, k):
    qw, want = random_weight(backend, rng, bits, group, k)
    B, scales, attributes = formats.to_matmul_nbits(qw)
    assert_within(onnx_runtime_weight(backend.get(B), backend.get(scales), attributes), want, 0)
    assert_within(backend.get(ov.dequantize(formats.from_matmul_nbits(B, scales, **attributes))), want, 0)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("block", "k"), [(32, 64), (64, 131), (256, 300)])
def test_we_read_onnx_runtimes(backend, rng, bits, block, k):
    count, attributes = -(-k // block), {"K": k, "N": 5, "bits": bits, "block_size": block}
    B = rng.integers(0, 256, (5, count, block * bits // 8)).astype(np.uint8)
    scales = rng.uniform(-1, 1, 5 * count).astype(np.float16)
    qw = formats.from_matmul_nbits(backend.put(B), backend.put(scales), **attributes)
    assert_within(backend.get(ov.dequantize(qw)), onnx_runtime_weight(B, scales, attributes), 0)


@pytest.mark.parametrize(("bits", "packed"), [(2, True), (4, True), (8, True), (4, False)])
@pytest.mark.parametrize(("block", "k"), [(16, 40), (256, 300)])
def test_we_read_onnx_runtimes_zero_points(backend, rng, bits, packed, block, k):
    count, attributes = -(-k // block), {"K": k, "N": 5, "bits": bits, "block_size": block}
    B = rng.integers(0, 256, (5, count, block * bits // 8), np.uint8)
    scales = rng.uniform(-1, 1, (5, count)).astype(np.float16)
    points = rng.integers(0, 256, (5, -(-count * bits // 8)), np.uint8)
    points = points if packed else (rng.integers(0, 60, (5, count)) / 4).astype(np.float32)
    qw = formats.from_matmul_nbits(*map(backend.put, (B, scales, points)), **attributes)
    assert_within(backend.get(ov.dequantize(qw)), onnx_runtime_weight(B, scales, attributes, points), 0)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_reads_ours_and_we_read_its(rng, bits, dtype):
    torch = pytest.importorskip("torch")
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (8, 64))
    scales = rng.uniform(-1, 1, (8, 1)).astype(dtype)
    want = codes.astype(np.float32) * scales.astype(np.float32)
    for group, each in ((None, scales), (32, np.repeat(scales, 2, axis=1))):
        weight, s = formats.to_torch_int8(
            ov.QuantizedWeight.from_codes(codes, each, bits=bits, group_size=group)
        )
        assert s.dtype == getattr(torch, dtype.name)
        got = torch._weight_int8pack_mm(torch.eye(64, dtype=s.dtype), weight, s)
        assert_within(got.float().T, want.astype(dtype), 0)
        assert_within(ov.dequantize(formats.from_torch_int8(weight, s)), want, 0)


def test_an_inexact_export_is_refused(backend, rng):
    with pytest.raises(ValueError, match="to_gguf: scales must be exact in float16"):
        formats.to_gguf(random_weight(backend, rng, 8, 32, 64, dtype=np.float32)[0])
    with pytest.raises(ValueError, match=r"to_gguf: scales must be exact .* row 0 has 1048576"):
        formats.to_gguf(ov.quantize(backend.put(np.full((1, 32), 127 * 2.0**20, np.float32))))
    with pytest.raises(ValueError, match="to_gguf: k must be a multiple of 32; got 48"):
        formats.to_gguf(random_weight(backend, rng, 8, 32, 48)[0])
    with pytest.raises(ValueError, match=r"to_torch_int8: .* one scale for each row; got groups of 32"):
        formats.to_torch_int8(random_weight(backend, rng, 8, 32, 64)[0])
    with pytest.raises(ValueError, match="to_gguf: a scale must serve 32 columns; got groups of 16"):
        formats.to_gguf(random_weight(backend, rng, 8, 16, 64)[0])


@pytest.mark.parametrize("export", [formats.to_gguf, formats.to_matmul_nbits, formats.to_torch_int8])
def test_only_codes_and_scales_can_be_exported(rng, export):
    cases = {
        "a rotation": random_parts(rng, FORMATS["rotated8"], 2, 64),
        "offsets": random_parts(rng, FORMATS["zeros4"], 2, 64),
        "a table": random_parts(rng, FORMATS["table"], 2, 64),
        "an order": random_parts(rng, Format(8, 32, "float16"), 2, 64, reordered=True),
    }
    for extra, parts in cases.items():
        with pytest.raises(ValueError, match=f"{export.__name__}: the weight has {extra}"):
            export(assemble("test", CPU, parts))


B, S = np.zeros((2, 1, 16), np.uint8), np.ones(2, np.float32)
W = np.zeros((2, 4), np.int32)
NODE = {"K": 32, "N": 2, "block_size": 32}


@pytest.mark.parametrize(
    ("name", "args", "options", "error", "message"),
    [
        ("from_gguf", (B, "IQ2_XS"), {}, ValueError, "tensor_type .* 'IQ2_XS'"),
        ("from_gguf", (B[:, 0], "Q8_0"), {}, ValueError, r"blocks \* 34"),
        ("from_gguf", (S, "Q8_0"), {}, TypeError, "uint8; got float32"),
        ("from_gguf", (np.full((1, 18), 255, np.uint8), "Q4_0"), {}, ValueError, "finite"),
        ("from_matmul_nbits", (B, S, B), NODE, ValueError, "zero_points must have shape"),
        ("from_matmul_nbits", (B, S), NODE | {"bits": 3}, ValueError, "bits .* 3"),
        ("from_matmul_nbits", (B, S), NODE | {"bits": 8}, ValueError, r"B must have shape \(2, 1, 32\)"),
        ("from_matmul_nbits", (B, S), NODE | {"block_size": 8}, ValueError, "block_size .* 8"),
        ("from_matmul_nbits", (B, S), NODE | {"block_size": 48}, ValueError, "power of two; got 48"),
        ("from_matmul_nbits", (B, S[:1]), NODE, ValueError, "scales must have shape"),
        ("from_gptq", (W, W, S), {}, ValueError, r"scales must have shape \(1, 4\)"),
        ("from_gptq", (B[:, 0], W, S), {}, TypeError, "qweight must be int32 or uint32; got uint8"),
        ("from_awq", (W[0], W, S), {}, ValueError, "qweight must be a matrix"),
        ("from_compressed_tensors", (W, S, (2, 64)), {}, ValueError, r"weight_packed .* \(2, 8\)"),
        ("from_mlx", (W, S[:, None]), {}, ValueError, "needs biases"),
        ("from_mlx", (W, S), {"mode": "nvfp4"}, ValueError, "mode .* 'nvfp4'"),
        ("from_torch_int8", (B[:, 0].view(np.int8), S, S), {}, ValueError, "zero points"),
        ("from_torch_int8", (B[:, 0], S), {}, TypeError, "int8; got uint8"),
        ("from_torch_int8", (B[:, 0].view(np.int8), S.astype(float)), {}, TypeError, "float64"),
    ],
)
def test_bad_input(backend, name, args, options, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(formats, name)(*(backend.put(a) if isinstance(a, np.ndarray) else a for a in args), **options)
