"""Choosing a token from logits."""

from typing import Any

import numpy as np

from octavo.core import checks


class Sampler:
    """Temperature, then top-k, then top-p. It draws one number a token, from a generator of its own."""

    def __init__(self, op: str, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        self._temperature = checks.real(op, "temperature", temperature, 0)
        self._top_k = None if top_k is None else checks.integer(op, "top_k", top_k, 1)
        self._top_p = checks.positive(op, "top_p", top_p, most=1)
        self.greedy = self._temperature == 0 or self._top_k == 1
        seed = None if seed is None else checks.integer(op, "seed", seed, 0, 2**128)
        self._random = None if self.greedy else np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> int:
        """-1 if the logits are not numbers."""
        if not np.isfinite(peak := logits.max()):
            return -1
        if self._random is None:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - peak) / self._temperature)
        if self._top_p < 1:
            total = weights.sum()
            # Tokens below this floor weigh less than 1 - top_p together, so only the others need sorting.
            likely = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights) / 2)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            order = order[: np.searchsorted(weights[order].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        edges = weights.cumsum()
        return int(tokens[np.searchsorted(edges, self._random.random() * edges[-1], side="right")])
