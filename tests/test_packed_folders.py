"""GPTQ, AWQ, compressed-tensors and MLX folders match transformers on the weights that their makers read."""

import json
import re

import numpy as np
import pytest

import octavo as ov
from octavo.checkpoints.checkpoint import Checkpoint
from octavo.engine.plan import make_plan
from octavo.formats import from_gptq
from tests import makers, ranks
from tests.compare import assert_same_bits, assert_within
from tests.models import altered, edit_json, reference_logits, some_ids, tiny

IDS = some_ids(24)
EXACT = {"precision": "exact", "kv_dtype": "float32"}
# Every matrix of a layer is (64, 96) or (96, 64), as the recorded ones are.
SIZES = {"hidden_size": 96, "intermediate_size": 64, "num_key_value_heads": 4, "num_hidden_layers": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
CT = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def packed(parent, pack, source=None, matching="proj", **config):
    """A folder whose matrices `pack(name, w)` has replaced, and one with the floats that they stand for."""
    source = source or tiny(**SIZES)
    values = {}

    def replace(arrays):
        for name in [name for name in arrays if re.search(matching, name) and arrays[name].ndim == 2]:
            layer = name.removesuffix(".weight")
            tensors, values[name] = pack(layer, arrays.pop(name))[:2]
            arrays.update({f"{layer}.{ending}": array for ending, array in tensors.items()})

    folder = altered(source, parent, tensors=replace, **config)
    return folder, altered(source, parent, tensors=lambda arrays: arrays.update(values))


def gptq(zeros="qzeros", **cases):
    """Each of q, k and v has its own order of columns."""
    cases = {"q": "shuffled", "k": "reshuffled", "o": "tall", "down": "tall"} | cases

    def pack(name, w):
        arrays, want = makers.recorded(cases.get(name.rpartition(".")[2].removesuffix("_proj"), "sym"))
        return {"qzeros": arrays[zeros]} | {key: a for key, a in arrays.items() if "qzeros" not in key}, want

    return pack


def awq(name, w):
    return makers.recorded("awq" if w.shape == (64, 96) else "awq_tall")


def assert_matches(folder, floats, device="cpu"):
    model = ov.load_model(folder, device=device, **EXACT)
    logits = model.logits(IDS)
    assert_within(logits, reference_logits(floats, IDS), 1e-3)
    return model, logits


def test_gptq_runs_and_survives_saving(backend, tmp_path):
    folder, floats = packed(tmp_path, gptq(), quantization_config=GPTQ)
    model, logits = assert_matches(folder, floats, backend.device)
    ov.Executor(model).save(tmp_path / "saved")
    assert_same_bits(ov.load_model(tmp_path / "saved", device=backend.device, **EXACT).logits(IDS), logits)
    for name in (folder, tmp_path / "saved"):
        assert make_plan("plan", name, device=backend.device).ranks[0].weight_bytes == model.nbytes


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (gptq("qzeros_v2", v="wrapped"), GPTQ | {"checkpoint_format": "gptq_v2"}),
        (gptq(v="wrapped"), GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}),
        (gptq(v="ragged", up="bits3"), GPTQ | {"dynamic": {".*up_proj": {"bits": 3}}}),
        (awq, AWQ),
    ],
)
def test_gptqs_variants_and_awq(tmp_path, pack, settings):
    assert_matches(*packed(tmp_path, pack, quantization_config=settings))


@pytest.mark.process
def test_ranks_share_shuffled_columns_and_packed_outputs(tmp_path):
    cases = [
        (packed(tmp_path, pack, quantization_config=c)[0], {}) for pack, c in ((gptq(), GPTQ), (awq, AWQ))
    ]
    ranks.succeed(
        2, ranks.match_one_rank, ranks.save_one_ranks_results(tmp_path / "results", cases, IDS), [(2, 1)]
    )


def test_a_folder_of_the_first_gptq_tools(tmp_path):
    """Its settings are apart, its file is named after them, and each layer has a bias of zeros."""

    def pack(name, w):
        arrays, want = gptq()(name, w)
        return arrays | {"bias": np.zeros(len(w), np.float16)}, want

    folder, floats = packed(tmp_path, pack)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_matches(folder, floats)
    (folder / "quantize_config.json").rename(floats / "quantize_config.json")  # where it means nothing
    assert "bits=8" in repr(ov.load_model(floats))


def test_compressed_tensors_with_a_scheme_for_each_part(tmp_path):
    groups = {}

    def pack(name, w):
        part = name.split(".")[3]
        *layer, groups[part] = makers.compressed_tensors(
            w, *((4, 32, False) if part == "mlp" else (8, None, True))
        )
        return layer

    folder, floats = packed(tmp_path, pack)
    edit_json(folder / "config.json", quantization_config=CT | {"config_groups": groups})
    assert_matches(folder, floats)


