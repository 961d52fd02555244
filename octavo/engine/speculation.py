"""Deciding which guesses a pass checks.

A pass that is fed a request's last token and k guesses chooses k + 1 tokens, each as it would have been
chosen alone. They count up to the first that differs from its guess. So guesses can only cost time, and one
is made when it raises the tokens that are expected for the pass's cost. Costs come from counts and never from
a clock, so that ranks agree and a call repeats.
"""

from collections import Counter
from functools import cache
from itertools import accumulate
from math import prod
from operator import mul

from octavo.core.arithmetic import round_up
from octavo.core.dtypes import BITS
from octavo.engine.drafting import RECOVERY, Draft, Drafted, Drafter
from octavo.engine.lookup import Guess, Lookup
from octavo.engine.network import Network
from octavo.engine.request import Request
from octavo.engine.shapes import GUESSING_ROWS, MOST_GUESSES, size_class
from octavo.models.tensors import model_tensors
from octavo.quant.stored import contents

SURE = 0.75  # a lookup with this chance is preferred to the draft, since it is free
# What guesses must gain. On a GPU, the host has to see a pass's tokens before it can queue the next.
MARGIN = {"cpu": 1.03, "cuda": 1.35}
GPU_DRAFT_LATENCY = 0.15  # that a draft's pass costs there besides its weights, in decode steps

Chains = dict[int, list[Guess]]  # by row


@cache
def pass_cost(kind: str, tokens: int, guessing: bool) -> float:
    """The time of a pass, in decode steps of one row.

    On the CPU, up to four tokens of int8 weights are multiplied in little more time than the weights take to
    arrive, and from there on each tile of four costs as much again. A GPU has far more arithmetic to spare.
    """
    tokens = size_class(kind, tokens, not guessing)
    if kind == "cuda":
        return 1 + (tokens - 1) / 64
    return 1 + 0.12 * (tokens - 1) if tokens <= 4 else 0.27 * round_up(tokens, 4)


def draft_cost(network: Network, draft: Network) -> float:
    """The time of a draft's decode step, in those of the main model. Every rank gets the same figure."""

    def bits_read(one: Network) -> float:
        tensors = model_tensors(one.architecture, own_head=False).values()
        ranks = 1 if one.links is None else one.links.world.size // one.stages
        return sum(prod(tensor.shape) for tensor in tensors) * _bits(one) / ranks

    latency = GPU_DRAFT_LATENCY if network.home.kind == "cuda" else 0.0
    return bits_read(draft) / bits_read(network) + latency


def _bits(network: Network) -> int:
    """Of a weight in its layers."""
    return BITS[contents(network.blocks.layers[0]["qkv"]).code]


