"""Propagation: from the attributes that an operator's inputs have, those that it needs and gives."""

from collections.abc import Sequence
from math import lcm, prod

import numpy as np

from octavo.parallel.attributes import OperatorAttr, TensorAttr, axes_of, entry_of, require_valid


def matmul_rule(
    x: TensorAttr,
    y: TensorAttr,
    x_shape: Sequence[int],
    y_shape: Sequence[int],
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> OperatorAttr:
    """Attributes "x", "y" and "out" for (..., m, k) @ (..., k, n). Reshard the inputs to theirs first.

    Each letter takes the mesh axes that either operand gives it. Where letters compete for an axis, a batch
    dimension wins, then the larger of m and n, then k. Axes on k leave the output partial. A split of k that
    is not even is dropped, unless `units` says where it may be cut.
    """
    op = "matmul_rule"
    require_valid(op, "x", x, x_shape)
    require_valid(op, "y", y, y_shape)
    if x.mesh != y.mesh:
        raise ValueError(f"{op}: x and y must be on one mesh; got {x.mesh} and {y.mesh}")
    if min(len(x_shape), len(y_shape)) < 2:
        raise ValueError(
            f"{op}: x and y need two or more dimensions; got {tuple(x_shape)} and {tuple(y_shape)}"
        )
    sizes = {f"b{i}": size for i, size in enumerate(np.broadcast_shapes(x_shape[:-2], y_shape[:-2]))}
    batch = list(sizes)

    def letters(shape: Sequence[int], last: str) -> list[str | None]:
        """None for a batch dimension that is broadcast."""
        leading = zip(batch[len(batch) + 2 - len(shape) :], shape[:-2], strict=True)
        return [*(name if size == sizes[name] else None for name, size in leading), *last]

    x_letters = letters(x_shape, "km" if transpose_x else "mk")
    y_letters = letters(y_shape, "nk" if transpose_y else "kn")
    wanted: dict[str | None, list[int]] = {}
    units: dict[str | None, int] = {}
    for attr, shape, names in ((y, y_shape, y_letters), (x, x_shape, x_letters)):
        for name, size, entry, unit in zip(names, shape, attr.dims_mapping, attr.units, strict=True):
            if name is not None:
                if sizes.setdefault(name, size) != size:
                    raise ValueError(f"{op}: k must agree; got shapes {tuple(x_shape)} and {tuple(y_shape)}")
                wanted[name] = list(dict.fromkeys([*wanted.get(name, ()), *axes_of(entry)]))
                units[name] = lcm(units.get(name, 1), unit)

    taken: set[int] = set()
    for name in (*batch, *("mn" if sizes["m"] >= sizes["n"] else "nm"), "k"):
        wanted[name] = [axis for axis in wanted[name] if axis not in taken]
        taken.update(wanted[name])
    if units["k"] == 1 and sizes["k"] % prod(x.mesh.shape[axis] for axis in wanted["k"]):
        wanted["k"] = []

    def attribute(names: Sequence[str | None], partial: Sequence[int] = ()) -> TensorAttr:
        mapping = tuple(entry_of(wanted.get(name, ())) for name in names)
        return TensorAttr(
            x.mesh, mapping, dict.fromkeys(partial, "sum"), tuple(units.get(name, 1) for name in names)
        )

    inputs = {"x": attribute(x_letters), "y": attribute(y_letters)}
    return OperatorAttr("matmul", inputs, {"out": attribute([*batch, "m", "n"], wanted["k"])})
