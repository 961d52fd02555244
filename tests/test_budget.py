"""Models that are calibrated, and fitted to a budget."""

import json
import pickle
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import octavo as ov
from octavo.cli import main
from octavo.engine import calibration, samples
from octavo.engine.budget import Budget
from octavo.engine.model import engine_of
from octavo.engine.plan import make_plan
from octavo.models.tensors import Axis, Part, Tensor
from tests import ranks
from tests.compare import assert_same_bits, assert_within
from tests.models import altered, edit_json, mean_kl, reference_logits, some_ids, tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
TEXTS = [f"Line {i} says that {i} times {i + 7} is {i * (i + 7)}. " * 4 for i in range(6)]
UNSEEN = "Line 9 says that 9 times 16 is 144. Line 8 says that 8 times 15 is 120."
IDS = some_ids(40)


@pytest.fixture(scope="module", autouse=True)
def _few_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "WRITTEN_TEXTS", 4)
        yield


@pytest.fixture(scope="module")
def folder():
    return tiny(**WIDE)


@pytest.fixture(scope="module")
def fitted(folder):
    return ov.load_model(folder, budget=5.5)


@pytest.fixture(scope="module")
def saved(fitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("budget")
    ov.Executor(fitted).save(path)
    return path


def bits_a_weight(model, folder):
    return (
        8 * model.nbytes / sum(w.size for w in load_file(folder / "model.safetensors").values() if w.ndim > 1)
    )


def widths(model):
    weights = ov.Executor(model).weights_to_host()
    return {name: w.bits for name, w in weights.items() if isinstance(w, ov.QuantizedWeight)}


def kl_on(text, folder, model):
    ids = model.encode(text)
    return mean_kl(reference_logits(folder, ids), model.logits(ids))


def test_a_budget_is_kept_and_spent_and_more_of_it_is_more_accurate(folder):
    truth, kls = reference_logits(folder, IDS), []
    for budget in (4.8, 6.1, 8.5):
        model = ov.load_model(folder, budget=budget)
        assert budget - 0.1 < bits_a_weight(model, folder) <= budget
        kls.append(mean_kl(truth, model.logits(IDS)))
    assert kls[0] > 3 * kls[1] > 9 * kls[2] > 0


def test_the_least_budget_is_named_and_can_be_met(folder):
    with pytest.raises(ValueError, match="a budget of 3 bits a weight cannot be met") as refusal:
        ov.load_model(folder, budget=3)
    least = float(re.findall(r"[\d.]+$", str(refusal.value))[0])
    assert bits_a_weight(ov.load_model(folder, budget=least, calibration=None), folder) <= least
    with pytest.raises(ValueError, match="cannot be met"):
        ov.load_model(folder, budget=least - 0.011)


@pytest.mark.parametrize("how", ["auto", None, TEXTS], ids=["auto", "plain", "given"])
def test_bits_go_to_the_matrices_that_matter(folder, tmp_path, how):
    def unbalance(arrays):
        arrays["model.layers.0.mlp.down_proj.weight"] *= 1e-2
        arrays["model.layers.1.mlp.down_proj.weight"] *= 10

    found = widths(ov.load_model(altered(folder, tmp_path, tensors=unbalance), budget=5.5, calibration=how))
    assert found["layers.0.up"] == found["layers.0.down"] == 4
    assert min(found["layers.1.up"], found["layers.1.down"]) >= 5


def test_four_times_the_harm_earns_one_more_bit():
    """That is the best that can be done, as each bit quarters the error."""
    tensors = dict.fromkeys("abc", Tensor((Part("w", Axis(64)),), Axis(256)))
    chosen = Budget("test", 5.125, tensors, {}, "cpu").spent_on({"a": 4e-3, "b": 1e-3, "c": 16e-3})
    assert [(format.bits, format.group_size) for format in chosen.values()] == [(5, 128), (4, 128), (6, 128)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", WIDE),
        ("gpt2", {"n_embd": 128, "n_head": 4, "n_positions": 64}),
        ("gemma2", WIDE),
        ("mixtral", {**WIDE, "num_local_experts": 4}),
    ],
)
def test_each_matrix_is_calibrated_on_the_inputs_that_transformers_gives_it(monkeypatch, family, settings):
    import torch
    from transformers import AutoModelForCausalLM

    folder, seen = tiny(family, **settings), {}
    hessian_of = calibration.hessian_of
    monkeypatch.setattr(
        calibration,
        "hessian_of",
        lambda op, x, **how: seen.setdefault(op.split()[-1], x.copy()) is None or hessian_of(op, x, **how),
    )
    model = ov.load_model(folder, bits=4, calibration=[UNSEEN[:50]])
    theirs, want = AutoModelForCausalLM.from_pretrained(folder).eval(), {}
    last = (
        theirs.transformer.h[1].attn.c_attn if family == "gpt2" else theirs.model.layers[1].self_attn.q_proj
    )
    for name, module in {"layers.1.qkv": last, "head": theirs.lm_head}.items():
        module.register_forward_pre_hook(lambda _, x, name=name: want.update({name: x[0][0].numpy()}))
    with torch.no_grad():
        theirs(torch.tensor([model.encode(UNSEEN[:50])]))
    seen["head"] = seen.pop("embed" if theirs.config.tie_word_embeddings else "head")
    for name, x in want.items():  # a token may go to another expert, so most tokens must be close, not all
        assert np.median(np.linalg.norm(seen[name] - x, axis=1) / np.linalg.norm(x, axis=1)) < 0.08
    if family == "mixtral":
        routed = [seen[f"layers.0.experts.{expert}.up"] for expert in range(4)]
        assert sum(map(len, routed)) == 2 * 50
        assert [len(seen[f"layers.0.experts.{expert}.down"]) for expert in range(4)] == list(map(len, routed))