class Speculator:
    """The guesses of one scheduler's requests."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._kind = network.home.kind
        self._margin = MARGIN[self._kind]
        self._lookups: dict[Request, Lookup] = {}
        self._drafted: dict[Request, Drafted] = {}
        self._drafters: dict[Draft, tuple[Drafter, float]] = {}  # each with the cost of its pass

    def guesses(self, op: str, requests: dict[int, Request]) -> dict[int, list[int]]:
        """By row, what a pass in which these requests decode should check."""
        rows = len(requests)
        guessing = self._guessing(requests)
        chains = {row: self._look_up(request) for row, request in guessing.items()}
        for draft in dict.fromkeys(request.draft for request in guessing.values()):
            if draft is not None:
                self._draft(op, draft, {r: q for r, q in guessing.items() if q.draft is draft}, chains, rows)
        _, counts = self._best(chains, rows)
        return {row: [guess.token for guess in chains[row][:count]] for row, count in counts.items()}

    def might_guess(self, requests: dict[int, Request]) -> bool:
        """Whether the pass after the one under way is likely to have guesses. It runs no draft."""
        guessing = self._guessing(requests)
        chains = {row: self._look_up(request) for row, request in guessing.items()}
        for row, request in guessing.items():
            if (drafted := self._drafted.get(request)) is not None:
                drafted.overall.fade(RECOVERY)
                cost = self._drafters[request.draft][1]
                if self._worth_drafting(chains, {row: drafted.hope}, len(requests), 0.0, cost):
                    return True
            elif request.draft is not None:
                return True
        return bool(self._best(chains, len(requests))[1])

    def forget(self, request: Request) -> None:
        """Let go of all that a request has had. A draft's cache goes back with its last request."""
        self._lookups.pop(request, None)
        if (drafted := self._drafted.pop(request, None)) is None:
            return
        drafter, _ = self._drafters[request.draft]
        drafter.release(drafted)
        if all(other.draft is not request.draft for other in self._drafted):
            del self._drafters[request.draft]
            drafter.close()

    def _guessing(self, requests: dict[int, Request]) -> dict[int, Request]:
        """Those that may guess; none if the pass is so busy that even right guesses would gain nothing."""
        rows = len(requests)
        if rows > GUESSING_ROWS:
            return {}
        guessing = {row: request for row, request in requests.items() if _room(request)}
        plain = self._margin * self._speed(rows, 0, 0.0)
        if guessing and any(self._speed(rows, count, count) > plain for count in range(1, MOST_GUESSES + 1)):
            return guessing
        return {}

    def _look_up(self, request: Request) -> list[Guess]:
        if (lookup := self._lookups.get(request)) is None:
            lookup = self._lookups[request] = Lookup(request.prompt)
        lookup.extend(request.tokens[len(lookup.tokens) - len(request.prompt) :])
        return lookup.guesses(_room(request))

    def _draft(self, op: str, draft: Draft, requests: dict[int, Request], chains: Chains, rows: int) -> None:
        """Put the draft's guesses in place of unsure lookups, for as long as one more pass of it pays."""
        if draft not in self._drafters:
            if (cache := draft.lend_cache(op)) is None:
                return
            cost = draft_cost(self._network, cache.network)
            self._drafters[draft] = (Drafter(draft, cache, self._network.links), cost)
        drafter, cost = self._drafters[draft]
        texts = {}
        for row, request in requests.items():
            if request not in self._drafted:
                self._drafted[request] = Drafted(request.prompt, request.tokens, request.length)
            drafter.settle(self._drafted[request])
            if not chains[row] or chains[row][0].chance < SURE:
                texts[row] = self._drafted[request]
        drafted: Chains = {row: [] for row in texts}
        for passes in range(MOST_GUESSES):
            texts = {
                row: text
                for row, text in texts.items()
                if passes < _room(requests[row]) and drafter.can_guess(text)
            }
            hopes = {row: text.hope for row, text in texts.items()}
            if not hopes or not self._worth_drafting(chains | drafted, hopes, rows, passes * cost, cost):
                break
            for row, guess in zip(texts, drafter.guess(op, list(texts.values())), strict=True):
                drafted[row] += [] if guess is None else [guess]
        chains.update({row: chain for row, chain in drafted.items() if chain})

    def _worth_drafting(
        self, chains: Chains, hopes: dict[int, float], rows: int, spent: float, cost: float
    ) -> bool:
        """Whether one or two more passes of a draft promise more speed. `hopes` has their chances by row."""
        cost *= pass_cost(self._kind, len(hopes), False)
        now, _ = self._best(chains, rows, spent)
        for passes in (1, 2):
            longer = {row: chains[row] + [Guess(0, hope)] * passes for row, hope in hopes.items()}
            if self._best(chains | longer, rows, spent + passes * cost)[0] > now:
                return True
        return False

    def _best(self, chains: Chains, rows: int, spent: float = 0.0) -> tuple[float, dict[int, int]]:
        """The best speed that is to be expected after `spent` on drafts, and each row's guesses for it."""
        offers = [
            (chance, row)
            for row, chain in chains.items()
            for chance in accumulate((guess.chance for guess in chain), mul)
        ]
        offers.sort(reverse=True)
        best = self._margin * self._speed(rows, 0, 0.0, spent)
        taken = 0
        for count, hits in enumerate(accumulate(chance for chance, _ in offers), 1):
            if (speed := self._speed(rows, count, hits, spent)) > best:
                best = speed
                taken = count
        return best, Counter(row for _, row in offers[:taken])

    def _speed(self, rows: int, guesses: int, hits: float, spent: float = 0.0) -> float:
        """Tokens in the time of a decode step."""
        return (rows + hits) / (pass_cost(self._kind, rows + guesses, guesses > 0) + spent)


def _room(request: Request) -> int:
    """The most guesses that could still be of use to a request."""
    if not (request.speculate and request.sampler.may_guess):
        return 0
    return min(request.limit - len(request.tokens) - 1, MOST_GUESSES)
