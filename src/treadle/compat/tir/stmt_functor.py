"""`tvm.tir.stmt_functor`."""

from collections.abc import Mapping
from typing import Any

from treadle import tir
from treadle.tir.functor import ir_transform, post_order_visit, pre_order_visit
from treadle.tir.specialization import renew_defs


def substitute(node: Any, vmap: Mapping[tir.Var, Any]) -> Any:
    return tir.substitute(node, {var: tir.index(value, var.dtype) for var, value in vmap.items()})
