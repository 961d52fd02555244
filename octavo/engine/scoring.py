"""The log-probabilities of given continuations. They are rated on the device, in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from octavo.attention.allocation import Layout
from octavo.attention.sliding import SPARE_TOKENS
from octavo.core.arithmetic import ceil_div
from octavo.engine.engine import DEFAULT_CAPACITY, MAX_ROWS, PAGE_SIZE, Engine
from octavo.engine.network import Network, Segment
from octavo.engine.request import Ids, Prompt, prompt_ids, token_ids
from octavo.engine.sampling import Sampler, Turn
from octavo.engine.shapes import PASS_LOGITS
from octavo.transformer.cache import CacheAccess, StackCache

Pairs: TypeAlias = Sequence[tuple[Prompt, str | Ids]]


class _Pair(NamedTuple):
    place: int  # among the caller's
    fed: list[int]  # the context, and all but the last of the continuation
    continuation: list[int]

    @property
    def pages(self) -> int:
        return ceil_div(len(self.fed), PAGE_SIZE)


def score(op: str, engine: Engine, given: Pairs) -> list[list[float]]:
    """For each pair, the log-probability of each token of its continuation."""
    network = engine.placed(op)

    def checked() -> list[_Pair]:
        if not isinstance(given, list | tuple):
            raise TypeError(f"{op}: pairs must be a list of (context, continuation); got {given!r:.80}")
        return [_checked_pair(op, engine, place, pair) for place, pair in enumerate(given)]

    def summary(pairs: list[_Pair]) -> dict[str, int]:
        return {"the pairs": hash(tuple((tuple(pair.fed), tuple(pair.continuation)) for pair in pairs))}

    pairs = checked() if engine.links is None else engine.links.world.agree(op, checked, summary)
    results: list[list[float]] = [[] for _ in pairs]
    batches = list(_batches([pair for pair in pairs if pair.continuation]))
    if not batches:
        return results
    capacity = max(len(pair.fed) for batch in batches for pair in batch)
    pages = max(sum(pair.pages for pair in batch) for batch in batches)
    layout = Layout(max(map(len, batches)), capacity, PAGE_SIZE, pages)
    cache = network.new_cache(op, layout, sliding=capacity > DEFAULT_CAPACITY)
    for batch in batches:
        cache.reset()
        for first in range(0, max(len(pair.continuation) for pair in batch), PASS_LOGITS):
            for place, logprob in _rated(op, network, cache, batch, first):
                results[place].append(logprob)
    return results


def _rated(
    op: str, network: Network, cache: StackCache, batch: list[_Pair], first: int
) -> Iterator[tuple[int, float]]:
    """(place, log-probability) for up to PASS_LOGITS tokens of each continuation, from `first` on."""
    rater = Sampler(op, 0.0, None, 1.0, None, logprobs=0)
    segments = []
    turns = []
    places = []
    for row, (place, fed, continuation) in enumerate(batch):
        tokens = continuation[first : first + PASS_LOGITS]
        stop = len(fed) - len(continuation) + first + len(tokens)
        _read_ahead(op, network, cache, row, fed[: stop - len(tokens)])
        segments.append(Segment(row, fed[cache.lengths[row] : stop], len(tokens)))
        turns += [Turn(rater, 0, given=token) for token in tokens]
        places += [place] * len(tokens)
    for place, choice in zip(places, network.start(op, cache, segments, turns).choices(), strict=True):
        if choice.token < 0 or choice.logprob is None:
            cause = f"the logits of pairs[{place}] are NaN or infinite; try a float32 cache"
            raise FloatingPointError(f"{op}: {cause}")
        yield place, choice.logprob


def _read_ahead(op: str, network: Network, cache: StackCache, row: int, context: list[int]) -> None:
    """If the cache slides, append a long context in pieces, for which its windows need little room."""
    if CacheAccess(cache).sliding_pools:
        for start in range(cache.lengths[row], len(context) - SPARE_TOKENS + 1, SPARE_TOKENS):
            network.logits(op, cache, [Segment(row, context[start : start + SPARE_TOKENS], 0)])


def _checked_pair(op: str, engine: Engine, place: int, pair: tuple[Prompt, str | Ids]) -> _Pair:
    name = f"pairs[{place}]"
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise TypeError(f"{op}: {name} must be (context, continuation); got {pair!r:.80}")
    architecture = engine.architecture
    vocabulary = engine.vocabulary
    before, after = pair
    context = prompt_ids(op, f"the context of {name}", before, vocabulary, architecture.vocab)
    if isinstance(after, str):
        after = vocabulary.encode_after(op, before if isinstance(before, str) else None, after)
    continuation = token_ids(op, f"the continuation of {name}", after, architecture.vocab)
    fed = context + continuation[:-1]
    if len(fed) > architecture.context:
        raise ValueError(
            f"{op}: the {len(context) + len(continuation)} tokens of {name} "
            f"exceed the model's context of {architecture.context}"
        )
    return _Pair(place, fed, continuation)


def _batches(pairs: list[_Pair]) -> Iterator[list[_Pair]]:
    """Runs of pairs whose cache and logits are of bounded size. A longer pair is alone."""
    batch: list[_Pair] = []
    for pair in pairs:
        pages = pair.pages + sum(other.pages for other in batch)
        logits = len(pair.continuation) + sum(len(other.continuation) for other in batch)
        if batch and (len(batch) == MAX_ROWS or pages * PAGE_SIZE > DEFAULT_CAPACITY or logits > PASS_LOGITS):
            yield batch
            batch = []
        batch.append(pair)
    if batch:
        yield batch
