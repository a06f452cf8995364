"""Applies rewrite rules to a function, in rounds, until none applies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey, structural_equal
from treadle.ir.transform import Pass, PassContext, PassInfo
from treadle.ir.traversal import find, rewrite
from treadle.relax.binding_rewrite import DataflowBlockRewrite
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.conversion import to_expr
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.dpl.graph import PatternContext
from treadle.relax.dpl.match import Match
from treadle.relax.dpl.pattern import DFPattern, TuplePattern
from treadle.relax.dpl.rule import Replace, Rule, rule_from_module
from treadle.relax.effects import contains_impure_call
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    Expr,
    Function,
    If,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallInplacePacked, CallTIRInplace
from treadle.relax.op.definition import operator_of
from treadle.relax.substitution import copy_with_new_vars, instantiate, rename_globals
from treadle.relax.usage import UseDef, bindings, parts, uses

_SPARE_ROUNDS = 100
"""Rules get a round for each binding, and this many more, before they count as endless."""


def _until_settled(func: Function, one_round: Callable[[Function], Function]) -> Function:
    for _ in range(len(bindings(func)) + _SPARE_ROUNDS):
        changed = one_round(func)
        if changed is func or structural_equal(changed, func):
            return func
        func = changed
    raise BadValueError("the rewriting does not end: a replacement keeps matching the pattern")


def _is_movable(value: Expr) -> bool:
    """Whether a value may be shared, and others computed on either side of it."""
    operator = operator_of(value)
    if isinstance(operator, CallTIRInplace | CallInplacePacked) or (
        operator and operator.allocates
    ):
        return False
    return not contains_impure_call(value)


class _Round(Mutator):
    """Tries the rules on each binding. No match spans an effect, an overwrite or two blocks."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__()
        self._rules = rules
        self.has_replaced = False
        self._forget()

    def _forget(self) -> None:
        self._values: dict[Var, Expr] = {}
        self._variables: dict[Node, Var] = {}
        """The inverse of `_values`, so that a replacement does not compute a value again."""
        self._emitted: dict[StructuralKey, Var] = {}
        self._unused: dict[Var, Var] = {}
        """The variables that nothing has used yet, each with the one that it was at first."""

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        self._forget()
        visited = super().visit_block(block)
        self._forget()
        return visited

    def visit_binding(self, binding: Binding) -> None:
        value = self.builder.normalize(self.visit_expr(binding.value))
        for used in uses(value):
            self._unused.pop(used, None)
        if not isinstance(binding, VarBinding):
            self.rebind(binding, value)
            return
        value = self._replaced(value)
        var = self.rebind(binding, value)
        if not _is_movable(value):
            self._forget()
            return
        self._values[var] = value = self.builder.lookup_binding(var) or value
        if isinstance(value, Call | TupleGetItem | Function | If):
            self._variables[value] = var
            self._unused[var] = binding.var
            self._replace_implicit_tuple(var)

    def _replaced(self, value: Expr) -> Expr:
        for rule in () if isinstance(value, Var) else self._rules:
            for match in rule.pattern.find(value, self._values):
                if (new := to_expr(rule.replace(value, dict(match.exprs)))) is not value:
                    return self._emit_operands(new)
        return value

    def _replace_implicit_tuple(self, last: Var) -> None:
        """Match a tuple pattern with `last` and other variables that have no use so far."""
        for rule in self._rules:
            if not isinstance(rule.pattern, TuplePattern):
                continue
            for match, members in self._tuples(rule.pattern.fields, last):
                whole = Tuple(members)
                new = to_expr(rule.replace(whole, {**match.exprs, rule.pattern: whole}))
                if new is not whole:
                    packed = self.builder.operand(self._emit_operands(new))
                    for var in [var for var in self._unused if var in members]:
                        item = TupleGetItem(packed, members.index(var))
                        self.remap[self._unused.pop(var)] = self.builder.emit(item, var.name_hint)
                    return

    def _tuples(self, fields: Sequence[DFPattern], last: Var) -> Iterator[tuple[Match, list[Var]]]:
        def fill(match: Match, chosen: dict[int, Var]) -> Iterator[tuple[Match, list[Var]]]:
            position = next((i for i in reversed(range(len(fields))) if i not in chosen), None)
            if position is None:
                if match.is_consistent():
                    yield match, [chosen[i] for i in range(len(fields))]
                return
            for var in [var for var in reversed(self._unused) if var not in chosen.values()]:
                for found in fields[position].matches(var, match):
                    yield from fill(found, {**chosen, position: var})

        for position in reversed(range(len(fields))):
            for match in fields[position].matches(last, Match(self._values)):
                yield from fill(match, {position: last})

    def _emit_operands(self, new: Expr) -> Expr:
        """Bind what is nested in a replacement, but nothing that has a variable already."""
        self.has_replaced = True

        def known(part: Node) -> Node | None:
            is_nested = isinstance(part, Call | Tuple | TupleGetItem)
            return self._variables.get(part, None if is_nested else part)

        def bound(part: Expr) -> Expr | None:
            if isinstance(part, Tuple) or not _is_movable(part):
                return None
            if (key := StructuralKey(part)) not in self._emitted:
                self._emitted[key] = self.builder.emit(part)
            return self._emitted[key]

        if (variable := known(new)) is not None:
            return to_expr(variable)
        new = new.map_children(lambda part: rewrite(part, bound, before=known))
        for used in uses(new):
            self._unused.pop(used, None)
        if not (isinstance(new, Call) and isinstance(new.op, Function)):
            return new
        body = instantiate(new.op, new.args, self.builder)
        if contains_impure_call(body) or any(isinstance(b.value, If) for b in body.bindings):
            return body  # it cannot join a dataflow block, so it keeps its own blocks
        for binding in body.bindings:
            self.builder.emit_normalized(binding)
        return body.body