@pytest.mark.parametrize("options", [{"bits": 4, "keep_int8": ()}, {"budget": 5.0}], ids=str)
def test_calibration_lowers_the_kl_on_like_text(folder, options):
    ours, plain = (ov.load_model(folder, **options, calibration=texts) for texts in (TEXTS, None))
    assert kl_on(UNSEEN, folder, ours) < 0.6 * kl_on(UNSEEN, folder, plain)


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_terminal_sees_each_slow_part_advance(folder, capsys, monkeypatch, is_terminal, progress):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    ov.load_model(folder, budget=5.5, progress=progress)
    bars = {"quantizing", "writing samples", "measuring", "calibrating"}
    out, err = capsys.readouterr()
    assert set(re.findall(r"([a-z][a-z ]*): +\d+%", err)) == (bars if is_terminal and progress else set())
    assert not out


def test_experts_that_no_token_visits_are_still_rounded():
    folder = tiny("mixtral", **WIDE, num_local_experts=4)
    model = ov.load_model(folder, budget=6.5, calibration=["a"])
    assert bits_a_weight(model, folder) <= 6.5
    assert mean_kl(reference_logits(folder, IDS), model.logits(IDS)) < 0.05


def test_a_model_without_a_tokenizer_or_much_context_writes_its_own_samples(tmp_path):
    folder = altered(tiny("gpt2", n_embd=128, n_head=4, n_positions=64), tmp_path)
    (folder / "tokenizer.json").unlink()
    assert bits_a_weight(ov.load_model(folder, budget=6.5), folder) <= 6.5
    with pytest.raises(ValueError, match="only token ids"):
        ov.load_model(folder, calibration=TEXTS)


def test_the_weights_depend_on_neither_threads_nor_device(backend, threads, folder, fitted):
    threads(1)
    again = ov.load_model(folder, budget=5.5, device=backend.device)
    assert again.device == backend.device
    ours, theirs = (ov.Executor(model).weights_to_host() for model in (again, fitted))
    for name in widths(fitted):
        assert_same_bits(ov.dequantize(ours[name]), ov.dequantize(theirs[name]))
    assert_within(again.logits(IDS[:3]), fitted.logits(IDS[:3]), 0 if backend.exact else 0.1)


