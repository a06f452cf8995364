"""Which variables a Relax program defines, and where it uses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.node import Node
from treadle.relax.effects import contains_impure_call
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Expr,
    Function,
    If,
    MatchCast,
    PrimValue,
    SeqExpr,
    ShapeExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.sizes import definable_sizes, needed_sizes, shape_variables
from treadle.relax.struct_info import StructInfo


def parts(root: Node, nested: bool = True) -> Iterator[Node]:
    """The blocks, bindings and expressions in `root`, parents first, once for each occurrence.

    A variable comes where it is used, not where it is defined. Holding a tensor's shape, in the
    struct info of a call or a `match_cast`, is a use. A shared subexpression is entered once.
    Without `nested`, the bodies of branches and functions are left out.
    """
    stack = [root]
    entered: set[Node] = set()
    while stack:
        yield (part := stack.pop())
        if part.is_atom or part in entered or (not nested and isinstance(part, SeqExpr)):
            continue
        if isinstance(part, Call):
            entered.add(part)
            for info in part.sinfo_args:
                stack += shape_variables(info)
            stack += reversed(part.args)
            stack.append(part.op)
        elif isinstance(part, Binding):
            if isinstance(part, MatchCast):
                stack += shape_variables(part.struct_info)
            stack.append(part.value)
        elif isinstance(part, Function):
            stack.append(part.body)
        elif isinstance(part, Tuple | TupleGetItem | BindingBlock | SeqExpr | If):
            stack += reversed(part.children())


def uses(root: Node, nested: bool = True) -> list[Var]:
    """The variables that `root` uses, once for each use."""
    return [part for part in parts(root, nested) if isinstance(part, Var)]


def bound_vars(root: Node) -> list[Var]:
    """The parameters and the variables of bindings, in order."""
    found: list[Var] = []
    for part in parts(root):
        if isinstance(part, Binding):
            found.append(part.var)
        elif isinstance(part, Function):
            found.extend(part.params)
    return found


def free_vars(root: Node) -> list[Var]:
    """The variables that are used but not defined, in order."""
    bound = set(bound_vars(root))
    return [var for var in dict.fromkeys(uses(root)) if var not in bound]


def all_vars(root: Node) -> list[Var]:
    return list(dict.fromkeys([*bound_vars(root), *uses(root)]))


def global_vars(root: Node) -> list[GlobalVar]:
    return list(dict.fromkeys(part for part in parts(root) if isinstance(part, GlobalVar)))


def bindings(root: Node) -> list[Binding]:
    """Every binding, with those of branches and local functions after the one that holds them."""
    return [part for part in parts(root) if isinstance(part, Binding)]


def name_to_binding(func: Function) -> dict[str, list[Binding]]:
    """The bindings by the names of their variables, which need not be distinct."""
    named: dict[str, list[Binding]] = {}
    for binding in bindings(func):
        named.setdefault(binding.var.name_hint, []).append(binding)
    return named


def defined_sizes(root: Node) -> list[tir.Var]:
    """The symbolic sizes that parameters and `match_cast`s define."""
    infos: list[StructInfo] = []
    for part in parts(root):
        if isinstance(part, Function):
            infos += (param.struct_info for param in part.params)
        elif isinstance(part, MatchCast):
            infos.append(part.struct_info)
    return definable_sizes(*infos)


def free_sizes(root: Node) -> list[tir.Var]:
    """The symbolic sizes that are used but not defined."""
    infos: list[StructInfo | None] = []
    for part in parts(root):
        if isinstance(part, Function):
            infos += [*(param.struct_info for param in part.params), part.ret_struct_info]
        elif isinstance(part, Binding):
            infos.append(part.struct_info if isinstance(part, MatchCast) else part.var.struct_info_)
        elif isinstance(part, Call):
            infos.extend(part.sinfo_args)
        elif isinstance(part, Var | ShapeExpr | PrimValue):
            infos.append(part.struct_info_)
    defined = set(defined_sizes(root))
    used = dict.fromkeys(size for info in infos if info for size in needed_sizes(info))
    return [size for size in used if size not in defined]


def computable_at_compile_time(func: Function) -> list[Var]:
    """The weights, which are the parameters after `num_input`, and what depends only on them."""
    known = dict.fromkeys(func.params[int(func.attrs.get("num_input", len(func.params))) :])
    sizes = set(definable_sizes(*(param.struct_info for param in known)))
    for binding in func.body.bindings:
        if (
            all(var in known for var in free_vars(binding.value))
            and sizes.issuperset(free_sizes(binding.value))
            and not contains_impure_call(binding.value)
        ):
            known[binding.var] = None
            sizes.update(definable_sizes(binding.var.struct_info))
    return list(known)


@dataclass(frozen=True)
class UseDef:
    """The flow of data in a function, or in any other part of a program."""

    values: dict[Var, Expr]
    """What each variable is bound to. A `match_cast` counts."""
    users: defaultdict[Var, list[Var]]
    """For each variable, those whose values use it, once for each use."""
    outputs: set[Var]
    """The variables in the result of a function or a branch."""

    @classmethod
    def of(cls, root: Node) -> UseDef:
        flow = cls({}, defaultdict(list), set())
        flow._add(root, None)
        return flow

    def _add(self, part: Node, user: Var | None) -> None:
        if isinstance(part, Function):
            self._add(part.body, user)
        elif isinstance(part, If):
            for child in part.children():
                self._add(child, user)
        elif isinstance(part, BindingBlock | SeqExpr):
            for binding in part.bindings:
                self.values[binding.var] = binding.value
                is_flat = not isinstance(binding.value, Function | If | SeqExpr)
                self._add(binding if is_flat else binding.value, binding.var)
            if isinstance(part, SeqExpr):
                self.outputs.update(uses(part.body))
        elif user is not None:
            for var in uses(part):
                self.users[var].append(user)

    def sole_user(self, var: Var) -> Var | None:
        """The one variable that uses `var`, if no other does and it is no output."""
        users = self.users.get(var)
        if not users or var in self.outputs or any(user is not users[0] for user in users):
            return None
        return users[0]
