"""Keeping what a user or a tool wrote from becoming a special token, which could end or begin a turn.

A template gives one string, in which nothing says who wrote what. So each spelling of a special token in
such a message is disguised while the template runs, and the spellings that then show are the template's own.
Those are replaced with secret aliases, the disguises are taken off, and a tokenizer that knows the special
tokens only by their aliases encodes the whole. The text around them is split and merged as it always is.
"""

import json
import re
import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

Tokenizer: TypeAlias = Any  # one of the tokenizers library, whose classes differ between its versions

CODE_DIGITS = 7  # of a character's number


def _secret() -> str:
    """Digits, which pass unchanged through JSON, changes of case and a tokenizer's normalizer."""
    return str(10**29 + secrets.randbelow(9 * 10**29))


class SpecialTokens:
    """Those of a tokenizer that was parsed from `source` by `parse`. `ids` gives them by their spelling."""

    def __init__(self, tokenizer: Tokenizer, source: str, parse: Callable[[str], Tokenizer]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._parse = parse
        added = tokenizer.get_added_tokens_decoder()
        self.ids = {token.content: index for index, token in added.items() if token.special}
        self._normalized = any(token.special and token.normalized for token in added.values())
        self._spelled = re.compile(_any_of(set(self.ids)))
        # A template may join texts or cut pieces out of one, so any sign that begins a spelling is suspect.
        signs = {spelling[0] for spelling in self.ids if not spelling[0].isalnum()}
        self._suspect = re.compile(f"(?={_any_of(signs | set(self.ids))}).", re.DOTALL)
        self._mask = _secret()
        self._masked = re.compile(rf"{self._mask}(\d{{{CODE_DIGITS}}})")
        secret = _secret()
        self._aliases = {spelling: f"<{secret}{index}>" for spelling, index in self.ids.items()}

    def disguise(self, text: str) -> str:
        """`text`, with digits in place of each character that may begin a spelling."""
        return self._suspect.sub(lambda found: f"{self._mask}{ord(found[0]):0{CODE_DIGITS}}", text)

    def hidden_in(self, text: str) -> bool:
        """Whether the tokenizer's normalizer makes a special token of what is not spelled as one."""
        if not self._normalized:
            return False
        found = self._tokenizer.encode(text, add_special_tokens=False).ids
        return not set(found).isdisjoint(self.ids.values())

    def count(self, text: str) -> int:
        """Of the spellings in `text`."""
        return len(self._spelled.findall(text))

    def encode(self, op: str, disguised: str) -> list[int]:
        """The ids of a template's output. Only the spellings that are not disguised become special tokens."""
        aliased = self._spelled.sub(lambda found: self._aliases[found[0]], disguised)
        text = self._masked.sub(lambda found: chr(int(found[1])), aliased)
        tokenizer, true_ids, forbidden = self._aliased
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        for token in forbidden.intersection(ids):
            spelling = self._tokenizer.id_to_token(token)
            raise ValueError(f"{op}: a message has {spelling!r}, which this tokenizer cannot encode as text")
        return [true_ids.get(token, token) for token in ids]

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int], set[int]]:
        """The tokenizer of aliases, the true ids of its added tokens, and the ids that it must never give."""
        description = json.loads(self._source)
        added = description["added_tokens"]
        first_free = max(self._tokenizer.get_vocab().values()) + 1
        originals = {}
        for index, token in enumerate(added, first_free):
            spelling = token["content"]
            if spelling in self.ids:
                token.update(content=self._aliases[spelling], id=index)
            originals[token["content"]] = self._tokenizer.token_to_id(spelling)
        tokenizer = self._parse(json.dumps(description | {"post_processor": None}))
        true_ids = {tokenizer.token_to_id(name): index for name, index in originals.items()}
        model = description["model"]
        unknown = {model.get("unk_id"), self.ids.get(model.get("unk_token"))}
        return tokenizer, true_ids, set(self.ids.values()) - true_ids.keys() - unknown


def _any_of(texts: set[str]) -> str:
    """A pattern for the longest of `texts` that matches. It is a tree, since there may be thousands."""
    if not texts:
        return "(?!)"
    rests: dict[str, set[str]] = {}
    for text in texts - {""}:
        rests.setdefault(text[0], set()).add(text[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items()] + [""] * ("" in texts)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
