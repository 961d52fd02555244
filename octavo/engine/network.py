"""A model's weights on one device, and the forward pass from token ids to logits or to chosen tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.attention.allocation import Layout
from octavo.core.arithmetic import ceil_div
from octavo.core.device import Device, Step, Workspace
from octavo.core.dtypes import DType
from octavo.core.records import Array
from octavo.engine.assembly import Weights, blocks_of, embedding_scale, final_norm
from octavo.engine.choosing import Pending, agreed, choose, draws_of, fetch_tokens, searches_of
from octavo.engine.partition import Partition
from octavo.engine.ranks import Links
from octavo.engine.sampling import Choice, Turn
from octavo.engine.shapes import GREEDY_ONLY, LOGITS, PASS_LOGITS, PASS_TOKENS, PassShape, shape_for
from octavo.models.tensors import VOCAB, Axis, share_read
from octavo.quant.linear import linear_steps
from octavo.quant.stored import Weight, decode_steps, moved
from octavo.transformer.args import DRAW_WORDS, CapArgs
from octavo.transformer.blocks import Batch, Blocks, Kept
from octavo.transformer.cache import CacheAccess, StackCache, new_stack_cache
from octavo.transformer.choice import choice_steps
from octavo.transformer.kernels import kernels_for
from octavo.transformer.norms import Norm
from octavo.transformer.passes import Context, Pass, Planner, context_over, keys_bound

NO_TOKEN = -1  # its embedding is zero. It pads a pass, and stands for a token that another rank holds


class Segment(NamedTuple):
    """Tokens for one cache row. Logits are wanted for the last `wanted` of them."""

    row: int
    ids: Sequence[int]
    wanted: int


class Flight(NamedTuple):
    """Passes that have been queued, and that choose a token for each wanted row of logits."""

    pending: list[Pending]  # for each pass
    last: TokenPass | None  # the only pass, if it took one token of each row, so that another can follow it

    def choices(self) -> list[Choice]:
        """Wait for them."""
        return [choice for wait in self.pending for choice in wait()]


class Network:
    """The weights never change: `on` makes another. A sequence's state lives in the cache that is passed."""

    def __init__(
        self,
        partition: Partition,
        weights: Weights,
        home: Device,
        precision: str,
        kv_dtype: DType,
        links: Links | None = None,
    ) -> None:
        self.partition = partition
        self.weights = weights
        self.home = home
        self.precision = precision
        self.kv_dtype = kv_dtype
        self.links = links
        self.architecture = a = partition.architecture
        self.vocab = partition.span(Axis(a.vocab, VOCAB))  # this rank's tokens
        self.planner = Planner(home)
        if links is not None:
            links.connect(home)
        share = None if links is None else links.layer_share(home)
        self.blocks = blocks_of(partition, weights, home, precision, share=share)
        self.embedding_scale = embedding_scale(a, home)
        self.final_norm = final_norm(a, weights, home) if partition.last else Norm()

    def on(self, home: Device) -> Network:
        """This network with its weights on `home`."""
        if home is self.home:
            return self
        return Network(self.partition, self.weights_on(home), home, self.precision, self.kv_dtype, self.links)

    def weights_on(self, home: Device) -> Weights:
        """The weights themselves if they are on `home`, and otherwise copies."""
        weights = {
            name: moved(weight, home)
            if isinstance(weight, Weight)
            else home.upload(self.home.download(weight))
            for name, weight in self.weights.items()
        }
        home.synchronize()
        return weights

    @property
    def stages(self) -> int:
        """Of the pipeline."""
        return 1 if self.links is None else self.links.pipeline.size

    @property
    def streamed_bytes(self) -> int:
        """The weights that each decode step reads. Of a table that is not also the head, it reads one row."""
        is_head = self.partition.last and "head" not in self.weights
        tables = ("positions",) if is_head else ("positions", "embed")
        read = (name for name in self.weights if name not in tables)
        return round(sum(self.weights[name].nbytes * share_read(self.architecture, name) for name in read))

    def new_cache(self, op: str, layout: Layout, sliding: bool = False) -> StackCache:
        return new_stack_cache(op, self.home, self.blocks, self.kv_dtype, layout, sliding)

    def logits(self, op: str, cache: StackCache, segments: Sequence[Segment]) -> np.ndarray:
        """Append the segments, and return the wanted logits in order: (wanted, vocab) float32."""
        wanted = sum(segment.wanted for segment in segments)
        result = np.empty((wanted, len(self.vocab) if self.partition.last else 0), np.float32)
        access = CacheAccess(cache)
        rows, counts = _rows_and_counts(segments)
        with self.home.current():
            past = access.make_room(op, rows, counts)
            done = 0
            for pieces, starts in self._split(segments, past.tolist()):
                plan = self._plan_for(op, access, pieces, starts, LOGITS)
                count = plan.feed(access, pieces, starts, self.vocab)
                plan.run()
                if count and result.size:
                    result[done : done + count] = self.home.download(plan.logits[:count])
                    done += count
            if self.links is not None:
                result = self.links.whole_logits(result if self.partition.last else None, wanted)
            access.commit(rows, past + counts)
        return result

    def start(self, op: str, cache: StackCache, segments: Sequence[Segment], turns: Sequence[Turn]) -> Flight:
        """Append the segments, and queue the choice of a token for each wanted row, by its turn."""
        if self.links is not None:
            return self._choose_on_ranks(op, self.links, self.logits(op, cache, segments), turns)
        searches = searches_of(turns) if all(turn.sampler.plain for turn in turns) else LOGITS
        access = CacheAccess(cache)
        rows, counts = _rows_and_counts(segments)
        pending = []
        with self.home.current():
            past = access.make_room(op, rows, counts)
            passes = list(self._split(segments, past.tolist()))
            for pieces, starts in passes:
                count = sum(piece.wanted for piece in pieces)
                plan = self._plan_for(op, access, pieces, starts, searches)
                plan.feed(access, pieces, starts, self.vocab, draws_of(turns[:count], searches))
                plan.run()
                if count and searches == LOGITS:
                    pending.append(choose(plan.workspace, plan.logits[:count], turns[:count]))
                elif count:
                    pending.append(fetch_tokens(self.home, plan.chosen, count))
                turns = turns[count:]
            access.commit(rows, past + counts)
        can_follow = len(passes) == 1 and not plan.shape.picks and searches != LOGITS
        return Flight(pending, plan if can_follow else None)

    def follow(
        self, op: str, cache: StackCache, flight: Flight, rows: list[int], turns: Sequence[Turn]
    ) -> Flight | None:
        """Queue a decode step of the rows of `flight`, fed on the device with the tokens that it chooses.

        That works only if both have one plan. Otherwise this does nothing, and returns None.
        """
        access = CacheAccess(cache)
        segments = [Segment(row, (NO_TOKEN,), 1) for row in rows]
        starts = cache.lengths[rows].tolist()
        searches = searches_of(turns)
        with self.home.current():
            plan = self._plan_for(op, access, segments, starts, searches)
            if plan is not flight.last:
                return None
            row_array, counts = _rows_and_counts(segments)
            past = access.make_room(op, row_array, counts)
            plan.feed(access, segments, starts, self.vocab, draws_of(turns, searches))
            plan.run(keep_last=True)
            pending = fetch_tokens(self.home, plan.chosen, len(rows))
            access.commit(row_array, past + counts)
        return Flight([pending], plan)

    def plan(self, op: str, access: CacheAccess, shape: PassShape) -> TokenPass:
        """The pass of this shape over a cache, planned unless it was lately. The device must be current."""

        def build(workspace: Workspace) -> TokenPass:
            context = context_over(op, self.home, self.blocks, access, shape.extent)
            return TokenPass(workspace, self, self.blocks, context, shape)

        return self.planner.plan(access.cache, shape, build)

    def load_kernels(self, op: str, cache: StackCache, shapes: Iterable[PassShape]) -> None:
        """Compile and load all that passes of these shapes over such a cache launch, by planning them.

        A layer of each kind is enough, and the last, which keeps only the wanted tokens.
        """
        specs = [self.architecture.layers[index] for index in self.partition.layers]
        kinds = {replace(spec, scale=1.0): index for index, spec in enumerate(specs)}
        blocks = self.blocks.only([*kinds.values(), -1])
        workspace = Workspace(self.home)
        with self.home.current():
            for shape in sorted(shapes, reverse=True):  # the largest first, whose buffers serve the rest
                context = context_over(op, self.home, blocks, CacheAccess(cache), shape.extent)
                storage = [context.layers[0]] * len(blocks.layers)
                TokenPass(workspace, self, blocks, context._replace(layers=storage), shape)

    def _choose_on_ranks(self, op: str, links: Links, logits: np.ndarray, turns: Sequence[Turn]) -> Flight:
        """Each rank chooses for itself from the joined logits."""
        if not turns:
            return Flight([], None)
        with self.home.current():
            choices = choose(Workspace(self.home), self.home.upload(logits), turns)()
        if not all(turn.sampler.may_guess for turn in turns):
            choices = agreed(op, links.world, choices)
        return Flight([lambda: choices], None)

    def _split(
        self, segments: Sequence[Segment], past: list[int]
    ) -> Iterator[tuple[list[Segment], list[int]]]:
        """Cut the tokens into passes, and give each piece's position.

        A pipeline gets a pass for each stage at least, so that the stages overlap.
        """
        total = sum(len(segment.ids) for segment in segments)
        many_logits = sum(segment.wanted for segment in segments) > PASS_LOGITS
        size = min(ceil_div(total, self.stages), PASS_LOGITS if many_logits else PASS_TOKENS[self.home.kind])
        room = size
        pieces: list[Segment] = []
        starts: list[int] = []
        for (row, ids, wanted), position in zip(segments, past, strict=True):
            start = 0
            while start < len(ids):
                stop = min(start + room, len(ids))
                pieces.append(
                    Segment(row, ids[start:stop], min(max(stop - len(ids) + wanted, 0), stop - start))
                )
                starts.append(position + start)
                room -= stop - start
                start = stop
                if not room:
                    yield pieces, starts
                    pieces = []
                    starts = []
                    room = size
        if pieces:
            yield pieces, starts

    def _plan_for(
        self, op: str, access: CacheAccess, pieces: list[Segment], starts: list[int], searches: int
    ) -> TokenPass:
        counts = [len(piece.ids) for piece in pieces]
        keys = keys_bound(access.cache, max(map(sum, zip(starts, counts, strict=True))))
        wanted = sum(piece.wanted for piece in pieces)
        return self.plan(op, access, shape_for(self.home.kind, counts, wanted, keys, searches))


