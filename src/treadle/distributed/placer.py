"""The base of the passes that rebuild a function of `DTensor`s, and move values as calls need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from treadle.distributed.predicates import has_dtensors
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement, tensors_of
from treadle.relax.expr import (
    BindingBlock,
    Constant,
    Expr,
    Function,
    SeqExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.normalizer import same
from treadle.relax.op.distributed import redistribute
from treadle.relax.struct_info import TensorStructInfo, TupleStructInfo


def sharding_pass(
    name: str,
    mutator: Callable[[IRModule], Mutator],
    applies: Callable[[Function], bool] = has_dtensors,
) -> Pass:
    """The pass that visits each function which it `applies` to. It may add kernels."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        for var, func in mod.functions_items():
            if isinstance(func, Function) and applies(func):
                visitor = mutator(mod)
                visitor.builder.update_func(var, visitor.visit_function(func))
                mod = visitor.builder.get()
        return mod

    return ModulePass(run, PassInfo(0, name))


class Placer(Mutator):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self._moved: dict[tuple[Expr, DeviceMesh, Placement], Var] = {}
        """The redistributions of the open block, so that each is made once."""

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        self._moved = {}
        visited = super().visit_block(block)
        self._moved = {}
        return visited

    def rebuilt(self, func: Function, params: Sequence[Var], body: SeqExpr) -> Function:
        """`func` with another signature, whose result is what the body gives."""
        return Function(params, body, None, func.is_pure, func.attrs, func.span)

    def each_tensor(self, value: Expr, change: Callable[[Expr], Expr]) -> Expr:
        """`value` with each tensor changed. A tuple is taken apart only if it must be."""
        info = value.struct_info
        if not isinstance(info, TupleStructInfo):
            return change(value) if tensors_of(info) else value
        if isinstance(value, Tuple):
            fields = value.fields
        else:
            fields = [TupleGetItem(value, n) for n in range(len(info.fields))]
        changed = [self.each_tensor(field, change) for field in fields]
        return value if same(changed, fields) else Tuple(changed)

    def fitted(self, value: Expr, mesh: DeviceMesh, placements: Iterator[Placement]) -> Expr:
        """`value` with each of its tensors in the next of the placements."""
        return self.each_tensor(value, lambda tensor: self.moved(tensor, mesh, next(placements)))

    def moved(self, tensor: Expr, mesh: DeviceMesh, placement: Placement) -> Expr:
        info = tensor.struct_info
        if isinstance(info, DTensorStructInfo):
            if info.device_mesh == mesh and info.placement == placement:
                return tensor
        elif isinstance(tensor, Constant) and isinstance(info, TensorStructInfo):
            return Constant(tensor.data, DTensorStructInfo(info, mesh, placement), tensor.span)
        elif not placement.blocks:
            return tensor
        if (key := (tensor, mesh, placement)) not in self._moved:
            self._moved[key] = self.builder.emit(redistribute(tensor, mesh, placement))
        return self._moved[key]
