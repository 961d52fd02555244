"""Between text and token ids: the tokenizer, the chat template, and the tokens that end an answer."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.checkpoints.location import SMALL_FILES, TEMPLATE_FILES
from octavo.checkpoints.messages import Conversation, Messages, Tools, checked_text, conversation_of
from octavo.checkpoints.specials import SpecialTokens, Tokenizer
from octavo.checkpoints.tokenizer_settings import TokenizerSettings
from octavo.core import checks
from octavo.core.forking import LOADING
from octavo.models.config import parse_json

if TYPE_CHECKING:
    from octavo.checkpoints.template import ChatTemplate


def read_small_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).is_file()}


class Vocabulary:
    """The files are read at once, so that a model outlives its folder, and are parsed on first use."""

    def __init__(self, folder: Path, files: dict[str, bytes] | None = None) -> None:
        """`files` stands in for the folder's contents, which then only names them in errors."""
        self._folder = folder
        self.files = read_small_files(folder) if files is None else files
        settings = {
            name: parse_json(folder / name, content)
            for name, content in self.files.items()
            if name.endswith(".json") and name != "tokenizer.json"
        }
        self._settings = TokenizerSettings(f"the tokenizer's settings in {folder}", settings)
        # Not `cached_property`: in Python 3.11 that takes a lock, which a forked child could find held.
        self._settled_source: str | None = None
        self._stops: set[int] | None = None
        self._byte_tokens: dict[int, int] | None = None
        self._parsed: Tokenizer | None = None
        self._specials: SpecialTokens | None = None
        self._templates: dict[str, ChatTemplate] = {}  # by their sources
        self._configured_stops: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            if (eos := settings.get(name, {}).get("eos_token_id")) is not None:
                tokens = eos if isinstance(eos, list) else [eos]
                self._configured_stops.update(
                    checks.integer(str(folder / name), "eos_token_id", token, -1) for token in tokens
                )

    @property
    def stops(self) -> set[int]:
        """The tokens that end an answer: those that the configs name, and the tokenizer's own."""
        if self._stops is None:
            self._stops = self._find_stops()
        return self._stops

    def _find_stops(self) -> set[int]:
        if (spelling := self._settings.named.get("eos_token")) is None:
            return self._configured_stops
        token = self._settings.listed_id(spelling)
        if token is None:
            with suppress(ValueError):  # without a working tokenizer, a model still takes ids
                token = self.id_of(spelling)
        return self._configured_stops if token is None else self._configured_stops | {token}

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.files

    @property
    def specials(self) -> SpecialTokens:
        if self._specials is None:
            self._specials = SpecialTokens(self._tokenizer, self._source, self._parse_tokenizer)
        return self._specials

    @property
    def chat_template(self) -> str | None:
        return self._template_named("default")

    def encode(
        self, op: str, prompt: str | Messages, chat: bool = False, tools: Tools | None = None
    ) -> list[int]:
        """The ids of a text, or of messages and the start of an answer. With `chat`, a text is a message."""
        if not isinstance(prompt, str):
            return self._encode_chat(op, conversation_of(op, prompt, tools))
        checked_text(op, "the prompt", prompt)
        if chat:
            return self._encode_chat(op, conversation_of(op, [{"role": "user", "content": prompt}], tools))
        if tools is not None:
            raise ValueError(f"{op}: tools go into the chat template, so they need messages or chat=True")
        return self._tokenizer.encode(prompt, add_special_tokens=True).ids

    def encode_after(self, op: str, context: str | None, text: str) -> list[int]:
        """The ids that `text` has after `context`; or those it has alone, if a token would span the two."""
        checked_text(op, "the continuation", text)
        before, whole = (
            self._tokenizer.encode(part, add_special_tokens=False).ids
            for part in (context or "", (context or "") + text)
        )
        return whole[len(before) :] if whole[: len(before)] == before else self.encode_after(op, None, text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def id_of(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def is_silent(self, token: int) -> bool:
        """Whether `decode` leaves it out: a special token, or an id that only pads the vocabulary."""
        spelling = self._tokenizer.id_to_token(token)
        return spelling is None or spelling in self.specials.ids

    @property
    def byte_tokens(self) -> dict[int, int]:
        """The bytes above ASCII by their tokens, if characters without a token are spelled with such."""
        if self._byte_tokens is None:
            self._byte_tokens = self._find_byte_tokens()
        return self._byte_tokens

    def _find_byte_tokens(self) -> dict[int, int]:
        tokens = {byte: self.id_of(f"<0x{byte:02X}>") for byte in range(0x80, 0x100)}
        known = {byte: token for byte, token in tokens.items() if token is not None}
        mark = [known[byte] for byte in "\ufffd".encode() if byte in known]
        is_spelled = len(mark) == 3 and self.decode(mark) == "\ufffd"
        return {token: byte for byte, token in known.items()} if is_spelled else {}

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._parsed is None:
            self._parsed = self._parse_tokenizer(self._source)
        return self._parsed

    @property
    def _source(self) -> str:
        """tokenizer.json, with the settings applied."""
        if self._settled_source is None:
            self._settled_source = self._settle_source()
        return self._settled_source

    def _settle_source(self) -> str:
        if not self.has_tokenizer:
            raise ValueError(f"{self._folder} has no tokenizer.json, so this model takes only token ids")
        try:
            source = self.files["tokenizer.json"].decode("utf-8-sig")
            description = json.loads(source)
            return json.dumps(description) if self._settings.apply(description) else source
        except (
            UnicodeError,
            json.JSONDecodeError,
            RecursionError,
            AttributeError,
            KeyError,
            TypeError,
        ) as error:
            raise ValueError(f"{self._folder / 'tokenizer.json'} is not a tokenizer: {error}") from None

    def _parse_tokenizer(self, source: str) -> Tokenizer:
        with LOADING:
            import tokenizers

            try:
                tokenizer: Tokenizer = tokenizers.Tokenizer.from_str(source)
                if hasattr(tokenizer, "compile"):  # from tokenizers 1.0; transformers still installs 0.x
                    tokenizer.truncation = tokenizer.padding = None
                    return tokenizer.compile()
            except Exception as error:  # tokenizers raises no narrower type
                raise ValueError(f"{self._folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _template_named(self, name: str) -> str | None:
        """Template files, if there are any, win over the tokenizer's config."""
        if any(file in self.files for file in TEMPLATE_FILES.values()):
            source = self.files.get(TEMPLATE_FILES[name])
            return None if source is None else source.decode("utf-8-sig")
        template = self._settings.values.get("chat_template")
        if isinstance(template, dict):
            return template.get(name)
        if not isinstance(template, list):
            return template
        entries = (entry for entry in template if isinstance(entry, dict))
        return next((entry.get("template") for entry in entries if entry.get("name") == name), None)

    def _encode_chat(self, op: str, conversation: Conversation) -> list[int]:
        """As transformers does, unless a user or a tool has spelled a special token."""
        text = self._render(op, conversation)
        specials = self.specials
        hidden = False

        def disguise(written: str) -> str:
            nonlocal hidden
            hidden = hidden or specials.hidden_in(written)
            return specials.disguise(written)

        disguised = conversation.rewritten(disguise)
        safe = text if disguised == conversation else self._render(op, disguised)
        if hidden or specials.count(safe) != specials.count(text):
            return specials.encode(op, safe)
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _render(self, op: str, conversation: Conversation) -> str:
        source = None if conversation.tools is None else self._template_named("tool_use")
        source = self.chat_template if source is None else source
        if source is None:
            raise ValueError(f"{op}: this model has no chat template; give it a text, with chat=False")
        try:
            if source not in self._templates:
                with LOADING:
                    from octavo.checkpoints.template import ChatTemplate

                    self._templates[source] = ChatTemplate(source)
            return self._templates[source].render(conversation, self._settings.named)
        except Exception as error:  # a template can raise anything
            raise ValueError(
                f"{op}: the model's chat template failed: {type(error).__name__}: {error}"
            ) from None
