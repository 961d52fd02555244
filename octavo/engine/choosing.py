"""From rows of logits to choices, where a pass's own plan cannot make them.

That is so with steering, with log-probabilities, and on several ranks. The kernels are queued behind the pass
that makes the logits. Only tokens and log-probabilities come back, and the rows that a processor must see.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from octavo.core.device import Device, Workspace
from octavo.core.records import Array
from octavo.engine.sampling import Choice, Turn
from octavo.engine.shapes import GREEDY_ONLY
from octavo.engine.steering import NO_EDITS
from octavo.parallel.group import Group
from octavo.transformer.args import DRAW
from octavo.transformer.choice import choice_steps
from octavo.transformer.logits import edit_steps, packed_edits, rating_steps, rating_words, read_ratings

Pending: TypeAlias = Callable[[], list[Choice]]  # waits for queued choices


def searches_of(turns: Sequence[Turn]) -> int:
    """The searches of a pass that serves these turns."""
    return max((turn.sampler.searches for turn in turns if not turn.sampler.greedy), default=GREEDY_ONLY)


def draws_of(turns: Sequence[Turn], searches: int) -> np.ndarray:
    """The words of a DRAW for each turn; none if the pass makes no draws."""
    draws = [turn.sampler.draw(turn.number) for turn in turns] if searches >= 0 else []
    return np.array(draws, DRAW).view(np.int32)


def fetch_tokens(device: Device, tokens: Array, count: int) -> Pending:
    """Queue the download of the first `count` of `tokens`."""
    download = device.start_download(tokens)
    return lambda: [Choice(token) for token in download()[:count].tolist()]


def choose(workspace: Workspace, logits: Array, turns: Sequence[Turn]) -> Pending:
    """Queue a choice for each turn, from its row of `logits`, which stay as they are."""
    device = workspace.device
    tokens = workspace.array("tokens", (len(turns),), np.int32)
    errors: dict[int, Exception] = {}
    if turns[0].given is not None:
        device.write(tokens, np.array([turn.given for turn in turns], np.int32))
    else:
        steered = _steered(workspace, logits, turns, errors)
        searches = searches_of(turns)
        draws = None if searches == GREEDY_ONLY else _sent(workspace, "draws", draws_of(turns, searches))
        device.run(choice_steps(workspace, steered, tokens, draws, max(searches, 0)))
    if all(turn.sampler.logprobs is None for turn in turns):
        pending = fetch_tokens(device, tokens, len(turns))
    else:
        pending = _rate(workspace, logits, tokens, turns)
    return lambda: [Choice(-1, error=errors[i]) if i in errors else c for i, c in enumerate(pending())]


def agreed(op: str, world: Group, choices: list[Choice]) -> list[Choice]:
    """Each rank has run its own processors. Where they have not chosen alike, the turn fails on all."""
    reports = world.exchange([choice.token for choice in choices])
    results = []
    for choice, *tokens in zip(choices, *reports, strict=True):
        if choice.error is None and len(set(tokens)) > 1:
            cause = f"{op}: a logits_processor must do the same on every rank; they chose {tokens}"
            results.append(Choice(-1, error=RuntimeError(f"{cause}, where -1 is a failure")))
        else:
            results.append(choice)
    return results


def load_kernels(device: Device) -> None:
    """Compile and load those that only `choose` launches."""
    with device.current():
        logits = device.empty((1, 1), np.float32)
        words = device.empty((rating_words(0),), np.int32)
        device.program(
            edit_steps(device, logits, words, logits) + rating_steps(device, logits, words, 0, words)
        )


def _sent(workspace: Workspace, name: str, words: np.ndarray) -> Array:
    array = workspace.array(name, words.shape, np.int32)
    workspace.device.write(array, words)
    return array


def _steered(
    workspace: Workspace, logits: Array, turns: Sequence[Turn], errors: dict[int, Exception]
) -> Array:
    """The logits to choose from. What a row's processor raises goes into `errors`."""
    device = workspace.device
    steerings = [turn.sampler.steering for turn in turns]
    if not any(steerings):
        return logits
    edits = [NO_EDITS if s is None else s.edits(t.before) for s, t in zip(steerings, turns, strict=True)]
    steered = workspace.array("steered logits", logits.shape, np.float32)
    device.run(edit_steps(device, logits, _sent(workspace, "edits", packed_edits(edits)), steered))
    for index, steering in enumerate(steerings):
        if steering is not None and steering.processors:
            row = steered[index : index + 1]
            copy = np.array(device.download(row))
            try:
                processed = steering.process(turns[index].before, copy)
            except Exception as error:  # it fails its own request, and no other of the pass
                errors[index] = error
            else:
                device.write(row, processed)
    return steered


def _rate(workspace: Workspace, logits: Array, tokens: Array, turns: Sequence[Turn]) -> Pending:
    device = workspace.device
    counts = [turn.sampler.logprobs for turn in turns]
    top = min(max(count or 0 for count in counts), logits.shape[1])
    words = workspace.array("ratings", (len(turns), rating_words(top)), np.int32)
    device.run(rating_steps(device, logits, tokens, top, words))
    download = device.start_download(words)

    def choices() -> list[Choice]:
        ratings = read_ratings(download())
        results = []
        for count, ids, logprobs in zip(
            counts, ratings.tokens.tolist(), ratings.logprobs.tolist(), strict=True
        ):
            if count is None:
                results.append(Choice(ids[0]))
            else:
                likeliest = dict(zip(ids[1 : 1 + count], logprobs[1:], strict=False))
                results.append(Choice(-1 if np.isnan(logprobs[0]) else ids[0], logprobs[0], likeliest))
        return results

    return choices
