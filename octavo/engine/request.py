"""One prompt on its way through generation, and the events that tell of its progress."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from octavo.checkpoints.text import Detokenizer, Vocabulary
from octavo.core import checks
from octavo.core.dispatch import host_integers
from octavo.engine.ranks import Links
from octavo.engine.sampling import Sampler
from octavo.models.config import Architecture

Ids: TypeAlias = Sequence[int] | np.ndarray  # or an array of another library, on any device
Prompt: TypeAlias = str | Ids
Prompts: TypeAlias = Prompt | Sequence[Prompt]
Answer: TypeAlias = str | list[int]  # in the form of its prompt
Piece: TypeAlias = str | int


class Options(NamedTuple):
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    chat: bool = False
    stop_at_eos: bool = True


class Keywords(TypedDict, total=False):
    """The options that calls take by name."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    chat: bool
    stop_at_eos: bool


def options_from(op: str, max_new_tokens: int, keywords: Keywords) -> Options:
    for name in keywords.keys() - set(Options._fields):
        raise TypeError(f"{op}: unknown option {name!r}; the options are {', '.join(Options._fields)}")
    return Options(max_new_tokens, **keywords)


def token_ids(op: str, name: str, ids: Ids, vocab: int) -> list[int]:
    array = host_integers(op, name, ids, 0, vocab - 1)
    if array.ndim != 1:
        raise ValueError(f"{op}: {name} must be one list of token ids; got shape {array.shape}")
    return array.tolist()


class Request:
    """Making one checks the prompt and the options. From then on, only its scheduler changes it."""

    def __init__(
        self, op: str, architecture: Architecture, vocabulary: Vocabulary, prompt: Prompt, options: Options
    ) -> None:
        self.options = options
        self.limit = checks.integer(op, "max_new_tokens", options.max_new_tokens)
        self.sampler = Sampler(op, options.temperature, options.top_k, options.top_p, options.seed)
        self._stops = vocabulary.stops if checks.flag(op, "stop_at_eos", options.stop_at_eos) else set()
        is_text = isinstance(prompt, str)
        if checks.flag(op, "chat", options.chat) and not is_text:
            raise TypeError(f"{op}: chat=True needs a prompt of text; got {type(prompt).__name__}")
        ids = vocabulary.encode(op, prompt, options.chat) if isinstance(prompt, str) else prompt
        self.prompt = token_ids(op, "the prompt", ids, architecture.vocab)
        if not self.prompt:
            raise ValueError(f"{op}: the prompt is empty")
        self.length = len(self.prompt) + max(self.limit - 1, 0)  # at most; the last token is never fed back
        if self.length > architecture.context:
            raise ValueError(
                f"{op}: {len(self.prompt)} prompt tokens and max_new_tokens={self.limit} "
                f"exceed the model's context of {architecture.context}"
            )
        self._text = Detokenizer(vocabulary, [] if options.chat else self.prompt) if is_text else None
        self._said: list[str] = []
        self.unfed = self.prompt
        self.tokens: list[int] = []
        self.done = self.limit == 0
        self.cancelled = False  # any thread may ask for that, through `Scheduler.cancel`
        self.error: BaseException | None = None

    def accept(self, token: int) -> Piece | None:
        """Take the next token, and return what it adds to the answer, if anything."""
        if token < 0:
            cause = f"the logits of new token {len(self.tokens)} are NaN or infinite; try a float32 cache"
            self.fail(FloatingPointError(cause))
            return None
        stops = token in self._stops
        if not stops:
            self.tokens.append(token)
            self.unfed = [token]
        self.done = stops or len(self.tokens) == self.limit
        if self._text is None:
            return None if stops else token
        text = "" if stops else self._text.add(token)
        if self.done:
            text += self._text.flush()
        self._said.append(text)
        return text or None

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done = True

    def result(self) -> Answer:
        """The answer so far, or the request's error."""
        if self.error is not None:
            raise self.error
        return self.tokens if self._text is None else "".join(self._said)


class Event(NamedTuple):
    """A request has had a token chosen, or has ended, or both. Its last event is `done`."""

    request: Request
    piece: Piece | None
    done: bool


class Order(NamedTuple):
    """The requests of one call, and whether their prompts came as a list."""

    requests: list[Request]
    several: bool

    def result(self) -> Answer | list[Answer]:
        answers = [request.result() for request in self.requests]
        return answers if self.several else answers[0]

    def pieces(self, events: Iterable[Event]) -> Iterator[Piece | tuple[int, Piece]]:
        """The stream that callers see. A request's error is raised as soon as it comes."""
        indices = {request: index for index, request in enumerate(self.requests)}
        for request, piece, done in events:
            if piece is not None:
                yield (indices[request], piece) if self.several else piece
            if done and request.error is not None:
                raise request.error


def make_order(
    op: str,
    architecture: Architecture,
    vocabulary: Vocabulary,
    links: Links | None,
    prompt: Prompts,
    options: Options,
) -> Order:
    """The requests of one prompt or a list of them. Each gets the same seed."""
    given: Any = prompt
    if isinstance(given, list | tuple):
        several = any(not isinstance(item, int) and _is_prompt(item) for item in given)
    else:
        several = getattr(given, "ndim", 1) == 2
    prompts = list(given) if several else [given]

    def build(seeds: Sequence[int | None]) -> list[Request]:
        return [
            Request(op, architecture, vocabulary, one, options._replace(seed=seed))
            for one, seed in zip(prompts, seeds, strict=True)
        ]

    if links is None:
        return Order(build([options.seed] * len(prompts)), several)
    base = links.world.exchange(secrets.randbits(64))[0]  # every rank must draw the same tokens
    seeds = [base + i if options.seed is None else options.seed for i in range(len(prompts))]

    def summary(requests: list[Request]) -> dict[str, object]:
        return {"the prompts": hash(tuple(tuple(r.prompt) for r in requests)), "the options": repr(options)}

    return Order(links.world.agree(op, lambda: build(seeds), summary), several)


def _is_prompt(item: Any) -> bool:
    return isinstance(item, str | list | tuple) or np.ndim(item) > 0
