"""The canonical form of bindings: no variable or size is a second name for another."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import BadValueError
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    MatchCast,
    SeqExpr,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.struct_info import StructInfo, TupleStructInfo
from treadle.relax.subtyping import FAIL_L0, base_check, is_base_of, matched_sizes
from treadle.relax.usage import parts, uses


def canonicalize_bindings(func: Function) -> Function:
    """Drop aliases and casts that check nothing, and look through tuples and to constants.

    Afterwards, the outputs of a dataflow block are exactly the variables that are used outside it.
    """
    constant = _constant_result(func.body)
    remover = _AliasRemover()
    func = with_exact_outputs(remover.visit_function(func), remover.output_names)
    if constant is None:
        return func
    return func.with_body(func.body.replace(body=constant).set_struct_info(constant.struct_info))


def with_exact_outputs(func: Function, names: dict[Var, str] | None = None) -> Function:
    """Make outputs of just those variables of dataflow blocks that are used outside them."""
    misplaced = _misplaced_variables(func)
    return _Rescoper(misplaced, names or {}).visit_function(func) if misplaced else func


def _constant_result(body: SeqExpr) -> Constant | None:
    """The constant that the result is bound to directly, if it is."""
    values = (b.value for b in body.bindings if b.var is body.body and isinstance(b, VarBinding))
    return value if isinstance(value := next(values, None), Constant) else None


class _AliasRemover(Mutator):
    def __init__(self) -> None:
        super().__init__()
        self.output_names: dict[Var, str] = {}
        """For a dataflow variable, the name of the output that was an alias of it."""
        self._constants: dict[Expr, Constant] = {}

    def visit_binding(self, binding: Binding) -> None:
        value = self.visit_expr(binding.value)
        if isinstance(binding, MatchCast):
            if not self._is_redundant(binding, value := self.builder.normalize(value)):
                self.rebind(binding, value)
                return
            binding = VarBinding(binding.var, binding.value)
        source = self._source(value)
        if isinstance(source, Var) and self._can_stand_for(source, binding.var):
            self.remap[binding.var] = source
            if not isinstance(binding.var, DataflowVar):
                self.output_names.setdefault(source, binding.var.name_hint)
            return
        var = self.rebind(binding, self._with_constants(value))
        if isinstance(source, Constant):
            self._constants[var] = source

    def _can_stand_for(self, source: Var, alias: Var) -> bool:
        """It cannot where the alias has an annotation that says more."""
        return is_base_of(self.visit_struct_info(alias.struct_info), source.struct_info)

    def _with_constants(self, value: Expr) -> Expr:
        if not self._constants or isinstance(value, Function | SeqExpr | TupleGetItem):
            return value
        return self._constants.get(value) or (
            value if value.is_atom else value.map_children(self._with_constants)
        )

    def _is_redundant(self, cast: MatchCast, value: Expr) -> bool:
        """Learn the sizes that `cast` defines from `value`. Is there nothing left to check?"""
        for size, known in matched_sizes([cast.struct_info], [value.struct_info]).items():
            if size not in self.sizes and not self.builder.defines(size):
                self.sizes[size] = known
        info = self.visit_struct_info(cast.struct_info)
        if base_check(info, value.struct_info) is FAIL_L0:
            raise BadValueError(
                f"MatchCast statements must be consistent: by the earlier ones "
                f"{cast.var.name_hint} is {info}, but its value is {value.struct_info}"
            )
        return info == value.struct_info

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        outer = dict(self.sizes)
        visited = super().visit_body(body, params)
        self.sizes = outer
        return visited

    def visit_result(self, result: Expr) -> Expr:
        return self._source(self.visit_expr(result))

    def _source(self, value: Expr) -> Expr:
        """The field that `value` takes from a tuple, or the tuple that it puts together again."""
        if isinstance(value, TupleGetItem):
            whole = self.lookup(value.tuple_value)
            return whole.fields[value.index] if isinstance(whole, Tuple) else value
        if isinstance(value, Tuple) and value.fields:
            items = [self.lookup(field) for field in value.fields]
            whole = getattr(items[0], "tuple_value", value)
            if isinstance(info := whole.struct_info_, TupleStructInfo) and all(
                isinstance(item, TupleGetItem) and item.tuple_value is whole and item.index == i
                for i, item in enumerate(items)
            ):
                return whole if len(info.fields) == len(items) else value
        return value


def _misplaced_variables(func: Function) -> set[Var]:
    """The dataflow variables that are used outside their block, and the outputs that are not."""
    homes: dict[Var, BindingBlock] = {}
    escaping: set[Var] = set()  # every variable of an ordinary block counts as one
    for sequence in parts(func):
        if isinstance(sequence, SeqExpr):
            for block in sequence.blocks:
                for binding in block.bindings:
                    used = uses(binding, nested=False)
                    escaping.update(var for var in used if homes.get(var) is not block)
                    homes[binding.var] = block
                    if not isinstance(block, DataflowBlock):
                        escaping.add(binding.var)
            escaping.update(uses(sequence.body))
    return {var for var in homes if isinstance(var, DataflowVar) == (var in escaping)}


class _Rescoper(Mutator):
    def __init__(self, misplaced: set[Var], output_names: dict[Var, str]) -> None:
        super().__init__()
        self._misplaced, self._output_names = misplaced, output_names

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        if var not in self._misplaced:
            return super().visit_definition(var, info)
        info = info or self.visit_struct_info(var.struct_info)
        if isinstance(var, DataflowVar):
            renewed = Var(self._output_names.get(var, var.name_hint), info, var.span)
        else:
            renewed = DataflowVar(var.name_hint, info, var.span)
        self.remap[var] = renewed
        return renewed
