"""`Rotary`: rotary position embeddings, as tables that the attention kernels read."""

from collections.abc import Mapping
from math import prod
from typing import Any, Self

import numpy as np

from octavo.attention.args import MAX_HEAD_DIM, NO_ROPE, AppendArgs, Rope, sequence_table
from octavo.attention.frequencies import frequencies
from octavo.attention.storage import Storage
from octavo.core import checks
from octavo.core.device import Device
from octavo.core.dispatch import Call, host_integers, to_host
from octavo.core.dtypes import FLOATS
from octavo.core.records import NO_HEADS, heads

TABLE_BLOCK = 256  # rows computed together, so that a row's bits do not depend on the table's length


class Rotary:
    """Rotates the first `dim` channels of each head by their position.

    Channel i pairs with i + dim/2, or with its neighbour if `interleaved`. `scaling` is a mapping like a
    config.json's `rope_scaling`, whose rope_type is "linear", "llama3" or "yarn".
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
        self._tables: dict[Device, Rope] = {}

    @classmethod
    def from_tables(cls, cos: Any, sin: Any, *, interleaved: bool = False) -> Self:
        """Use the caller's angles: `cos` and `sin` are (positions, dim / 2), and are copied."""
        op = "Rotary.from_tables"
        cos, sin = to_host(op, "cos", cos), to_host(op, "sin", sin)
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
        return self._dim

    def __call__(self, x: Any, positions: Any) -> Any:
        """A rotated copy of x, which is (..., tokens, heads, head_dim) or (tokens, head_dim).

        `positions` are integers that broadcast against the axes up to `tokens`.
        """
        op = "Rotary"
        with Call(op) as call:
            x, device = call.floats("x", x), call.device
            if x.ndim == 0:
                raise ValueError(f"{op}: x must have shape (..., head_dim); got ()")
            self._check(op, checks.integer(op, "head_dim", x.shape[-1], 1, MAX_HEAD_DIM))
            leading = x.shape[: -2 if x.ndim > 2 else -1]
            where = host_integers(op, "positions", positions)
            try:
                where = np.broadcast_to(where, leading)
            except ValueError:
                raise ValueError(f"{op}: positions must broadcast to {leading}; got {where.shape}") from None
            distinct, index = np.unique(where.ravel(), return_inverse=True)
            rope = Rope(device.upload(self._rows(op, distinct)), self._dim, self._half)
            out = device.empty(x.shape, x.dtype)
            if out.size:  # each token is a sequence of its own, appended to a row of `out`
                tokens = prod(leading)
                shape = (tokens, 1, -1, x.shape[-1])
                table = device.upload(sequence_table(np.arange(tokens), 0, np.ones(tokens), 1, index))
                store = Storage(out.reshape(shape), None).store()
                args = AppendArgs(heads(x.reshape(shape)), NO_HEADS, store, table, rope, 1)
                device.run(device.kernels("attention").append(args, tokens))
            return call.result(out)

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
            if self._given is None:
                starts = range(0, max(TABLE_BLOCK, 1 << (positions - 1).bit_length()), TABLE_BLOCK)
                table = np.concatenate([self._rows(op, np.arange(s, s + TABLE_BLOCK)) for s in starts])
            else:
                table = self._rows(op, np.arange(max(positions, len(self._given))))
            rope = Rope(device.upload(table), self._dim, self._half)
            device.synchronize()  # later calls may come on other streams
            self._tables[device] = rope
        return rope


def rope_table(
    op: str, rope: Rotary | None, device: Device, head_dim: int, positions: int, spare: bool = False
) -> Rope:
    """With `spare`, `positions` is only a bound, which tables that the caller supplied need not reach."""
    if rope is None:
        return NO_ROPE
    checks.instance(op, "rope", rope, Rotary)._check(op, head_dim)
    return rope._table(op, device, 0 if spare and rope._given is not None else positions)
