"""What a request does to its logits before a token is chosen: bias, repetition penalty, and processors."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from octavo.core import checks
from octavo.core.records import ArrayLike
from octavo.transformer.args import EDIT

Processor: TypeAlias = Callable[[ArrayLike, ArrayLike], ArrayLike]  # ids (1, n) and logits (1, vocab)
Processors: TypeAlias = Processor | Sequence[Processor]

NO_EDITS = np.zeros(0, EDIT)
LEAST_PENALTY = float(np.finfo(np.float32).tiny)


class Steering:
    """They apply in that order, as in transformers. It keeps no state: each call is told the new tokens."""

    def __init__(
        self,
        op: str,
        vocab: int,
        prompt: list[int],
        repetition_penalty: float,
        logit_bias: Mapping[int, float] | None,
        logits_processor: Processors | None,
    ) -> None:
        self._op = op
        self._prompt = prompt
        self._penalty = checked_penalty(op, repetition_penalty)
        self._in_prompt = np.unique(np.array(prompt if self._penalty != 1 else [], np.int32))
        self._biases = _checked_biases(op, vocab, logit_bias)
        self.processors = _checked_processors(op, logits_processor)
        self.active = bool(self._penalty != 1 or len(self._biases) or self.processors)

    def edits(self, tokens: Sequence[int]) -> np.ndarray:
        """The EDITs of the logits that follow the prompt and `tokens`."""
        if self._penalty == 1:
            return self._biases
        seen = np.concatenate([self._in_prompt, np.array(tokens, np.int32)])
        edited = np.union1d(seen, self._biases["token"])
        edits = np.empty(len(edited), EDIT)
        edits["token"] = edited
        edits["bias"] = 0
        edits["penalty"] = 1
        edits[np.searchsorted(edited, self._biases["token"])] = self._biases
        edits["penalty"][np.searchsorted(edited, seen)] = self._penalty
        return edits

    def process(self, tokens: Sequence[int], logits: np.ndarray) -> np.ndarray:
        """What the processors make of `logits`, (1, vocab) float32, which they may change."""
        ids = np.array([[*self._prompt, *tokens]], np.int64)
        for processor in self.processors:
            wrap = sys.modules["torch"].from_numpy if _wants_tensors(processor) else np.asarray
            result = processor(wrap(ids), wrap(logits))
            if (shape := tuple(getattr(result, "shape", ()))) not in (logits.shape, logits.shape[1:]):
                raise ValueError(
                    f"{self._op}: a logits_processor must return logits of shape {logits.shape}; "
                    f"got {shape or type(result).__name__}"
                )
            logits = np.asarray(result).astype(np.float32).reshape(logits.shape)
        return logits


def checked_penalty(op: str, penalty: float) -> float:
    return max(checks.positive(op, "repetition_penalty", penalty), LEAST_PENALTY)


def _checked_biases(op: str, vocab: int, logit_bias: Mapping[int, float] | None) -> np.ndarray:
    if logit_bias is None:
        return NO_EDITS
    if not isinstance(logit_bias, Mapping):
        raise TypeError(f"{op}: logit_bias must map token ids to numbers; got {type(logit_bias).__name__}")
    edits = []
    for key, bias in logit_bias.items():
        token = checks.integer(op, "a token of logit_bias", key, 0, vocab - 1)
        bans = isinstance(bias, float | np.floating) and bias == -math.inf
        edits.append((token, bias if bans else checks.real(op, f"logit_bias[{token}]", bias), 1.0))
    if sum(bias == -math.inf for _, bias, _ in edits) == vocab:
        raise ValueError(f"{op}: logit_bias bans every token")
    return np.array(edits, EDIT)


def _checked_processors(op: str, given: Processors | None) -> list[Processor]:
    processors = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    for processor in processors:
        if not callable(processor):
            raise TypeError(
                f"{op}: logits_processor must be a function of ids and logits, or a list of them; "
                f"got {type(processor).__name__}"
            )
    return processors


def _wants_tensors(processor: Processor) -> bool:
    """Whether it is a `transformers.LogitsProcessor`. Whoever made one has imported that, and PyTorch."""
    module = sys.modules.get("transformers.generation.logits_process")
    return module is not None and isinstance(processor, module.LogitsProcessor)
