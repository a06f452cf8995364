"""`break`, `continue` and `return` in TensorIR do what they do in Python."""

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm

PROGRAM = """
def search(A{buffer}, wanted{scalar}):
    for i in range(4):
        if i == 1:
            continue
        for j in range(4):
            if A[i * 4 + j] == wanted:
                return i * 10 + j
            if A[i * 4 + j] % 5 == 4:
                break
            A[i * 4 + j] = A[i * 4 + j] + 100
    while A[0] < 1000:
        A[0] = A[0] + 7
        if A[0] % 2 == 0:
            continue
        if A[0] % 5 == 0:
            break
    return -1
"""


def test_jumps_match_python():
    scope = {}
    exec(PROGRAM.format(buffer="", scalar=""), scope)
    text = PROGRAM.format(buffer=': T.Buffer(16, "int32")', scalar=": T.int32")
    compiled = tvm.compile(tvm.script.from_source("@T.prim_func" + text))
    for wanted in range(17):
        ours, theirs = (np.arange(16, dtype="int32") for _ in range(2))
        assert compiled(ours, wanted) == scope["search"](theirs, wanted)
        np.testing.assert_array_equal(ours, theirs)


def test_a_break_needs_a_loop():
    with pytest.raises(treadle.Error, match="outside any loop"):
        tvm.compile(tvm.tir.PrimFunc([], tvm.tir.Evaluate(T.break_loop())))
