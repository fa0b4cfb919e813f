import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import ML, graph, ints, model, node, normal, port

import onnxkiln
from onnxkiln import infer_shapes, infer_types

FLOAT = np.dtype(np.float32)


def declared(nodes, constants=None, outputs="y", **shapes):
    return model(nodes, {name: normal(1) for name in shapes}, outputs, constants, shapes=shapes)


def taking(nodes, kind, constants=None):
    """A model whose input `s` has this TypeProto."""
    proto = model(nodes, {}, constants=constants)
    proto.graph.input.append(helper.make_value_info("s", kind))
    return proto


def text(shape):
    return ["?" if "?" in str(n) else str(n) for n in shape]


def test_importing_onnxkiln_does_not_import_onnx():
    code = "import sys, onnxkiln, onnxkiln.tensor; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(("n", "m"), [(1, 4), (4, 1), (3, 3), (0, 1), (1, 0)])
def test_either_of_two_named_lengths_may_broadcast(n, m):
    (length,) = infer_shapes(declared([node("Add", "a b")], a=["N"], b=["M"]))["y"]
    assert (length.evaluate({"N": n, "M": m}),) == np.broadcast_shapes(n, m)
    assert length.evaluate({"N": n}) is None


def test_a_slice_is_no_longer_than_its_axis():
    proto = declared([node("Slice", "x start stop")], {"start": ints(0), "stop": ints(5)}, x=["N"])
    (length,) = infer_shapes(proto)["y"]
    assert [length.evaluate({"N": n}) for n in range(8)] == [0, 1, 2, 3, 4, 5, 5, 5]


def test_a_slice_that_broadcasts_against_its_source_has_the_source_s_length():
    nodes = [node("Slice", "x start stop", "head"), node("Add", "x head")]
    assert text(infer_shapes(declared(nodes, {"start": ints(0), "stop": ints(5)}, x=["N"]))["y"]) == ["N"]


def test_repeated_halving_prints_as_one_division():
    pool = {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}
    nodes = [node("MaxPool", a, b, **pool) for a, b in ("xa", "ab", "by")]
    assert text(infer_shapes(declared(nodes, x=[1, 1, "n"]))["y"]) == ["1", "1", "(n + 7) // 8"]


def test_lengths_pass_through_shape_arithmetic_padding_and_transposed_convolution():
    nodes = [
        node("ConvTranspose", "x w", "up", strides=[2]),
        node("Pad", "up pads", "padded"),
        node("Shape", "padded", "shape"),
        node("Mul", "shape scale", "target"),
        node("ConstantOfShape", "target"),
    ]
    constants = {"w": normal(2, 3, 1), "pads": ints(0, 0, 1, 0, 0, 2), "scale": ints(1, 1, 2)}
    shapes = infer_shapes(declared(nodes, constants, x=["batch-size", 2, "n"]))
    assert [shapes[name][2].evaluate({"n": 4}) for name in ("up", "padded", "y")] == [7, 10, 20]
    assert shapes["y"][0].evaluate({"batch-size": 3}) == 3


def test_a_length_that_depends_on_data_evaluates_to_none():
    rank, count = infer_shapes(declared([node("NonZero", "x")], x=["n", 3]))["y"]
    assert (rank, count.evaluate({"n": 2})) == (2, None)


def test_declared_output_shapes_are_not_believed():
    proto = declared([node("Neg", "x")], outputs=[port("y", FLOAT, [7])], x=[3])
    assert infer_shapes(proto)["y"] == (3,)


def test_values_inside_branches_are_inferred_and_the_branches_joined():
    then, otherwise = (
        graph([node("Neg", "x", "a")], outputs="a"),
        graph([node("Concat", "x x", "b", axis=1)], outputs="b"),
    )
    nodes = [node("If", "c", then_branch=then, else_branch=otherwise)]
    proto = model(nodes, {"x": normal(2, 3), "c": np.array(True)}, shapes={"x": ["n", 3]})
    shapes = infer_shapes(proto)
    assert [text(shapes[name]) for name in "aby"] == [["n", "3"], ["n", "6"], ["n", "?"]]
    assert infer_types(proto)["b"] == FLOAT


