"""Moves bindings into dataflow blocks, and out of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.effects import contains_impure_call
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    If,
    SeqExpr,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallPurePacked, InvokeClosure, InvokePureClosure
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import StructInfo
from treadle.relax.usage import parts, uses
from treadle.relax.well_formed import FORCE_PURE


def ConvertToDataflow(min_size: int = 2) -> Pass:
    """Make a dataflow block of each run of pure bindings that is this long, or adjoins one."""

    def convert(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        if all(isinstance(block, DataflowBlock) for block in func.body.blocks) and not any(
            isinstance(binding.value, Function) for binding in func.body.bindings
        ):
            return func
        converted = _Converter(min_size).visit_function(func)
        return func if converted is func else canonicalize_bindings(converted)

    return FunctionPass(Function, convert, PassInfo(0, "ConvertToDataflow"))


class _Converter(Mutator):
    def __init__(self, min_size: int) -> None:
        super().__init__()
        self.min_size = min_size

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        body = super().visit_body(body, params)
        return self.builder.sequence(self._blocks(body), body.body, body)

    def _blocks(self, body: SeqExpr) -> Iterator[BindingBlock]:
        inside = {
            b for block in body.blocks if isinstance(block, DataflowBlock) for b in block.bindings
        }
        for is_pure, group in groupby(body.bindings, lambda b: b in inside or _fits_dataflow(b)):
            run = list(group)
            converts = is_pure and (len(run) >= self.min_size or not inside.isdisjoint(run))
            yield DataflowBlock(run) if converts else BindingBlock(run)


def _fits_dataflow(binding: Binding) -> bool:
    value = binding.value
    return isinstance(value, Function) or not (isinstance(value, If) or contains_impure_call(value))


def ToNonDataflow() -> Pass:
    """Make each dataflow block an ordinary one, and its variables ordinary too."""
    info = PassInfo(0, "ToNonDataflow")
    return FunctionPass(Function, lambda func, mod, ctx: without_dataflow(func), info)


def AllowEscapingVars() -> Pass:
    """Drop the dataflow blocks of a function that uses one's variable outside it.

    Such a function is not well formed, but its meaning is plain, and TVM builds it.
    """

    def allow(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        escapes = any(_has_escape(part) for part in parts(func) if isinstance(part, SeqExpr))
        return without_dataflow(func) if escapes else func

    return FunctionPass(Function, allow, PassInfo(0, "AllowEscapingVars"))


def _has_escape(sequence: SeqExpr) -> bool:
    ended: set[Var] = set()
    for block in sequence.blocks:
        if ended and not ended.isdisjoint(uses(block)):
            return True
        ended.update(b.var for b in block.bindings if isinstance(b.var, DataflowVar))
    return not ended.isdisjoint(uses(sequence.body))


def without_dataflow(func: Function) -> Function:
    return _Flattener().visit_function(func)


class _Flattener(Mutator):
    def visit_block(self, block: BindingBlock) -> BindingBlock:
        return super().visit_block(BindingBlock(block.bindings))

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        renewed = super().visit_definition(var, info)
        if isinstance(renewed, DataflowVar):
            renewed = self.remap[var] = Var(var.name_hint, renewed.struct_info, var.span)
        return renewed


def RemovePurityChecking() -> Pass:
    """Let pure functions make impure calls, and unwrap the calls that were declared pure.

    Those in a dataflow block stay as they are, since the block allows no others.
    """
    info = PassInfo(0, "RemovePurityChecking")
    return FunctionPass(Function, lambda func, mod, ctx: _Unwrapper().visit_function(func), info)


class _Unwrapper(Mutator):
    def visit_function(self, func: Function) -> Function:
        return super().visit_function(func.with_attr(FORCE_PURE, True) if func.is_pure else func)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not isinstance(value, Call) or self.builder.current_block_is_dataflow():
            return value
        operator = operator_of(value)
        if isinstance(operator, CallPurePacked):
            return Call(value.args[0], value.args[1:], None, value.sinfo_args)
        if isinstance(operator, InvokePureClosure):
            return InvokeClosure().call(value.args, value.sinfo_args)
        return value
