"""Meshes of ranks, how tensors lie on them, and moving between placements. Importing this needs no MPI."""

from octavo.parallel.attributes import OperatorAttr, TensorAttr
from octavo.parallel.mesh import Partial, ProcessMesh, Replicate, Shard
from octavo.parallel.reshard import reshard
from octavo.parallel.rules import matmul_rule

__all__ = [
    "OperatorAttr",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "TensorAttr",
    "matmul_rule",
    "reshard",
]
