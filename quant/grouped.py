"""`grouped_linear`: each token's product with the few experts that it chose, out of a stack of weights."""

from collections.abc import Sequence
from copy import copy
from weakref import WeakKeyDictionary, ref

import numpy as np

from octavo.core import checks
from octavo.core.device import Device, Step, Workspace
from octavo.core.dispatch import Call, host_integers
from octavo.core.dtypes import PRECISIONS
from octavo.core.indices import IntegersLike, device_integers, is_on_gpu
from octavo.core.records import NO_MATRIX, Array, ArrayLike, matrix
from octavo.core.repeat import Repeat, describe_with
from octavo.quant.args import ACTIVATIONS, MAX_EXPERTS, Epilogue, MixArgs, Routing
from octavo.quant.kernels import kernels_for
from octavo.quant.linear import output_width
from octavo.quant.stored import Contents, Weight, computable, contents, moved
from octavo.quant.weight import QuantizedWeight


def _described(held: Contents) -> str:
    reordered = "" if held.columns is None else f" with {len(held.columns)} reordered columns"
    return f"{held.shape} {held.format}{reordered} on {held.home.name}"


class Experts:
    """Weights of one shape, format and device. Nothing is copied: kernels find each one by its address."""

    def __init__(self, weights: Sequence[Weight], op: str = "Experts") -> None:
        if not 0 < len(weights) <= MAX_EXPERTS:
            raise ValueError(f"{op}: a stack holds from 1 to {MAX_EXPERTS} weights; got {len(weights)}")
        if any(len(weight.pieces) > 1 for weight in weights):
            raise ValueError(f"{op}: an expert's gate and up projections must have one format")
        self.weights = tuple(map(computable, weights))
        held = [contents(weight) for weight in self.weights]
        for index, one in enumerate(held):
            if one.description[0] != held[0].description[0]:
                raise ValueError(
                    f"{op}: the weights must have one shape, format and device; weights[0] is "
                    f"{_described(held[0])}, and weights[{index}] is {_described(one)}"
                )
        self.home = held[0].home
        self.description = (held[0].description[0], len(held))  # as plans take it
        self.arrays = [array for one in held for array in one.arrays]
        table = np.zeros((len(held), 3), np.int64)
        table[:, : len(held[0].arrays)] = [list(map(self.home.address, one.arrays)) for one in held]
        with self.home.current():
            self.home.refuse_capture(
                op, "it uploads the weights' addresses; make one call before the capture"
            )
            self.addresses = self.home.upload(table)
            self.home.synchronize()

    @property
    def shape(self) -> tuple[int, int]:
        """Of each weight."""
        return self.weights[0].shape

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def moved(self, target: Device) -> "Experts":
        return self if target is self.home else Experts([moved(weight, target) for weight in self.weights])

    def __reduce__(self) -> tuple[type, tuple[Sequence[Weight]]]:
        return Experts, (self.weights,)


describe_with(
    Experts, lambda stack: (stack.description, (stack.addresses, *contents(stack.weights[0]).arrays))
)

# The stacks that each weight lately came first in, by the ids of their weights. A stack holds copies, and is
# forgotten when any of its weights dies, since that id may then be another object's.
_STACKS: WeakKeyDictionary[Weight, dict[tuple[int, ...], tuple[Experts, list[ref]]]] = WeakKeyDictionary()
STACKS_KEPT = 8


def _stack_of(op: str, weights: Sequence[QuantizedWeight]) -> Experts:
    """Stacking a hundred weights would take as long as the product, so a stack is remembered."""
    if not isinstance(weights, Sequence):
        raise TypeError(f"{op}: weights must be a list of QuantizedWeights; got {type(weights).__name__}")
    weights = tuple(weights)
    ids = tuple(map(id, weights))
    known = _STACKS.get(weights[0], {}) if weights and isinstance(weights[0], QuantizedWeight) else {}
    if (found := known.get(ids)) is not None:
        return found[0]
    for weight in weights:
        checks.instance(op, "each of weights", weight, QuantizedWeight)
    stack = Experts(list(map(copy, weights)), op)
    known[ids] = stack, [ref(weight, lambda _: known.pop(ids, None)) for weight in weights]
    for oldest in list(known)[:-STACKS_KEPT]:
        known.pop(oldest, None)
    _STACKS[weights[0]] = known
    return stack


