"""One prompt on its way through generation."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from octavo.core import checks
from octavo.core.dispatch import host_integers
from octavo.engine.network import Network
from octavo.engine.sampling import Sampler
from octavo.engine.text import Detokenizer, Vocabulary


class Options(NamedTuple):
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    chat: bool = False
    stop_at_eos: bool = True


def token_ids(op: str, name: str, ids: Any, vocab: int) -> list[int]:
    array = host_integers(op, name, ids, 0, vocab - 1)
    if array.ndim != 1:
        raise ValueError(f"{op}: {name} must be one list of token ids; got shape {array.shape}")
    return array.tolist()


class Request:
    def __init__(
        self, op: str, network: Network, vocabulary: Vocabulary, prompt: Any, options: Options
    ) -> None:
        self.limit = checks.integer(op, "max_new_tokens", options.max_new_tokens)
        self.sampler = Sampler(op, options.temperature, options.top_k, options.top_p, options.seed)
        self._stops = vocabulary.stops if checks.flag(op, "stop_at_eos", options.stop_at_eos) else set()
        is_text = isinstance(prompt, str)
        if checks.flag(op, "chat", options.chat) and not is_text:
            raise TypeError(f"{op}: chat=True needs a prompt of text; got {type(prompt).__name__}")
        a = network.architecture
        self.prompt = token_ids(
            op, "the prompt", vocabulary.encode(op, prompt, options.chat) if is_text else prompt, a.vocab
        )
        if not self.prompt:
            raise ValueError(f"{op}: the prompt is empty")
        self.length = len(self.prompt) + max(self.limit - 1, 0)  # the last token is never fed back
        if self.length > a.context:
            raise ValueError(
                f"{op}: {len(self.prompt)} prompt tokens and max_new_tokens={self.limit} "
                f"exceed the model's context of {a.context}"
            )
        self._text = Detokenizer(vocabulary, [] if options.chat else self.prompt) if is_text else None
        self.unfed = self.prompt
        self.tokens: list[int] = []
        self.pieces: list[Any] = []  # text, or ids
        self.done = self.limit == 0
        self.error: BaseException | None = None

    def accept(self, token: int) -> None:
        if token < 0:
            self.fail(
                FloatingPointError(
                    f"the logits of new token {len(self.tokens)} are NaN or infinite; try a float32 cache"
                )
            )
            return
        if token not in self._stops:
            self.tokens.append(token)
            self.unfed = [token]
            self._say(token if self._text is None else self._text.add(token))
        self.done = token in self._stops or len(self.tokens) == self.limit
        if self.done and self._text is not None:
            self._say(self._text.flush())

    def _say(self, piece: Any) -> None:
        if piece != "":
            self.pieces.append(piece)

    def fail(self, error: BaseException) -> None:
        self.done, self.error = True, error

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.tokens if self._text is None else "".join(self.pieces)


def make_requests(
    op: str, network: Network, vocabulary: Vocabulary, prompt: Any, options: Options
) -> tuple[list[Request], bool]:
    """The requests of one prompt or a list of them, and whether it was a list. Each gets the same seed."""
    if isinstance(prompt, list | tuple):
        several = any(isinstance(item, str | list | tuple) or np.ndim(item) > 0 for item in prompt)
    else:
        several = getattr(prompt, "ndim", 1) == 2
    prompts = list(prompt) if several else [prompt]

    def build(seeds: list[Any]) -> list[Request]:
        return [
            Request(op, network, vocabulary, p, options._replace(seed=s))
            for p, s in zip(prompts, seeds, strict=True)
        ]

    if network.links is None:
        return build([options.seed] * len(prompts)), several
    world = network.links.world  # every rank must draw the same tokens
    base = world.exchange(secrets.randbits(64))[0]
    seeds = [base + i if options.seed is None else options.seed for i in range(len(prompts))]

    def summary(requests: list[Request]) -> dict[str, Any]:
        return {"the prompts": hash(tuple(tuple(r.prompt) for r in requests)), "the options": repr(options)}

    return world.agree(op, lambda: build(seeds), summary), several
