"""The few shapes that a model's passes are rounded up to, so that a plan serves many of them."""

from collections.abc import Iterator
from typing import NamedTuple

from octavo.attention.args import Extent, rounded_keys
from octavo.core.arithmetic import round_up
from octavo.transformer.args import SEARCHES

# The most tokens of a pass, which bounds its buffers. A GPU needs more to fill its multiprocessors.
PASS_TOKENS = {"cpu": 512, "cuda": 2048}
PASS_LOGITS = 512  # the most rows of logits that a pass makes
MOST_GUESSES = 15  # of one request in one pass
GUESSING_ROWS = 16  # a busier pass has no guesses
LOGITS = -2  # in place of a number of searches: the pass gives logits
GREEDY_ONLY = -1  # and here, each row's maximum


class PassShape(NamedTuple):
    """All that a plan depends on, besides its weights and its cache. Each count is a bound."""

    tokens: int
    wanted: int  # rows of logits
    picks: bool  # whether those are for only some of the tokens
    extent: Extent
    searches: int  # that the sampler may make, or LOGITS or GREEDY_ONLY


def power_of_two(count: int) -> int:
    """The least that is at least `count`; 0 for 0."""
    return count and 1 << (count - 1).bit_length()


def size_class(kind: str, count: int, decoding: bool) -> int:
    """`count` tokens, rounded up for a device of this kind.

    Padding costs the CPU as much as real tokens do, so its decode steps, which repeat, get the finest
    classes. A GPU's products take as long for 5 tokens as for 8.
    """
    if count <= 8:
        return count if kind == "cpu" and (decoding or count <= 4) else power_of_two(count)
    step = power_of_two(count) // 16  # eight classes for each doubling
    return round_up(count, step if kind == "cpu" and decoding else max(step, 8))


def shape_for(kind: str, counts: list[int], wanted: int, keys: int, searches: int) -> PassShape:
    """The shape of a pass over sequences of `counts` tokens. `keys` is already a bound."""
    total = sum(counts)
    decoding = total == len(counts)
    tokens = size_class(kind, total, decoding)
    if decoding:
        extent = Extent(tokens, 1, 1, keys)
    else:
        lines = len(counts) if len(counts) == 1 else max(power_of_two(len(counts)), 8)
        # The CPU passes over tasks that a loose bound leaves empty. A GPU would launch blocks for them.
        queries = tokens if kind == "cpu" and lines <= 8 else min(power_of_two(max(counts)), tokens)
        extent = Extent(lines, queries, queries, keys)
    if searches >= 0 and (kind == "cpu" or not decoding):  # only a GPU's decode step notices idle searches
        searches = SEARCHES
    if wanted == total:
        return PassShape(tokens, tokens, False, extent, searches)
    if wanted > 1:
        wanted = min(max(power_of_two(wanted), 8), tokens)
    return PassShape(tokens, wanted, True, extent, searches)


def decode_shapes(kind: str, most_rows: int, keys: int) -> set[PassShape]:
    """Those of greedy decode steps."""
    classes = {min(size_class(kind, rows, True), most_rows) for rows in range(1, most_rows + 1)}
    return {shape_for(kind, [1] * rows, rows, keys, GREEDY_ONLY) for rows in classes}


def telling_shapes(
    kind: str, most_tokens: int, most_rows: int, capacity: int, searches: int
) -> set[PassShape]:
    """Shapes that between them reach every kernel of the passes within these limits.

    Products choose their kernels by the tokens, and attention by the extent, so each of those goes through
    all its classes while the others stay at their ends.
    """
    key_classes = sorted({min(rounded_keys(keys), capacity) for keys in _doublings(capacity)})
    ends = (key_classes[0], key_classes[-1])
    most_rows = min(most_rows, most_tokens)
    shapes = {shape_for(kind, [1], 1, ends[0], searches)}
    for keys in ends:
        shapes |= decode_shapes(kind, most_rows, keys)
    for rows in _doublings(most_rows):
        shapes |= {shape_for(kind, [1] * rows, rows, keys, GREEDY_ONLY) for keys in key_classes}
    for tokens in {min(size_class(kind, tokens, False), most_tokens) for tokens in range(2, most_tokens + 1)}:
        shapes |= {shape_for(kind, [tokens], 1, keys, GREEDY_ONLY) for keys in ends}
    for rows in {min(8, most_rows), most_rows}:
        for prompt in _doublings(most_tokens - rows + 1):
            counts = [prompt] + [1] * (rows - 1)
            shapes |= {shape_for(kind, counts, rows, keys, GREEDY_ONLY) for keys in ends}
    for rows in {1, min(2, most_rows), min(GUESSING_ROWS, most_rows)}:
        for count in _doublings(min(MOST_GUESSES + 1, capacity)):
            for counts in ([count] + [1] * (rows - 1), [count] * rows):
                shapes |= {shape_for(kind, counts, sum(counts), keys, GREEDY_ONLY) for keys in ends}
    return shapes


def _doublings(most: int) -> Iterator[int]:
    """1, 2, 4 and so on, and `most` itself."""
    yield from (1 << power for power in range((most - 1).bit_length()))
    yield most
