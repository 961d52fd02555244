"""What each of two ranks runs for `test_ring_id_on_two_ranks`."""

import numpy as np
import pytest
from mpi4py import MPI

from octavo import paddle
from tests.backends import CpuBackend
from tests.compare import assert_within
from tests.test_paddle_transformer import CASES, X, check_case, entries

RANK = MPI.COMM_WORLD.Get_rank()


def mine(array, axis, parts=None):
    """This rank's half of an axis, or of each of the parts that lie end to end along it."""
    pieces = np.split(array, parts or 1, axis)
    return np.concatenate([np.split(piece, 2, axis)[RANK] for piece in pieces], axis)


def shard(kind):
    lists, grouped = entries(kind), kind == "gqa"
    for name in ("qkv_weights", "qkv_biases"):
        lists[name] = mine(lists[name], 1, [4, 6]) if grouped else mine(lists[name], 2)
    for name in ("ffn1_weights", "ffn1_biases"):
        lists[name] = mine(lists[name], -1, 2 if grouped else 1)
    for name in ("linear_weights", "ffn2_weights"):
        lists[name] = mine(lists[name], 1)
    return lists


for name, case in CASES.items():
    count, options = (1, {"gqa_group_size": 1}) if case["weights"] == "gqa" else (2, {})
    heads = slice(RANK * count, (RANK + 1) * count)
    check_case(CpuBackend(), name, shard(case["weights"]), heads, ring_id=0, **options)

# The bias and the residual count once, not once for each rank.
zeros = {name: np.zeros_like(value[:1]) for name, value in shard("mha").items()}
tens = np.full((1, 1, 32), 10, np.float32)
for name in ("linear_biases", "ffn2_biases"):
    for ring in (0, [1, 0], [RANK]):
        out = paddle.fused_multi_transformer(tens, **zeros | {name: np.ones((1, 32))}, ring_id=ring)
        assert_within(out, tens + 1, 0)

# A fault on one rank raises on both, so that neither is left waiting.
with pytest.raises(ValueError, match="ranks disagree about the shape of x"):
    paddle.fused_multi_transformer(X[:, : 2 + RANK], **zeros, causal=True, ring_id=0)
with pytest.raises(ValueError if RANK else RuntimeError, match="epsilon must be at least 0"):
    paddle.fused_multi_transformer(tens, **zeros, epsilon=-RANK, ring_id=0)
with pytest.raises(ValueError, match="ring_id must list distinct ranks"):
    paddle.fused_multi_transformer(tens, **zeros, ring_id=[1 - RANK])
print("passed")
