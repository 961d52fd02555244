"""The guesses that a scheduler's passes check.

A pass that is fed a request's last token and k guesses chooses k + 1 tokens, each as it would have been
chosen alone. They count up to the first that differs from its guess. So guesses can only cost time, and one
is made when it raises the tokens that are expected for the pass's cost.
"""

from octavo.engine.costs import Bargain, Chains, Workload, draft_cost
from octavo.engine.drafting import Draft, Drafted, Drafter
from octavo.engine.lookup import Lookup
from octavo.engine.network import Network
from octavo.engine.request import Request
from octavo.engine.shapes import GUESSING_ROWS, MOST_GUESSES

SURE = 0.75  # a lookup with this chance is preferred to the draft, since it is free


class Speculator:
    """It holds something for each request that has guessed, until it is told to `forget` it."""

    def __init__(self, network: Network) -> None:
        self._links = network.links
        self._workload = Workload(network)
        self._lookups: dict[Request, Lookup] = {}
        self._drafted: dict[Request, Drafted] = {}
        self._drafters: dict[Draft, Drafter] = {}

    def guesses(self, op: str, requests: dict[int, Request]) -> dict[int, list[int]]:
        """By row, what a pass in which these requests decode should check."""
        chains, drafts = self._look_up(requests)
        if not drafts and not any(chains.values()):
            return {}
        bargain = self._bargain(requests)
        for draft, rows in drafts.items():
            chains |= self._draft(op, draft, {row: requests[row] for row in rows}, chains, bargain)
        _, counts = bargain.best(chains)
        return {row: [guess.token for guess in chains[row][:count]] for row, count in counts.items()}

    def might_guess(self, requests: dict[int, Request]) -> bool:
        """Whether the pass after the one under way is likely to have guesses. It runs no draft."""
        chains, drafts = self._look_up(requests)
        if not drafts and not any(chains.values()):
            return False
        bargain = self._bargain(requests)
        for draft, rows in drafts.items():
            texts = {row: self._drafted.get(requests[row]) for row in rows}
            hopes = {row: text.renewed_hope() for row, text in texts.items() if text is not None}
            if len(hopes) < len(texts):  # it has yet to be tried
                return True
            cost = draft_cost(self._workload, self._drafters[draft].workload, len(hopes), bargain.keys)
            if bargain.worth_drafting(chains | {row: [] for row in hopes}, hopes, 0.0, cost):
                return True
        return bool(bargain.best(chains)[1])

    def forget(self, request: Request) -> None:
        """Let go of all that a request has had. A draft's cache goes back with its last request."""
        self._lookups.pop(request, None)
        if (drafted := self._drafted.pop(request, None)) is None:
            return
        self._drafters[request.draft].release(drafted)
        if all(other.draft is not request.draft for other in self._drafted):
            self._drafters.pop(request.draft).close()

    def _look_up(self, requests: dict[int, Request]) -> tuple[Chains, dict[Draft, list[int]]]:
        """For the rows that may guess: the guesses from their own texts, and the rows of each draft."""
        chains: Chains = {}
        drafts: dict[Draft, list[int]] = {}
        for row, request in requests.items() if len(requests) <= GUESSING_ROWS else ():
            if not (room := _room(request)):
                continue
            if (lookup := self._lookups.get(request)) is None:
                lookup = self._lookups[request] = Lookup(request.prompt)
            lookup.extend(request.tokens[lookup.added :])
            chains[row] = lookup.guesses(room)
            if request.draft is not None:
                drafts.setdefault(request.draft, []).append(row)
        return chains, drafts

    def _bargain(self, requests: dict[int, Request]) -> Bargain:
        keys = sum(len(request.prompt) + len(request.tokens) for request in requests.values())
        return Bargain(self._workload, len(requests), keys / len(requests))

    def _draft(
        self, op: str, draft: Draft, requests: dict[int, Request], chains: Chains, bargain: Bargain
    ) -> Chains:
        """A draft's guesses for the rows whose lookups are unsure, for as long as its passes pay."""
        if draft not in self._drafters:
            if (cache := draft.lend_cache(op)) is None:
                return {}
            self._drafters[draft] = Drafter(draft, cache, self._links)
        drafter = self._drafters[draft]
        texts = {}
        for row, request in requests.items():
            if request not in self._drafted:
                self._drafted[request] = Drafted(request.prompt, request.tokens, request.length)
            drafter.settle(self._drafted[request])
            if not chains[row] or chains[row][0].chance < SURE:
                texts[row] = self._drafted[request]
        hopes = {row: text.renewed_hope() for row, text in texts.items()}
        drafted: Chains = {row: [] for row in texts}
        spent = 0.0
        for passes in range(MOST_GUESSES):
            rows = [row for row in texts if passes < _room(requests[row]) and drafter.can_guess(texts[row])]
            if not rows:
                break
            cost = draft_cost(self._workload, drafter.workload, len(rows), bargain.keys)
            if not bargain.worth_drafting(chains | drafted, {row: hopes[row] for row in rows}, spent, cost):
                break
            for row, guess in drafter.guess(op, {row: texts[row] for row in rows}).items():
                drafted[row].append(guess)
            spent += cost
        return {row: chain for row, chain in drafted.items() if chain}


def _room(request: Request) -> int:
    """The most guesses that could still be of use to a request."""
    if not (request.speculate and request.sampler.may_guess):
        return 0
    return min(request.limit - len(request.tokens) - 1, MOST_GUESSES)
