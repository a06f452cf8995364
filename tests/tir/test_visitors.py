"""Visitors and mutators that a user derives."""

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
from tvm import tir


@T.prim_func
def shifted(A: T.Buffer(8, "int32"), B: T.Buffer(8, "int32")):
    for i in range(8):
        with T.block("B"):
            vi = T.axis.spatial(8, i)
            T.reads(A[0:8])
            T.writes(B[0:8])
            x = A[vi]
            B[vi] = x + x


def test_a_visitor_meets_each_use_and_no_definition():
    @tir.functor.visitor
    class Log(tir.PyStmtExprVisitor):
        def __init__(self):
            self.seen = []

        def visit_var_(self, op):
            self.seen.append(op.name)

        def visit_buffer_store_(self, op):
            self.seen.append("store")
            super().visit_buffer_store_(op)

    log = Log()
    log.visit_stmt(shifted.body.block.body)
    assert log.seen == ["i", "vi", "store", "x", "x", "vi"]


def test_a_mutator_rebuilds_only_what_changes():
    @tir.functor.mutator
    class Squares(tir.PyStmtExprMutator):
        def visit_add_(self, op):
            return self.visit_expr(op.a) * self.visit_expr(op.b)

    assert tir.PyStmtExprMutator().visit_stmt(shifted.body) is shifted.body
    a, b = np.arange(8, dtype="int32"), np.zeros(8, "int32")
    tvm.compile(shifted.with_body(Squares().visit_stmt(shifted.body)))(a, b)
    np.testing.assert_array_equal(b, a * a)


def test_a_long_sum_takes_no_stack_and_a_size_is_a_variable():
    class Ones(tir.PyStmtExprMutator):
        def visit_var_(self, op):
            return tir.const(1)

    total = sum([tir.SizeVar("n", "int32")] * 3000)
    assert tvm.arith.Analyzer().canonical_simplify(Ones().visit_expr(total)) == 3000


def test_a_mutator_that_returns_nothing_is_told_so():
    class Forgetful(tir.PyStmtExprMutator):
        def visit_buffer_load_(self, op):
            pass

    with pytest.raises(treadle.Error, match="visit_buffer_load_ of a mutator must return"):
        Forgetful().visit_stmt(shifted.body)
