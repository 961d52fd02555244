"""Between text and token ids: the tokenizer, the chat template, and the tokens that end an answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.checkpoints.checkpoint import SMALL_FILES
from octavo.core import checks
from octavo.core.forking import LOADING
from octavo.models.config import parse_json

if TYPE_CHECKING:
    from octavo.checkpoints.template import ChatTemplate

INCOMPLETE = "\ufffd"  # what a character decodes to until all its bytes have come


class Vocabulary:
    """The files are read at once, so that a model outlives its folder, and are parsed on first use."""

    def __init__(self, folder: Path, files: dict[str, bytes] | None = None) -> None:
        """`files` stands in for the folder's contents, which then only names them in errors."""
        self._folder = folder
        if files is None:
            files = {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).is_file()}
        self.files = files
        settings = {
            name: parse_json(folder / name, files[name])
            for name in self.files
            if name.endswith("config.json")
        }
        self._settings = settings.get("tokenizer_config.json", {})
        self._parsed: Any = None  # the tokenizer
        self._template: ChatTemplate | None = None
        self.stops: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            if (eos := settings.get(name, {}).get("eos_token_id")) is not None:
                tokens = eos if isinstance(eos, list) else [eos]
                self.stops.update(
                    checks.integer(str(folder / name), "eos_token_id", token, -1) for token in tokens
                )

    @property
    def _tokenizer(self) -> Any:
        if self._parsed is None:
            with LOADING:
                self._parsed = self._parse_tokenizer()
        return self._parsed

    def _parse_tokenizer(self) -> Any:
        if "tokenizer.json" not in self.files:
            raise ValueError(f"{self._folder} has no tokenizer.json, so this model takes only token ids")
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_str(self.files["tokenizer.json"].decode("utf-8-sig"))
            if hasattr(tokenizer, "compile"):  # from tokenizers 1.0; transformers still installs 0.x
                tokenizer.truncation = tokenizer.padding = None
                return tokenizer.compile()
        except Exception as error:  # tokenizers raises no narrower type
            raise ValueError(f"{self._folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.files:
            return self.files["chat_template.jinja"].decode("utf-8-sig")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            entries = (entry for entry in template if isinstance(entry, dict))
            template = next(
                (entry.get("template") for entry in entries if entry.get("name") == "default"), None
            )
        return template

    def encode(self, op: str, text: str, chat: bool = False) -> list[int]:
        """Token ids; with `chat`, of the text as a user's turn."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{op}: the prompt is not valid Unicode at character {error.start}") from None
        return self._tokenizer.encode(
            self._as_chat(op, text) if chat else text, add_special_tokens=not chat
        ).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _as_chat(self, op: str, text: str) -> str:
        if self.chat_template is None:
            raise ValueError(f"{op}: this model has no chat template; use chat=False")
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            if self._template is None:
                with LOADING:
                    from octavo.checkpoints.template import ChatTemplate

                    self._template = ChatTemplate(self.chat_template)
            return self._template.render(text, tokens)
        except Exception as error:  # a template can raise anything
            raise ValueError(
                f"{op}: the model's chat template failed: {type(error).__name__}: {error}"
            ) from None


class Detokenizer:
    """Text from one token at a time. A token's spelling can depend on those before it, so a few are kept."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int]) -> None:
        self._decode = vocabulary.decode
        # Starting inside a character would spoil the whole run of byte tokens that it belongs to.
        tails = (list(context[-count:]) for count in range(4, 8))
        self._ids = next(
            (ids for ids in tails if not self._decode(ids).startswith(INCOMPLETE)), list(context[-4:])
        )
        self._spoken = len(self._ids)

    def add(self, token: int) -> str:
        self._ids.append(token)
        return "" if self._decode(self._ids).endswith(INCOMPLETE) else self.flush()

    def flush(self) -> str:
        piece = self._decode(self._ids)[len(self._decode(self._ids[: self._spoken])) :]
        if piece:
            self._ids = self._ids[self._spoken :]
            self._spoken = len(self._ids)
        return piece
