"""`tvm.relax`."""

from treadle.ir.expr import GlobalVar
from treadle.ir.span import SourceName, Span
from treadle.ir.type import FuncType, TupleType, Type
from treadle.relax import *
from treadle.relax.binding_rewrite import DataflowBlockRewrite
from treadle.relax.conversion import get_shape_of
from treadle.relax.conversion import to_expr as convert_to_expr
from treadle.relax.expr import ExprWithOp
from treadle.relax.op.core import (
    call_dps_packed,
    call_pure_packed,
    call_tir,
    call_tir_inplace,
    call_tir_with_grad,
)
from treadle.relax.type import ObjectType, PackedFuncType, ShapeType, TensorType
from treadle.relax.visitors import PyExprMutator, PyExprVisitor

from .._modules import lazy

del expr, op, struct_info  # noqa: F821  (TVM's modules of these names hold more than ours)

extern = ExternFunc


def _update_struct_info(expr: Expr, struct_info: StructInfo) -> None:
    expr.set_struct_info(struct_info)


__getattr__ = lazy(
    __name__,
    build="tvm.driver:relax_build",
    VMExecutable="tvm.driver:Executable",
    get_pipeline="treadle.driver.pipeline:get_pipeline",
    get_default_pipeline="treadle.driver.pipeline:get_default_pipeline",
    register_pipeline="treadle.driver.pipeline:register_pipeline",
    VirtualMachine="treadle.runtime.machine:VirtualMachine",
)
