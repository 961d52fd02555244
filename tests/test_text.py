"""Streaming text, and chat templates."""

import pytest
from tokenizers import Tokenizer, decoders, models

import octavo as ov
from octavo.checkpoints.detokenizer import Detokenizer
from octavo.checkpoints.messages import Conversation
from octavo.checkpoints.template import ChatTemplate
from octavo.checkpoints.text import Vocabulary
from tests.models import EOS, altered, edit_json, scripted, tiny


def with_template(tmp_path, template):
    folder = altered(tiny(), tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def test_a_character_is_streamed_once_all_its_bytes_have_come(tmp_path):
    script = ov.load_model(tiny()).encode(">é中🙂!")
    model = ov.load_model(scripted(tmp_path, [*script, EOS]))
    assert list(model.stream(">")) == ["é", "中", "🙂", "!"]
    assert model.generate(">") == "é中🙂!"
    assert model.generate(">", 4) == "é\ufffd"


def sentencepiece():
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": EOS, "▁one": 257, "▁two": 258}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def test_sentencepiece_spaces_and_byte_runs_survive_streaming(tmp_path):
    folder = scripted(tmp_path, ["中".encode()[-1], *"文é".encode(), 257, 258, EOS])
    sentencepiece().save(str(folder / "tokenizer.json"))
    assert list(ov.load_model(folder).stream("🙂中")) == ["文", "é", " one", " two"]


@pytest.mark.parametrize(
    ("context", "answer", "want"),
    [
        ([257, *[EOS] * 20, 300], [258], " two"),
        ([EOS], [EOS, 258, *[EOS] * 20, 257], "two one"),
        ([257], "雪é".encode()[:-1], "雪\ufffd"),
        ([257], "雪🙂".encode()[:-1], "雪\ufffd"),
        ([257], [*"雪".encode(), 0xC3, 258], "雪\ufffd two"),
        ([257], [*b"a\x80", *"雪".encode(), *b"\n"], "a\ufffd雪\n"),
        ("雪雪雪é".encode(), [0xC3], "\ufffd"),
        ([257, 0xC3], [0xA9, 258], "é two"),
    ],
)
def test_text_is_whole_at_its_seams(context, answer, want):
    vocabulary = Vocabulary(tiny(), {"tokenizer.json": sentencepiece().to_str().encode()})
    detokenizer = Detokenizer(vocabulary, context)
    assert "".join(map(detokenizer.add, answer)) + detokenizer.flush() == want


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% if m.role == 'user' %}\n[{{ m.content | trim }}]\n  {% endif %}\n"
        "{% break %}{% endfor %}{% if add_generation_prompt %}{{ eos_token }}{% endif %}\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}",
        "{% if tools is not none or documents is not none %}tools{% endif %}{{ messages[0].content }}",
        "{% macro say(m) %}{{ m.role ~ ':' + m.content.replace('1', '2') }}{% endmacro %}"
        "{% set n = namespace(s='') %}{% for m in messages if m.role %}{% set n.s = n.s + say(m) %}"
        "{{ loop.length * 2 ** 3 % 5 }}{{ '%3d' % loop.last }}{% endfor %}"
        "{% set b %}{{ '-' * 3 }}{% endset %}"
        "{{ n.s | indent(2) }}{{ b }}{{ messages | map(attribute='role') | join(', ') | upper }}",
        "{{ messages[0].content }}{% generation %}!{% endgeneration %}",
        [
            {"name": "tool_use", "template": "no"},
            {"name": "default", "template": "{{ messages[0].content }}"},
        ],
    ],
)
def test_chat_templates_render_as_in_transformers(tmp_path, template):
    from transformers import AutoTokenizer

    folder, text = with_template(tmp_path, template), " <é> {{ 1 + 1 }} "
    want = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=True
    )
    assert ov.load_model(folder).encode(text, chat=True) == want["input_ids"]


def test_a_template_file_wins_over_the_tokenizer_config(tmp_path):
    folder = altered(tiny(), tmp_path)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    model = ov.load_model(folder)
    assert model.decode(model.encode("why", chat=True)) == "Q: why"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__['json'] }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% for i in range(10**9) %}{% endfor %}", "OverflowError"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            r"limit of 100\d+ steps",
        ),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "steps",
        ),
        ("{{ 'a' * 10**9 }}", "longer than the limit"),
        ("{{ 9 ** (9 ** 7) }}", "longer than the limit"),
        ("{{ 'a'.ljust(10**9) }}", "longer than the limit"),
        ("{{ 'a' | center(10**9) }}", "longer than the limit"),
        ("{{ '%999999999d' % 1 }}", "longer than the limit"),
        ("{{ '{:999999999d}'.format(1) }}", "longer than the limit"),
        ("{{ ('a' * 30000).replace('a', 'a' * 30000) }}", "longer than the limit"),
        ("{% set a = 'a' * 99999 %}{% for i in range(9999) %}{{ a }}{% endfor %}", "longer than the limit"),
        (
            "{% set n = namespace(s='a') %}{% for i in range(30) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "longer than the limit",
        ),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
        (None, "no chat template"),
        (["not an entry"], "no chat template"),
    ],
)
def test_templates_run_in_a_sandbox_and_fail_clearly(tmp_path, template, cause):
    with pytest.raises(ValueError, match=cause):
        ov.load_model(with_template(tmp_path, template)).generate("hello", chat=True)


def test_a_long_message_is_within_a_templates_limits():
    text = "word " * 300_000
    template = ChatTemplate("{{ '<' + messages[0].content | trim + '>' }}")
    assert template.render(Conversation([{"role": "user", "content": text}]), {}) == f"<{text.strip()}>"


def test_a_model_without_a_tokenizer_takes_only_ids(tmp_path):
    folder = altered(tiny(), tmp_path)
    (folder / "tokenizer.json").unlink()
    model = ov.load_model(folder)
    assert model.generate([1], 3) == ov.load_model(tiny()).generate([1], 3)
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        model.generate("text")
