"""What a folder says about its tokenizer outside tokenizer.json, read as transformers reads it.

The settings name special tokens, add tokens or change how they match, and say where a space is put first.
How text is split is left to tokenizer.json, which is what the model was trained with.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from octavo.core import checks

Json: TypeAlias = dict[str, Any]

SPACE = "▁"  # as SentencePiece spells one
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The special tokens that each of transformers' classes has unless the settings say otherwise.
CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# The class of a family whose settings name none; and the families whose settings are not asked.
FAMILY_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", **dict.fromkeys(("mistral", "ministral", "mixtral", "phi3"), "")}


def added_token(content: str, special: bool, **flags: bool) -> Json:
    """An entry of tokenizer.json's "added_tokens", but for its id."""
    usual = {**dict.fromkeys(FLAGS, False), "normalized": not special, "special": special}
    return {"content": content, **usual, **flags}


def sentencepiece_decoder(strips_space: bool) -> Json:
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


class TokenizerSettings:
    """From a folder's parsed JSON files, by name. `named` gives the spellings of "bos_token" and so on."""

    def __init__(self, op: str, files: dict[str, Json]) -> None:
        self._op = op
        self.values = dict(files.get("tokenizer_config.json", {}))
        config = files.get("config.json", {})
        family = str(config.get("model_type"))
        declared = self.values.get("tokenizer_class") or config.get("tokenizer_class")
        chosen = FORCED_CLASSES.get(family, declared or FAMILY_CLASSES.get(family))
        self._class = str(chosen).removesuffix("Fast")

        # The two older files count only if the settings do not list the added tokens themselves.
        self._is_old = "added_tokens_decoder" not in self.values
        older = files.get("special_tokens_map.json", {}) if self._is_old else {}
        self._older_ids = files.get("added_tokens.json", {}) if self._is_old else {}
        named = CLASS_TOKENS.get(self._class, {}) | self.values | older
        self._unnamed = []
        for extra in (self.values.get("extra_special_tokens"), older.get("extra_special_tokens")):
            if isinstance(extra, dict):
                named |= extra
            elif isinstance(extra, list):
                self._unnamed += [self._token(token, special=True) for token in extra]
        if not self._unnamed:
            key = "additional_special_tokens"
            additional = checks.instance(op, key, self.values.get(key) or older.get(key) or [], list)
            self._unnamed = [self._token(token, special=True) for token in additional]
        self._named = {
            name: self._token(named[name], special=True)
            for name in (*STANDARD_NAMES, *named)
            if name.endswith("_token") and isinstance(named.get(name), str | dict)
        }
        self.named: dict[str, str] = {name: token["content"] for name, token in self._named.items()}

    def listed_id(self, spelling: str) -> int | None:
        """That of an added token, if the settings alone tell it."""
        return next((index for index, token in self._listed() if token["content"] == spelling), None)

    def apply(self, description: Json) -> bool:
        """Change the contents of tokenizer.json as the settings say, and return whether anything changed."""
        if self.values.get("split_special_tokens"):
            raise ValueError(f"{self._op}: split_special_tokens is not supported")
        changes = {"added_tokens": self._added_tokens(description), **self._spacing(description)}
        changed = any(description.get(key) != value for key, value in changes.items())
        description.update(changes)
        return changed

    def _token(self, value: object, special: bool) -> Json:
        fields = value if isinstance(value, dict) else {"content": value}
        content = checks.instance(self._op, "a token's content", fields.get("content"), str)
        flags = {name: checks.flag(self._op, name, fields[name]) for name in FLAGS if name in fields}
        return added_token(content, flags.pop("special", False) or special, **flags)

    def _listed(self) -> Iterator[tuple[int, Json]]:
        specials = {token["content"] for token in (*self._named.values(), *self._unnamed)}
        for content, index in self._older_ids.items():
            yield (
                checks.integer(self._op, f"the id of {content}", index),
                added_token(content, content in specials),
            )
        key = "added_tokens_decoder"
        for index, token in checks.instance(self._op, key, self.values.get(key) or {}, dict).items():
            if not index.isdecimal():
                raise ValueError(f"{self._op}: {key} must be keyed by ids; got {index!r}")
            yield int(index), self._token(token, special=False)

    def _added_tokens(self, description: Json) -> list[Json]:
        """A token that the vocabulary has keeps its id, and a new one takes the next that is free."""
        tokens = {token["content"]: token for token in description.get("added_tokens", [])}
        vocabulary = description["model"]["vocab"]
        if isinstance(vocabulary, list):  # of a unigram model: pieces and their scores
            vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
        taken = {token["id"] for token in tokens.values()}
        free = max([len(vocabulary) - 1, *taken]) + 1

        def add(token: Json) -> None:
            nonlocal free
            content = token["content"]
            index = tokens[content]["id"] if content in tokens else vocabulary.get(content, free)
            free = max(free, index + 1)
            if content:
                tokens[content] = {"id": index, **token}

        for index, token in sorted(self._listed(), key=lambda listed: listed[0]):
            if not (self._is_old and index in taken):
                add(token)
                if token["content"] in self.named.values():
                    add(token | {"special": True})
        for token in (*self._named.values(), *self._unnamed):
            if token["content"] not in tokens:
                add(token)
        return list(tokens.values())

    def _spacing(self, description: Json) -> Json:
        """The steps that `add_prefix_space` and `legacy` decide, for the classes that heed them."""
        prefix = self.values.get("add_prefix_space")
        splitter = description.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        if any(step.get("type") == "ByteLevel" for step in steps):
            if self._class not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
                return {}
            spaced = {"add_prefix_space": bool(prefix)}
            steps = [step | spaced if step["type"] == "ByteLevel" else step for step in steps]
            return {"pre_tokenizer": splitter | {"pretokenizers": steps} if len(steps) > 1 else steps[0]}
        if self._class != "LlamaTokenizer":
            return {}
        scheme = "never" if prefix is False else "always" if self.values.get("legacy") else "first"
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
        decoder = sentencepiece_decoder(prefix is not False)
        return {"normalizer": None, "pre_tokenizer": metaspace, "decoder": decoder}
