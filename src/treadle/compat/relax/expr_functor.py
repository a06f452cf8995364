"""`tvm.relax.expr_functor`."""

from typing import Any

from treadle.relax.visitors import PyExprMutator, PyExprVisitor


def visitor(cls: Any) -> Any:
    """TVM wraps the class, and keeps it as `_cls`. Here it works as it is."""
    cls._cls = cls
    return cls


mutator = visitor
