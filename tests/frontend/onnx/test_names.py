"""A model's names may hold anything, and are only ever text."""

import numpy as np
import onnx.parser
import pytest

import treadle
import tvm
from treadle.driver.sources import import_source

NAMES = ['"""\n1 / 0 #', "'); exit(\\", "</script>%n{0}\r\0", "lambda", "R", "é\u2028\U0001f9f5"]


@pytest.mark.parametrize("name", NAMES)
def test_names_survive_a_script_and_llvm(name):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        "m (float[n] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }"
    )
    graph, node = model.graph, model.graph.node[0]
    graph.input[0].name = node.input[0] = node.name = graph.name = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.output[0].name = node.output[0] = name * 2
    mod = import_source(model, {})
    tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script()), mod)

    compiled, x = treadle.compile(model), np.float32([5, 6])
    assert compiled.run({name: x, "at": np.array([1])}) == {name * 2: [6]}
    with pytest.raises(treadle.Error, match="but is 7") as caught:
        compiled(x, np.array([7]))
    assert repr(name) in str(caught.value)
