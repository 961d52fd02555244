"""`Model`: a language model that is ready to run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, overload

import numpy as np

from octavo.attention.allocation import Layout
from octavo.checkpoints.messages import Messages, Tools, is_conversation
from octavo.checkpoints.recipe import Recipe
from octavo.checkpoints.text import Vocabulary
from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.core.device import device_named
from octavo.engine import scoring
from octavo.engine.answers import Answer, Completion
from octavo.engine.engine import DEFAULT_CAPACITY, Engine
from octavo.engine.network import Network, Segment
from octavo.engine.partition import whole_partition
from octavo.engine.request import Ids, Keywords, Options, Prompts, options_from, token_ids
from octavo.engine.steering import Processors
from octavo.models.config import architecture_of, parse_json
from octavo.transformer.cache import CacheAccess, StackCache

# Programs that use these families could always truncate a cache to any length, so theirs slide only if asked.
WHOLE_BY_DEFAULT = ("mistral", "qwen2", "qwen3")


class Model:
    """A language model; `load_model` makes one. Threads may share it, each with its own cache.

    On several ranks, every rank makes the same calls and gets the same results. On one rank it can be pickled
    and deep-copied: the copy has the same weights and device, and no executor.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def vocab_size(self) -> int:
        """The number of token ids, and of logits for each token."""
        return self._engine.architecture.vocab

    @property
    def context_length(self) -> int:
        """The most tokens of one sequence, prompt and answer together."""
        return self._engine.architecture.context

    @property
    def device(self) -> str:
        """Where it computes: "cpu" or "cuda:N"."""
        return self._engine.device.name

    @property
    def nbytes(self) -> int:
        """The memory that this rank's weights take."""
        return self._engine.nbytes

    def encode(self, text: str | Messages, *, chat: bool = False, tools: Tools | None = None) -> list[int]:
        """The token ids of a text, or of messages and the start of an answer in the model's chat template.

        With `chat`, a text is a user's message. `tools` are JSON schemas for the template. In a user's or a
        tool's message, text that spells a special token stays text.
        """
        op = "encode"
        if not isinstance(text, str) and not is_conversation(text):
            raise TypeError(f"{op}: text must be a str or a list of messages; got {text!r:.80}")
        return self._engine.vocabulary.encode(op, text, checks.flag(op, "chat", chat), tools)

    def decode(self, ids: Ids) -> str:
        """The text of one list of token ids, without special tokens."""
        return self._engine.vocabulary.decode(token_ids("decode", "ids", ids, self.vocab_size))

    def new_cache(
        self,
        capacity: int | None = None,
        *,
        batch: int = 1,
        page_size: int | None = None,
        n_pages: int | None = None,
        sliding: bool | None = None,
    ) -> StackCache:
        """A cache for `logits`: `batch` rows of `capacity` tokens (by default the context, up to 4096).

        If `sliding`, a layer with a window holds only that, which limits how far `truncate` can go back. That
        is the default, except for the families mistral, qwen2 and qwen3.
        """
        op = "new_cache"
        capacity = min(self.context_length, DEFAULT_CAPACITY) if capacity is None else capacity
        checks.integer(op, "capacity", capacity, 0, self.context_length)
        if sliding is None:
            sliding = self._engine.architecture.family not in WHOLE_BY_DEFAULT
        return self._engine.placed(op).new_cache(op, Layout(batch, capacity, page_size, n_pages), sliding)

    def logits(self, ids: Ids, *, cache: StackCache | None = None, row: int = 0) -> np.ndarray:
        """(tokens, vocab) float32, in host memory. With a cache, `ids` are appended to its `row`."""
        op = "logits"
        network = self._engine.placed(op)

        def checked() -> tuple[Segment, StackCache]:
            tokens = token_ids(op, "ids", ids, self.vocab_size)
            used = network.new_cache(op, Layout(1, len(tokens))) if cache is None else cache
            CacheAccess(checks.instance(op, "cache", used, StackCache)).check_fits(
                op, network.home, network.blocks
            )
            segment = Segment(checks.integer(op, "row", row, 0, len(used.lengths) - 1), tokens, len(tokens))
            length = used.lengths[segment.row] + len(tokens)
            if length > self.context_length:
                raise ValueError(f"{op}: {length} tokens exceed the model's context of {self.context_length}")
            return segment, used

        def summary(found: tuple[Segment, StackCache]) -> dict[str, int]:
            (index, tokens, _), used = found
            return {"ids": hash(tuple(tokens)), "the length": int(used.lengths[index]) + len(tokens)}

        with self._engine.turn(op):
            segment, used = (
                checked() if network.links is None else network.links.world.agree(op, checked, summary)
            )
            return network.logits(op, used, [segment])

    @overload
    def generate(
        self, prompt: str | Messages, max_new_tokens: int = ..., **options: Unpack[Keywords]
    ) -> str: ...

    @overload
    def generate(
        self, prompt: Sequence[int], max_new_tokens: int = ..., **options: Unpack[Keywords]
    ) -> list[int]: ...

    @overload
    def generate(self, prompt: Prompts, max_new_tokens: int = ..., **options: Unpack[Keywords]) -> Any: ...

    def generate(
        self,
        prompt: Prompts,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop_at_eos: bool = True,
        speculate: bool = True,
        draft: "Model | None" = None,
        tools: Tools | None = None,
        stop: str | Sequence[str] | None = None,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logits_processor: Processors | None = None,
    ) -> Answer | list[Answer]:
        """Continue text or token ids, or answer messages; or do so for a list of prompts, as one batch.

        Only the new part comes back, without the end-of-sequence token: ids for ids, and otherwise text.
        Messages, `chat` and `tools` are as in `encode`. The answer ends before any of the `stop` strings.

        Each prompt of a list is sampled as if alone, by these options in turn, which mean what they do in
        transformers: `logit_bias` (from token ids to numbers), `repetition_penalty`, `logits_processor`,
        `temperature` (0 is greedy), `top_k`, `top_p` and `min_p`. A processor, or each of a list of them,
        takes the ids so far, (1, tokens) int64, and the logits, (1, vocab) float32, and returns logits.

        With `speculate`, a pass also checks guesses at the next tokens, which come from the request's own
        text and from `draft`, a smaller model with the same vocabulary. On the CPU that changes no token.
        """
        op = "generate"
        options = _options_among(op, self._engine, locals())
        with self._engine.turn(op):
            order = self._engine.order(op, prompt, options)
            self._engine.finish(op, order.requests)
        return order.result()

    def stream(
        self,
        prompt: Prompts,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop_at_eos: bool = True,
        speculate: bool = True,
        draft: "Model | None" = None,
        tools: Tools | None = None,
        stop: str | Sequence[str] | None = None,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logits_processor: Processors | None = None,
    ) -> Iterator[Any]:
        """`generate`, as pieces of text or single ids as they come. A list gives (index, piece).

        The arguments are checked at once. The work is done as the pieces are asked for.
        """
        op = "stream"
        self._engine.placed(op)
        options = _options_among(op, self._engine, locals())
        with self._engine.turn(op):
            order = self._engine.order(op, prompt, options)
        return order.pieces(self._engine.events(op, order.requests))

    @overload
    def complete(
        self,
        prompt: str | Messages | Sequence[int],
        max_new_tokens: int = ...,
        *,
        logprobs: int | None = ...,
        **options: Unpack[Keywords],
    ) -> Completion: ...

    @overload
    def complete(
        self,
        prompt: Prompts,
        max_new_tokens: int = ...,
        *,
        logprobs: int | None = ...,
        **options: Unpack[Keywords],
    ) -> Any: ...

    def complete(
        self,
        prompt: Prompts,
        max_new_tokens: int = 128,
        *,
        logprobs: int | None = None,
        **options: Unpack[Keywords],
    ) -> Completion | list[Completion]:
        """`generate`, giving a `Completion` for each prompt: text, ids, why it ended, and counts of tokens.

        With `logprobs`, it also has each token's log-probability, and those of that many of the likeliest
        tokens in its place (0 to 64).
        """
        op = "complete"
        chosen = options_of(op, self._engine, max_new_tokens, options)._replace(logprobs=logprobs)
        with self._engine.turn(op):
            order = self._engine.order(op, prompt, chosen)
            self._engine.finish(op, order.requests)
        return order.completion()

    def score(self, pairs: scoring.Pairs) -> list[list[float]]:
        """For each (context, continuation), the log-probability of each token of the continuation.

        Either is text or token ids, and a context may also be messages, which the continuation then answers.
        """
        with self._engine.turn("score"):
            return scoring.score("score", self._engine, pairs)

    def __repr__(self) -> str:
        architecture = self._engine.architecture
        recipe = self._engine.recipe
        weights = f"bits={recipe.bits}, group_size={recipe.group_size}" + ", rotated" * recipe.rotated
        if recipe.budget is not None:
            weights = f"budget={recipe.budget:g}"
        weights = recipe.foreign or weights
        return (
            f"Model({architecture.family}, layers={architecture.n_layers}, {weights}, device={self.device!r})"
        )

    def __copy__(self) -> Self:
        return type(self)(self._engine)

    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        if engine.links is not None:
            raise TypeError("a Model on several ranks cannot be copied or pickled; load it again on each")
        return {
            "files": engine.vocabulary.files,
            "weights": engine.network.weights_on(CPU),
            "recipe": engine.recipe._asdict(),
            "device": self.device,
            "precision": engine.network.precision,
            "kv_dtype": engine.network.kv_dtype,
            "nbytes": engine.nbytes,
            "reuse_bytes": engine.reuse_bytes,
            "context_length": self.context_length,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The weights go to the device when they are first needed."""
        op = "unpickle"
        folder = Path("the copied model")
        architecture = architecture_of(op, parse_json(folder / "config.json", state["files"]["config.json"]))
        architecture = architecture.with_context(op, state.get("context_length"))
        network = Network(
            whole_partition(architecture), state["weights"], CPU, state["precision"], state["kv_dtype"]
        )
        vocabulary = Vocabulary(folder, state["files"])
        self._engine = Engine(
            network,
            device_named(op, state["device"]),
            vocabulary,
            Recipe(**state["recipe"]),
            state["reuse_bytes"],
        )
        self._engine.nbytes = state["nbytes"]


def engine_of(model: Model) -> Engine:
    """The library's way into a model, for the executor and the command line."""
    return model._engine


def options_of(op: str, engine: Engine, max_new_tokens: int, keywords: Keywords) -> Options:
    """The options of a call. A draft must be fit to guess for `engine`."""
    draft = None
    if keywords.get("draft") is not None:
        draft = engine_of(checks.instance(op, "draft", keywords["draft"], Model))
        engine.check_draft(op, draft)
    return options_from(op, max_new_tokens, keywords, draft)


def _options_among(op: str, engine: Engine, arguments: dict[str, Any]) -> Options:
    """Those of a method that names every keyword in its signature, from its local variables."""
    keywords: Any = {name: arguments[name] for name in Keywords.__annotations__}
    return options_of(op, engine, arguments["max_new_tokens"], keywords)
