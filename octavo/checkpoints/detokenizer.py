"""Text from one token at a time."""

import codecs
from collections.abc import Sequence
from itertools import filterfalse, islice

from octavo.checkpoints.text import Vocabulary

INCOMPLETE = "\ufffd"  # what a character decodes to until all its bytes have come
CONTEXT_TOKENS = 8  # twice the bytes of the longest character


class Detokenizer:
    """A token's spelling can depend on those before it, so a few that make text are kept."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._token_of_byte = {byte: token for token, byte in vocabulary.byte_tokens.items()}
        self._ids: list[int] = []
        latest = list(islice(filterfalse(vocabulary.is_silent, reversed(context)), CONTEXT_TOKENS))
        for token in reversed(latest):
            self._take(token)
        self._spoken = len(self._ids)

    def add(self, token: int) -> str:
        """The text that `token` completes."""
        if self._vocabulary.is_silent(token):
            return ""
        self._take(token)
        text = self._vocabulary.decode(self._ids)
        return "" if text.endswith(INCOMPLETE) else self._speak(text)

    def flush(self) -> str:
        """The rest, with one mark for a character that was cut."""
        self._take_bytes(b"", last=True)
        return self._speak(self._vocabulary.decode(self._ids))

    def _take(self, token: int) -> None:
        if (byte := self._vocabulary.byte_tokens.get(token)) is not None:
            self._take_bytes(bytes([byte]), last=False)
        else:
            self._take_bytes(b"", last=True)
            self._ids.append(token)

    def _take_bytes(self, data: bytes, last: bool) -> None:
        """One bad byte makes a tokenizer give up on a whole run of byte tokens, so it gets no bad ones."""
        self._ids += [self._token_of_byte[byte] for byte in self._bytes.decode(data, last).encode()]

    def _speak(self, text: str) -> str:
        before = self._vocabulary.decode(self._ids[: self._spoken])
        if not text.startswith(before):  # the context ended inside a character, which is now whole
            before = before.removesuffix(INCOMPLETE)
        piece = text[len(before) :]
        if piece:
            self._ids = self._ids[self._spoken :]
            self._spoken = len(self._ids)
        return piece
