"""Between text and token ids: the tokenizer, the chat template, and the tokens that end an answer."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from octavo.core import checks
from octavo.engine.checkpoint import SMALL_FILES
from octavo.engine.config import parse_json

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
        self.stops: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            if (eos := settings.get(name, {}).get("eos_token_id")) is not None:
                tokens = eos if isinstance(eos, list) else [eos]
                self.stops.update(
                    checks.integer(str(folder / name), "eos_token_id", token, -1) for token in tokens
                )

    @cached_property
    def _tokenizer(self) -> Any:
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

    @cached_property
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
            return self._template.render(
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **tokens,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(
                f"{op}: the model's chat template failed: {type(error).__name__}: {error}"
            ) from None

    @cached_property
    def _template(self) -> Any:
        from jinja2.ext import Extension
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        class Generation(Extension):
            """Marks the assistant's part for training, and renders as its contents."""

            tags = {"generation"}  # noqa: RUF012 (jinja2 declares it)

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
        )
        sandbox.globals.update(
            raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        return sandbox.from_string(self.chat_template or "")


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
