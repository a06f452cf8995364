"""Specialising, renewing, visiting and building functions."""

import numpy as np
import pytest

import treadle
from treadle import tir
from treadle.driver.build import build
from treadle.ir.structural import assert_structural_equal
from treadle.ir.traversal import find
from treadle.runtime.machine import VirtualMachine
from treadle.script import tir as T
from treadle.tir import functor, ir_builder
from treadle.tir.specialization import renew_defs


@T.prim_func
def shift(a: T.handle, by: T.int32):
    n = T.int32()
    A = T.match_buffer(a, (n,), "int32")
    for i in range(n - 1):
        A[i] = A[i + 1] + by * 2


def run(func, *scalars):
    values = np.arange(6, dtype="int32")
    VirtualMachine(build(func))(values, *scalars)
    return values.tolist()


def test_a_specialized_function_computes_the_same():
    a, by = shift.params
    fixed = shift.specialize({a: tir.decl_buffer([6], "int32"), by: 5})
    assert run(fixed) == run(shift, 5) == [11, 12, 13, 14, 15, 5]
    assert fixed.body.extent == 5
    assert fixed.body.body.value.b == 10


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({tir.Var("other", "int32"): 1}, "not a parameter"),
        ({shift.params[0]: 1}, "takes a Buffer"),
        ({shift.params[0]: tir.decl_buffer([6])}, "dtype, rank"),
        ({shift.params[1]: tir.Var("x", "float32")}, "cannot specialize"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(given, reason):
    with pytest.raises(treadle.Error, match=reason):
        shift.specialize(given)


def test_a_renewed_function_is_equal_and_shares_nothing():
    renewed = renew_defs(shift)
    assert_structural_equal(renewed, shift)
    for kind in (tir.Var, tir.Buffer):
        assert set(find(kind, renewed)).isdisjoint(find(kind, shift))


def test_functors_see_statements_and_expressions():
    parents_first, children_first = [], []
    functor.post_order_visit(shift.body, children_first.append)
    functor.pre_order_visit(shift.body, lambda n: parents_first.append(n) or isinstance(n, tir.For))
    assert children_first[-1] is parents_first[0] is shift.body
    assert not any(isinstance(seen, tir.BufferLoad) for seen in parents_first)
    body = functor.ir_transform(shift.body, None, lambda product: product.a, ["tir.Mul"])
    assert run(shift.with_body(body), 5) == [6, 7, 8, 9, 10, 5]


def test_the_statement_builder():
    ib, buffer = ir_builder.create(), tir.decl_buffer([6], "int32")
    values, total = ib.buffer_ptr(buffer), ib.allocate("int32", 1)
    total[0] = 0
    with ib.for_range(1, 6) as i:
        with ib.if_scope(i % 2 == 1):
            total[0] += ib.let("square", values[i] * values[i])
        with ib.else_scope():
            values[i] = total[0]
    assert run(tir.PrimFunc([buffer], ib.get())) == [0, 1, 1, 3, 10, 5]


def test_the_older_builder_takes_a_step():
    ib, buffer = ir_builder.create(), tir.decl_buffer(7, "int32")
    with ib.for_range(1, 7, step=2) as i:
        ib.buffer_ptr(buffer)[i] = i
    out = np.zeros(7, "int32")
    VirtualMachine(build(tir.PrimFunc([buffer], ib.get())))["main"](out)
    assert out.tolist() == [0, 1, 0, 3, 0, 5, 0]
