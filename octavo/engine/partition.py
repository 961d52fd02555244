"""What one rank holds of a model, and what it must reduce. Both come from the tensors' attributes.

Ranks form a (pipeline, tensor) mesh. A stage's layers are whole; along the tensor axis, heads, the
feed-forward width and the vocabulary are split, in units that never cut a head or a quantization group.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

import numpy as np

from octavo.core import checks
from octavo.models.architecture import Architecture
from octavo.models.tensors import INNER, KV_HEADS, QUERY_HEADS, VOCAB, WHOLE, Axis, Tensor, layer_of
from octavo.parallel import ProcessMesh, TensorAttr, matmul_rule
from octavo.quant.layouts import ROW_UNIT

PIPELINE_AXIS, TENSOR_AXIS = 0, 1


def model_mesh(
    op: str, architecture: Architecture, tensor_parallel: int, pipeline_parallel: int
) -> ProcessMesh:
    stages = checks.integer(op, "pipeline_parallel", pipeline_parallel, 1, architecture.n_layers)
    shares = checks.integer(op, "tensor_parallel", tensor_parallel, 1, 4096)
    return ProcessMesh(np.arange(stages * shares).reshape(stages, shares), ("pipeline", "tensor"))


@dataclass(frozen=True)
class Partition:
    architecture: Architecture
    mesh: ProcessMesh
    rank: int
    group_size: int | None

    @cached_property
    def layers(self) -> range:
        """Earlier stages take the odd layers, since the last also has the head."""
        stage = self.mesh.coordinates(self.rank)[PIPELINE_AXIS]
        each, odd = divmod(self.architecture.n_layers, self.mesh.shape[PIPELINE_AXIS])
        return range(stage * each + min(stage, odd), (stage + 1) * each + min(stage + 1, odd))

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        return self.layers.stop == self.architecture.n_layers

    def holds(self, name: str, tied: bool) -> bool:
        if (layer := layer_of(name)) is not None:
            return layer in self.layers
        return {"embed": self.first or (self.last and tied), "positions": self.first}.get(name, self.last)

    def attribute(self, *axes: Axis) -> TensorAttr:
        a, run = self.architecture, self.group_size or 2  # two int4 codes share a byte
        per_kv_head = a.n_heads // a.n_kv_heads * a.head_dim
        kv_heads = run // gcd(run, per_kv_head)  # the fewest whose query heads fill whole groups of "out"
        units = {
            WHOLE: 1,
            QUERY_HEADS: kv_heads * per_kv_head,
            KV_HEADS: kv_heads * a.head_dim,
            INNER: run,
            VOCAB: ROW_UNIT,
        }
        split = self.mesh.shape[TENSOR_AXIS] > 1
        mapping = tuple(TENSOR_AXIS if split and axis.counts != WHOLE else -1 for axis in axes)
        return TensorAttr(self.mesh, mapping, units=tuple(units[axis.counts] for axis in axes))

    def span(self, axis: Axis, rank: int | None = None) -> range:
        key = (axis, self.rank if rank is None else rank)
        if key not in self._spans:
            (mine,) = self.attribute(axis).slices((axis.size,), key[1])
            self._spans[key] = range(mine.start, mine.stop)
        return self._spans[key]

    @cached_property
    def _spans(self) -> dict[tuple[Axis, int], range]:
        """Those worked out so far: thousands of experts have the same few axes."""
        return {}

    def block(self, tensor: Tensor) -> tuple[list[range], range | None]:
        """This rank's rows of each part, and its columns."""
        return [self.span(part.rows) for part in tensor.parts], tensor.cols and self.span(tensor.cols)

    def product(self, tensor: Tensor, transposed: bool = True) -> TensorAttr:
        """How x @ W.T comes out. An embedding is one-hot rows times W, untransposed."""
        assert tensor.cols is not None
        rows, cols = tensor.parts[0].rows, tensor.cols
        x_shape = (1, cols.size if transposed else rows.size)
        x, weight = TensorAttr(self.mesh, (-1, -1)), self.attribute(rows, cols)
        return matmul_rule(x, weight, x_shape, (rows.size, cols.size), transpose_y=transposed).outputs["out"]

    @property
    def heads(self) -> tuple[int, int]:
        """This rank's query heads and key heads."""
        a = self.architecture
        n_kv_heads = len(self.span(Axis(a.n_kv_heads * a.head_dim, KV_HEADS))) // a.head_dim
        return n_kv_heads * a.n_heads // a.n_kv_heads, n_kv_heads


def whole_partition(architecture: Architecture) -> Partition:
    """That of a model on one rank."""
    return Partition(architecture, model_mesh("load_model", architecture, 1, 1), 0, None)
