"""What the parsers of both languages share: suites, scopes, `with`, and macros."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

from treadle.errors import BadTypeError, BadValueError
from treadle.relax import FuncStructInfo
from treadle.script.builder.frames import Frame, IRBuilder
from treadle.script.parser.evaluator import Evaluator, Scope
from treadle.script.parser.source import Located, Source

_active: ContextVar[Parser | None] = ContextVar("active_parser", default=None)


class Parser(Evaluator):
    """Parses one function, or one expansion of a macro.

    A statement of the class `ast.X` is handled by the method `visit_X`.
    """

    language: ClassVar[str]

    def __init__(self, node: ast.FunctionDef, source: Source, scope: Scope) -> None:
        super().__init__(source, scope.new_child(), self.call_function)
        self.node = node
        self.place: Located = node
        """The statement or annotation that is being read."""

    @staticmethod
    def call_function(callee: Any, *args: Any) -> Any:
        """What it means to call a function of the module."""
        raise NotImplementedError

    def declare(self) -> FuncStructInfo:
        """Read what other functions need to know of this one before its body is read."""
        raise NotImplementedError

    def define(self, name: str) -> None:
        """Build the function, after `declare`."""
        raise NotImplementedError

    def expand(self) -> Any:
        """Run the function's body as a macro, and return its result."""
        raise NotImplementedError

    def run(self, statements: Sequence[ast.stmt]) -> None:
        token, builder = _active.set(self), IRBuilder.current()
        try:
            for stmt in statements:
                self.place, builder.span = stmt, self.source.span(stmt)
                visit = getattr(self, f"visit_{type(stmt).__name__}", None)
                if visit is None:
                    raise BadValueError(f"{self.language} does not have this kind of statement")
                visit(stmt)
        except Exception as error:
            raise self.source.error(stmt, error)  # noqa: B904 (it sets the cause)
        finally:
            _active.reset(token)

    @contextmanager
    def suite(self) -> Iterator[dict[str, Any]]:
        """A scope of names. The frames that are opened in it end with it."""
        builder, outer = IRBuilder.current(), self.scope
        depth, names = len(builder.frames), dict[str, Any]()
        self.scope = outer.new_child(names)
        try:
            yield names
            builder.close(depth)
        finally:
            self.scope = outer
            del builder.frames[depth:]

    def parameters(self) -> list[tuple[ast.arg, ast.expr]]:
        """Each parameter of the function, with its annotation."""
        given = self.node.args
        if given.vararg or given.kwarg or given.kwonlyargs or given.defaults:
            raise BadValueError("the parameters of a script are positional, and have no defaults")
        pairs = []
        for param in *given.posonlyargs, *given.args:
            if param.annotation is None:
                raise self.source.error(param, f"the parameter {param.arg} needs an annotation")
            pairs.append((param, param.annotation))
        return pairs

    def frame(self, node: ast.expr) -> Frame:
        value = self.evaluate(node)
        if not isinstance(value, Frame):
            raise self.source.error(node, f"`with` needs a scope of {self.language}, not {value}")
        return value

    def name_of(self, target: ast.expr) -> str:
        if not isinstance(target, ast.Name):
            raise self.source.error(target, "only a name can be assigned to here")
        return target.id

    def only_target(self, node: ast.Assign) -> ast.expr:
        if len(node.targets) != 1:
            raise BadValueError("a statement assigns once: `a = b = c` is not supported")
        return node.targets[0]

    def visit_Pass(self, node: ast.Pass) -> None:
        pass


def macro(
    parser: type[Parser], node: ast.FunctionDef, source: Source, scope: Scope, hygienic: bool = True
) -> Callable[..., Any]:
    """A function that parses its body into the script that calls it.

    Its free names mean what they did where it was defined; unless it is not `hygienic`, in which
    case they mean what they do where it is called.
    """
    if not isinstance(hygienic, bool):
        raise BadTypeError(f"`hygienic` is True or False, not {hygienic!r}")
    captured = ChainMap(dict(scope))

    def expand(arguments: dict[str, Any]) -> Any:
        caller = _active.get()
        outer = captured if hygienic or caller is None else ChainMap(*caller.scope.maps, captured)
        return parser(node, source, outer.new_child(arguments)).expand()

    function: Callable[..., Any] = Evaluator(source, scope).function(node.args, expand)
    function.__name__ = function.__qualname__ = node.name
    captured[node.name] = function
    return function
