"""A GGUF file's vocabulary, chat template and stop tokens, as the files of a transformers folder."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from octavo.checkpoints.location import TEMPLATE_FILES
from octavo.checkpoints.tokenizer_settings import SPACE, Json, added_token, sentencepiece_decoder
from octavo.core import checks
from octavo.models.settings import Settings

KEY = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # the types of a token
NO_TOKEN = 2**32 - 1
MAX_MERGED_LENGTH = 512  # characters. SentencePiece makes no longer token
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
# A file names one end of text, but a model may end its turn with any of these.
TURN_ENDS = {
    *(f"<|{name}|>" for name in ("im_end", "eot_id", "eom_id", "end", "endoftext", "end_of_text")),
    *("<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
}

# The pieces of the patterns by which byte-level tokenizers split text.
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{ENDINGS}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}{DIGIT}]+[\r\n]*|{SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}{DIGIT}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    """What the name of a pre-tokenizer stands for."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is a token is taken as it is, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo": Splitting((GPT2,)),
        "smollm starcoder refact command-r": Splitting((DIGIT, GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": Splitting((_by_letters(THREE_DIGITS),), True, True),
        "dbrx smaug-bpe": Splitting((_by_letters(THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": Splitting((_by_letters(DIGIT),)),
        "qwen35": Splitting((_by_letters(DIGIT, r"\p{L}\p{M}"),)),
        "gpt-4o": Splitting((_by_case(THREE_DIGITS, f"{ENDINGS}?"),)),
        "tekken": Splitting((_by_case(DIGIT),), True, True),
    }.items()
    for name in names.split()
}


def _as_jinja(template: str) -> str:
    """A file may only name one of llama.cpp's own templates. Rendered, that would replace every message."""
    if "{{" in template or "{%" in template:
        return template
    cause = f"it is only the name {template!r:.80}; give the model a text, with chat=False"
    return "{{ raise_exception(" + json.dumps(cause) + ") }}"


class GgufTokenizer:
    """`files` is empty if the model has no tokenizer. `stops` are the tokens that end an answer."""

    def __init__(self, keys: Settings) -> None:
        self._keys = keys
        self.files: dict[str, bytes] = {}
        self.stops: list[int] = []
        self.size: int | None = None
        model = checks.one_of(
            keys.op, f"{KEY}model", keys.get(f"{KEY}model", "none"), ("gpt2", "llama", "none", "no_vocab")
        )
        if model not in ("gpt2", "llama"):
            return
        self._is_sentencepiece = model == "llama"
        self._tokens = self._list("tokens", str)
        self.size = len(self._tokens)
        self._types = list(self._list("token_type", int, [NORMAL] * self.size))
        self._vocabulary = self._read_vocabulary()
        for index in map(self._vocabulary.get, TURN_ENDS):  # some converters mistype them, as llama.cpp knows
            if index is not None and self._types[index] == NORMAL:
                self._types[index] = CONTROL
        self._ids = {name: self._id(name) for name in ("bos", "eos", "eot", "eom", "unknown", "padding")}
        stops = {self._ids[name] for name in ("eos", "eot", "eom")}
        stops |= {self._vocabulary[text] for text in TURN_ENDS if self._is_added(text)}
        self.stops = sorted(token for token in stops if token is not None)
        self._write_files()

    def _list(self, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        """With a default, it must be as long as that."""
        values = self._keys.sequence(KEY + name, default)
        if values and not isinstance(values[0], kind):
            self._keys.refuse(f"{KEY}{name} must hold {kind.__name__}; got {type(values[0]).__name__}")
        if default is not None and len(values) != len(default):
            self._keys.refuse(f"inconsistent: {KEY}{name} has {len(values)} items for {len(default)} tokens")
        return values

    def _read_vocabulary(self) -> dict[str, int]:
        """Without the unused tokens at its end, which only pad it."""
        count = len(self._tokens)
        while count and self._types[count - 1] == UNUSED:
            count -= 1
        vocabulary = {token: index for index, token in enumerate(self._tokens[:count])}
        if len(vocabulary) < count:
            ((token, _),) = Counter(self._tokens[:count]).most_common(1)
            self._keys.refuse(f"inconsistent: {KEY}tokens has {token!r:.80} twice")
        return vocabulary

    def _id(self, name: str) -> int | None:
        key = f"{KEY}{name}_token_id"
        value = self._keys.get(key, SENTENCEPIECE_IDS.get(name) if self._is_sentencepiece else None)
        if value in (None, -1, NO_TOKEN):
            return None
        return checks.integer(self._keys.op, key, value, 0, len(self._tokens) - 1)

    def _spelling(self, name: str) -> str | None:
        return None if (index := self._ids[name]) is None else self._tokens[index]

    def _special_spelling(self, name: str) -> str | None:
        """None for a piece of ordinary text, such as the "!" that a padding id of 0 names in Llama 3.

        Text would be split at a special token, and lose it when it is decoded.
        """
        text = self._spelling(name)
        is_special = text and (name == "eos" or self._is_added(text) or re.fullmatch(r"<.+>|\[.+\]", text))
        return text if is_special else None

    def _is_added(self, text: str) -> bool:
        """Whether it is a token that is found in text before that is split."""
        return text in self._vocabulary and self._types[self._vocabulary[text]] in (
            UNKNOWN,
            CONTROL,
            USER_DEFINED,
        )

    def _added_tokens(self) -> dict[int, Json]:
        # Phi-3's tokens swallow the spaces after them, which the file does not say.
        swallows = self._is_sentencepiece and self._keys.get("general.architecture") == "phi3"
        return {
            index: added_token(
                text,
                special=self._types[index] != USER_DEFINED or index in self.stops,
                normalized=False,
                rstrip=swallows and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, index in self._vocabulary.items()
            if self._is_added(text)
        }

    def _write_files(self) -> None:
        steps, adds_bos = self._sentencepiece() if self._is_sentencepiece else self._byte_level()
        added = self._added_tokens()
        description = {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": index, **token} for index, token in added.items()],
            "post_processor": self._framing(adds_bos),
            **steps,
        }
        names = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "added_tokens_decoder": added,
            **{ours: self._special_spelling(theirs) for ours, theirs in names.items()},
        }
        self.files["tokenizer.json"] = json.dumps(description).encode()
        self.files["tokenizer_config.json"] = json.dumps(settings).encode()
        for name, file in TEMPLATE_FILES.items():
            key = "tokenizer.chat_template" + ("" if name == "default" else f".{name}")
            if (template := self._keys.get(key)) is not None:
                self.files[file] = _as_jinja(checks.instance(self._keys.op, key, template, str)).encode()

    def _framing(self, adds_bos: bool) -> Json:
        """The step that puts a text between the tokens for its beginning and its end, if it has them."""
        added = {
            name: self._ids[name] is not None and self._keys.flag(f"{KEY}add_{name}_token", default)
            for name, default in (("bos", adds_bos), ("eos", False))
        }

        def framed(text: str) -> list[Json]:
            before, after = ([{"SpecialToken": {"id": name, "type_id": 0}}] * added[name] for name in added)
            return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

        tokens = {
            name: {"id": name, "ids": [self._ids[name]], "tokens": [self._spelling(name)]}
            for name in filter(added.get, added)
        }
        template = {"single": framed("A"), "pair": framed("A") + framed("B"), "special_tokens": tokens}
        return {"type": "TemplateProcessing", **template}

    def _byte_level(self) -> tuple[Json, bool]:
        """The steps of tokenizer.json, and whether a text begins with BOS unless the file says otherwise."""
        splitting = self._keys.choice(f"{KEY}pre", SPLITTINGS)
        merges = []
        is_bytes_alone = sum(kind == NORMAL for kind in self._types) <= 256  # and so has nothing to merge
        for merge in [] if is_bytes_alone else self._list("merges", str):
            cut = merge.find(" ", 1)  # the first token may itself begin with a space
            left = merge[:cut]
            right = merge[cut + 1 :]
            if not (
                left in self._vocabulary and right in self._vocabulary and left + right in self._vocabulary
            ):
                self._keys.refuse(f"inconsistent: {KEY}merges has {merge!r:.80}, which its tokens lack")
            merges.append((left, right))
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        model = {"vocab": self._vocabulary, "merges": merges, "ignore_merges": splitting.whole_words}
        return {
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
            "model": {"type": "BPE", **model},
        }, splitting.adds_bos

    def _sentencepiece(self) -> tuple[Json, bool]:
        """As `_byte_level`. Any two tokens that spell a third merge into it, the best score first."""
        vocabulary = self._vocabulary
        scores = self._list("scores", float, [0.0] * len(self._tokens))
        normal = (text for text, index in vocabulary.items() if self._types[index] == NORMAL)
        merges = [
            (text[:cut], text[cut:])
            for text in sorted(normal, key=lambda text: -scores[vocabulary[text]])
            for cut in range(1, min(len(text), MAX_MERGED_LENGTH))
            if text[:cut] in vocabulary and text[cut:] in vocabulary
        ]
        prefixed = self._keys.flag(f"{KEY}add_space_prefix", True)
        normalizers = [
            *[{"type": "Prepend", "prepend": SPACE}] * prefixed,
            {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        ]
        fallback = {"unk_token": self._spelling("unknown"), "fuse_unk": True, "byte_fallback": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "decoder": sentencepiece_decoder(prefixed),
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **fallback},
        }, True
