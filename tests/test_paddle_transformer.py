"""`fused_multi_transformer`, against Paddle's recorded results and a float64 evaluation."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import octavo as ov
from octavo import paddle
from tests.compare import BF16, assert_same_bits, assert_within, rounding

GOLDEN = dict(np.load(Path(__file__).parent / "data" / "paddle_multi_transformer.npz"))
CASES = json.loads(str(GOLDEN["meta"]))["cases"]
MATRICES = ("qkv_weights", "linear_weights", "ffn1_weights", "ffn2_weights")


def entries(prefix):
    return {key.split(".")[1]: value for key, value in GOLDEN.items() if key.startswith(prefix + ".")}


def put_all(backend, lists):
    return {name: [backend.put(entry) for entry in stacked] for name, stacked in lists.items()}


def assert_close(got, want):
    assert_within(got, want, 2e-5 * (1 + np.abs(want)))


def check_case(backend, name, weights, heads=slice(None), **options):
    """The context call and three decode steps. `heads` are the key heads that these weights hold."""
    case, put, options = entries(name), backend.put, CASES[name]["options"] | options
    want_caches = case["cache_kvs"][:, :, :, heads]
    caches = [put(np.zeros_like(cache)) for cache in want_caches]
    extra = {key: put(case[key]) for key in ("seq_lens", "rotary_embs", "attn_mask") if key in case}
    if "pre_caches" in case:
        extra["pre_caches"] = [put(prefix[:, :, heads]) for prefix in case["pre_caches"]]
    out, same = paddle.fused_multi_transformer(
        put(case["x"]), **weights, cache_kvs=caches, **extra, **options
    )
    assert same is caches
    assert_close(backend.get(out), case["out"])
    for i, step in enumerate(case["time_steps"]):
        extra["attn_mask"] = put(case["step_mask"][i][..., : step + 1])
        if "seq_lens" in case:
            extra["seq_lens"] = put(case["seq_lens"] + i)
        if "rotary_embs" in case:
            extra["rotary_embs"] = put(case["step_rotary_embs"][i])
        out, _ = paddle.fused_multi_transformer(
            put(case["step_x"][i]),
            **weights,
            cache_kvs=caches,
            time_step=np.array([step]),
            **extra,
            **options,
        )
        assert_close(backend.get(out), case["step_out"][i])
    assert_close(np.stack([backend.get(cache) for cache in caches]), want_caches)


def reference(x, lists, causal, alpha=1.0, activation="gelu"):
    """Pre-norm layers of four ungrouped heads. A missing bias is zero."""
    x = x.astype(np.float64)
    batch, tokens, _ = x.shape
    act = {"gelu": np.vectorize(lambda z: z / 2 * (1 + math.erf(z / 2**0.5))), "relu": lambda z: z * (z > 0)}
    for index in range(len(lists["qkv_weights"])):
        w = {name: value[index].astype(np.float64) for name, value in lists.items() if value is not None}

        def norm(u, name, w=w):
            centred = u - u.mean(-1, keepdims=True)
            return centred / np.sqrt(u.var(-1, keepdims=True) + 1e-5) * w[f"{name}_scales"] + w.get(
                f"{name}_biases", 0
            )

        qkv = np.einsum("bte,chde->btchd", norm(x, "ln"), w["qkv_weights"]) + w.get("qkv_biases", 0)
        q, k, v = np.moveaxis(qkv, 2, 0)
        terms = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5) * (
            np.tri(tokens) if causal else 1
        )
        mixed = np.einsum("bhij,bjhd->bihd", terms / terms.sum(-1, keepdims=True), v).reshape(
            batch, tokens, -1
        )
        x = alpha * x + mixed @ w["linear_weights"] + w.get("linear_biases", 0)
        inner = act.get(activation, np.asarray)(
            norm(x, "ffn_ln") @ w["ffn1_weights"] + w.get("ffn1_biases", 0)
        )
        x = alpha * x + inner @ w["ffn2_weights"] + w.get("ffn2_biases", 0)
    return x


X = GOLDEN["pre_ln.x"]


@pytest.mark.parametrize("name", CASES)
def test_paddles_results(backend, name):
    check_case(backend, name, put_all(backend, entries(CASES[name]["weights"])))


@pytest.mark.parametrize("name", ["pre_ln", "gqa_swiglu_rms"])
def test_qkv_with_the_width_first(backend, name):
    lists = entries(CASES[name]["weights"])
    lists["qkv_weights"] = np.moveaxis(lists["qkv_weights"], -1, 1)
    check_case(backend, name, put_all(backend, lists), trans_qkvw=False)


@pytest.mark.parametrize(
    ("causal", "alpha", "activation"), [(True, 1.0, "gelu"), (False, 0.5, "relu"), (True, 2.0, "none")]
)
def test_without_a_cache_or_a_mask(backend, causal, alpha, activation):
    lists = entries("mha")
    out = paddle.fused_multi_transformer(
        backend.put(X), **put_all(backend, lists), causal=causal, residual_alpha=alpha, activation=activation
    )
    assert_close(backend.get(out), reference(X, lists, causal, alpha, activation))


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_a_mask_alone_decides_what_is_seen(backend, dtype):
    lists = entries("mha")
    for causal, seen in ((True, np.tri(5)), (False, np.ones((5, 5)))):
        mask = ((seen - 1) * 1e4 if dtype == np.float32 else seen).astype(dtype)[None, None]
        out = paddle.fused_multi_transformer(
            backend.put(X), **put_all(backend, lists), attn_mask=backend.put(mask)
        )
        assert_close(backend.get(out), reference(X, lists, causal))


def test_bias_lists_may_be_none(backend):
    missing = dict.fromkeys(["ln_biases", "qkv_biases", "ffn2_biases"])
    out = paddle.fused_multi_transformer(
        backend.put(X), **put_all(backend, entries("mha")) | missing, causal=True
    )
    assert_close(backend.get(out), reference(X, entries("mha") | missing, True))


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_16_bit_floats(backend, dtype):
    lists, x = {name: value.astype(dtype) for name, value in entries("mha").items()}, X.astype(dtype)
    caches = [backend.put(np.zeros((2, 2, 4, 6, 8), dtype)) for _ in range(2)]
    common = put_all(backend, lists) | {"cache_kvs": caches}
    first, _ = paddle.fused_multi_transformer(backend.put(x)[:, :4], **common, causal=True)
    last, _ = paddle.fused_multi_transformer(backend.put(x)[:, 4:], **common, time_step=4)
    got, want = np.concatenate([backend.get(first), backend.get(last)], axis=1), reference(x, lists, True)
    assert got.dtype == dtype
    assert_within(got, want, 4 * rounding(dtype) * np.abs(want).max())


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights(backend, bits):
    lists = entries("mha") | {"qkv_biases": None}
    weights = put_all(backend, entries("mha")) | {"qkv_biases": None}
    for name in MATRICES:
        flat = lists[name].reshape(2, 96, 32) if name == "qkv_weights" else lists[name].transpose(0, 2, 1)
        weights[name] = [ov.quantize(backend.put(w), bits) for w in flat]
        dense = np.stack([backend.get(qw.codes()) * backend.get(qw.scales()) for qw in weights[name]])
        lists[name] = dense.reshape(2, 3, 4, 8, 32) if name == "qkv_weights" else dense.transpose(0, 2, 1)
    with pytest.raises(ValueError, match="pass head_dim="):
        paddle.fused_multi_transformer(backend.put(X), **weights, causal=True)
    caches = [backend.put(np.zeros((2, 2, 4, 5, 8), np.float32)) for _ in range(2)]
    biases = [backend.put(np.zeros((3, 4, 8), np.float32))] * 2
    for hint in ({"head_dim": 8}, {"cache_kvs": caches}, {"qkv_biases": biases}):
        out = paddle.fused_multi_transformer(backend.put(X), **weights | hint, causal=True)
        assert_close(backend.get(out[0] if "cache_kvs" in hint else out), reference(X, lists, True))


def test_weights_are_packed_once_and_never_go_stale(backend, monkeypatch):
    packed, pack = [], paddle.layers.dense_weight
    monkeypatch.setattr(
        paddle.layers, "dense_weight", lambda home, w: packed.append(w.shape) or pack(home, w)
    )
    lists = {name: value.copy() for name, value in entries("mha").items()}
    weights = put_all(backend, lists)
    for count in (8, 9, 10):
        for _ in range(2):
            out = paddle.fused_multi_transformer(backend.put(X), **weights, causal=True)
            assert_close(backend.get(out), reference(X, lists, True))
        assert len(packed) == count
        for name in ("ffn2_weights", "ffn2_biases"):
            lists[name][1, 3] += 1
            weights[name][1][...] = backend.put(lists[name][1])


def test_decode_skips_empty_rows_and_a_token_sees_itself(backend):
    lists, put = entries("mha"), backend.put
    caches = [put(np.full((2, 2, 4, 6, 8), np.nan, np.float32)) for _ in range(2)]
    common = put_all(backend, lists) | {"cache_kvs": caches}
    out, _ = paddle.fused_multi_transformer(put(X), **common, seq_lens=[0, 3], causal=True)
    want = reference(X, lists, True)
    assert_close(backend.get(out), want * (np.arange(5) < [[0], [3]])[..., None])
    mask = put(np.array([0, 0, 0, -1e4, -1e4, -1e4], np.float32).reshape(1, 1, 1, 6))
    out, _ = paddle.fused_multi_transformer(
        put(X[:, 3:4]), **common, seq_lens=[[0], [3]], time_step=5, attn_mask=mask
    )
    assert_close(backend.get(out)[:, 0], [np.zeros(32), want[1, 3]])
    assert backend.get(mask)[0, 0, 0, 3] == -1e4
    for cache in map(backend.get, caches):
        assert (np.isnan(cache) == (np.arange(6) >= [[0], [4]])[:, None, :, None]).all()


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32)])
def test_no_tokens(backend, shape):
    x = backend.put(np.zeros(shape, np.float32))
    assert paddle.fused_multi_transformer(x, **put_all(backend, entries("mha")), causal=True).shape == shape


def test_torch_caches_are_written_in_place():
    torch = pytest.importorskip("torch")
    weights = {name: list(torch.tensor(value)) for name, value in entries("mha").items()}
    caches = [torch.zeros(2, 2, 4, 5, 8) for _ in range(2)]
    out, _ = paddle.fused_multi_transformer(torch.tensor(X), **weights, cache_kvs=caches, causal=True)
    assert_close(out.numpy(), GOLDEN["pre_ln.out"])
    assert_close(torch.stack(caches).numpy(), GOLDEN["pre_ln.cache_kvs"][..., :5, :])


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": None}, "need causal=True or causal=False"),
        ({"beam_offset": ones(1)}, "beam_offset is not supported"),
        ({"x": ones(2, 7, 32)}, "7 new tokens at position 0 overflow a cache of 6"),
        ({"x": ones(3, 5, 32)}, r"cache_kvs\[0\] must have shape"),
        ({"x": ones(2, 5, 16)}, r"ln_scales\[0\] must have shape"),
        ({"x": ones(2, 1, 32), "time_step": 6}, "at position 6 overflow"),
        ({"x": ones(2, 1, 32), "time_step": 0}, "time_step must be from 1"),
        ({"time_step": 1}, "one token in each row; got 5"),
        ({"time_step": 1, "cache_kvs": None}, "time_step needs cache_kvs"),
        ({"pre_caches": [ones(2, 2, 4, 2, 8)] * 2}, "5 new tokens at position 2"),
        ({"pre_caches": [ones(2, 2, 4, 1, 8)] * 2, "attn_mask": ones(2, 1, 5, 5)}, "attn_mask must cover"),
        ({"seq_lens": [5, 6]}, "seq_lens must be from 0 to 5; got 6"),
        ({"rotary_emb_dims": 1}, "needs rotary_embs"),
        ({"rotary_emb_dims": 1, "rotary_embs": ones(2, 2, 1, 4, 8)}, "rotary_embs must have shape"),
        ({"ffn2_weights": [ones(48, 32), ones(32, 48)]}, r"ffn2_weights\[1\] must have shape \(48, 32\)"),
        ({"ffn1_biases": [ones(48)]}, "ffn1_biases must have 2 entries; got 1"),
        ({"gqa_group_size": 2}, r"qkv_weights\[0\] must have shape"),
        ({"activation": "swiglu"}, r"ffn2_weights\[0\] must have shape \(24, 32\)"),
        ({"activation": "tanh"}, "activation .* 'tanh'"),
        ({"head_dim": 4}, "head_dim must be the weights' 8"),
        ({"ring_id": 3}, "ring_id .* got 3"),
    ],
)
def test_bad_input_writes_nothing(backend, change, message):
    def put(value):
        if isinstance(value, list):
            return [put(entry) for entry in value]
        return backend.put(value) if isinstance(value, np.ndarray) else value

    caches = put([np.zeros((2, 2, 4, 6, 8), np.float32)] * 2)
    args = put_all(backend, entries("mha")) | {"x": put(X), "cache_kvs": caches, "causal": True}
    with pytest.raises(ValueError, match=f"fused_multi_transformer: .*{message}"):
        paddle.fused_multi_transformer(**args | {name: put(value) for name, value in change.items()})
    assert not any(backend.get(cache).any() for cache in caches)


def test_layers_cannot_share_a_cache(backend):
    caches = [backend.put(ones(2, 2, 4, 6, 8))] * 2
    with pytest.raises(ValueError, match=r"cache_kvs\[0\] overlaps cache_kvs\[1\]"):
        paddle.fused_multi_transformer(
            backend.put(X), **put_all(backend, entries("mha")), cache_kvs=caches, causal=True
        )


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 4), (np.float16, 8), (BF16, 8)])
def test_the_gpu_key_layout(backend, rng, dtype, width):
    cache = rng.standard_normal((2, 2, 3, 5, 16)).astype(dtype)
    b, g, t, d = np.indices(cache.shape[1:])
    want = cache.copy()
    want[0].reshape(-1)[(b * 3 + g) * 5 * 16 + d // width * 5 * width + t * width + d % width] = cache[0]
    assert_same_bits(backend.get(paddle.cache_to_gpu_layout(backend.put(cache))), want)
    assert_same_bits(backend.get(paddle.cache_from_gpu_layout(backend.put(want))), cache)
    with pytest.raises(ValueError, match=f"multiple of {width} .* got 10"):
        paddle.cache_to_gpu_layout(backend.put(cache[..., :10]))


def run_python(*args, ranks=None):
    launcher = []
    if ranks:
        pytest.importorskip("mpi4py")
        folders = [str(Path(sys.executable).parent), None]
        found = next(filter(None, (shutil.which("mpiexec", path=folder) for folder in folders)), None)
        launcher = [found or pytest.skip("mpiexec is not installed"), "-n", str(ranks)]
    root = Path(__file__).parent.parent
    done = subprocess.run(
        [*launcher, sys.executable, *args], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.process
def test_ring_id_on_two_ranks():
    assert run_python("-m", "tests.paddle_ranks", ranks=2).count("passed") == 2


@pytest.mark.process
def test_one_process_imports_neither_mpi_nor_torch():
    code = """if True:
        import sys
        import octavo.formats
        from tests.test_paddle_transformer import X, entries, paddle
        paddle.fused_multi_transformer(X, **entries("mha"), causal=True)
        print([name for name in ("mpi4py", "torch", "paddle") if name in sys.modules])
    """
    assert run_python("-c", code).strip() == "[]"


@pytest.mark.process
def test_a_ring_from_paddles_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    code = """if True:
        from tests.test_paddle_transformer import X, entries, paddle
        try:
            paddle.fused_multi_transformer(X, **entries("mha"), causal=True, ring_id=0)
        except ValueError as error:
            print(error)
    """
    assert "needs ranks started by mpiexec" in run_python("-c", code, ranks=1)
