"""Exchange with other libraries, each of which is its own oracle."""

import numpy as np
import pytest

import octavo as ov
from octavo import formats
from tests.compare import DTYPES, assert_same_bits, assert_within

GGUF_TYPES = {8: "Q8_0", 4: "Q4_0"}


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


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group", [None, 32, 64, 128])
def test_gguf_reads_ours(backend, rng, bits, group):
    gguf = pytest.importorskip("gguf")
    qw, want = random_weight(backend, rng, bits, group, 160)
    data = backend.get(formats.to_gguf(qw))
    assert_within(gguf.dequantize(data, gguf.GGMLQuantizationType[GGUF_TYPES[bits]]), want, 0)


def onnx_runtime_weight(B, scales, attributes):
    """The (n, k) matrix that a MatMulNBits node multiplies by."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make = onnx.helper
    node = make.make_node("MatMulNBits", ["x", "B", "s"], ["y"], domain="com.microsoft", **attributes)
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    weights = [
        onnx.numpy_helper.from_array(B, "B"),
        onnx.numpy_helper.from_array(scales.astype(np.float32), "s"),
    ]
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(
        make.make_graph([node], "g", [x], [y], weights), opset_imports=opsets, ir_version=10
    )
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": np.eye(attributes["K"], dtype=np.float32)})[0].T


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("group", "k"), [(None, 300), (32, 64), (64, 131), (128, 128)])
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


B, S = np.zeros((2, 1, 16), np.uint8), np.ones(2, np.float32)
NODE = {"K": 32, "N": 2, "block_size": 32}


@pytest.mark.parametrize(
    ("name", "args", "options", "error", "message"),
    [
        ("from_gguf", (B, "Q4_1"), {}, ValueError, "zero points"),
        ("from_gguf", (B, "Q6_K"), {}, ValueError, "tensor_type .* 'Q6_K'"),
        ("from_gguf", (B[:, 0], "Q8_0"), {}, ValueError, r"blocks \* 34"),
        ("from_gguf", (S, "Q8_0"), {}, TypeError, "uint8; got float32"),
        ("from_gguf", (np.full((1, 18), 255, np.uint8), "Q4_0"), {}, ValueError, "finite"),
        ("from_matmul_nbits", (B, S, B), NODE, ValueError, "zero points"),
        ("from_matmul_nbits", (B, S), NODE | {"bits": 2}, ValueError, "bits .* 2"),
        ("from_matmul_nbits", (B, S), NODE | {"bits": 8}, ValueError, r"B must have shape \(2, 1, 32\)"),
        ("from_matmul_nbits", (B, S), NODE | {"block_size": 16}, ValueError, "block_size .* 16"),
        ("from_matmul_nbits", (B, S), NODE | {"block_size": 48}, ValueError, "power of two; got 48"),
        ("from_matmul_nbits", (B, S[:1]), NODE, ValueError, "scales must have shape"),
        ("from_torch_int8", (B[:, 0].view(np.int8), S, S), {}, ValueError, "zero points"),
        ("from_torch_int8", (B[:, 0], S), {}, TypeError, "int8; got uint8"),
        ("from_torch_int8", (B[:, 0].view(np.int8), S.astype(float)), {}, TypeError, "float64"),
    ],
)
def test_bad_input(backend, name, args, options, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(formats, name)(*(backend.put(a) if isinstance(a, np.ndarray) else a for a in args), **options)
