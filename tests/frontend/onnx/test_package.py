"""The parts of `onnx` that are loaded ahead of their package."""

import subprocess
import sys

import numpy as np
import onnx
from onnx import numpy_helper

_PROGRAM = """
import sys, numpy as np, treadle
assert treadle.compile(sys.argv[1], cache=False)(np.float32([1, 2])).tolist() == [3, 8]
assert not {"onnx", "ml_dtypes", "treadle.script"} & set(sys.modules)

import onnx
from treadle.frontend.onnx.package import messages, native
assert onnx.ModelProto is messages.ModelProto
assert onnx.onnx_ml_pb2 is messages and onnx.onnx_cpp2py_export is native
onnx.checker.check_model(model := onnx.load(sys.argv[1]))
assert treadle.compile(model, cache=False)(np.float32([1, 2])).tolist() == [3, 8]
"""


def test_a_file_compiles_without_the_package_which_still_imports_afterwards(parse, tmp_path):
    model = parse("(float[2] x) => (float[2] y) <float w = {0}> { y = Mul(x, w) }")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([3, 4]), "w"))
    onnx.save(model, path := tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-W", "error", "-c", _PROGRAM, path], check=True)
