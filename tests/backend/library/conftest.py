import ctypes
from itertools import count, takewhile

import numpy as np
import onnx.parser
import pytest

import treadle
from treadle.dtype import DataType, TypeCode
from treadle.runtime.dlpack import _DLTensor


class Managed(ctypes.Structure):
    _fields_ = (
        ("tensor", _DLTensor),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    )


class Library:
    """Calls an exported library as a C program would. Its message becomes a RuntimeError."""

    def __init__(self, path, prefix):
        self.path, self._code, self._prefix = path, ctypes.CDLL(str(path)), prefix
        self.inputs, self.outputs = self._names("input_names"), self._names("output_names")

    def _names(self, symbol):
        first = ctypes.pointer(ctypes.c_char_p.in_dll(self._code, f"{self._prefix}_{symbol}"))
        return [name.decode() for name in takewhile(bool, map(first.__getitem__, count()))]

    def call(self, name, *arguments):
        function = self._code[f"{self._prefix}_{name}"]
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            raise RuntimeError(message.decode())

    @staticmethod
    def describe(array):
        dtype, vector = DataType(array.dtype), ctypes.c_int64 * array.ndim
        strides = vector(*(stride // array.itemsize for stride in array.strides))
        form = array.ndim, dtype.type_code, dtype.bits, 1, vector(*array.shape), strides
        return _DLTensor(array.ctypes.data - 16, 1, 0, *form, 16)

    def new_state(self):
        function = self._code[f"{self._prefix}_state_new"]
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function())

    def on_state(self, name, state):
        self._code[f"{self._prefix}_state_{name}"](state)

    def __call__(self, *inputs, state=None):
        tensors = [x if isinstance(x, _DLTensor) else self.describe(x) for x in inputs]
        outputs = (ctypes.POINTER(Managed) * len(self.outputs))()
        self.call("run", *([state] if state else []), (_DLTensor * len(tensors))(*tensors), outputs)
        return [self._taken(output) for output in outputs]

    @staticmethod
    def _taken(output):
        tensor = output.contents.tensor
        dtype = DataType(f"{TypeCode(tensor.code).name.lower()}{tensor.bits}").numpy
        array = np.empty(tensor.shape[: tensor.ndim], dtype)
        ctypes.memmove(array.ctypes.data, tensor.data + tensor.byte_offset, array.nbytes)
        if array.size:
            assert tensor.data % 256 == 0
            assert [n * array.itemsize for n in tensor.strides[: array.ndim]] == list(array.strides)
        ctypes.memset(tensor.data, 0xFF, array.nbytes)  # the caller owns it
        output.contents.deleter(output)
        return array


@pytest.fixture(scope="session")
def parse():
    return lambda text: onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> m {text}')


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    def run(source, name="model.so", prefix="model"):
        path = tmp_path_factory.mktemp("library") / name
        is_compiled = isinstance(source, treadle.Model)
        treadle.export_library(source if is_compiled else treadle.compile(source), path)
        return Library(path, prefix)

    return run
