"""`tvm.tir.functor`."""

from treadle.tir.visitors import PyStmtExprMutator, PyStmtExprVisitor, functor

visitor = mutator = functor
