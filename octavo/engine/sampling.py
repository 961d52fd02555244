"""A request's sampling settings and its random numbers. The device does the choosing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.core import checks
from octavo.engine.steering import Steering
from octavo.transformer.choice import GREEDY, NO_TOP_K, scale_for, searches_for

Draw = tuple[float, int, float, float, float]  # the fields of a DRAW


class Sampler:
    """Steering, temperature, top-k, top-p and min-p, in turn. Each token has a random number of its own.

    `logprobs`, unless it is None, asks for each token's log-probability and for that many of the likeliest.
    """

    def __init__(
        self,
        op: str,
        temperature: float,
        top_k: int | None,
        top_p: float,
        seed: int | None,
        min_p: float = 0.0,
        steering: Steering | None = None,
        logprobs: int | None = None,
    ) -> None:
        temperature = checks.real(op, "temperature", temperature, 0)
        top_k = NO_TOP_K if top_k is None else checks.integer(op, "top_k", top_k, 1)
        top_p = checks.positive(op, "top_p", top_p, most=1)
        min_p = checks.real(op, "min_p", min_p, 0, 1)
        seed = None if seed is None else checks.integer(op, "seed", seed, 0, 2**128)
        self.steering = steering if steering is not None and steering.active else None
        self.logprobs = logprobs
        self.plain = self.steering is None and logprobs is None  # whether a pass's own plan can choose
        # A processor may have state, so it must see each position once, and never a wrong guess.
        self.may_guess = self.steering is None or not self.steering.processors
        self.greedy = temperature == 0 or top_k == 1
        self.searches = 0
        if not self.greedy:
            self.searches = searches_for(top_k, top_p)
            self._settings = (scale_for(temperature), top_k, top_p, min_p)
            self._random = np.random.default_rng(seed)
            self._uniforms: list[float] = []

    def draw(self, index: int) -> Draw:
        """How new token number `index` is to be chosen. It is the same however often it is asked for."""
        if self.greedy:
            return GREEDY
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        return (*self._settings, self._uniforms[index])


class Turn(NamedTuple):
    """A token to choose from one row of logits."""

    sampler: Sampler
    number: int  # among its request's new tokens
    before: Sequence[int] = ()  # the new tokens before it, if the sampler has steering
    given: int | None = None  # the token, if it is only to be rated. Then so are all of its pass


class Choice(NamedTuple):
    """What came of a turn."""

    token: int  # -1 if the logits were NaN or infinite, or if there is an error
    logprob: float | None = None  # if the sampler asks for them
    likeliest: dict[int, float] | None = None
    error: Exception | None = None  # of a processor
