"""A request's sampling settings and its random numbers. The device does the choosing."""

import numpy as np

from octavo.core import checks
from octavo.transformer.choice import GREEDY, NO_TOP_K, scale_for, searches_for

Draw = tuple[float, int, float, float]  # the fields of a DRAW


class Sampler:
    """Temperature, then top-k, then top-p. It draws one number a token, from a generator of its own."""

    def __init__(
        self, op: str, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        temperature = checks.real(op, "temperature", temperature, 0)
        top_k = NO_TOP_K if top_k is None else checks.integer(op, "top_k", top_k, 1)
        top_p = checks.positive(op, "top_p", top_p, most=1)
        seed = None if seed is None else checks.integer(op, "seed", seed, 0, 2**128)
        self.greedy = temperature == 0 or top_k == 1
        self.searches = 0
        if not self.greedy:
            self.searches = searches_for(top_k, top_p)
            self._settings = (scale_for(temperature), top_k, top_p)
            self._random = np.random.default_rng(seed)
            self._uniforms: list[float] = []

    def draw(self, index: int) -> Draw:
        """How new token number `index` is to be chosen. It is the same however often it is asked for."""
        if self.greedy:
            return GREEDY
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        return (*self._settings, self._uniforms[index])
