"""Meshes, attributes and the matmul rule. `reshard` needs ranks, and is in test_distributed.py."""

import numpy as np
import pytest

from octavo.parallel import OperatorAttr, Partial, ProcessMesh, Replicate, Shard, TensorAttr, matmul_rule

MESH = ProcessMesh([[0, 1, 2], [3, 4, 5]], ["x", "y"])


def rule(x, y, x_shape=(48, 36), y_shape=(36, 24), **flags):
    """The mappings of x, y and the output, and the output's partial axes."""
    attr = matmul_rule(TensorAttr(MESH, x), TensorAttr(MESH, y), x_shape, y_shape, **flags)
    out = attr.outputs["out"]
    assert set(out.partial.values()) <= {"sum"}
    return attr.inputs["x"].dims_mapping, attr.inputs["y"].dims_mapping, out.dims_mapping, set(out.partial)


def test_a_mesh_is_its_shape_and_ordered_ranks():
    assert (MESH.shape, MESH.process_ids) == ((2, 3), (0, 1, 2, 3, 4, 5))
    assert ProcessMesh(np.arange(6).reshape(2, 3)) == MESH != ProcessMesh([[0, 1], [2, 3], [4, 5]])
    assert ProcessMesh([0, 1]) != ProcessMesh([1, 0])
    assert (MESH[1], MESH[1].dim_names, MESH[:, 2].dim_names) == (ProcessMesh([3, 4, 5]), ("y",), ("x",))
    assert MESH.get_mesh_with_dim("y") == ProcessMesh([[0, 3], [1, 4], [2, 5]])
    assert (MESH.coordinates(5), MESH.peers(4, 0), MESH.peers(4, 1)) == ((1, 2), (1, 4), (3, 4, 5))


@pytest.mark.parametrize(
    "args", [([],), ([0, 0],), ([-1],), ([0.5],), ([[0], [1, 2]],), ([0], ["a", "b"]), ([[0]], ["a", "a"])]
)
def test_a_bad_mesh_is_refused(args):
    with pytest.raises((ValueError, TypeError), match="ProcessMesh"):
        ProcessMesh(*args)


@pytest.mark.parametrize(
    ("x", "y", "want"),
    [
        ((-1, -1), (-1, 0), ((-1, -1), (-1, 0), (-1, 0), set())),
        ((-1, -1), (0, -1), ((-1, 0), (0, -1), (-1, -1), {0})),
        ((1, 0), (0, -1), ((1, 0), (0, -1), (1, -1), {0})),
        ((0, -1), (-1, 1), ((0, -1), (-1, 1), (0, 1), set())),
        ((0, -1), (-1, 0), ((0, -1), (-1, -1), (0, -1), set())),
        ((-1, 0), (-1, 0), ((-1, -1), (-1, 0), (-1, 0), set())),
        ((-1, 0), (1, -1), ((-1, (1, 0)), ((1, 0), -1), (-1, -1), {0, 1})),
    ],
)
def test_the_matmul_rule_matches_paddle(x, y, want):
    assert rule(x, y) == want
    flipped = rule(x[::-1], y[::-1], (36, 48), (24, 36), transpose_x=True, transpose_y=True)
    assert flipped == (want[0][::-1], want[1][::-1], *want[2:])


def test_letters_compete_for_an_axis():
    assert rule((0, -1), (-1, 0), x_shape=(12, 36))[2] == (-1, 0)
    assert rule((0, -1), (-1, 0), x_shape=(24, 36))[2] == (0, -1)
    assert rule((0, -1, -1), (-1, 0), x_shape=(4, 48, 36)) == ((0, -1, -1), (-1, -1), (0, -1, -1), set())
    assert rule((-1, -1, -1), (0, -1, -1), (1, 48, 36), (4, 36, 24))[:3] == ((-1,) * 3, *[(0, -1, -1)] * 2)


def test_an_uneven_k_is_gathered_but_an_uneven_m_is_kept():
    assert rule((1, 0), (0, -1), (47, 35), (35, 24)) == ((1, -1), (-1, -1), (1, -1), set())


def test_the_rule_reduces_partial_inputs_and_refuses_bad_ones():
    whole, owed = TensorAttr(MESH, (-1, -1)), TensorAttr(MESH, (-1, -1), {0: "sum"})
    assert matmul_rule(owed, whole, (4, 4), (4, 4)).inputs["x"] == whole
    with pytest.raises(ValueError, match="k must agree"):
        matmul_rule(whole, whole, (4, 4), (5, 4))
    with pytest.raises(ValueError, match="one mesh"):
        matmul_rule(whole, TensorAttr(MESH[0], (-1, -1)), (4, 4), (4, 4))


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        (((0, 1),), True),
        ((((1, 0), -1),), True),
        (((0, -1), {1: "max"}), True),
        (((0,),), False),
        (((0, 0),), False),
        (((2, -1),), False),
        (((-2, -1),), False),
        (((0, -1), {0: "sum"}), False),
        (((0, -1), {2: "sum"}), False),
        (((0, -1), {1: "mean"}), False),
        (((0, -1), {}, (0, 1)), False),
    ],
)
def test_verify(fields, valid):
    assert TensorAttr(MESH, *fields).verify((5, 7)) is valid


def test_an_operator_needs_one_mesh_and_known_arguments():
    attr, shapes = TensorAttr(MESH, (0,)), {"x": (4,), "out": (4,)}
    assert OperatorAttr("relu", {"x": attr}, {"out": attr}).verify(shapes)
    assert not OperatorAttr("relu", {"z": attr}, {"out": attr}).verify(shapes)
    assert not OperatorAttr("relu", {"x": attr}, {"out": TensorAttr(MESH[0], (0,))}).verify(shapes)
    assert not OperatorAttr("relu", {"x": attr}, {"out": attr}).verify(shapes | {"x": (4, 4)})


def test_placements_give_the_same_facts():
    attr = TensorAttr.from_placements(MESH, [Shard(1), Partial()], 3)
    assert (attr.dims_mapping, attr.partial) == ((-1, 0, -1), {1: "sum"})
    assert attr.placements == (Shard(1), Partial("sum"))
    assert TensorAttr.from_placements(MESH, [Replicate(), Shard(-1)], 2).dims_mapping == (-1, 1)
    for placements in ([Shard(0)], [Shard(3), Replicate()], [0, 1]):
        with pytest.raises((ValueError, TypeError), match="from_placements"):
            TensorAttr.from_placements(MESH, placements, 3)


def test_shards_are_equal_but_for_the_last_and_never_cut_a_unit():
    def spans(size, unit):
        blocks = [TensorAttr(MESH, (1,), units=(unit,)).slices((size,), rank)[0] for rank in range(3)]
        return [(block.start, block.stop) for block in blocks]

    assert spans(7, 1) == [(0, 3), (3, 6), (6, 7)]
    assert spans(4, 1) == [(0, 2), (2, 4), (4, 4)]
    assert spans(600, 128) == [(0, 256), (256, 512), (512, 600)]


def test_json_round_trip():
    owed = TensorAttr(MESH, (np.int64(0), -1), {np.int64(1): "avg"}, (np.int64(64), 1))
    nested = TensorAttr(MESH, [[1, 0], -1])
    for attr in (owed, nested, OperatorAttr("matmul", {"x": nested}, {"out": owed})):
        assert type(attr).from_json(attr.to_json()) == attr
    assert TensorAttr.from_json(owed.to_json()).mesh.dim_names == ("x", "y")
    for text in ("", "[]", '{"mesh": 1}'):
        with pytest.raises(ValueError, match="not a TensorAttr"):
            TensorAttr.from_json(text)
