"""`ProcessMesh`, and the three ways that a tensor can lie along one of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from octavo.core import checks
from octavo.core.dispatch import host_integers

REDUCTIONS = ("sum", "max", "min", "prod", "avg", "any", "all")


@dataclass(frozen=True, init=False)
class ProcessMesh:
    """Ranks arranged on a grid, given as nested lists. Equality ignores the names of the axes."""

    shape: tuple[int, ...]
    process_ids: tuple[int, ...]  # row-major
    dim_names: tuple[str, ...] = field(compare=False)

    def __init__(self, mesh: npt.ArrayLike, dim_names: Sequence[str] | None = None) -> None:
        ids = np.atleast_1d(host_integers("ProcessMesh", "mesh", mesh))
        if not ids.size or len(np.unique(ids)) != ids.size:
            raise ValueError(f"ProcessMesh: mesh must hold one or more ranks, each once; got {ids.tolist()}")
        names = tuple(f"d{axis}" for axis in range(ids.ndim)) if dim_names is None else tuple(dim_names)
        if len(set(names)) != len(names) or len(names) != ids.ndim:
            raise ValueError(f"ProcessMesh: dim_names must be {ids.ndim} different names; got {dim_names!r}")
        self.__dict__.update(shape=ids.shape, process_ids=tuple(ids.ravel().tolist()), dim_names=names)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "ProcessMesh":
        dropped = [not isinstance(i, slice) for i in (index if isinstance(index, tuple) else (index,))]
        names = [
            name for axis, name in enumerate(self.dim_names) if axis >= len(dropped) or not dropped[axis]
        ]
        return ProcessMesh(grid_of(self)[index], names or None)

    def get_mesh_with_dim(self, name: str) -> "ProcessMesh":
        """The same ranks, with the axis `name` first."""
        axis = self.dim_names.index(checks.one_of("get_mesh_with_dim", "name", name, self.dim_names))
        return ProcessMesh(
            np.moveaxis(grid_of(self), axis, 0), (name, *(n for n in self.dim_names if n != name))
        )

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """Where `rank` lies: an index along each axis."""
        index = self.process_ids.index(checks.one_of("ProcessMesh", "rank", rank, self.process_ids))
        return tuple(map(int, np.unravel_index(index, self.shape)))

    def peers(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks on the line through `rank` along `axis`, in order."""
        index: list[int | slice] = list(self.coordinates(rank))
        index[axis] = slice(None)
        return tuple(grid_of(self)[tuple(index)].tolist())


def grid_of(mesh: ProcessMesh) -> np.ndarray:
    """The mesh's ranks as an array of its shape."""
    return np.reshape(mesh.process_ids, mesh.shape)


@dataclass(frozen=True)
class Shard:
    """Each rank along the mesh axis holds a slice of the tensor's dimension `dim`."""

    dim: int


@dataclass(frozen=True)
class Replicate:
    """Each rank along the mesh axis holds the same values."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the reduction of what the ranks along the mesh axis hold."""

    reduce_type: str = "sum"

    def __post_init__(self) -> None:
        checks.one_of("Partial", "reduce_type", self.reduce_type, REDUCTIONS)


Placement = Shard | Replicate | Partial
