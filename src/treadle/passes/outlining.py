"""Moves groups of bindings into functions of their own, and calls those in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from treadle.errors import BadValueError
from treadle.ir.expr import GlobalVar
from treadle.ir.span import joined
from treadle.ir.traversal import Steps, trampoline
from treadle.passes.ordering import prerequisites
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    PrimValue,
    ShapeExpr,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.sizes import definable_sizes, used_sizes
from treadle.relax.usage import parts, uses

PRIMITIVE = "Primitive"
"""The attribute that marks a function as a group."""
COMPOSITE = "Composite"
"""The attribute that names the pattern which a group matched, as `compiler.pattern`."""
CODEGEN = "Codegen"
"""The attribute that names the external compiler which a function is meant for."""


def is_outlined(func: Function) -> bool:
    return bool(func.attrs.get(PRIMITIVE)) or COMPOSITE in func.attrs or CODEGEN in func.attrs


def outline(
    members: Sequence[Binding],
    outputs: Sequence[Var],
    attrs: Mapping[str, Any],
    keeps_constants: bool = False,
) -> tuple[Function, list[Expr]]:
    """A function that computes `outputs`, a tuple of them if several, and its arguments."""
    results = [member.var for member in members]
    inside = set(results)
    passed = Var if keeps_constants else Var | Constant
    read = [part for member in members for part in parts(member.value) if isinstance(part, Expr)]
    args: list[Expr] = [x for x in dict.fromkeys(read) if isinstance(x, passed) and x not in inside]

    literals = [x for x in read if isinstance(x, ShapeExpr | PrimValue)]
    sizes = used_sizes(*(value.struct_info for value in (*args, *results, *literals)))
    told = set(definable_sizes(*(arg.struct_info for arg in args)))
    if untold := [size for size in sizes if size not in told]:
        args.append(ShapeExpr(untold))

    copier = Mutator()
    copier.sizes = {size: size.renamed() for size in sizes}
    params = []
    for position, arg in enumerate(args):
        params.append(Var(_name(arg, position), copier.visit_struct_info(arg.struct_info)))
        copier.remap[arg] = params[-1]
    builder = copier.builder
    builder.begin_block(dataflow=True)
    for member in members:
        emit = builder.emit_output if member.var in outputs else builder.emit
        copier.remap[member.var] = emit(copier.visit_expr(member.value))
    result = copier.visit_expr(outputs[0] if len(outputs) == 1 else Tuple(outputs))
    body = builder.sequence([builder.end_block()], result)
    return Function(params, body, result.struct_info, attrs=attrs), args


def _name(arg: Expr, position: int) -> str:
    if isinstance(arg, Var):
        return arg.name_hint
    return "tir_vars" if isinstance(arg, ShapeExpr) else f"param_{position}"


def call_of(
    var: GlobalVar, args: Sequence[Expr], members: Sequence[Binding], outputs: Sequence[Var]
) -> Call:
    """The call of what `outline` gave, of which as much is known as was of its outputs."""
    result = outputs[0] if len(outputs) == 1 else Tuple(outputs)
    call = Call(var, args, span=joined([member.value.span for member in members]))
    return call.set_struct_info(result.struct_info)


class Partitioner(Mutator):
    """Outlines groups that may have several outputs. A subclass says which, and as what."""

    def groups(self, block: DataflowBlock) -> Mapping[Var, Hashable]:
        """The group of each variable that is in one."""
        raise NotImplementedError

    def define(
        self, group: Any, members: Sequence[Binding], outputs: Sequence[Var]
    ) -> tuple[GlobalVar, list[Expr]]:
        """Add the function of a group to the module. Return it with its arguments."""
        raise NotImplementedError

    def visit_function(self, func: Function) -> Function:
        return func if is_outlined(func) else super().visit_function(func)

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        block = super().visit_block(block)
        if not (isinstance(block, DataflowBlock) and (groups := self.groups(block))):
            return block
        unit = {binding.var: groups.get(binding.var, binding.var) for binding in block.bindings}
        members: defaultdict[Hashable, list[Binding]] = defaultdict(list)
        outputs: defaultdict[Hashable, dict[Var, None]] = defaultdict(dict)
        for binding in block.bindings:
            members[own := unit[binding.var]].append(binding)
            leaving = [var for var in uses(binding) if unit.get(var, own) != own]
            for var in leaving if isinstance(binding.var, DataflowVar) else [*leaving, binding.var]:
                outputs[unit[var]][var] = None

        self.builder.begin_block(dataflow=True)
        for key in _in_order(unit, prerequisites(block.bindings)):
            if members[key][0].var in groups:
                self._call(key, members[key], list(outputs[key]) or [members[key][-1].var])
            else:
                self.builder.emit_normalized(members[key][0])
        return self.builder.end_block()

    def _call(self, group: Hashable, members: Sequence[Binding], outputs: Sequence[Var]) -> None:
        call = call_of(*self.define(group, members, outputs), members, outputs)
        if len(outputs) == 1:
            return self.builder.emit_normalized(VarBinding(outputs[0], call))
        whole = self.builder.emit(call)
        for var in (member.var for member in members if member.var in outputs):
            self.builder.emit_normalized(VarBinding(var, TupleGetItem(whole, outputs.index(var))))
        return None


def _in_order(
    unit: Mapping[Var, Hashable], needs: Mapping[Var, Sequence[Var]]
) -> Iterator[Hashable]:
    """The groups and lone bindings as they first appear, but each after those that it needs."""
    before: defaultdict[Hashable, dict[Hashable, Var]] = defaultdict(dict)
    for var, own in unit.items():
        before[own] |= {unit[x]: x for x in needs[var] if unit.get(x, own) != own}
    entered: set[Hashable] = set()
    done: dict[Hashable, None] = {}

    def visit(key: Hashable) -> Steps[None]:
        entered.add(key)
        for other, var in before[key].items():
            if other not in entered:
                yield visit(other)
            elif other not in done:
                raise BadValueError(
                    f"A cyclic dependency detected: {var.name_hint} leaves its group, which needs "
                    f"a value that is computed from it. Let the pattern's check refuse the match"
                )
        done[key] = None

    for key in before:
        if key not in entered:
            trampoline(visit(key))
    return iter(done)
