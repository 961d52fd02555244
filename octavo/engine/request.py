"""One prompt on its way through generation, and the events that tell of its progress."""

import secrets
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from octavo.checkpoints.detokenizer import Detokenizer
from octavo.checkpoints.messages import Messages, Tools, is_conversation
from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.core.dispatch import host_integers
from octavo.engine.answers import Answer, Completion, Transcript, checked_stops
from octavo.engine.ranks import Links
from octavo.engine.sampling import Choice, Sampler, Turn
from octavo.engine.steering import Processors, Steering
from octavo.models.architecture import Architecture

Ids: TypeAlias = Sequence[int] | np.ndarray  # or an array of another library, on any device
Prompt: TypeAlias = str | Ids | Messages
Prompts: TypeAlias = Prompt | Sequence[Prompt]
Piece: TypeAlias = str | int

MAX_LOGPROBS = 64  # of the likeliest tokens; on a GPU each takes a reading of the logits


class Options(NamedTuple):
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    chat: bool = False
    stop_at_eos: bool = True
    speculate: bool = True
    draft: Any = None  # an Engine, from `options_of`
    tools: Tools | None = None
    stop: str | Sequence[str] | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    logits_processor: Processors | None = None
    logprobs: int | None = None

    def __repr__(self) -> str:
        """The same on ranks that were given the same options, so it shows no object's address."""
        given = {"tools": self.tools is not None, "logits_processor": self.logits_processor is not None}
        return repr(self._asdict() | given)


