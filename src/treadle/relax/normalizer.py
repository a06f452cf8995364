"""Normal form: every operand is a leaf or a tuple, and every expression has struct info.

The `Normalizer` keeps the blocks that are being filled, and binds nested operands in them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import is_
from typing import Any, TypeVar

from treadle import tir
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.ir import limits
from treadle.ir.expr import Op
from treadle.ir.names import NameSupply
from treadle.ir.traversal import postorder
from treadle.relax.conversion import to_expr, to_struct_info
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    DataflowVar,
    DataTypeImm,
    Expr,
    Function,
    Id,
    If,
    MatchCast,
    SeqExpr,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.op.definition import infer_struct_info, operator_of
from treadle.relax.sizes import StructInfoMap, definable_sizes
from treadle.relax.struct_info import FuncStructInfo, ObjectStructInfo, StructInfo, TupleStructInfo
from treadle.relax.subtyping import FAIL_L0, base_check, call_result, lowest_common_ancestor
from treadle.relax.usage import free_vars
from treadle.tir.substitution import variables

T = TypeVar("T")

COMPOUND = frozenset({Call, TupleGetItem, If, SeqExpr, Function, tir.PrimFunc})
"""The classes of expression that must be bound to a variable before they can be an operand."""


@dataclass(slots=True)
class _OpenBlock:
    is_dataflow: bool
    bindings: list[Binding] = field(default_factory=list)
    operands: dict[Expr, Var] = field(default_factory=dict)
    """The variable of each nested operand, so that a shared one is computed once."""


class Normalizer:
    """`applies_hooks=False` leaves calls as written, where an operator would tidy them."""

    def __init__(self, applies_hooks: bool = True) -> None:
        self._applies_hooks = applies_hooks
        self._blocks: list[_OpenBlock] = []
        self._scopes: list[set[tir.Var]] = [set()]
        self._values: dict[Id, Expr] = {}
        self._cast_sizes: dict[Id, set[tir.Var]] = {}
        """For the variable of each `match_cast`, the sizes that it defines."""
        self._names = NameSupply(separator="")

    # Blocks and scopes

    def begin_block(self, dataflow: bool = False) -> None:
        self._blocks.append(_OpenBlock(dataflow))

    def end_block(self) -> BindingBlock:
        bindings, is_dataflow = self._block.bindings, self._blocks.pop().is_dataflow
        return (DataflowBlock if is_dataflow else BindingBlock)(bindings)

    @property
    def _block(self) -> _OpenBlock:
        if not self._blocks:
            raise BadValueError("no block is open: emit inside `with builder.function(...)`")
        return self._blocks[-1]

    def current_block_is_dataflow(self) -> bool:
        return self._block.is_dataflow

    def begin_scope(self, params: Sequence[Var] | None = None) -> None:
        """Enter a function or a branch. The sizes that are defined inside end with it."""
        limits.NESTING.check(len(self._scopes), "the program")
        signature = (param.struct_info for param in params or ())
        self._scopes.append({*self._scopes[-1], *definable_sizes(*signature)})

    def end_scope(self) -> None:
        if len(self._scopes) == 1:
            raise BadValueError("no scope is open")
        self._scopes.pop()

    def defines(self, size: tir.Var) -> bool:
        """Whether a parameter or an earlier `match_cast` defines this size here."""
        return size in self._scopes[-1]

    def get_unique_name(self, name_prefix: str) -> str:
        return self._names.fresh_name(name_prefix)

    # Emitting

    def emit(self, expr: Any, name_hint: str = "") -> Var:
        """Normalise `expr`, and bind it to a new variable in the current block."""
        return self._bind(self.normalize(to_expr(expr)), name_hint, self._block.is_dataflow)

    def emit_output(self, output: Any, name_hint: str = "") -> Var:
        """As `emit`, for a variable that can be used after the current dataflow block."""
        if not self._block.is_dataflow:
            raise BadValueError("emit_output belongs inside `with builder.dataflow()`")
        return self._bind(self.normalize(to_expr(output)), name_hint, False)

    def match_cast(self, value: Any, struct_info: StructInfo, name_hint: str = "") -> Var:
        """Check `value` against `struct_info` at run time, defining the sizes that are new."""
        checked, info = self.normalize(to_expr(value)), to_struct_info(struct_info)
        if base_check(checked.struct_info, info) is FAIL_L0:
            raise BadTypeError(f"no value of {checked.struct_info} can be cast to {info}")
        var = self._new_var(info, name_hint, self._block.is_dataflow)
        self.emit_normalized(MatchCast(var, checked, info))
        return var

    def emit_normalized(self, binding: Binding) -> None:
        """Append a binding that is in normal form already."""
        self._block.bindings.append(binding)
        if isinstance(binding, MatchCast):
            new = set(definable_sizes(binding.struct_info)) - self._scopes[-1]
            self._cast_sizes[binding.var.vid] = new
            self._scopes[-1] |= new
        else:
            self._values[binding.var.vid] = binding.value

    def amend(self, var: Var, value: Expr) -> bool:
        """Give `var` another value of the same struct info, if the current block binds it."""
        for position, binding in enumerate(self._block.bindings):
            if binding.var is var:
                self._values[var.vid] = value = self.normalize(value)
                self._block.bindings[position] = VarBinding(var, value)
                return True
        return False

    def lookup_binding(self, var: Var) -> Expr | None:
        """What was bound to `var` here. A parameter and a `match_cast` give None."""
        return self._values.get(var.vid)

    def _new_var(self, info: StructInfo, name_hint: str, is_local: bool) -> Var:
        name = self._names.fresh_name(name_hint or ("lv" if is_local else "gv"))
        return (DataflowVar if is_local else Var)(name, info)

    def _bind(self, value: Expr, name_hint: str, is_local: bool) -> Var:
        var = self._new_var(value.struct_info, name_hint, is_local)
        self.emit_normalized(VarBinding(var, value))
        return var

    # Normalising

    def normalize(self, expr: Expr) -> Expr:
        """`expr` with struct info, and with its nested operands bound in the current block."""
        if isinstance(expr, Call):
            return self._normalize_call(expr)
        if isinstance(expr, Tuple):
            limits.check_tuple_nesting(expr)
            expr = expr.replace(fields=self._operands(expr.fields))
            return expr if expr.struct_info_ else Tuple(expr.fields, expr.span)
        if isinstance(expr, TupleGetItem):
            return self._normalize_item(expr)
        if isinstance(expr, Function):
            return self.normalize_function(expr)
        if isinstance(expr, SeqExpr):
            return self._normalize_body(expr)
        if isinstance(expr, If):
            return self._normalize_if(expr)
        if not isinstance(expr, Expr):
            return self.normalize(to_expr(expr))
        if isinstance(expr, Var):
            if expr.struct_info_ is None:
                raise BadValueError(f"{expr.name_hint} is used, but has no struct info")
            if isinstance(expr.struct_info_, TupleStructInfo) and not expr.struct_info_.fields:
                return Tuple([])
        return expr

    def normalize_function(self, func: Function) -> Function:
        body = self._normalize_body(func.body, func.params)
        return func if body is func.body else func.with_body(body)

    def operand(self, expr: Expr) -> Expr:
        """`expr` as a leaf or a tuple: anything else is bound to a variable first."""
        if type(expr) not in COMPOUND:
            return self.normalize(expr)
        known = self._block.operands

        def is_new_chain(part: Expr) -> bool:
            return isinstance(part, Call | Tuple | TupleGetItem) and part not in known

        # Innermost first, so that each finds its own operands bound and the stack stays shallow.
        for part in postorder(expr, is_new_chain):
            if type(part) in COMPOUND and isinstance(part, Expr) and part not in known:
                known[part] = self._bind(self.normalize(part), "", self._block.is_dataflow)
        return self.normalize(known[expr])

    def _operands(self, old: Sequence[Expr]) -> Sequence[Expr]:
        new = [x if _is_plain_variable(x) else self.operand(x) for x in old]
        return old if same(new, old) else new

    def _normalize_call(self, call: Call) -> Expr:
        op = call.op if isinstance(call.op, Op) else self.operand(call.op)
        args = self._operands(call.args)
        if op is not call.op or args is not call.args:
            call = Call(op, args, call.attrs, call.sinfo_args, call.span)
        if call.struct_info_ is None:
            call.set_struct_info(self.infer(call))
        hook = op.get_attr("FNormalize") if isinstance(op, Op) and self._applies_hooks else None
        tidied = call if hook is None else hook(self, call)
        return call if tidied is call else self.normalize(tidied)

    def infer(self, call: Call) -> StructInfo:
        """The struct info of a call whose operands have theirs."""
        if (operator := operator_of(call)) is not None:
            return infer_struct_info(operator, self._with_known_dtypes(call))
        if isinstance(call.op, Op):
            if (rule := call.op.get_attr("FInferStructInfo")) is None:
                raise UnsupportedError(f"{call.op.name} has no rule for its struct info")
            return to_struct_info(rule(call, self))
        if not isinstance(callee := call.op.struct_info, FuncStructInfo):
            raise BadTypeError(f"only a function can be called, not a value of {callee}")
        return call_result(callee, call)

    def _with_known_dtypes(self, call: Call) -> Call:
        """Struct info does not say which dtype a variable holds, so a rule is shown the literal."""
        args = list(call.args)
        for position, arg in enumerate(args):
            held: Expr | None = arg
            while isinstance(held, Var) and isinstance(held.struct_info_, ObjectStructInfo):
                held = self.lookup_binding(held)
            if isinstance(held, DataTypeImm):
                args[position] = held
        return call if same(args, call.args) else call.replace(args=args)

    def _normalize_item(self, item: TupleGetItem) -> Expr:
        whole = self.operand(item.tuple_value)
        if not isinstance(whole.struct_info, TupleStructInfo):
            raise BadTypeError(f"only a tuple can be indexed, not a value of {whole.struct_info}")
        if whole is item.tuple_value and item.struct_info_ is not None:
            return item
        return TupleGetItem(whole, item.index, item.span)

    def _normalize_if(self, choice: If) -> If:
        choice = choice.replace(
            cond=self.operand(choice.cond),
            true_branch=self._normalize_body(choice.true_branch),
            false_branch=self._normalize_body(choice.false_branch),
        )
        if choice.struct_info_ is None:
            results = choice.true_branch.struct_info, choice.false_branch.struct_info
            choice.set_struct_info(lowest_common_ancestor(*results))
        return choice

    def _normalize_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        self.begin_scope(params)
        blocks = []
        for block in body.blocks:
            self.begin_block(isinstance(block, DataflowBlock))
            for binding in block.bindings:
                self._normalize_binding(binding)
            blocks.append(self.end_block())
        self.begin_block()
        result = self.operand(body.body)
        blocks.append(self.end_block())
        self.end_scope()
        return self.sequence(blocks, result, body)

    def _normalize_binding(self, binding: Binding) -> None:
        value = self.normalize(binding.value)
        if binding.var.struct_info_ is None:
            described = binding if isinstance(binding, MatchCast) else value
            binding.var.set_struct_info(described.struct_info)
        self.emit_normalized(binding if value is binding.value else binding.replace(value=value))

    def sequence(
        self, blocks: Iterable[BindingBlock], result: Expr, original: SeqExpr | None = None
    ) -> SeqExpr:
        """Join normalised blocks and a leaf. If `original` has just those, it is returned."""
        joined = merged(blocks)
        if original is None:
            built = SeqExpr(joined, result)
        elif original.body is result and same(joined, original.blocks, _same_block):
            built = original
        else:
            built = SeqExpr(joined, result, original.span)
        if built.struct_info_ is None:
            built.set_struct_info(self._outside(built))
        return built

    def _outside(self, sequence: SeqExpr) -> StructInfo:
        """The struct info of the result, less what depends on the sequence's own variables."""
        own = {binding.var.vid for binding in sequence.bindings}
        local = {size for vid in own & self._cast_sizes.keys() for size in self._cast_sizes[vid]}

        def extent(value: tir.PrimExpr) -> tir.PrimExpr | None:
            return value if not local or local.isdisjoint(variables(value)) else None

        def shape(var: Var) -> Var | None:
            return None if var.vid in own else var

        return StructInfoMap(extent, shape, enters_functions=False)(sequence.body.struct_info)


