"""A model's weights on one device, and the forward pass from token ids to logits."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from octavo.attention.args import FIELDS, Extent, Scoring
from octavo.core.device import Device
from octavo.core.records import Array
from octavo.engine.partition import Partition
from octavo.engine.ranks import Links
from octavo.engine.sampling import Sampler
from octavo.engine.tensors import VOCAB, Axis, kind_of, layer_of
from octavo.quant.linear import linear_steps
from octavo.quant.weight import Weight
from octavo.transformer.args import DRAW, DRAW_WORDS, LAYER, RMS
from octavo.transformer.blocks import Blocks, Kept, Schedule
from octavo.transformer.cache import StackCache
from octavo.transformer.choice import choice_steps
from octavo.transformer.norms import Norm

PASS_TOKENS = 512  # at most, which bounds the buffers whatever the prompt


class Segment(NamedTuple):
    """Tokens for one cache row. Logits are wanted for the last `wanted` of them."""

    row: int
    ids: Sequence[int]
    wanted: int


class _Pass(NamedTuple):
    schedule: Schedule
    control: Array  # draws, the sequence table, then ids, positions, and the tokens whose logits are wanted
    logits: Array
    best: Array


class Network:
    """Immutable: `on` makes another. What changes from call to call lives in the cache that is passed."""

    def __init__(
        self,
        partition: Partition,
        weights: dict[str, Any],
        home: Device,
        precision: str,
        kv_dtype: Any,
        links: Links | None,
    ) -> None:
        self.partition, self.weights, self.home = partition, weights, home
        self.precision, self.kv_dtype, self.links = precision, kv_dtype, links
        self.architecture = a = partition.architecture
        self._vocab = partition.span(Axis(a.vocab, VOCAB))
        if links is not None:
            links.connect(home)
        layers: dict[int | None, dict[str, Any]] = {}
        for name, weight in weights.items():
            layers.setdefault(layer_of(name), {})[kind_of(name)] = weight
        self.blocks = Blocks(
            [layers[i] for i in partition.layers],
            [Scoring(a.scales[i], window=a.windows[i] or 0) for i in partition.layers],
            *partition.heads,
            head_dim=a.head_dim,
            norm=Norm(LAYER if a.family == "gpt2" else RMS, a.eps),
            pre_norm=True,
            residual_scale=1.0,
            activation=a.activation,
            rope=a.rotary(),
            precision=precision,
            share=None if links is None else links.layer_share(home),
        )

    def on(self, home: Device) -> "Network":
        if home is self.home:
            return self

        def moved(weight: Any) -> Any:
            return (
                weight._moved(home) if isinstance(weight, Weight) else home.upload(self.home.download(weight))
            )

        weights = {name: moved(weight) for name, weight in self.weights.items()}
        home.synchronize()
        return Network(self.partition, weights, home, self.precision, self.kv_dtype, self.links)

    @property
    def streamed_bytes(self) -> int:
        """The weights that each decode step reads. Of a table that is not also the head, it reads one row."""
        is_head = self.partition.last and "head" not in self.weights
        tables = ("positions",) if is_head else ("positions", "embed")
        return sum(weight.nbytes for name, weight in self.weights.items() if name not in tables)

    def new_cache(
        self, op: str, batch: int, capacity: int, page_size: int | None = None, n_pages: int | None = None
    ) -> StackCache:
        return StackCache._for(op, self.home, self.blocks, batch, capacity, self.kv_dtype, page_size, n_pages)

    def forward(
        self,
        op: str,
        cache: StackCache,
        segments: Sequence[Segment],
        samplers: Sequence[Sampler] | None = None,
    ) -> np.ndarray:
        """Append the segments, and return the wanted logits in order; or with samplers, only tokens."""
        rows, counts = np.array([(s.row, len(s.ids)) for s in segments]).T
        wanted, vocab = sum(s.wanted for s in segments), len(self._vocab) if self.partition.last else 0
        on_device = samplers is not None and self.links is None
        draws = np.array([sampler.draw() for sampler in samplers or ()], DRAW)
        searches = max((sampler.searches for sampler in samplers or () if not sampler.greedy), default=None)
        result = np.empty(wanted, np.int32) if on_device else np.empty((wanted, vocab), np.float32)
        with self.home.current(), cache._growing(op, rows, counts) as past:
            done = 0
            for pieces, positions in self._passes(segments, past.tolist()):
                plan = self._run(op, cache, pieces, positions, draws[done:], searches if on_device else None)
                if count := len(plan.best):
                    result[done : done + count] = self.home.download(plan.best if on_device else plan.logits)
                    done += count
            if self.links is None:
                return result
            logits = self.links.whole_logits(result if self.partition.last else None, wanted)
            if samplers is None:
                return logits
            home = self.home
            tokens = home.empty((wanted,), np.int32)
            if wanted:
                given = None if searches is None else home.upload(draws.view(np.int32))
                home.run(choice_steps(cache._workspace, home.upload(logits), tokens, given, searches or 0))
            return home.download(tokens)

    def _passes(
        self, segments: Sequence[Segment], past: list[int]
    ) -> Iterator[tuple[list[Segment], list[int]]]:
        """Cut the tokens into passes. A pipeline gets one for each stage at least, so that stages overlap."""
        stages = 1 if self.links is None else self.links.pipeline.size
        room = size = min(-(-sum(len(s.ids) for s in segments) // stages), PASS_TOKENS)
        pieces, positions = [], []
        for (row, ids, wanted), position in zip(segments, past, strict=True):
            start = 0
            while start < len(ids):
                stop = min(start + room, len(ids))
                pieces.append(
                    Segment(row, ids[start:stop], min(max(stop - len(ids) + wanted, 0), stop - start))
                )
                positions.append(position + start)
                room, start = room - (stop - start), stop
                if not room:
                    yield pieces, positions
                    pieces, positions, room = [], [], size
        if pieces:
            yield pieces, positions

    def _run(
        self,
        op: str,
        cache: StackCache,
        pieces: list[Segment],
        past: list[int],
        draws: np.ndarray,
        searches: int | None,
    ) -> _Pass:
        ids: list[int] = []
        positions: list[int] = []
        picks: list[int] = []
        for piece, start in zip(pieces, past, strict=True):
            ids += (token - self._vocab.start if token in self._vocab else -1 for token in piece.ids)
            positions += range(start, start + len(piece.ids))
            picks += range(len(ids) - piece.wanted, len(ids))
        table, extent = cache._pack(
            [piece.row for piece in pieces], past, [len(piece.ids) for piece in pieces]
        )
        key = (len(ids), len(picks), extent, searches)
        plan = cache._plan(self.blocks, key, partial(self._plan, op, cache, *key))
        words = [] if searches is None else draws[: len(picks)].view(np.int32).tolist()
        self.home.write(plan.control, np.array(words + table + ids + positions + picks, np.int32))
        plan.schedule.run()
        return plan

    def _plan(
        self, op: str, cache: StackCache, tokens: int, wanted: int, extent: Extent, searches: int | None
    ) -> _Pass:
        home, workspace, weights, links = self.home, cache._workspace, self.weights, self.links
        words = 0 if searches is None else wanted * DRAW_WORDS
        start = words + extent.batch * FIELDS
        control = workspace.array("control", (start + 2 * tokens + wanted,), np.int32)
        ids, positions, picks = control[start:], control[start + tokens :], control[start + 2 * tokens :]
        hidden = workspace.array("hidden", (tokens, self.architecture.width), np.float32)
        batch = cache._batch(op, self.blocks, control[words:], extent)

        if links is not None and not self.partition.first:
            steps = [links.receiver(home, hidden)]
        else:
            steps = weights["embed"]._decode(hidden, ids)
            if share := links and links.embedding_share(home):
                steps.append(partial(share.reduce, hidden))
            if "positions" in weights:
                steps += weights["positions"]._decode(hidden, positions, add=True)
        kept = None
        if self.partition.last and wanted < tokens:
            kept = Kept(picks, workspace.array("kept", (wanted, hidden.shape[1]), np.float32))
        steps += self.blocks.steps(workspace, hidden, batch, kept)
        if links is not None and not self.partition.last:
            steps.append(links.sender(home, hidden))
            wanted = 0

        logits = workspace.array("logits", (wanted, len(self._vocab)), np.float32)
        best = workspace.array("best", (wanted,), np.int32)
        if logits.size:
            normed = workspace.array(
                "normed", (wanted, hidden.shape[1]), self.blocks.working_dtype(home, batch.cache_dtype)
            )
            norm = self.blocks.norm._replace(weight=weights["norm"], bias=weights.get("norm_bias"))
            steps += norm.steps(home, hidden if kept is None else kept.hidden, normed)
            steps += linear_steps(
                workspace, normed, weights.get("head") or weights["embed"], logits, precision=self.precision
            )
            steps += choice_steps(workspace, logits, best, control[:words] if words else None, searches or 0)
        return _Pass(Schedule(home, steps), control, logits, best)
