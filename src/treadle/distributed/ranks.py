"""One rank's own program: its parts have fixed shapes, and it holds its part of each weight."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.distributed.lower import Lowerer, sole_mesh
from treadle.distributed.placer import Placer, sharding_pass
from treadle.ir.module import IRModule
from treadle.ir.transform import Pass, Sequential
from treadle.passes import ToNonDataflow
from treadle.relax.distributed import DTensorStructInfo, Placement, tensors_of
from treadle.relax.expr import Call, Expr, ExternFunc, Function, PrimValue, ShapeExpr, StringImm
from treadle.relax.functor import Mutator, rewrite_bindings
from treadle.relax.op import ccl
from treadle.relax.op.definition import operator_of
from treadle.relax.op.distributed import Redistribute, ToTensor
from treadle.relax.op.spreading import spread
from treadle.relax.struct_info import ObjectStructInfo, StructInfo
from treadle.runtime.distributed import collectives

OWN_INPUTS = "treadle.own_inputs"
"""A function's attribute: the inputs that may differ between ranks, as addresses do."""


def WholeAtTheEdges() -> Pass:
    """Let every device take whole inputs, and give whole outputs."""
    return sharding_pass("WholeAtTheEdges", _Edges)


def LowerForRank(rank: int, identity: str) -> Pass:
    """For functions that are whole at the edges, and whose collectives are spelled out.

    Each rank's program is then optimised apart from the others. So collectives become impure calls,
    which no pass may drop, merge or reorder. `identity` tells the ranks that they belong together.
    """
    lower = sharding_pass("LowerForRank", lambda mod: _ForRank(mod, rank, identity))
    return Sequential([ToNonDataflow(), lower], name="LowerForRank")


class _Edges(Placer):
    def visit_function(self, func: Function) -> Function:
        builder, mesh = self.builder, sole_mesh(func)
        whole, params = Placement.replicated(mesh), []
        builder.begin_scope(func.params)
        builder.begin_block()
        for old in func.params:
            had = [
                x.placement for x in tensors_of(old.struct_info) if isinstance(x, DTensorStructInfo)
            ]
            info = spread(old.struct_info, mesh, [whole] * len(had))
            params.append(new := type(old)(old.name_hint, info))
            self.remap[old] = builder.emit(self.fitted(new, mesh, iter(had)), old.name_hint)
        prologue = builder.end_block()
        inside = Placer(builder.get())
        inside.remap = self.remap
        body = inside.visit_body(func.body, params)
        builder.begin_block()
        result = self.each_tensor(body.body, lambda x: self.moved(x, mesh, whole))
        result = builder.operand(result)
        blocks = [prologue, *body.blocks, builder.end_block()]
        builder.end_scope()
        return _with_own_inputs(self.rebuilt(func, params, builder.sequence(blocks, result)))


def _with_own_inputs(func: Function) -> Function:
    """A call that needs an input whole gets that very tensor, which it may write to.

    It would otherwise get a copy, gathered from the parts that the input was cut into.
    """

    def direct(value: Expr, mutator: Mutator) -> Expr:
        if not (isinstance(value, Call) and isinstance(operator_of(value), ToTensor)):
            return value
        source = mutator.lookup(value.args[0])
        while isinstance(source, Call) and isinstance(source.attrs, Redistribute):
            source = mutator.lookup(source.args[0])
        return ToTensor()(source) if any(source is param for param in func.params) else value

    return rewrite_bindings(func, direct)


class _ForRank(Lowerer):
    rank: int

    def __init__(self, mod: IRModule, rank: int, identity: str) -> None:
        super().__init__(mod)
        self.rank, self._identity, self._is_inside = rank, identity, False

    def communicate(self, name: str, args: Sequence[Expr], result: StructInfo) -> Expr:
        return Call(ExternFunc(name), args, None, [result])

    def visit_function(self, func: Function) -> Function:
        if self._is_inside:
            return super().visit_function(func)
        builder, self.mesh, self._is_inside = self.builder, sole_mesh(func), True
        params = list(map(self.visit_definition, func.params))
        builder.begin_block()
        job = StringImm(self._identity), ShapeExpr(self.mesh.shape), PrimValue(self.rank)
        shared = (x for x in params if x.name_hint not in func.attrs.get(OWN_INPUTS, ()))
        builder.emit(self.communicate(collectives.ENTER, [*job, *shared], ObjectStructInfo()))
        prologue, body = builder.end_block(), self.visit_body(func.body, params)
        body = builder.sequence([prologue, *body.blocks], body.body)
        return Function(params, body, None, False, func.attrs, func.span)

    def local_call(self, call: Call, args: list[Expr]) -> Expr:
        if isinstance(call.attrs, ccl.AllReduce):
            how = StringImm(call.attrs.op_type), ShapeExpr(range(len(self.mesh.shape)))
            return self.exchange(collectives.REDUCE, call, args[0], *how)
        return super().local_call(call, args)