class Keywords(TypedDict, total=False):
    """The options that calls take by name."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    chat: bool
    stop_at_eos: bool
    speculate: bool
    draft: Any  # a Model, which this module cannot name
    tools: Tools | None
    stop: str | Sequence[str] | None
    min_p: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    logits_processor: Processors | None


def options_from(op: str, max_new_tokens: int, keywords: Keywords, draft: object) -> Options:
    """`draft` is the engine of the keyword of that name."""
    known = Keywords.__annotations__
    for name in keywords.keys() - known.keys():
        raise TypeError(f"{op}: unknown option {name!r}; the options are {', '.join(known)}")
    given: dict[str, Any] = {**keywords, "draft": draft}
    return Options(max_new_tokens, **given)


def token_ids(op: str, name: str, ids: Ids, vocab: int) -> list[int]:
    array = host_integers(op, name, ids, 0, vocab - 1)
    if array.ndim != 1:
        raise ValueError(f"{op}: {name} must be one list of token ids; got shape {array.shape}")
    return array.tolist()


def prompt_ids(
    op: str,
    name: str,
    prompt: Any,
    vocabulary: Vocabulary,
    vocab: int,
    chat: bool = False,
    tools: Tools | None = None,
) -> list[int]:
    """The checked ids of a prompt in any of its forms. There is at least one."""
    if _is_written(prompt):
        prompt = vocabulary.encode(op, prompt, chat, tools)
    elif isinstance(prompt, Mapping):
        raise TypeError(f"{op}: messages must be in a list, even if there is only one")
    elif chat or tools is not None:
        option = "chat=True" if chat else "tools"
        raise TypeError(f"{op}: {option} needs a prompt of text or messages; got {type(prompt).__name__}")
    ids = token_ids(op, name, prompt, vocab)
    if not ids:
        raise ValueError(f"{op}: {name} is empty")
    return ids


def _is_written(prompt: object) -> bool:
    return isinstance(prompt, str) or is_conversation(prompt)


def _sampler(op: str, vocab: int, prompt: list[int], options: Options) -> Sampler:
    steering = Steering(
        op, vocab, prompt, options.repetition_penalty, options.logit_bias, options.logits_processor
    )
    logprobs = options.logprobs
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    if logprobs is not None:
        logprobs = checks.integer(op, "logprobs", logprobs, 0, MAX_LOGPROBS)
    return Sampler(
        op, options.temperature, options.top_k, options.top_p, options.seed, options.min_p, steering, logprobs
    )


class Request:
    """Making one checks the prompt and the options. From then on, only its scheduler changes it."""

    def __init__(
        self, op: str, architecture: Architecture, vocabulary: Vocabulary, prompt: Prompt, options: Options
    ) -> None:
        self.options = options
        self.limit = checks.integer(op, "max_new_tokens", options.max_new_tokens)
        self.speculate = checks.flag(op, "speculate", options.speculate)
        self.draft = options.draft
        self.passes = 0  # that have chosen its tokens
        self.cached_tokens = 0  # of the prompt, that were taken from earlier requests rather than computed
        chat = checks.flag(op, "chat", options.chat)
        self.prompt = prompt_ids(
            op, "the prompt", prompt, vocabulary, architecture.vocab, chat, options.tools
        )
        self.sampler = _sampler(op, architecture.vocab, self.prompt, options)
        self.length = len(self.prompt) + max(self.limit - 1, 0)  # at most; the last token is never fed back
        if self.length > architecture.context:
            raise ValueError(
                f"{op}: {len(self.prompt)} prompt tokens and max_new_tokens={self.limit} "
                f"exceed the model's context of {architecture.context}"
            )
        stops = checked_stops(op, options.stop)
        self._ends = set(vocabulary.stops if checks.flag(op, "stop_at_eos", options.stop_at_eos) else ())
        if stops:  # a special token makes no text, so one that a stop string spells is known by its id
            self._ends.update(token for text, token in vocabulary.specials.ids.items() if text in stops)
        self._vocabulary = vocabulary
        self._in_text = _is_written(prompt)
        context = [] if chat or is_conversation(prompt) else self.prompt
        self._transcript = (
            Transcript(Detokenizer(vocabulary, context), stops) if self._in_text or stops else None
        )
        self._released: list[int] = []  # the answer in ids
        self._rated: list[Choice] = []
        self._stopped = False
        self.tokens: list[int] = []
        self.done = self.limit == 0
        self.cancelled = False  # any thread may ask for that, through `Scheduler.cancel`
        self.error: BaseException | None = None

    def turn(self, guesses: Sequence[int] = ()) -> Turn:
        """How to choose the token after the prompt, the tokens so far and `guesses`. It changes nothing."""
        before = () if self.sampler.steering is None else [*self.tokens, *guesses]
        return Turn(self.sampler, len(self.tokens) + len(guesses), before)

    def accept(self, choice: Choice) -> Answer | None:
        """Take the next token, and return what it adds to the answer, if anything."""
        if choice.token < 0:
            self.fail(self._no_token() if choice.error is None else choice.error)
            return None
        self._stopped = choice.token in self._ends
        token = None if self._stopped else choice.token
        if token is not None:
            self.tokens.append(token)
            if choice.logprob is not None:
                self._rated.append(choice)
        last = self._stopped or len(self.tokens) == self.limit
        if self._transcript is None:
            text, ids = "", [] if token is None else [token]
        else:
            text, ids = self._transcript.add(token, last)
            self._stopped |= self._transcript.stopped
        self._released += ids
        self.done = last or self._stopped
        return (text if self._in_text else ids) or None

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done = True

    def result(self) -> Answer:
        """The answer so far, or the request's error."""
        if self.error is not None:
            raise self.error
        return self._transcript.text if self._transcript and self._in_text else self._released

    def completion(self) -> Completion:
        """The answer of a request that is done, or its error."""
        self.result()
        text = None if self._transcript is None else self._transcript.text
        if text is None and self._vocabulary.has_tokenizer:
            detokenizer = Detokenizer(self._vocabulary, self.prompt)
            text = "".join(map(detokenizer.add, self.tokens)) + detokenizer.flush()
        rated = self.sampler.logprobs is not None
        return Completion(
            text,
            self.tokens,
            "stop" if self._stopped else "length",
            len(self.prompt),
            self.cached_tokens,
            [choice.logprob for choice in self._rated if choice.logprob is not None] if rated else None,
            [choice.likeliest or {} for choice in self._rated] if rated else None,
        )

    def _no_token(self) -> FloatingPointError:
        advice = "try a float32 cache"
        if self.sampler.steering is not None:
            advice = f"see that the bias, penalty and processors leave a finite maximum, or {advice}"
        return FloatingPointError(f"the logits of new token {len(self.tokens)} are NaN or infinite; {advice}")


class Event(NamedTuple):
    """A request has had a token chosen, or has ended, or both. Its last event is `done`."""

    request: Request
    piece: Answer | None  # what that adds to the answer
    done: bool


class Order(NamedTuple):
    """The requests of one call, and whether their prompts came as a list."""

    requests: list[Request]
    several: bool

    def result(self) -> Answer | list[Answer]:
        answers = [request.result() for request in self.requests]
        return answers if self.several else answers[0]

    def completion(self) -> Completion | list[Completion]:
        completions = [request.completion() for request in self.requests]
        return completions if self.several else completions[0]

    def pieces(self, events: Generator[Event, None, None]) -> Iterator[Piece | tuple[int, Piece]]:
        """The stream that callers see. A request's error is raised as soon as it comes, and ends the rest."""
        indices = {request: index for index, request in enumerate(self.requests)}
        with closing(events):
            for request, piece, done in events:
                parts: Sequence[Piece] = [piece] if isinstance(piece, str) else piece or ()
                for part in parts:
                    yield (indices[request], part) if self.several else part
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
    if is_conversation(given):
        several = False
    elif isinstance(given, list | tuple):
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
