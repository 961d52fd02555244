"""How one tensor, and the tensors of one operator, lie on a mesh."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.parallel.mesh import REDUCTIONS, Partial, Placement, ProcessMesh, Replicate, Shard, grid_of

Axes = int | tuple[int, ...]


def axes_of(entry: Axes) -> tuple[int, ...]:
    """The mesh axes that an entry of a `dims_mapping` names."""
    return entry if isinstance(entry, tuple) else () if entry == -1 else (entry,)


def entry_of(axes: Sequence[int]) -> Axes:
    """The entry of a `dims_mapping` that names these mesh axes."""
    return tuple(axes) if len(axes) > 1 else axes[0] if axes else -1


def split(span: range, parts: int, unit: int = 1) -> list[range]:
    """Pieces of equally many units, but for the last, which are shorter or empty."""
    step = ceil_div(len(span), unit * parts) * unit
    edges = [min(span.start + part * step, span.stop) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


@dataclass(frozen=True)
class TensorAttr:
    """`dims_mapping[i]` is the mesh axis that splits dimension i: -1 for none, or a tuple, outermost first.

    `partial` maps a mesh axis to the reduction still owed along it. `units[i]`, if given, is a run of
    dimension i that no shard may cut, such as a head or a quantization group.
    """

    mesh: ProcessMesh
    dims_mapping: tuple[Axes, ...]
    partial: Mapping[int, str] = field(default_factory=dict, hash=False)
    units: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        checks.instance("TensorAttr", "mesh", self.mesh, ProcessMesh)

        def whole(value: Any) -> int:
            return checks.integer("TensorAttr", "an axis or unit", value, -(2**31))

        mapping = tuple(
            entry_of([*map(whole, entry)]) if isinstance(entry, Sequence) else whole(entry)
            for entry in self.dims_mapping
        )
        self.__dict__.update(
            dims_mapping=mapping,
            partial={whole(axis): kind for axis, kind in self.partial.items()},
            units=tuple(map(whole, self.units)) or (1,) * len(mapping),
        )

    @classmethod
    def from_placements(cls, mesh: ProcessMesh, placements: Sequence[Placement], ndim: int) -> Self:
        """From one placement for each mesh axis."""
        op = "from_placements"
        if len(placements) != len(mesh.shape):
            raise ValueError(
                f"{op}: a mesh of shape {mesh.shape} needs {len(mesh.shape)} placements; "
                f"got {len(placements)}"
            )
        mapping: list[list[int]] = [[] for _ in range(ndim)]
        partial = {}
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard):
                mapping[checks.integer(op, "a Shard's dim", placement.dim, -ndim, ndim - 1)].append(axis)
            elif isinstance(placement, Partial):
                partial[axis] = placement.reduce_type
            elif not isinstance(placement, Replicate):
                raise TypeError(f"{op}: a placement must be Shard, Replicate or Partial; got {placement!r}")
        return cls(mesh, tuple(map(entry_of, mapping)), partial)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each mesh axis, as `from_placements` takes them."""
        found: dict[int, Placement] = {axis: Partial(kind) for axis, kind in self.partial.items()}
        found |= {axis: Shard(dim) for dim, entry in enumerate(self.dims_mapping) for axis in axes_of(entry)}
        return tuple(found.get(axis, Replicate()) for axis in range(len(self.mesh.shape)))

    def _fault(self, shape: Sequence[int]) -> str | None:
        used = [*(axis for entry in self.dims_mapping for axis in axes_of(entry)), *self.partial]
        if not len(shape) == len(self.dims_mapping) == len(self.units):
            return f"dims_mapping and units need an entry for each dimension of {tuple(shape)}"
        if any(not 0 <= axis < len(self.mesh.shape) for axis in used):
            return f"a mesh of shape {self.mesh.shape} lacks one of the axes {used}"
        if len(set(used)) < len(used):
            return f"a mesh axis is used twice in {used}"
        if any(kind not in REDUCTIONS for kind in self.partial.values()):
            return f"a reduction must be one of {', '.join(REDUCTIONS)}; got {self.partial}"
        return "units must be positive" if any(unit < 1 for unit in self.units) else None

    def verify(self, shape: Sequence[int]) -> bool:
        """Whether this can describe a tensor of `shape`. Sizes need not divide evenly."""
        return self._fault(shape) is None

    def slices(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        """The block of a tensor of `shape` that `rank` holds."""
        require_valid("slices", "the attribute", self, shape)
        at = self.mesh.coordinates(rank)
        block = []
        for size, entry, unit in zip(shape, self.dims_mapping, self.units, strict=True):
            span = range(size)
            for axis in axes_of(entry):
                span = split(span, self.mesh.shape[axis], unit)[at[axis]]
            block.append(slice(span.start, span.stop))
        return tuple(block)

    def _fields(self) -> dict[str, Any]:
        mesh = {"mesh": grid_of(self.mesh).tolist(), "dim_names": self.mesh.dim_names}
        return {"mesh": mesh, "dims_mapping": self.dims_mapping, "partial": self.partial, "units": self.units}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        partial = {int(axis): kind for axis, kind in fields["partial"].items()}
        return cls(ProcessMesh(**fields["mesh"]), fields["dims_mapping"], partial, fields["units"])

    def to_json(self) -> str:
        """This attribute, its mesh included, as text that `from_json` reads."""
        return json.dumps(self._fields())

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The attribute that `to_json` wrote."""
        return _parsed(cls, text)


def require_valid(op: str, name: str, attr: TensorAttr, shape: Sequence[int]) -> None:
    """Raise unless the argument `name` is an attribute that can describe a tensor of `shape`."""
    if fault := checks.instance(op, name, attr, TensorAttr)._fault(shape):
        raise ValueError(f"{op}: {name} is not valid: {fault}")


@dataclass(frozen=True)
class OperatorAttr:
    """The attributes that an operator needs of its inputs, and gives its outputs, by argument name."""

    op_type: str
    inputs: Mapping[str, TensorAttr]
    outputs: Mapping[str, TensorAttr]

    def verify(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether its tensors share one mesh, and each is an argument in `shapes` that it can describe."""
        named = [*self.inputs.items(), *self.outputs.items()]
        one_mesh = len({attr.mesh for _, attr in named}) <= 1
        return one_mesh and all(name in shapes and attr.verify(shapes[name]) for name, attr in named)

    def to_json(self) -> str:
        """This attribute, its mesh included, as text that `from_json` reads."""
        inputs, outputs = (
            {name: attr._fields() for name, attr in side.items()} for side in (self.inputs, self.outputs)
        )
        return json.dumps({"op_type": self.op_type, "inputs": inputs, "outputs": outputs})

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        inputs, outputs = (
            {name: TensorAttr._from_fields(attr) for name, attr in fields[side].items()}
            for side in ("inputs", "outputs")
        )
        return cls(fields["op_type"], inputs, outputs)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The attribute that `to_json` wrote."""
        return _parsed(cls, text)


def _parsed(cls: Any, text: str) -> Any:
    try:
        return cls._from_fields(json.loads(text))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"from_json: not a {cls.__name__} ({type(error).__name__}: {error})") from None