def test_saving_and_pickling_keep_the_formats_and_the_precision(fitted, saved):
    assert len(set(widths(fitted).values())) > 1
    for copy in (ov.load_model(saved), ov.load_model(saved, budget=5.5), pickle.loads(pickle.dumps(fitted))):
        assert (copy.nbytes, repr(copy)) == (fitted.nbytes, repr(fitted))
        assert_same_bits(copy.logits(IDS), fitted.logits(IDS))
    assert "budget=5.5" in repr(fitted)
    assert make_plan("plan", saved).ranks[0].weight_bytes == fitted.nbytes


@pytest.mark.parametrize(
    ("options", "version", "precision"),
    [
        ({}, 2, "int8"),
        ({"precision": "fast"}, 2, "fast"),
        ({"bits": 8}, 1, "fast"),
        ({"group_size": 64, "precision": "int8"}, 1, "int8"),
        ({"bits": 4, "calibration": TEXTS}, 1, "fast"),
        ({"bits": 5}, 2, "fast"),
        ({"bits": 6, "group_size": 16}, 2, "fast"),
    ],
)
def test_a_folder_has_the_earliest_version_that_holds_it(folder, tmp_path, options, version, precision):
    model = ov.load_model(folder, **options)
    ov.Executor(model).save(tmp_path)
    assert json.loads((tmp_path / "octavo.json").read_text())["version"] == version
    again = ov.load_model(tmp_path)
    assert engine_of(again).network.precision == precision
    assert_same_bits(again.logits(IDS), model.logits(IDS))


def test_the_default_hands_out_weights_that_mean_their_codes_times_their_scales(folder):
    w = load_file(folder / "model.safetensors")["model.layers.0.mlp.down_proj.weight"]
    qw = ov.Executor(ov.load_model(folder)).weights_to_host()["layers.0.down"]
    scales = qw.scales().repeat(64, axis=1)
    assert (qw.bits, qw.group_size, scales.dtype) == (8, 64, np.float32)
    assert_same_bits(qw.codes() * scales, ov.dequantize(qw))
    assert_within(qw.codes() * scales, w, 2.5 * scales)
    plain = ov.Executor(ov.load_model(folder, bits=8)).weights_to_host()["layers.0.down"]
    assert_same_bits(ov.dequantize(plain), ov.dequantize(ov.quantize(w, 8, 64)))


@pytest.mark.parametrize("options", [{}, {"budget": 8.7, "calibration": TEXTS}], ids=["default", "budget"])
def test_matrices_beyond_the_range_of_float16_scales_lose_nothing(folder, tmp_path, options):
    def rescale(arrays):  # which changes no logit
        arrays["model.layers.0.mlp.up_proj.weight"] *= 2.0**30
        arrays["model.layers.0.mlp.down_proj.weight"] *= 2.0**-30

    model = ov.load_model(altered(folder, tmp_path, tensors=rescale), **options)
    assert kl_on(UNSEEN, folder, model) < 2 * kl_on(UNSEEN, folder, ov.load_model(folder))
    ov.Executor(model).save(tmp_path / "saved")
    assert_same_bits(ov.load_model(tmp_path / "saved").logits(IDS), model.logits(IDS))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "5"}, "budget must be a number"),
        ({"budget": float("nan")}, "budget must be finite"),
        ({"budget": 0}, "budget must be above 0"),
        ({"budget": 1e9}, "budget must be at most 64"),
        ({"budget": 5, "bits": 4}, "cannot go with bits=4"),
        ({"budget": 5, "group_size": None}, "cannot go with group_size=None"),
        ({"budget": 5, "keep_int8": ["head"]}, "cannot go with keep_int8"),
        ({"calibration": "some text"}, "a list of texts"),
        ({"calibration": [[1, 2]]}, r"calibration\[0\] must be a str"),
        ({"calibration": []}, "no text"),
        ({"calibration": ["", ""]}, "no text"),
        ({"calibration": TEXTS, "bits": None}, "nothing to calibrate"),
    ],
)
def test_bad_options_are_named(folder, options, cause):
    with pytest.raises((ValueError, TypeError), match=f"load_model: .*{cause}"):
        ov.load_model(folder, **options)