class PatternMatchingRewriter(Pass):
    """Applies rules to a function or, as a pass, to a module. `a | b` has the rules of both."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__(PassInfo(0, "PatternMatchingRewriter"))
        self.rules = list(rules)

    @staticmethod
    def from_pattern(pattern: DFPattern, func: Replace) -> PatternMatchingRewriter:
        return PatternMatchingRewriter([Rule(pattern, func)])

    @staticmethod
    def from_module(mod: IRModule) -> PatternMatchingRewriter:
        """Replace what the function `pattern` computes by what `replacement` does."""
        return PatternMatchingRewriter([rule_from_module(mod)])

    def __or__(self, other: PatternMatchingRewriter) -> PatternMatchingRewriter:
        return PatternMatchingRewriter([*self.rules, *other.rules])

    def __call__(self, obj: Any) -> Any:
        if isinstance(obj, IRModule):
            return super().__call__(obj)
        if not isinstance(obj, Function):
            raise BadTypeError(f"expected a Relax function or a module, not {type(obj).__name__}")
        func = _until_settled(obj, self._round)
        if needed := [var.name_hint for var in self._subroutines([func])]:
            raise BadValueError(f"the replacements call {needed}, so rewrite a whole module")
        return func

    def _round(self, func: Function) -> Function:
        mutator = _Round(self.rules)
        changed = mutator.visit_function(func)
        return remove_all_unused(canonicalize_bindings(changed)) if mutator.has_replaced else func

    def _subroutines(self, users: Sequence[BaseFunc]) -> dict[GlobalVar, BaseFunc]:
        """The subroutines of the rules that these functions need, directly or not."""
        offered = {var: func for rule in self.rules for var, func in rule.subroutines.items()}
        needed: dict[GlobalVar, BaseFunc] = {}
        while offered and users:
            new = {var: offered.pop(var) for var in find(GlobalVar, *users) if var in offered}
            needed |= new
            users = list(new.values())
        return needed

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        functions = {
            var: _until_settled(func, self._round) if isinstance(func, Function) else func
            for var, func in mod.functions.items()
        }
        names = NameSupply(mod.global_var_map)
        renamed: dict[Expr, GlobalVar] = {}
        for var, func in self._subroutines(list(functions.values())).items():
            own = GlobalVar(names.fresh_name(var.name_hint)).set_struct_info(func.struct_info)
            renamed[var] = own
            functions[own] = copy_with_new_vars(func) if isinstance(func, Function) else func
        for var, func in functions.items():
            mod[var] = rename_globals(func, renamed) if renamed else func
        return mod


def rewrite_call(pattern: DFPattern, rewriter: Replace, func: Function) -> Function:
    """Replace each match of `pattern` by what `rewriter` makes of it."""
    rewritten: Function = PatternMatchingRewriter.from_pattern(pattern, rewriter)(func)
    return rewritten


def rewrite_bindings(
    ctx: PatternContext,
    rewriter: Callable[[dict[DFPattern, Var], dict[Var, Expr]], Mapping[Var, Expr]],
    func: Function,
) -> Function:
    """For each match of `ctx` in a dataflow block, give variables the values `rewriter` returns.

    It gets the variable of each pattern, and the value of each variable of the block.
    """

    def one_match(func: Function) -> Function:
        for block in [part for part in parts(func) if isinstance(part, DataflowBlock)]:
            values = UseDef.of(block).values
            for match in ctx.find(block):
                changes = rewriter(match, values)
                if not all(structural_equal(values.get(v), new) for v, new in changes.items()):
                    editor = DataflowBlockRewrite(block, func)
                    for var, value in changes.items():
                        editor.replace_value(var, value)
                    return remove_all_unused(editor.mutated_root_fn())
        return func

    return _until_settled(func, one_match)
