"""What the analyses read from a function's text."""

import pytest
from tvm.script import tir as T
from tvm.tir import analysis

import treadle
import tvm


@T.prim_func
def layer(A: T.Buffer((4, 6)), W: T.Buffer((6, 8)), C: T.Buffer((4, 8))):
    S = T.alloc_buffer((4, 8))
    for i, j, k in T.grid(4, 8, 6):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                S[vi, vj] = 0.0
            S[vi, vj] += A[vi, vk] * W[vk, vj]
    for i in range(4):
        row = T.decl_buffer(i + 1, "float16")
        row[0] = T.float16(0)
    for i, j in T.grid(4, 8):
        pair = T.decl_buffer(3, "float32")
        pair[0] = S[i, (j + 1) % 8]
        C[i, j] = T.max(pair[0], 0.0)


def test_the_costs_of_a_layer():
    mod = tvm.IRModule({"layer": layer})
    assert analysis.estimate_tir_flops(mod) == 2 * 4 * 8 * 6 + 4 * 8
    assert analysis.calculate_allocated_bytes(mod) == {"layer": {"global": 4 * 8 * 4 + 3 * 4}}
    assert analysis.find_anchor_block(mod).name_hint == "product"


def test_a_symbolic_extent_has_no_count():
    @T.prim_func
    def double(A: T.Buffer(1), n: T.int32):
        for _ in range(n):
            A[0] *= 2.0

    with pytest.raises(treadle.Error, match="the extent n has no constant bound"):
        analysis.estimate_tir_flops(double.body)
    assert analysis.estimate_tir_flops(double.specialize({double.params[1]: 5}).body) == 5


def test_undefined_variables():
    inner = layer.body.block.body[0].body
    assert [var.name for var in analysis.undefined_vars(inner)] == ["i"]
    assert analysis.undefined_vars(layer.body) == []