class TokenPass(Pass):
    """The embedding, the layers, the head and the choice of tokens: those that this rank has.

    The chosen tokens take the place of the ids, which come last in the control buffer. So a decode step that
    uploads all but the ids goes on from the one before it, and the host need not have seen that one's tokens.
    """

    logits: Array  # (wanted, this rank's vocabulary) float32
    chosen: Array  # (wanted,) int32

    def __init__(
        self, workspace: Workspace, network: Network, blocks: Blocks, context: Context, shape: PassShape
    ) -> None:
        self.shape = shape
        self.workspace = workspace
        sections = {
            "draws": shape.wanted * DRAW_WORDS if shape.searches >= 0 else 0,
            "picks": shape.wanted if shape.picks else 0,
            "positions": shape.tokens if "positions" in network.weights else 0,
            "ids": shape.tokens,
        }
        super().__init__(workspace, blocks, context, shape.tokens, sections, partial(self._steps, network))

    def feed(
        self,
        access: CacheAccess,
        pieces: list[Segment],
        starts: list[int],
        vocab: range,
        draws: np.ndarray | None = None,
    ) -> int:
        """Set the next run's tokens, and return how many of them want logits."""
        ids: list[int] = []
        positions: list[int] = []
        picks: list[int] = []
        for piece, start in zip(pieces, starts, strict=True):
            ids += [token - vocab.start if token in vocab else NO_TOKEN for token in piece.ids]
            positions += range(start, start + len(piece.ids))
            picks += range(len(ids) - piece.wanted, len(ids))
        self.describe(
            access.pools, [piece.row for piece in pieces], starts, [len(piece.ids) for piece in pieces]
        )
        control = self.control
        control.put("ids", ids, NO_TOKEN)
        if len(control.host["positions"]):
            control.put("positions", positions)
        if self.shape.picks:
            control.put("picks", picks)
        if draws is not None and self.shape.searches >= 0:
            control.put("draws", draws[: len(picks) * DRAW_WORDS])  # a padded row's top_k of 0 is greedy
        return len(picks)

    def _steps(self, network: Network, workspace: Workspace, blocks: Blocks, batch: Batch) -> list[Step]:
        links = network.links
        steps = self._embed(network)
        if links is not None and not network.partition.last:
            return [
                *steps,
                *blocks.steps(workspace, self.hidden, batch),
                links.sender(network.home, self.hidden),
            ]
        final = self.hidden
        kept = None
        if self.shape.picks:
            final = workspace.array("kept", (self.shape.wanted, self.hidden.shape[1]), np.float32)
            kept = Kept(self.control.device["picks"], final)
        steps += blocks.steps(workspace, self.hidden, batch, kept)
        return steps + self._predict(
            network, workspace, final, blocks.working_dtype(network.home, batch.cache_dtype)
        )

    def _embed(self, network: Network) -> list[Step]:
        links = network.links
        if links is not None and not network.partition.first:
            return [links.receiver(network.home, self.hidden)]
        steps = decode_steps(network.weights["embed"], self.hidden, self.control.device["ids"])
        if share := links and links.embedding_share(network.home):
            steps.append(partial(share.reduce, self.hidden))
        if network.embedding_scale is not None:
            steps += network.embedding_scale.steps(network.home, self.hidden, self.hidden)
        if "positions" in network.weights:
            steps += decode_steps(
                network.weights["positions"], self.hidden, self.control.device["positions"], add=True
            )
        return steps

    def _predict(self, network: Network, workspace: Workspace, final: Array, dtype: DType) -> list[Step]:
        weights = network.weights
        searches = self.shape.searches
        self.logits = workspace.array("logits", (len(final), len(network.vocab)), np.float32)
        self.chosen = self.control.device["ids"][: len(final)]
        if not self.logits.size:
            return []
        normed = workspace.array("normed", final.shape, dtype)
        head = weights.get("head") or weights["embed"]
        product = linear_steps(workspace, normed, head, self.logits, precision=network.precision)
        steps = network.final_norm.before(network.home, final, normed, product)
        if cap := network.architecture.logit_softcap:
            steps += kernels_for(network.home).cap(CapArgs(self.logits, self.logits.size, cap))
        if searches == LOGITS:
            return steps
        draws = None if searches == GREEDY_ONLY else self.control.device["draws"]
        return steps + choice_steps(workspace, self.logits, self.chosen, draws, max(searches, 0))


def _rows_and_counts(segments: Sequence[Segment]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([s.row for s in segments]), np.array([len(s.ids) for s in segments])
