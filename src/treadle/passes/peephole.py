"""Applies local rewrite rules to the dataflow blocks of a function, in one sweep.

A rule sees a value whose operands have been rewritten already, and looks back through the `Graph`.
Uses are counted as the sweep goes, so that a rule can tell what has other users, and what a rewrite
leaves unused hands its span to the replacement.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle import tir
from treadle.dtype import DataType
from treadle.ir.expr import Op
from treadle.ir.span import Span, joined
from treadle.ir.transform import FunctionPass, Pass, PassInfo
from treadle.passes.aliases import is_fresh, mutable_values
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    Id,
    MatchCast,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import (
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import is_base_of
from treadle.relax.usage import uses

Rule = Callable[["Graph", Any], Expr | None]
"""Gives an equal value, or None. Nested calls in the result are bound, and rewritten in turn."""
Rules = Sequence[tuple[str, Rule]]
"""Each rule with the operator that it starts from, without `relax.`; or `VIEW`, or `ITEM`."""

VIEW, ITEM = "any view", "a field of a tuple"


def peephole_pass(name: str, *rule_sets: Rules) -> Pass:
    return FunctionPass(Function, lambda func, mod, ctx: swept(func, *rule_sets), PassInfo(1, name))


def swept(func: Function, *rule_sets: Rules) -> Function:
    by_root: defaultdict[str, list[Rule]] = defaultdict(list)
    for rules in rule_sets:
        for root, rule in rules:
            by_root[root].append(rule)
    return remove_all_unused(Graph(func, by_root).visit_function(func))


def name_of(value: Expr) -> str:
    """What rules call the kind of a bound value. It is empty if no rule can start there."""
    if isinstance(value, TupleGetItem):
        return ITEM
    if not (isinstance(value, Call) and isinstance(value.op, Op)):
        return ""
    operator = operator_of(value)
    return (
        VIEW if operator is not None and operator.is_view else value.op.name.removeprefix("relax.")
    )


def extents(tensor: Expr) -> list[tir.PrimExpr]:
    """The extents of an operand or a result of a value that a rule was given, or has found."""
    info = tensor.struct_info
    assert isinstance(info, TensorStructInfo)
    assert info.extents is not None
    return list(info.extents)


def dtype_of(tensor: Expr) -> DataType:
    assert isinstance(tensor.struct_info, TensorStructInfo)
    return tensor.struct_info.dtype


def scalar(expr: Expr) -> float | None:
    """The value of a constant that has one element."""
    if isinstance(expr, Constant) and expr.data.array.size == 1:
        return float(expr.data.array.item())
    return None


def sole_number(bounds: Expr) -> int | None:
    """What a tuple of one constant holds."""
    fields = bounds.fields if isinstance(bounds, Tuple) else []
    value = getattr(fields[0], "value", None) if len(fields) == 1 else None
    return value.value if isinstance(value, tir.IntImm) else None


class Graph(Mutator):
    def __init__(self, func: Function, rules: defaultdict[str, list[Rule]]) -> None:
        super().__init__()
        self._rules = rules
        self._mutable = mutable_values(func)
        self._uses = Counter(var.vid for var in uses(func))
        self._values: dict[Id, Expr] | None = None
        """The bindings of the current block that rules may look into; None where none applies."""
        self._span: Span | None = None
        """That of the binding which is being rewritten."""
        self._is_pinned = False
        """Whether that binding reads or makes a tensor that a call may overwrite.

        Its reads must then stay where they are, and its result must keep storage of its own.
        """

    def definition(self, expr: Expr) -> Expr | None:
        """The value that `expr` is bound to, if that is in this block and open to rules."""
        return (self._values or {}).get(expr.vid) if isinstance(expr, Var) else None

    def producer(self, expr: Expr, *names: str) -> Call | None:
        """The call that gives `expr`, if it is in this block and of one of these operators."""
        value = self.definition(expr)
        return value if isinstance(value, Call) and name_of(value) in names else None

    def sole_producer(self, expr: Expr, *names: str) -> Call | None:
        """`producer`, for a value that has one use, and so will go if that is replaced."""
        is_sole = isinstance(expr, DataflowVar) and self._uses[expr.vid] == 1
        return self.producer(expr, *names) if is_sole else None

    def encloses(self, root: Expr, inputs: Iterable[Expr]) -> bool:
        """Whether nothing but `root` uses what lies between it and `inputs`."""
        outside = set(inputs)
        seen: Counter[Id] = Counter()
        waiting = uses(root)
        while waiting:
            if (var := waiting.pop()) not in outside:
                if not isinstance(var, DataflowVar) or var.vid not in (
                    values := self._values or {}
                ):
                    return False
                seen[var.vid] += 1
                waiting += uses(values[var.vid]) if seen[var.vid] == 1 else ()
        return all(self._uses[vid] == count for vid, count in seen.items())

    def bound(self, expr: Expr) -> Expr:
        """An operand for a new call, which a rule needs to use twice or to know the shape of."""
        if not isinstance(expr, Call):
            return expr
        value = self._with_operands_bound(expr)
        self._uses.update(var.vid for var in uses(value))
        value = self._improved(value)
        if isinstance(value, Var):
            self._uses[value.vid] -= 1
        if isinstance(value, Var | Constant):
            return value
        var = self.builder.emit(value)
        self._define(var, value)
        return var

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        outer, self._values = self._values, {} if isinstance(block, DataflowBlock) else None
        block = super().visit_block(block)
        self._values = outer
        return block

    def visit_binding(self, binding: Binding) -> None:
        if self._values is None or isinstance(binding, MatchCast):
            return super().visit_binding(binding)
        old, self._span = binding.var, binding.value.span
        self._is_pinned = bool(self._mutable) and not self._mutable.isdisjoint(
            [old, *uses(binding)]
        )
        value = self._improved(self.builder.normalize(self.visit_expr(binding.value)))
        is_alias = isinstance(value, Var | Constant) and is_base_of(
            old.struct_info, value.struct_info
        )
        if is_alias and isinstance(old, DataflowVar):
            self.remap[old] = value
            if isinstance(value, Var):
                self._uses[value.vid] += self._uses[old.vid] - 1
        else:
            self._define(self.rebind(binding, value), value)
        return None

    def _define(self, var: Var, value: Expr) -> None:
        if self._values is not None and not self._is_pinned and is_open_to_rules(value):
            self._values[var.vid] = value

    def _improved(self, value: Expr) -> Expr:
        """Apply rules until none does. The uses that `value` makes are already counted."""
        if not self._rules[name_of(value)] or not is_open_to_rules(value):
            return value
        for rule in self._rules[name_of(value)]:
            if (proposed := rule(self, value)) is None:
                continue
            outer, self._span = self._span, self._inherited(value, proposed)
            new, self._span = self._with_operands_bound(proposed), outer
            self._uses.update(var.vid for var in uses(new))
            # A constant of higher rank, say, may have had a part in the shape.
            fits = is_base_of(value.struct_info, new.struct_info)
            if not fits or (self._is_pinned and not is_fresh(new)):
                self._release(new)
                continue
            span = joined(self._release(value))
            if isinstance(new, Call):
                new = new.rebuilt(new.op, new.args, span)
            return self._improved(new)
        return value

    def _inherited(self, value: Expr, proposed: Expr) -> Span | None:
        """The span for calls nested in a replacement: the outermost may only be a view of one."""
        if not (isinstance(proposed, Call) and any(isinstance(x, Call) for x in proposed.args)):
            return self._span
        spans, _ = self._dying(value, Counter(var.vid for var in uses(proposed)))
        return joined(spans) or self._span

    def _with_operands_bound(self, value: Expr) -> Expr:
        if not isinstance(value, Call):
            return value
        args = list(map(self.bound, value.args))
        return self.builder.normalize(value.replace(args=args, span=value.span or self._span))

    def _release(self, value: Expr) -> list[Span | None]:
        """Forget the uses that `value` makes. Return its span, after those of what dies with it."""
        spans, change = self._dying(value, Counter())
        self._uses.update(change)
        return spans

    def _dying(self, value: Expr, change: Counter[Id]) -> tuple[list[Span | None], Counter[Id]]:
        """What `_release` would return after a `change` in the uses, and the change in all."""
        spans, waiting = [value.span], uses(value)
        while waiting:
            vid = (var := waiting.pop()).vid
            change[vid] -= 1
            known, left = (self._values or {}).get(vid), self._uses[vid] + change[vid]
            if not left and known is not None and isinstance(var, DataflowVar):
                spans.append(known.span)
                waiting += uses(known)
        return spans[::-1], change


def is_open_to_rules(value: Expr) -> bool:
    """Rules count on plain tensors of which all is known, so they meet no other values."""
    if not isinstance(value, Call | TupleGetItem):
        return False
    operands = value.args if isinstance(value, Call) else ()
    return all(_is_known(part.struct_info) for part in (value, *operands))


def _is_known(info: StructInfo) -> bool:
    if isinstance(info, TupleStructInfo):
        return all(map(_is_known, info.fields)) or all(
            isinstance(field, PrimStructInfo) and field.value is not None for field in info.fields
        )
    if isinstance(info, TensorStructInfo):
        return info.extents is not None and bool(info.dtype)
    return isinstance(info, ShapeStructInfo) and info.values is not None
