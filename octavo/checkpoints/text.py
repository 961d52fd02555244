"""Between text and token ids: the tokenizer, the chat template, and the tokens that end an answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.checkpoints.checkpoint import SMALL_FILES, TEMPLATE_FILES
from octavo.checkpoints.messages import Conversation, Messages, Tools, checked_text, conversation_of
from octavo.checkpoints.specials import SpecialTokens, Tokenizer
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
        self._parsed: Tokenizer | None = None
        self._specials: SpecialTokens | None = None
        self._templates: dict[str, ChatTemplate] = {}  # by their sources
        self.stops: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            if (eos := settings.get(name, {}).get("eos_token_id")) is not None:
                tokens = eos if isinstance(eos, list) else [eos]
                self.stops.update(
                    checks.integer(str(folder / name), "eos_token_id", token, -1) for token in tokens
                )

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.files

    @property
    def specials(self) -> SpecialTokens:
        if self._specials is None:
            self._specials = SpecialTokens(self._tokenizer, self._tokenizer_source(), self._parse_tokenizer)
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

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._parsed is None:
            self._parsed = self._parse_tokenizer(self._tokenizer_source())
        return self._parsed

    def _tokenizer_source(self) -> str:
        if not self.has_tokenizer:
            raise ValueError(f"{self._folder} has no tokenizer.json, so this model takes only token ids")
        try:
            return self.files["tokenizer.json"].decode("utf-8-sig")
        except UnicodeDecodeError as error:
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
        template = self._settings.get("chat_template")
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
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            if source not in self._templates:
                with LOADING:
                    from octavo.checkpoints.template import ChatTemplate

                    self._templates[source] = ChatTemplate(source)
            return self._templates[source].render(conversation, tokens)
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
