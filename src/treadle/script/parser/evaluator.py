"""Evaluates a script's expressions as Python would, but for those that Python cannot overload.

`and`, `or`, `not`, `x if c else y` and chains of comparisons build IR when an operand is IR.
"""

from __future__ import annotations

import ast
import builtins
import copy
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle import tir
from treadle.errors import BadKeyError, BadValueError
from treadle.ir.expr import GlobalVar
from treadle.script.parser.source import Source
from treadle.script.syntax import INFIXES
from treadle.tir.expr import ExprOp

Scope = ChainMap[str, Any]

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: lambda x: tir.op.logical_not(x) if isinstance(x, ExprOp) else not x,  # type: ignore[arg-type]
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_BUILD = {infix.token: infix.build for infix in INFIXES}
_CONVERSIONS = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


def _is_symbolic(a: Any, b: Any) -> bool:
    are_operands = all(isinstance(x, ExprOp | int | float) for x in (a, b))
    return are_operands and (isinstance(a, ExprOp) or isinstance(b, ExprOp))


class Evaluator:
    """`call_global` says what it means, in the language at hand, to call a module's function."""

    def __init__(
        self, source: Source, scope: Scope, call_global: Callable[..., Any] = operator.call
    ) -> None:
        self.source, self.scope, self.call_global = source, scope, call_global

    def evaluate(self, node: ast.expr) -> Any:
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise self.source.error(node, "TVMScript does not have this kind of expression")
        try:
            return method(node)
        except Exception as error:
            raise self.source.error(node, error)  # noqa: B904 (it sets the cause)

    def peek(self, node: ast.expr) -> Any:
        """What a dotted name stands for, without running anything. None if that is not known."""
        if isinstance(node, ast.Attribute):
            return getattr(self.peek(node.value), node.attr, None)
        return self.scope.get(node.id) if isinstance(node, ast.Name) else None

    def unpack(self, target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
        """Pair each simple target in a pattern with its part of a value."""
        if not isinstance(target, ast.Tuple | ast.List):
            yield target, value
            return
        if isinstance(value, ExprOp | tir.Buffer) or value is None:
            raise BadValueError(f"there is one value here, which cannot be unpacked: {value}")
        targets, items = list(target.elts), list(value)
        for position, part in enumerate(targets):
            if isinstance(part, ast.Starred) and len(items) >= len(targets) - 1:
                rest = slice(position, len(items) - (len(targets) - 1 - position))
                targets[position], items[rest] = part.value, [items[rest]]
        if len(targets) != len(items):
            raise BadValueError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for part, item in zip(targets, items, strict=True):
            yield from self.unpack(part, item)

    def _within(self, names: dict[str, Any]) -> Evaluator:
        return Evaluator(self.source, self.scope.new_child(names), self.call_global)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        for names in self.scope.maps:
            if node.id in names:
                return names[node.id]
        if not hasattr(builtins, node.id):
            raise BadKeyError(f"the name {node.id} is not defined here")
        return getattr(builtins, node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.evaluate(node.value), node.attr)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items.extend(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def _List(self, node: ast.List) -> Any:
        return self._items(node.elts)

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return set(self._items(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            entries.update(
                {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
            )
        return entries

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.evaluate(node.value)[self.evaluate(node.slice)]

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(end and self.evaluate(end) for end in (node.lower, node.upper, node.step)))

    def call(self, function: Any, node: ast.Call) -> Any:
        """Call a function with the arguments of a call."""
        args, keywords = self._items(node.args), dict[str, Any]()
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            keywords.update({keyword.arg: value} if keyword.arg else value)
        if isinstance(function, GlobalVar):
            return self.call_global(function, *args, **keywords)
        return function(*args, **keywords)

    def _Call(self, node: ast.Call) -> Any:
        return self.call(self.evaluate(node.func), node)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return OPERATORS[type(node.op)](self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # a long sum leans left, and must not become a deep stack
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            value = OPERATORS[type(link.op)](value, self.evaluate(link.right))
        return value

    def _connect(self, token: type[ast.AST], operands: Iterator[Any]) -> Any:
        result = next(operands)
        while isinstance(result, ExprOp) or bool(result) == (token is ast.And):
            if (operand := next(operands, operands)) is operands:
                break
            result = _BUILD[token](result, operand) if _is_symbolic(result, operand) else operand
        return result

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._connect(type(node.op), map(self.evaluate, node.values))

    def _Compare(self, node: ast.Compare) -> Any:
        def comparisons() -> Iterator[Any]:
            left = self.evaluate(node.left)
            for token, operand in zip(map(type, node.ops), node.comparators, strict=True):
                right = self.evaluate(operand)
                is_symbolic = token in _BUILD and _is_symbolic(left, right)
                yield (_BUILD if is_symbolic else OPERATORS)[token](left, right)
                left = right

        return self._connect(ast.And, comparisons())

    def _IfExp(self, node: ast.IfExp) -> Any:
        test = self.evaluate(node.test)
        if not isinstance(test, ExprOp):
            return self.evaluate(node.body if test else node.orelse)
        choices = self.evaluate(node.body), self.evaluate(node.orelse)
        return tir.op.if_then_else(test.as_expr(), *choices)

    def function(self, parameters: ast.arguments, run: Callable[[dict[str, Any]], Any]) -> Any:
        """A Python function with these parameters, which gives its arguments to `run` by name."""
        template = ast.parse("lambda: __run(__locals())", mode="eval")
        assert isinstance(template.body, ast.Lambda)
        bare = template.body.args = copy.copy(parameters)
        bare.defaults, bare.kw_defaults = [], [None] * len(parameters.kwonlyargs)
        code = compile(template, self.source.name.name, "eval")
        function = eval(code, {"__run": run, "__locals": locals})
        keywords = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
        function.__defaults__ = tuple(map(self.evaluate, parameters.defaults))
        function.__kwdefaults__ = {name.arg: self.evaluate(x) for name, x in keywords if x}
        return function

    def _Lambda(self, node: ast.Lambda) -> Any:
        outer = self._within({})
        return self.function(node.args, lambda given: outer._within(given).evaluate(node.body))

    def _rounds(self, clauses: Sequence[ast.comprehension]) -> Iterator[Evaluator]:
        """An evaluator for each round of a comprehension."""
        if not clauses:
            yield self
            return
        for item in self.evaluate(clauses[0].iter):
            inner = self._within(
                {ast.unparse(t): x for t, x in self.unpack(clauses[0].target, item)}
            )
            if all(map(inner.evaluate, clauses[0].ifs)):
                yield from inner._rounds(clauses[1:])

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return [inner.evaluate(node.elt) for inner in self._rounds(node.generators)]

    _GeneratorExp = _ListComp

    def _DictComp(self, node: ast.DictComp) -> Any:
        rounds = self._rounds(node.generators)
        return {inner.evaluate(node.key): inner.evaluate(node.value) for inner in rounds}

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        value = _CONVERSIONS[node.conversion](value) if node.conversion in _CONVERSIONS else value
        return format(value, self.evaluate(node.format_spec) if node.format_spec else "")