def _is_plain_variable(expr: Expr) -> bool:
    info = expr.struct_info_
    return isinstance(expr, Var) and info is not None and type(info) is not TupleStructInfo


def same(new: Sequence[T], old: Sequence[T], alike: Callable[[T, T], bool] = is_) -> bool:
    """Whether two sequences hold the same objects."""
    return len(new) == len(old) and all(map(alike, new, old))


def _same_block(new: BindingBlock, old: BindingBlock) -> bool:
    return type(new) is type(old) and same(new.bindings, old.bindings)


def merged(blocks: Iterable[BindingBlock]) -> list[BindingBlock]:
    """Splice in nested sequences, drop empty blocks, and merge neighbours of one kind."""
    joined = []
    for kind, group in groupby((piece for block in blocks for piece in _pieces(block)), type):
        first, *rest = run = list(group)
        joined.append(kind([b for block in run for b in block.bindings]) if rest else first)
    return joined


def _pieces(block: BindingBlock) -> Iterator[BindingBlock]:
    if not any(isinstance(binding.value, SeqExpr) for binding in block.bindings):
        if block.bindings:
            yield block
        return
    for binding in block.bindings:
        if isinstance(nested := binding.value, SeqExpr):
            for inner in nested.blocks:
                if isinstance(block, DataflowBlock) and not isinstance(inner, DataflowBlock):
                    _require_no_dataflow_vars(inner)
                yield from _pieces(inner)
            binding = binding.replace(value=nested.body)
        yield type(block)([binding])


def _require_no_dataflow_vars(block: BindingBlock) -> None:
    for var in free_vars(block):
        if isinstance(var, DataflowVar):
            raise BadValueError(
                f"Malformed AST: an ordinary block inside a dataflow block ends that block, so "
                f"it cannot use the dataflow variable {var.name_hint}"
            )
