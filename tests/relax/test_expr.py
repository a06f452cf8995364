import subprocess
import sys

import pytest

from treadle import Error, relax


@pytest.mark.parametrize(
    ("value", "dtype"), [(7, "int32"), ([1, 2**40], "int64"), (0.5, "float32"), (True, "bool")]
)
def test_a_constant_keeps_a_python_value(value, dtype):
    data = relax.const(value).data
    assert (data.numpy().tolist(), data.dtype) == (value, dtype)


@pytest.mark.parametrize(
    ("args", "message"),
    [((300, "int8"), "range of int8"), (([[1], [1, 2]],), "one length"), (("a",), "from numbers")],
)
def test_what_no_constant_can_hold_is_refused(args, message):
    with pytest.raises(Error, match=message):
        relax.const(*args)


def test_only_a_tuple_unpacks():
    info = relax.TensorStructInfo([2])
    assert [item.index for item in relax.Var("t", relax.TupleStructInfo([info] * 2))] == [0, 1]
    with pytest.raises(Error, match="only a tuple"):
        list(relax.Var("x", info))


def test_importing_relax_loads_no_slow_library():
    code = "import sys, tvm.relax; print(*{'ml_dtypes', 'onnx', 'pytest'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
