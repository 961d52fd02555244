"""`Rotary`: rotary position embeddings, as tables that the attention kernels read."""

from collections.abc import Mapping
from math import prod
from typing import Any, Self

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, NO_ROPE, Rope, RotateArgs, integers
from octavo.attention.frequencies import frequencies
from octavo.attention.kernels import kernels_for
from octavo.core import checks
from octavo.core.cpu.device import CPU
from octavo.core.device import Device, Shape
from octavo.core.dispatch import Call, host_integers, to_host
from octavo.core.dtypes import FLOATS
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import Array, ArrayLike, heads
from octavo.core.repeat import describe_with

MAX_POSITION = 2**31 - 1
TABLE_BLOCK = 256  # rows computed together, so that a row's bits do not depend on the table's length


class Rotary:
    """Rotates the first `dim` channels of each head by their position.

    Channel i pairs with i + dim/2, or with its neighbour if `interleaved`. `scaling` is a mapping like a
    config.json's `rope_scaling`, whose rope_type is "linear", "llama3" or "yarn"; or it is "divisors", with
    a list of that name that divides each pair's frequency, and perhaps an attention_factor.
    """

    def __init__(
        self,
        dim: int,
        theta: float = 10000.0,
        *,
        interleaved: bool = False,
        scaling: Mapping[str, Any] | None = None,
    ) -> None:
        op = "Rotary"
        self._dim = checks.integer(op, "dim", dim, 2, MAX_HEAD_DIM)
        if dim % 2:
            raise ValueError(f"{op}: dim must be even; got {dim}")
        self._half = 1 if checks.flag(op, "interleaved", interleaved) else self._dim // 2
        self._frequencies, self._gain = frequencies(
            op, self._dim, checks.positive(op, "theta", theta), scaling
        )
        self._given: np.ndarray | None = None
        self._forget_tables()

    @classmethod
    def from_tables(cls, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False) -> Self:
        """Use the caller's angles: `cos` and `sin` are (positions, dim / 2), and are copied."""
        op = "Rotary.from_tables"
        cos = to_host(op, "cos", cos)
        sin = to_host(op, "sin", sin)
        if cos.dtype not in FLOATS or sin.dtype not in FLOATS:
            raise TypeError(f"{op}: cos and sin must be floats; got {cos.dtype} and {sin.dtype}")
        if cos.ndim != 2 or cos.shape != sin.shape:
            raise ValueError(
                f"{op}: cos and sin must both be (positions, dim / 2); got {cos.shape} and {sin.shape}"
            )
        rope = cls(2 * cos.shape[1], interleaved=interleaved)
        rope._given = rope._per_channel(cos.astype(np.float32), sin.astype(np.float32))
        return rope

    @property
    def dim(self) -> int:
        """The channels of a head that are rotated."""
        return self._dim

    def __call__(
        self, x: ArrayLike, positions: IntegersLike, *, max_position: int | None = None
    ) -> ArrayLike:
        """A rotated copy of x, which holds floats as (..., tokens, heads, head_dim) or (tokens, head_dim).

        `positions` are integers that broadcast against the axes up to `tokens`, and none may exceed
        `max_position`. With that bound, positions on the GPU stay there, so that the call can be captured in
        a CUDA graph; a bad one then gives NaN for its token.
        """
        op = "Rotary"
        with Call(op) as call:
            x = call.floats("x", x)
            device = call.device
            if x.ndim == 0:
                raise ValueError(f"{op}: x must have shape (..., head_dim); got ()")
            head_dim = checks.integer(op, "head_dim", x.shape[-1], 1, MAX_HEAD_DIM)
            self._check(op, head_dim)
            leading = x.shape[: -2 if x.ndim > 2 else -1]
            most = MAX_POSITION if max_position is None else checks.integer(op, "max_position", max_position)
            if max_position is not None and device.kind == "cuda" and is_on_gpu(positions):
                index = _for_each_token(op, device, device_integers(call, "positions", positions), leading)
                rope = rope_table(op, self, device, head_dim, most + 1, spare=True)
            else:  # a table of only the positions that occur, however far apart they are
                device.refuse_capture(
                    op, "it reads positions on the host; pass them on the GPU, with max_position"
                )
                where = _for_each_token(op, CPU, host_integers(op, "positions", positions, 0, most), leading)
                distinct, inverse = np.unique(where, return_inverse=True)
                index = device.upload(inverse.astype(np.int64).reshape(where.shape))
                rope = Rope(device.upload(self._rows(op, distinct)), self._dim, self._half)
            out = device.empty(x.shape, x.dtype)
            if out.size:
                shape = (1, prod(leading), x.shape[-2] if x.ndim > 2 else 1, head_dim)
                source = heads(x.reshape(shape))
                target = heads(out.reshape(shape))
                table_rows = min(len(rope.table), most + 1)
                args = RotateArgs(source, target, integers(index), rope, table_rows, *shape[1:])
                device.run(kernels_for(device).rotate(args))
            return call.result(out)

    def __getstate__(self) -> dict[str, Any]:
        """A copy computes its own tables, on whichever devices it meets."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_tables", "_uploaded", "_identity")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_tables()

    def _forget_tables(self) -> None:
        self._tables: dict[Device, Rope] = {}
        # Every table is kept, since queued work and captured graphs may still read an outgrown one.
        # Sizes double, so the older ones together are smaller than the newest.
        self._uploaded: list[Rope] = []
        self._identity = object()  # in the keys of plans, which hold a table; an id() could come again

    def _check(self, op: str, head_dim: int) -> None:
        if self._dim > head_dim:
            raise ValueError(f"{op}: rope rotates {self._dim} channels, but head_dim is {head_dim}")

    def _per_channel(self, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        pairs = np.stack([cos, sin], axis=1).astype(np.float32)
        return np.repeat(pairs, 2, axis=2) if self._half == 1 else np.tile(pairs, 2)

    def _rows(self, op: str, positions: np.ndarray) -> np.ndarray:
        if self._given is None:
            angles = positions[:, None] * self._frequencies
            return self._per_channel(np.cos(angles) * self._gain, np.sin(angles) * self._gain)
        if positions.max(initial=-1) >= len(self._given):
            raise ValueError(
                f"{op}: position {positions.max()} is past the rope tables' {len(self._given)} rows"
            )
        return self._given[positions]

    def _table(self, op: str, device: Device, positions: int) -> Rope:
        """A table on `device` that covers at least the first `positions`."""
        rope = self._tables.get(device)
        if rope is None or len(rope.table) < positions:
            device.refuse_capture(op, "its rotary table is not on the GPU yet; make the call once beforehand")
            if self._given is None:
                starts = range(0, max(TABLE_BLOCK, 1 << (positions - 1).bit_length()), TABLE_BLOCK)
                table = np.concatenate([self._rows(op, np.arange(s, s + TABLE_BLOCK)) for s in starts])
            else:
                table = self._rows(op, np.arange(max(positions, len(self._given))))
            rope = Rope(device.upload(table), self._dim, self._half)
            device.synchronize()  # later calls may come on other streams
            self._uploaded.append(rope)
            self._tables[device] = rope
        return rope


describe_with(Rotary, lambda rope: (rope._identity, ()))


def _for_each_token(op: str, device: Device, positions: Array, leading: Shape) -> Array:
    """`positions` broadcast to the `leading` axes and flattened; a single position is left as a 0-D array."""
    sizes = zip(reversed(positions.shape), reversed(leading), strict=False)
    if positions.ndim > len(leading) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"{op}: positions must broadcast to {leading}; got {positions.shape}")
    if positions.size == prod(leading):
        return positions.reshape(-1)
    if positions.size == 1 and prod(leading):
        return positions.reshape(())
    spread = device.empty(leading, positions.dtype)
    spread[...] = positions
    return spread.reshape(-1)


def rope_table(
    op: str, rope: Rotary | None, device: Device, head_dim: int, positions: int, spare: bool = False
) -> Rope:
    """With `spare`, `positions` is only a bound, which tables that the caller supplied need not reach."""
    if rope is None:
        return NO_ROPE
    checks.instance(op, "rope", rope, Rotary)._check(op, head_dim)
    return rope._table(op, device, 0 if spare and rope._given is not None else positions)
