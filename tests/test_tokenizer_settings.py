"""What a folder says of its tokenizer outside tokenizer.json gives the ids that it gives in transformers."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers

import octavo as ov
from octavo.checkpoints.text import Vocabulary
from tests.models import EOS, altered, edit_json, scripted, tiny

TEXT = " a <x> <|start|>  b<s><|endoftext|>ab <y>"
TEMPLATE = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ messages[0].content }} <x> a"
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
STRIPPING = {"content": "<|start|>", "lstrip": True, "rstrip": True, "normalized": False, "special": True}
CASES = {
    "map": {MAP: {"bos_token": "<|start|>", "eos_token": {"content": "<|pad|>", "lstrip": False}}},
    "map-of-new-tokens": {MAP: {"bos_token": "<s>", "additional_special_tokens": ["<y>", "<x>"]}},
    "map-beside-a-list": {MAP: {"bos_token": "<s>"}, CONFIG: {"added_tokens_decoder": {}}},
    "added-file": {ADDED: {"<y>": 260, "<x>": 259}, MAP: {"pad_token": "<y>"}},
    "listed": {
        CONFIG: {"added_tokens_decoder": {"259": {"content": "<x>", "lstrip": True}, "257": STRIPPING}}
    },
    "named": {
        CONFIG: {"pad_token": {"__type": "AddedToken", "content": "<x>", "rstrip": True}, "bos_token": "b"}
    },
    "additional": {CONFIG: {"additional_special_tokens": ["<x>"], "image_token": "<y>"}},
    "extra": {CONFIG: {"extra_special_tokens": {"image_token": "<x>"}}},
    "bos-flag": {CONFIG: {"bos_token": "<|start|>", "add_bos_token": True}},
    "gpt2-class": {CONFIG: {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}},
    "qwen2-class": {CONFIG: {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None}},
    "llama-class-on-bytes": {CONFIG: {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|start|>"}},
}


def assert_as_in_transformers(folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    ours = Vocabulary(folder)
    for text in (TEXT, TEXT.strip()):
        ids = theirs(text).input_ids
        assert ours.encode("test", text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    messages = [{"role": "user", "content": "c"}]
    assert ours.encode("test", messages) == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.stops == {EOS, theirs.eos_token_id}


@pytest.mark.parametrize("case", CASES)
def test_special_and_added_tokens(tmp_path, case):
    folder = altered(tiny(), tmp_path)
    edit_json(folder / CONFIG, chat_template=TEMPLATE, **CASES[case].get(CONFIG, {}))
    for name in CASES[case].keys() - {CONFIG}:
        (folder / name).write_text(json.dumps(CASES[case][name]))
    assert_as_in_transformers(folder)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_where_sentencepiece_puts_a_space(tmp_path, family, settings):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocab = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(words[:3])
    folder = altered(tiny(family), tmp_path)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}
    edit_json(folder / CONFIG, chat_template=TEMPLATE, **settings)
    assert_as_in_transformers(folder)


def test_the_tokenizers_own_end_stops_an_answer_and_is_saved(tmp_path):
    folder = scripted(tmp_path, [5, 6, EOS + 2, 7])
    (folder / MAP).write_text(json.dumps({"eos_token": "<|pad|>"}))
    ov.Executor(ov.load_model(folder)).save(tmp_path / "saved")
    assert ov.load_model(tmp_path / "saved").generate([5], 4) == [6]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": {"first": {"content": "a"}}}, "keyed by ids"),
        ({"bos_token": {"text": "<s>"}}, "content"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(tmp_path, settings, cause):
    folder = altered(tiny(), tmp_path)
    edit_json(folder / CONFIG, **settings)
    with pytest.raises((ValueError, TypeError), match=cause):
        ov.load_model(folder).encode("a")