def grouped_linear(
    x: ArrayLike,
    weights: Sequence[QuantizedWeight],
    experts: IntegersLike,
    *,
    gates: ArrayLike | None = None,
    activation: str | None = None,
    precision: str = "fast",
) -> ArrayLike:
    """`linear(x[t], weights[experts[t, s]], activation=activation)` for each token t and slot s.

    x is (tokens, k), or (tokens, top, k) with a row for each slot. `weights` have one shape and format, and
    `experts` is (tokens, top) indices into them. The result is (tokens, top, n) in the type and dtype of x;
    or with (tokens, top) `gates`, the weighted sum (tokens, n). Only the chosen weights are read. An index
    outside `weights` raises; in a CUDA graph, where the host cannot see the indices, it gives NaN.
    """
    op = "grouped_linear"
    stack = _stack_of(op, weights)
    # On the CPU the checks and the planning would take as long as a token's product. A GPU has its graphs.
    chosen = repeat = None
    if stack.home.kind == "cpu" and not is_on_gpu(experts):
        chosen = host_integers(op, "experts", experts, 0, len(weights) - 1)
        repeat = Repeat(op, x, stack, gates, activation, precision, *chosen.shape)
        if repeat.plan is not None:
            repeat.write(repeat.plan.notes, chosen)
            return repeat.run()[0]

    n, k = stack.shape
    checks.one_of(op, "precision", precision, PRECISIONS)
    width = output_width(op, n, checks.one_of(op, "activation", activation, ACTIVATIONS))
    with Call(op) as call:
        x = call.floats("x", x)
        call.on("weights", stack.home)
        device = call.device
        indices = _indices(call, experts if chosen is None else chosen, len(stack.weights))
        tokens, top = indices.shape
        if x.shape not in ((tokens, k), (tokens, top, k)):
            raise ValueError(
                f"{op}: x must have shape {(tokens, k)} or {(tokens, top, k)} for experts of shape "
                f"{(tokens, top)} and weights of shape {(n, k)}; got {x.shape}"
            )
        gates = call.optional("gates", gates, (tokens, top))
        y = device.empty((tokens, top, width) if gates is None else (tokens, width), x.dtype)
        if y.size:
            steps = grouped_steps(
                call.workspace, x, stack, indices, y, gates=gates, activation=activation, precision=precision
            )
            device.run(steps)
            if repeat is not None:
                repeat.remember(call, steps, results=[y], constants=[indices], notes=indices)
        return call.result(y)


def _indices(call: Call, experts: IntegersLike, count: int) -> Array:
    """`experts` as contiguous (tokens, top) int32 on the call's device."""
    op = call.op
    if is_on_gpu(experts):
        indices = device_integers(call, "experts", experts)
        if call.device.capturing():
            indices = indices.clip(-1, count)  # so that narrowing cannot make a wrong index look right
        else:
            host_integers(op, "experts", indices, 0, count - 1)
        indices = indices.astype(np.int32, order="C", copy=False)
    else:
        indices = call.device.upload(host_integers(op, "experts", experts, 0, count - 1).astype(np.int32))
    if indices.ndim != 2:
        raise ValueError(f"{op}: experts must have shape (tokens, top); got {indices.shape}")
    return indices


def grouped_steps(
    workspace: Workspace,
    x: Array,
    stack: Experts,
    indices: Array,
    out: Array,
    *,
    gates: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    precision: str = "fast",
) -> list[Step]:
    """The steps of `grouped_linear`, on arrays that have been checked. `stack` must outlive them.

    `indices` is int32. It is contiguous, as is an `out` of three axes. A `residual` needs `gates`, and may
    be `out`.
    """
    assert residual is None or gates is not None
    tokens, top = indices.shape
    pairs = tokens * top
    width = out.shape[-1]
    kernels = kernels_for(workspace.device)
    rows = (
        out.reshape(pairs, width) if gates is None else workspace.array("experts", (pairs, width), np.float32)
    )
    steps = []
    if pairs:
        workspace.device.uses(stack.arrays)  # the steps name only the first weight
        held = contents(stack.weights[0])
        routing = Routing(stack.addresses, len(stack.weights), indices, pairs, top if x.ndim == 2 else 1)
        epilogue = Epilogue(matrix(rows), NO_MATRIX, NO_MATRIX, 0.0, ACTIVATIONS.index(activation), width)
        x = x if x.ndim == 2 else x.reshape(pairs, x.shape[2])
        steps += kernels.grouped(workspace, x, held.packed, held.code, routing, epilogue, precision)
    if gates is not None:
        steps += kernels.mix(MixArgs(rows, matrix(gates), matrix(residual), matrix(out), tokens, top, width))
    return steps
