"""The function that a model becomes, and models that are malformed or unsupported."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper

import treadle
from treadle import relax
from treadle.frontend.onnx import from_onnx
from treadle.frontend.params import detach_params
from treadle.ir.span import source_names

AFFINE = """(float[n, 2] "in:put") => (float[] y, float[] "in:put") <float[2] w = {1, 2}> {
    [scale] y = Mul("in:put", w)
}"""


def test_names_survive(parse):
    main = from_onnx(parse(AFFINE))["main"]
    assert [param.name_hint for param in main.params] == ["in_put"]
    assert list(main.attrs["input_names"]) == ["in:put"]
    assert list(main.attrs["output_names"]) == ["y", "in:put"]
    [block] = main.body.blocks
    assert isinstance(block, relax.DataflowBlock)
    assert source_names(block.bindings[0].value.span) == ["scale"]
    raw = from_onnx(parse(AFFINE), sanitize_input_names=False)["main"]
    assert raw.params[0].name_hint == "in:put"


def test_weights_as_parameters(parse):
    mod, params = detach_params(from_onnx(parse(AFFINE), keep_params_in_input=True))
    assert [param.name_hint for param in mod["main"].params] == ["in_put", "w"]
    assert mod["main"].attrs["num_input"] == 1
    assert "params" not in mod["main"].attrs
    y, _ = treadle.compile(mod)(np.float32([[5, 5]]), *params["main"])
    np.testing.assert_array_equal(y, [[5, 10]])


def test_tvm_has_the_importer():
    from tvm import relax as tvm_relax

    assert tvm_relax.frontend.onnx.from_onnx is from_onnx
    assert tvm_relax.frontend.detach_params is detach_params


def test_an_initialiser_listed_as_an_input_is_a_constant(parse):
    model = parse("(float[2] x, float[2] w = {1, 2}) => (float[] y) { y = Add(x, w) }")
    assert len(from_onnx(model)["main"].params) == 1


def test_shape_dict_replaces_shapes(parse):
    main = from_onnx(parse(AFFINE), {"in:put": [7, 2]})["main"]
    assert list(main.params[0].struct_info.extents) == [7, 2]
    with pytest.raises(treadle.Error, match="no input named 'x'; it has in:put"):
        from_onnx(parse(AFFINE), {"x": [7, 2]})


def test_one_error_lists_all_that_is_unsupported(parse):
    model = parse("""(float[2] x, string[2] text) => (float[] y) {
        [first] a = StringNormalizer(x)
        [second] b = StringNormalizer(a)
        [custom] c = com.example.Relu(b)
        [odd] y = Relu<slope = 2>(c)
    }""")
    with pytest.raises(NotImplementedError) as caught:
        from_onnx(model)
    assert str(caught.value).splitlines()[1:] == [
        "  attribute slope of Relu (1×): odd",
        "  element type STRING (1×): text",
        "  operator StringNormalizer (2×): first, second",
        "  operator com.example.Relu (1×): custom",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[n] y = Relu(nothing)", "node 'n' .* defines 'nothing'"),
        ("[n] a = Relu(y) y = Relu(a)", "cycle through the nodes 'n' -> 'Relu_1' -> 'n'"),
        ("y = Relu(x) [n] y = Relu(x)", "node 'n' .* defined already"),
        ("a = Relu(x)", "defines the output 'y'"),
        ("y = Relu(x, x)", "node 'Relu_0' .* has 2 inputs, but takes at most 1"),
        ('y = Add(x, "")', "input 1"),
        ('y = Concat<axis = 0>(x, "")', "input 1"),
        ("y = Concat(x, x)", "axis"),
        ("y = Softmax<axis = 1.5>(x)", "axis"),
        ("y = Softmax<axis = 2>(x)", "rank 2 has no axis 2"),
        ("y = Transpose<perm = [0, 0]>(x)", "not distinct"),
        ("t = Transpose(x) y = Add(x, t)", r"\(2, 3\) and \(3, 2\)"),
        ("y = MatMul(x, x)", r"\(3, 3\), but got \(2, 3\)"),
        ("y = Add(x, i)", "float32 and int64"),
        ("y = Gather(x, x)", "float32"),
        ("k = Constant<value_int = 2>() y = Gather(x, k)", "index 2 is outside"),
        ("s = Constant<value_ints = [4, -1]>() y = Reshape(x, s)", "cannot reshape"),
        ("y = Cast<to = 8>(x)", "STRING"),
    ],
)
def test_a_bad_node_is_named(parse, nodes, message):
    with pytest.raises(treadle.Error, match=message):
        from_onnx(parse(f"(float[2, 3] x, int64[1] i) => (float[] y) {{ {nodes} }}"))


def test_an_unknown_opset_is_refused(parse):
    with pytest.raises(treadle.Error, match="opset 999"):
        from_onnx(parse(AFFINE, opset=999))


def test_a_corrupt_tensor_is_named(parse):
    model = parse(AFFINE)
    model.graph.initializer[0].dims[0] = 3
    with pytest.raises(treadle.Error, match="'w' is corrupt"):
        from_onnx(model)


def test_nodes_in_any_order(parse, assert_matches):
    model = parse("(float[2] x) => (float[] y) { y = Neg(a) a = Relu(x) }")
    assert_matches(model, {"x": np.float32([-1, 2])})


def test_any_characters_in_names(parse):
    names = ['a "b" \\ %d %s {0}\n', "输入/0:é", "class"]
    model = parse("(float[n] x, int64[1] i) => (float[] y) { y = Gather(x, i) }")
    [node] = model.graph.node
    node.name, node.input[:], node.output[:] = names[0], names[:2], names[2:]
    for info, name in zip([*model.graph.input, *model.graph.output], names, strict=True):
        info.name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "2*s0 + %d"
    compiled = treadle.compile(model, cache=False)
    assert compiled.run({names[0]: np.float32([4, 5]), names[1]: np.array([1])}) == {"class": 5}
    with pytest.raises(treadle.Error, match=re.escape('a "b" \\')):
        compiled(np.float32([4, 5]), np.array([2]))


def test_local_functions_take_attributes():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "local": 1]>
        main (float[2] x) => (float[] y) { a = local.Leak<slope = 0.5>(x) y = local.Leak(a) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""")
    assert treadle.compile(model, cache=False)(np.float32([-8, 8])).tolist() == [-1, 8]
    model.functions[0].node[0].CopyFrom(helper.make_node("Leak", ["x"], ["y"], domain="local"))
    with pytest.raises(treadle.Error, match="calls itself"):
        from_onnx(model)
