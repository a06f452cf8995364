"""Which variables a Relax program defines, and where it uses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.ir.expr import GlobalVar
from treadle.ir.node import Node
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Expr,
    Function,
    If,
    MatchCast,
    SeqExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.sizes import shape_variables


def parts(root: Node) -> Iterator[Node]:
    """The blocks, bindings and expressions in `root`, parents first, once for each occurrence.

    A variable comes where it is used, not where it is defined. Holding a tensor's shape, in the
    struct info of a call or a `match_cast`, is a use. A shared subexpression is entered once.
    """
    stack = [root]
    entered: set[Node] = set()
    while stack:
        yield (part := stack.pop())
        if part.is_atom or part in entered:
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


def uses(root: Node) -> list[Var]:
    """The variables that `root` uses, once for each use."""
    return [part for part in parts(root) if isinstance(part, Var)]


def bound_vars(root: Node) -> list[Var]:
    """The parameters and the variables of bindings, in order."""
    found: list[Var] = []
    for part in parts(root):
        if isinstance(part, Binding):
            found.append(part.var)
        elif isinstance(part, Function):
            found += part.params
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