def test_mlx_with_a_quantized_embedding_and_a_layer_of_its_own(tmp_path):
    usual = {"bits": 4, "group_size": 32}
    settings = usual | {"model.embed_tokens": {"bits": 6, "group_size": 32}}

    def pack(name, w):
        return makers.mlx(w, **settings.get(name, usual))

    source = tiny(**SIZES, tie_word_embeddings=True)
    assert_matches(*packed(tmp_path, pack, source, "", quantization=settings, quantization_config=settings))


@pytest.mark.parametrize("equal", [True, False])
def test_a_tied_head_that_is_packed_too_is_dropped_if_it_is_a_copy(tmp_path, equal):
    def add_head(arrays):
        arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"].copy()
        arrays["lm_head.weight"][-1] *= 1 if equal else 2

    settings = {"bits": 4, "group_size": 32}
    source = altered(tiny(**SIZES, tie_word_embeddings=True), tmp_path, tensors=add_head)
    folder, _ = packed(tmp_path, lambda _, w: makers.mlx(w, **settings), source, "", quantization=settings)
    assert ("head" not in Checkpoint("test", folder).tensors) == equal


def test_an_expert_in_order_stacks_with_reordered_ones(tmp_path):
    def pack(name, w):
        arrays, want = gptq()(".q", w)
        if ".experts.1." in name:
            arrays["g_idx"] = np.sort(arrays["g_idx"])
            want = ov.dequantize(from_gptq(**arrays, bits=4, group_size=32))
        return arrays, want

    source = tiny("mixtral", **SIZES, num_local_experts=3)
    assert_matches(*packed(tmp_path, pack, source, r"\.w[13]\.", quantization_config=GPTQ))


def test_experts_may_be_stacked_as_mlx_and_transformers_do(tmp_path):
    source = tiny("mixtral", **SIZES, num_local_experts=3)
    settings = {"bits": 4, "group_size": 32}
    moe = "model.layers.0.block_sparse_moe"

    def stack(arrays, part, ending):
        return np.stack([arrays.pop(f"{moe}.experts.{index}.{part}.{ending}") for index in range(3)])

    def as_mlx(arrays):
        for part, name in {"w1": "gate", "w3": "up", "w2": "down"}.items():
            for ending in ("weight", "scales", "biases"):
                arrays[f"{moe}.switch_mlp.{name}_proj.{ending}"] = stack(arrays, part, ending)

    def as_transformers(arrays):
        gate, up, down = (stack(arrays, part, "weight") for part in ("w1", "w3", "w2"))
        arrays["model.layers.0.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        arrays["model.layers.0.mlp.experts.down_proj"] = down
        arrays["model.layers.0.mlp.gate.weight"] = arrays.pop(f"{moe}.gate.weight")

    folder, floats = packed(
        tmp_path, lambda _, w: makers.mlx(w, **settings), source, "moe", quantization=settings
    )
    assert_matches(altered(folder, tmp_path, tensors=as_mlx), floats)
    stacked = altered(source, tmp_path, tensors=as_transformers)
    assert_same_bits(*(ov.load_model(one, bits=None).logits(IDS) for one in (stacked, source)))


def scheme(**changes):
    return CT | {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}} | changes}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method .* 'bitsandbytes'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format .* 'marlin'"),
        (GPTQ | {"format": "gptq_p"}, "format .* 'gptq_p'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"bits": 5}, "bits .* 5"),
        (GPTQ | {"bits": 8}, "_proj: g_idx must have shape"),
        (GPTQ | {"group_size": 128}, "_proj: scales must have shape"),
        (AWQ | {"version": "gemv"}, "version .* 'gemv'"),
        (scheme() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (scheme() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (scheme() | {"format": "float-quantized"}, "format .* 'float-quantized'"),
        (scheme(input_activations={"num_bits": 8}), "input_activations"),
        (scheme(), "no tensor is quantized as that says"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ov.load_model(packed(tmp_path, gptq(), quantization_config=settings)[0])


def test_damaged_layers_are_named(tmp_path):
    folder, _ = packed(tmp_path, gptq(v="wrapped"), quantization_config=GPTQ)
    layer = "model.layers.0.self_attn.q_proj"
    for damage, cause in [
        (lambda arrays: None, "v_proj: qzeros has a zero point that wrapped round"),
        (lambda arrays: arrays.pop(f"{layer}.scales"), "q_proj lacks the tensor scales"),
        (lambda arrays: arrays[f"{layer}.g_idx"].put(5, 3), "q_proj: g_idx must be from 0 to 2"),
        (lambda arrays: arrays[f"{layer}.scales"].put(5, np.inf), "qkv: scales must be finite"),
        (lambda arrays: arrays.update({f"{layer}.bias": np.ones(64, "f2")}), "q_proj.bias"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ov.load_model(altered(folder, tmp_path, tensors=damage))