def test_a_loop_s_growing_state_is_unknown_inside_and_out():
    ports = [port("i", np.int64, []), port("go", bool, []), port("state", FLOAT)]
    body = graph([node("Concat", "state x", "longer", axis=0)], ports, "go longer x")
    proto = declared([node("Loop", "count _ x", "y rows", body=body)], {"count": np.array(4)}, x=[2, "n"])
    shapes = infer_shapes(proto)
    assert text(shapes["state"]) == text(shapes["longer"]) == text(shapes["y"]) == ["?", "n"]
    assert text(shapes["rows"]) == ["4", "2", "n"]


def test_classifiers_and_maps_have_shapes_and_types():
    weights = {"coefficients": [1.0] * 6, "intercepts": [0.0] * 3, "classlabels_strings": list("abc")}
    nodes = [
        node("LinearClassifier", "x", "label scores", domain=ML, **weights),
        node("ZipMap", "scores", domain=ML, classlabels_strings=list("abc")),
    ]
    proto = declared(nodes, x=["rows", 2])
    shapes, types = infer_shapes(proto), infer_types(proto)
    assert (text(shapes["label"]), text(shapes["scores"]), shapes["y"]) == (["rows"], ["rows", "3"], None)
    assert (types["label"], str(types["y"])) == (np.dtype(object), "seq(map(string,tensor(float)))")


def test_the_elements_of_an_input_sequence_keep_their_fixed_lengths():
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", 3]))
    nodes = [
        node("SequenceAt", "s zero", "first"),
        node("SequenceLength", "s", "count"),
        node("ConcatFromSequence", "s", "stacked", axis=-1, new_axis=1),
        node("SequenceInsert", "s wide", "longer"),
        node("SequenceAt", "longer zero"),
    ]
    proto = taking(nodes, kind, {"zero": np.array(0), "wide": normal(2, 4)})
    shapes = infer_shapes(proto)
    assert [text(shapes[name]) for name in ("first", "count", "stacked", "y")] == [
        ["?", "3"],
        [],
        ["?", "3", "?"],
        ["?", "?"],
    ]
    assert shapes["s"] is None
    assert str(infer_types(proto)["longer"]) == "seq(tensor(float))"


def test_a_split_into_a_symbolic_number_of_parts_keeps_the_other_lengths():
    nodes = [node("SplitToSequence", "x", "parts", keepdims=0), node("SequenceAt", "parts zero")]
    assert text(infer_shapes(declared(nodes, {"zero": np.array(0)}, x=["n", "m"]))["y"]) == ["m"]


def test_an_optional_input_has_its_declared_shape_once_unwrapped():
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", 3]))
    proto = taking([node("OptionalHasElement", "s", "has"), node("OptionalGetElement", "s")], kind)
    shapes, types = infer_shapes(proto), infer_types(proto)
    assert (shapes["s"], shapes["has"], text(shapes["y"])) == (None, (), ["n", "3"])
    assert (str(types["s"]), types["has"], types["y"]) == ("optional(tensor(float))", np.dtype(bool), FLOAT)


def test_types_are_known_where_ranks_are_not():
    proto = declared([node("ArgMax", "x", "best"), node("Equal", "best best")], x=None)
    assert infer_shapes(proto) == {"x": None, "best": None, "y": None}
    assert infer_types(proto) == {"x": FLOAT, "best": np.dtype(np.int64), "y": np.dtype(bool)}


def test_overrides_give_lengths_names_and_ranks():
    proto = declared([node("Transpose", "x")], x=None)
    assert text(infer_shapes(proto, {"x": [2, "n", None]})["y"]) == ["?", "n", "2"]
    assert infer_shapes(proto, {"x": iter([2, 3])})["y"] == (3, 2)


@pytest.mark.parametrize("shapes", [{"z": [1]}, {"x": [-1]}, {"x": 3}, {"x": "n"}, {"x": [1.5]}])
def test_bad_overrides_are_refused(shapes):
    with pytest.raises(onnxkiln.InputError, match=r"input '[xz]'"):
        infer_shapes(declared([node("Neg", "x")], x=["n"]), shapes)


def test_shapes_that_cannot_agree_name_the_node():
    proto = declared([node("MatMul", "a b", name="project")], a=["n", "k"], b=[4, 5])
    assert text(infer_shapes(proto)["y"]) == ["n", "5"]
    with pytest.raises(onnxkiln.OperandError, match=r"node 'project' \(MatMul\).*3"):
        infer_shapes(proto, {"a": ["n", 3]})