def test_a_saved_model_is_not_quantized_again(saved, tmp_path):
    for options, cause in [
        ({"budget": 5}, "saved with budget=5.5; got budget=5.0"),
        ({"bits": 8}, "saved with budget=5.5; got bits=8"),
        ({"calibration": TEXTS}, "already quantized"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ov.load_model(saved, **options)
    for changes, cause in [({"widths": {}}, "embed"), ({"widths": {"embed": 4}}, "width of embed")]:
        damaged = altered(saved, tmp_path)
        edit_json(damaged / "octavo.json", **changes)
        for call in (ov.load_model, lambda path: make_plan("plan", path)):
            with pytest.raises(ValueError, match=cause):
                call(damaged)


def test_the_command_line_writes_what_load_model_makes(folder, fitted, tmp_path, capsys):
    assert main(["quantize", str(folder), str(tmp_path / "a"), "--budget", "5.5"]) == 0
    assert "a budget of 5.5 bits a weight" in capsys.readouterr().out
    assert_same_bits(ov.load_model(tmp_path / "a").logits(IDS), fitted.logits(IDS))
    (tmp_path / "text.txt").write_text(TEXTS[0], "utf-16")
    flags = ["--bits", "4", "--calibration", str(tmp_path / "text.txt")]
    assert main(["quantize", str(folder), str(tmp_path / "b"), *flags]) == 0
    want = ov.load_model(folder, bits=4, calibration=TEXTS[:1])
    assert_same_bits(ov.load_model(tmp_path / "b").logits(IDS), want.logits(IDS))


def test_the_command_line_refuses_a_taken_folder_before_it_calibrates(folder, saved, monkeypatch, capsys):
    monkeypatch.delattr(calibration, "written_samples")
    assert main(["quantize", str(folder), str(saved), "--budget", "5.5"]) == 1
    assert "already exists" in capsys.readouterr().err


@pytest.mark.process
def test_ranks_share_a_saved_budget_and_refuse_to_calibrate(folder, saved, tmp_path):
    results = ranks.save_one_ranks_results(tmp_path / "results", [(saved, {})], IDS[:21])
    ranks.succeed(2, ranks.match_one_rank, results, [(2, 1), (1, 2)])
    flags = ("generate", "Hi", "--model", folder, "--budget", 5.5, "--tensor-parallel", 2)
    done = ranks.mpiexec("-n", 2, sys.executable, "-m", "octavo", *flags, timeout=60)
    assert done.returncode != 0
    assert "octavo quantize" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["eval", "{model}", "--text", "{text}", "--tokens", "1"], "the number of tokens"),
        (["eval", "{model}", "--text", "{text}", "--window", "99999"], "the window"),
        (["eval", "{model}", "--text", "{text}", "--reference", "{text}.gguf"], "text.txt.gguf"),
        (["chat", "--model", "{plain}"], "no chat template"),
        (
            ["quantize", "{model}", "{text}.out", "--calibration", "{text}", "--no-calibration"],
            "cannot go with",
        ),
    ],
)
def test_a_command_finds_mistakes_before_it_calibrates(folder, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.delattr(calibration, "_Fitter")
    (text := tmp_path / "text.txt").write_text(UNSEEN)
    plain = altered(folder, tmp_path)
    edit_json(plain / "tokenizer_config.json", chat_template=None)
    assert (
        main([*(word.format(model=folder, plain=plain, text=text) for word in words), "--budget", "6"]) == 1
    )
    assert cause in capsys.readouterr().err


def test_a_very_short_text_does_not_decide_how_a_budget_is_spent(folder):
    short, none = (ov.load_model(folder, budget=5.5, calibration=texts) for texts in (["\n"], None))
    assert engine_of(short).recipe.widths == engine_of(none).recipe.widths
