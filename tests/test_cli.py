"""The `octavo` command."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, processors

import octavo as ov
from octavo.attention.cache import rows_of
from octavo.cli import main
from octavo.engine.engine import Engine
from octavo.engine.plan import make_plan
from octavo.engine.request import Request
from tests.models import (
    EOS,
    UNEVEN,
    altered,
    edit_json,
    log_softmax,
    mean_kl,
    reference_logits,
    scripted,
    tiny,
)

TEXT = "Déjà vu, all over again.\nAnd 再び, once more.\n" * 6
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def octavo(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        fields = {name: value.strip() for name, value in re.findall(r"^(.+?):(.*)$", out, re.MULTILINE)}
        return SimpleNamespace(status=status, out=out, err=err, fields=fields)

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


def start(*arguments, **environment):
    command = [sys.executable, "-m", "octavo", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | environment
    )


@pytest.mark.parametrize(
    ("flags", "loading", "options"),
    [
        ("", {}, {"chat": True}),
        (
            "--raw --bits 4 --group-size 32 --kv-dtype int8",
            {"bits": 4, "group_size": 32, "kv_dtype": "int8"},
            {},
        ),
        (
            "--raw --temperature 1.5 --top-k 9 --top-p 0.8 --seed 4 --bits float --precision exact",
            {"bits": None, "precision": "exact"},
            {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "seed": 4},
        ),
    ],
)
def test_generate_prints_the_text_then_the_rates(octavo, threads, flags, loading, options):
    done = octavo("generate", "Hi", "--model", tiny(), "--max-new-tokens", 40, "--threads", 3, *flags.split())
    assert (done.status, ov.get_num_threads()) == (0, 3)
    assert done.out == ov.load_model(tiny(), **loading).generate("Hi", 40, **options) + "\n"
    assert re.search(r"answer: \d+ tokens.*, [\d.]+ tokens/s, [\d.]+ GB/s\n$", done.err)


def test_generate_takes_stop_strings_and_steering(octavo, tmp_path):
    flags = "--raw --max-new-tokens 30 --temperature 0.5 --seed 1 --min-p 0.2 --repetition-penalty 3"
    options = {"temperature": 0.5, "seed": 1, "min_p": 0.2, "repetition_penalty": 3.0}
    done = octavo("generate", "Hi", "--model", tiny(), *flags.split())
    assert done.out == ov.load_model(tiny()).generate("Hi", 30, **options) + "\n"
    folder = scripted(tmp_path, ov.load_model(tiny()).encode(">abcd"))
    done = octavo(
        "generate", ">", "--model", folder, *["--raw", "--max-new-tokens", "4", "--stop", "cd", "--stop", "x"]
    )
    assert done.out == "ab\n"
    assert "cut by" not in done.err


@pytest.fixture
def chat(octavo, monkeypatch):
    """Runs `octavo chat` on typed lines. `asked` gets the messages of each request."""

    def run(lines, *flags, keyboard=False):
        asked, order = [], Engine.order
        monkeypatch.setattr(Engine, "order", lambda *args: asked.append(args[2]) or order(*args))
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        sys.stdin.isatty = lambda: keyboard
        done = octavo("chat", *flags)
        monkeypatch.setattr(Engine, "order", order)
        done.asked = [[message["content"] for message in messages] for messages in asked]
        return done

    return run


def test_chat_keeps_the_history_until_it_is_cleared(chat):
    done = chat(
        ["Hi", " ", "More", "/clear", "Hi"], "--model", tiny(), "--system", "S", "--max-new-tokens", 6
    )
    model, messages = ov.load_model(tiny()), [{"role": "system", "content": "S"}]
    for line in ("Hi", "More"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.generate(messages, 6)})
    first, second = messages[2]["content"], messages[4]["content"]
    assert (done.status, done.out) == (0, f"{first}\n{second}\n{first}\n")
    assert done.asked == [["S", "Hi"], ["S", "Hi", first, "More"], ["S", "Hi"]]


def test_chat_forgets_old_turns_and_skips_a_message_that_cannot_fit(chat, tmp_path):
    folder = scripted(tmp_path, [*ov.load_model(tiny()).encode("<|start|>ok"), EOS])
    a, b, c = "a" * 300, "b" * 300, "c" * 300
    done = chat([a, b, "x" * 2000, c], "--model", folder, "--system", "S")
    assert (done.status, done.out) == (0, "ok\n" * 3)
    assert done.asked == [["S", a], ["S", a, "ok", b], ["S", b, "ok", c]]
    assert re.fullmatch(
        r".*does not fit the context of 1024 tokens\n.*oldest turns are forgotten\n", done.err
    )


@pytest.mark.parametrize("keyboard", [True, False])
def test_ctrl_c_ends_only_the_answer_of_a_chat_at_a_keyboard(chat, tmp_path, monkeypatch, keyboard):
    folder = scripted(tmp_path, [*ov.load_model(tiny()).encode("<|start|>ok"), EOS])
    accept, calls = Request.accept, iter(range(100))

    def interrupted(request, choice):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return accept(request, choice)

    monkeypatch.setattr(Request, "accept", interrupted)
    done = chat(["a", "b"], "--model", folder, keyboard=keyboard)
    want = (0, "o\nok\n", [["a"], ["a", "o", "b"]]) if keyboard else (130, "o\n", [["a"]])
    assert (done.status, done.out, done.asked) == want


def test_chat_refuses_bad_flags_and_a_model_without_a_template(chat, tmp_path):
    for flag, cause in [("--min-p=2", "min_p"), ("--repetition-penalty=0", "penalty"), ("--stop=", "empty")]:
        done = chat([], "--model", tmp_path / "absent", flag)
        assert done.status == 1
        assert cause in done.err
    folder = altered(tiny(), tmp_path)
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    assert "no chat template" in chat(["Hi"], "--model", folder).err


def test_generate_falls_back_to_raw_with_a_note(octavo, tmp_path):
    folder = scripted(tmp_path, [*ov.load_model(tiny()).encode(">ok"), EOS])
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    done = octavo("generate", ">", "--model", folder)
    assert (done.status, done.out) == (0, "ok\n")
    assert "no chat template" in done.err
    at_once = octavo("generate", "k", "--model", folder, "--raw")
    assert (at_once.status, at_once.out) == (0, "")
    assert re.fullmatch(r"prompt: .*answer: 0 tokens\n", at_once.err)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("translate", 2, "translate"),
        ("generate", 2, "PROMPT"),
        ("generate Hi --bits 3", 2, "--bits"),
        ("generate Hi --model ./nowhere", 1, "./nowhere is not a folder"),
        ("generate Hi --model ./nowhere --temperature -1", 1, "temperature"),
        ("generate Hi --model {model} --max-new-tokens 5000", 1, "context of 1024"),
        ("generate Hi --model {model} --threads 0", 1, "--threads"),
        ("generate Hi --model {model} --device tpu", 1, "tpu"),
        ("quantize {model} {model}", 1, "already exists"),
        ("quantize {model} {text}/out", 1, "text.txt"),
        ("eval {model} --text absent.txt", 1, "absent.txt: No such file"),
        ("eval {model} --text {text} --window 1", 1, "window"),
        ("eval {model} --text {text} --reference {other}", 1, "different vocabularies"),
        ("plan {model} --pipeline-parallel 3", 1, "pipeline_parallel must be from 1 to 2"),
        ("plan {model} --device cpu:x", 1, "device"),
        ("compile", 2, "--arch"),
    ],
)
def test_an_error_is_one_line(octavo, text, arguments, status, cause):
    names = {"model": tiny(), "other": tiny(vocab_size=300), "text": text}
    done = octavo(*(word.format(**names) for word in arguments.split()))
    assert (done.status, done.out) == (status, "")
    assert re.fullmatch(f"octavo: error: .*{re.escape(cause)}.*\n", done.err)


@pytest.mark.process
@pytest.mark.parametrize(
    ("how", "status", "said"), [("interrupt", 130, b"octavo: interrupted\n"), ("close", 141, b"")]
)
def test_ctrl_c_and_a_closed_pipe_end_quietly(tmp_path, how, status, said):
    model = ov.load_model(tiny())
    endless = scripted(tmp_path, model.encode("aéa"), max_position_embeddings=10**6)
    model.generate([1, 2], 2)  # nothing is left to compile
    flags = ("--model", endless, "--raw", "--max-new-tokens", 10**6)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal would be inherited
    with start("generate", "a", *flags, PYTHONIOENCODING="ascii") as process:
        try:
            assert process.stdout.read(4) == b"?a?a"
            process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
            assert (process.wait(60), process.stderr.read()) == (status, said)
        finally:
            process.kill()
            signal.signal(signal.SIGINT, before)


@pytest.mark.process
@pytest.mark.model
def test_the_default_model_answers_and_a_cached_one_shows_no_bars(octavo):
    question = ("generate", "What is the capital of France?", "--max-new-tokens", 12)
    assert "Paris" in octavo(*question).out
    with start(*question) as process:
        out, err = process.communicate(timeout=300)
    assert b"Paris" in out
    assert b"Fetching" not in err
    assert err.endswith(b"GB/s\n")


def test_quantize_reports_sizes_and_the_worst_tensors(octavo, tmp_path):
    def spoil(arrays):  # an outlier in each group
        arrays["model.layers.1.self_attn.o_proj.weight"][:, 0] = 30

    source = altered(tiny(), tmp_path, tensors=spoil)
    lines = octavo("quantize", source, tmp_path / "out", "--bits", 8).out.splitlines()
    before, after = (next(f.glob("*.safetensors")).stat().st_size / 1e3 for f in (source, tmp_path / "out"))
    assert lines[0].endswith(f"{before:.1f} kB -> {after:.1f} kB")
    w = load_file(source / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"]
    error = np.linalg.norm(w - ov.dequantize(ov.quantize(w, 8, 64))) / np.linalg.norm(w)
    assert lines[2].split() == [f"{error:.2%}", "layers.1.out"]


@pytest.mark.parametrize("bos", [False, True])
def test_eval_gives_perplexity_and_kl(octavo, tmp_path, text, bos):
    folder = altered(tiny(), tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
        tokenizer.save(str(folder / "tokenizer.json"))
    ids, model = tokenizer.encode(TEXT).ids[:250], ov.load_model(folder, bits=4)

    def windows(logits):
        return np.concatenate([logits(ids[:150]), logits(ids[:bos] + ids[150:-1])[bos:]])

    truth, ours = windows(lambda part: reference_logits(folder, part)), windows(model.logits)
    flags = ("--tokens", 250, "--window", 150, "--bits", 4, "--reference-bits", "float")
    fields = octavo("eval", folder, "--text", text, *flags).fields
    assert fields["predicted tokens"] == "249"
    for name, logits in (("perplexity", ours), ("its perplexity", truth)):
        want = np.exp(-log_softmax(logits)[range(249), ids[1:]].mean())
        assert float(fields[name]) == pytest.approx(want, rel=1e-5)
    assert float(fields["mean KL"]) == pytest.approx(mean_kl(truth, ours), rel=1e-3)
    assert fields["same top token"] == f"{np.mean(truth.argmax(1) == ours.argmax(1)):.1%}"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\n"), ("utf-8", "\r")]
)
def test_eval_reads_text_however_it_was_saved(octavo, text, encoding, newline):
    want = octavo("eval", tiny(), "--text", text).fields["perplexity"]
    text.write_text(TEXT, encoding, newline=newline)
    assert octavo("eval", tiny(), "--text", text).fields["perplexity"] == want


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "at least 2 tokens"),
        (b"one\ncaf\xe9", "line 2, is not UTF-8"),
        ("hi".encode("utf-16-le"), "NUL"),
    ],
)
def test_eval_refuses_text_that_it_would_misread(octavo, text, content, cause):
    text.write_bytes(content)
    done = octavo("eval", tiny(), "--text", text)
    assert done.status == 1
    assert cause in done.err


def test_plan_sizes_a_70b_model_from_its_config(octavo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    done = octavo("plan", tmp_path, "--tensor-parallel", 4, "--pipeline-parallel", 2, "--device", "cuda")
    rows = [" ".join(line.split()) for line in done.out.splitlines()]
    # 70.55e9 weights of 1 + 2/64 bytes over 8 ranks; 40 layers x 2 x 2 x 128 x 4096 halves; 82 x 8192 floats.
    assert rows[2] == "0 0-39 16 2 9.1 GB 167.8 MB 81 2.7 MB"
    assert rows[9] == "7 40-79 16 2 9.1 GB 167.8 MB 80 2.7 MB"
    assert octavo("plan", tmp_path / "config.json").out == octavo("plan", tmp_path).out != ""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 5, "group_size": 16},
        {"bits": 4, "group_size": None, "kv_dtype": "int8"},
        {"bits": None, "kv_dtype": "float32"},
    ],
)
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", UNEVEN), ("gpt2", {"stored": "float16", "n_head": 4})]
)
def test_the_plan_is_what_a_model_takes(family, settings, options):
    folder = tiny(family, **settings)
    model, (planned,) = (
        ov.load_model(folder, **options),
        make_plan("plan", folder, capacity=100, **options).ranks,
    )
    assert planned.weight_bytes == model.nbytes
    arrays = [array for layer in rows_of(model.new_cache(100)).layers for array in layer.arrays]
    assert planned.cache_bytes == sum(max(np.multiply(array.shape, array.strides)) for array in arrays)


def test_compile_hands_over_the_architectures(octavo, monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, "octavo.compiling", SimpleNamespace(report=calls.append))
    assert octavo("compile", "--arch", "sm_80", "sm_86", "--arch", "sm_90").status == 0
    assert calls == [["sm_80", "sm_86", "sm_90"]]


def test_info_and_help(octavo):
    assert octavo("info").fields["threads"] == str(ov.get_num_threads())
    assert octavo("--version").out == f"octavo {ov.__version__}\n"
    for command in ("generate", "quantize", "eval", "plan", "compile", "info"):
        assert command in octavo().out
        assert octavo(command, "--help").status == 0
