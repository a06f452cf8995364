"""The statements of an `R.function`."""

from __future__ import annotations

import ast
import builtins
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle import relax, tir
from treadle.errors import BadTypeError, BadValueError
from treadle.relax.conversion import to_struct_info
from treadle.script.builder import bindings
from treadle.script.builder.annotations import size_reader
from treadle.script.builder.frames import IRBuilder, MetaVar
from treadle.script.builder.intrinsics import ScalarType
from treadle.script.parser.base import Parser
from treadle.script.parser.decorators import decorator_of
from treadle.script.parser.evaluator import OPERATORS, Evaluator, Scope
from treadle.script.parser.source import Source

_UNIT = relax.TupleStructInfo([])


class RelaxParser(Parser):
    """A size is declared by `n = T.int64()`, or by its first use in a string. Both may occur."""

    language = "Relax"

    def __init__(
        self,
        node: ast.FunctionDef,
        source: Source,
        scope: Scope,
        pure: bool = True,
        private: bool = False,
        exact_result: bool = False,
    ) -> None:
        super().__init__(node, source, scope)
        self.function_frame = bindings.FunctionFrame(pure, private, exact_result)
        self.params: list[relax.Var] = []
        self.sizes: ChainMap[str, tir.Var] = ChainMap()
        """The symbolic sizes of this function, and then of those around it."""
        self.declared_sizes: dict[str, tir.Var] = {}
        """The declarations in the body, which give the sizes in the signature their types."""
        self.in_signature = False

    @staticmethod
    def call_function(callee: Any, *args: Any) -> Any:
        return relax.Call(callee, args)

    @contextmanager
    def _reading_sizes(self) -> Iterator[None]:
        token = size_reader.set(self._read_size)
        try:
            yield
        finally:
            size_reader.reset(token)

    def _read_size(self, text: str) -> Any:
        """The value of a string in a shape. A name that means nothing yet becomes a size."""
        if text in (self.sizes.maps[0] if self.in_signature else self.sizes):
            return self.sizes[text]
        if text.isidentifier() and self.in_signature:
            return self._new_size(text)
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except SyntaxError:
            raise BadValueError(f"{text!r} is not an expression") from None
        for name in (node.id for node in ast.walk(tree) if isinstance(node, ast.Name)):
            is_known = name in self.scope or hasattr(builtins, name)
            if name not in self.sizes and (name in self.declared_sizes or not is_known):
                self._new_size(name)
        for node in ast.walk(tree):
            ast.copy_location(node, self.place)
        return Evaluator(self.source, ChainMap(self.sizes, *self.scope.maps)).evaluate(tree.body)

    def _new_size(self, name: str) -> tir.Var:
        size = self.declared_sizes.get(name)
        self.sizes[name] = IRBuilder.name(name, tir.Var("", "int64") if size is None else size)
        self.scope.setdefault(name, self.sizes[name])
        return self.sizes[name]

    def _find_declarations(self) -> None:
        for stmt in self.node.body:
            if isinstance(stmt, ast.Assign):
                target, value = stmt.targets[0], stmt.value
                names, calls = getattr(target, "elts", [target]), getattr(value, "elts", [value])
                for name, call in zip(names, calls, strict=False):
                    function = call.func if isinstance(call, ast.Call) and not call.args else None
                    if function and isinstance(self.peek(function), ScalarType):
                        self.declared_sizes.setdefault(self.name_of(name), self.evaluate(call))

    def _struct_info(self, annotation: ast.expr) -> relax.StructInfo:
        self.place = annotation
        value = self.evaluate(annotation)
        with self.source.blaming(annotation):
            return _UNIT if value is None else to_struct_info(value)

    def declare(self) -> relax.FuncStructInfo:
        self._find_declarations()
        frame, self.in_signature = self.function_frame, True
        with self._reading_sizes():
            for param, annotation in self.parameters():
                self.params.append(relax.Var(param.arg, self._struct_info(annotation)))
                self.scope.setdefault(param.arg, self.params[-1])
            self.in_signature = False
            frame.declared = self._struct_info(self.node.returns) if self.node.returns else None
        self.scope.update(self.sizes.maps[0], **{param.name_hint: param for param in self.params})
        signature = [param.struct_info for param in self.params]
        result = frame.declared or relax.ObjectStructInfo()
        return relax.FuncStructInfo(signature, result, frame.is_pure)

    def define(self, name: str) -> None:
        with self._reading_sizes(), self.function_frame as frame:
            frame.name = name
            frame.add_parameters(self.params)
            self.run(self.node.body)

    def expand(self) -> Any:
        *body, last = self.node.body
        if not isinstance(last, ast.Return) or last.value is None:
            raise self.source.error(self.node, "a macro of Relax ends by returning a value")
        self.run(body)
        return self.evaluate(last.value)

    def _assign(self, target: ast.expr, value: Any, info: relax.StructInfo | None = None) -> None:
        name = self.name_of(target)
        if isinstance(value, tir.Var) and value.name in ("", name):
            value = self._declare_size(name, value)
        elif isinstance(value, MetaVar):
            value = value.value
        elif isinstance(value, relax.Expr | tuple | bindings.MatchCast | bindings.EmitAs):
            value = IRBuilder.name(name, bindings.emit(value, info))
        elif isinstance(value, int | float):
            value = IRBuilder.name(name, bindings.emit(relax.const(value), info))
        self.scope[name] = value

    def _declare_size(self, name: str, size: tir.Var) -> tir.Var:
        known = self.sizes.setdefault(name, IRBuilder.name(name, size))
        if known.dtype is not size.dtype:
            raise BadTypeError(f"{name} is {known.dtype} already, so it cannot be {size.dtype}")
        return known

    def visit_Assign(self, node: ast.Assign) -> None:
        target, value = self.only_target(node), self._located(node.value)
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, relax.Expr):
            whole = bindings.normalizer().operand(value)
            if not isinstance(whole.struct_info, relax.TupleStructInfo):
                raise BadTypeError(f"only a tuple can be unpacked, not {whole.struct_info}")
            value = [whole[i] for i in range(len(whole.struct_info.fields))]  # type: ignore[index]
        for part, item in self.unpack(target, value):
            self._assign(part, item)

    def _located(self, node: ast.expr) -> Any:
        """Evaluate an expression. A call remembers its line, for the errors of later stages."""
        value = self.evaluate(node)
        if isinstance(value, relax.Call) and value.span is None:
            value._set("span", self.source.span(node))
        return value

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            raise BadValueError("a variable of Relax needs a value")
        self._assign(node.target, self._located(node.value), self._struct_info(node.annotation))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        operands = self.evaluate(node.target), self.evaluate(node.value)
        self._assign(node.target, OPERATORS[type(node.op)](*operands))

    def visit_Expr(self, node: ast.Expr) -> None:
        value = self._located(node.value)
        if isinstance(value, relax.Expr | bindings.MatchCast):
            var = IRBuilder.name("_", bindings.emit(value))
            if isinstance(value, relax.Expr) and var.struct_info != _UNIT:
                raise BadValueError(f"this has a value, of {var.struct_info}: bind it to a name")
        elif not isinstance(value, str | None):
            raise BadTypeError(f"a {type(value).__name__} is not a statement of Relax")

    def visit_Return(self, node: ast.Return) -> None:
        bindings.func_ret_value(() if node.value is None else self._located(node.value))

    def visit_With(self, node: ast.With) -> None:
        (item, *others), frame = node.items, self.frame(node.items[0].context_expr)
        if others or item.optional_vars or not isinstance(frame, bindings.DataflowFrame):
            raise BadValueError("the only `with` statement of Relax is `with R.dataflow():`")
        with self.suite() as names:
            frame.open()
            self.run(node.body)
        self.scope.update({k: v for k, v in names.items() if not isinstance(v, relax.DataflowVar)})

    def visit_If(self, node: ast.If) -> None:
        """A condition that Python can decide chooses the branch that is parsed."""
        condition = self.evaluate(node.test)
        if not isinstance(condition, relax.Expr | tir.PrimExpr):
            self.run(node.body if condition else node.orelse)
            return
        if bindings.normalizer().current_block_is_dataflow():
            raise BadValueError("a dataflow block has no control flow: move the `if` out of it")
        with bindings.If(condition) as choice:
            for branch, body in (bindings.Then(), node.body), (bindings.Else(), node.orelse):
                if body:
                    with branch, self.suite():
                        self.run(body)
        self.scope[choice.var.name_hint] = choice.var

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorator = decorator_of(node, self)
        if decorator is None or decorator.parser is not RelaxParser or decorator.is_macro:
            raise BadValueError("a function inside an R.function must be an R.function too")
        inner = decorator.parser_for(node, self.source, self.scope)
        assert isinstance(inner, RelaxParser)
        inner.sizes = self.sizes.new_child()
        var = IRBuilder.name(node.name, bindings.new_variable(inner.declare()))
        if all(param.name_hint != node.name for param in inner.params):
            inner.scope[node.name] = var
        inner.define(node.name)
        function = inner.function_frame.function
        if not any(isinstance(n, ast.Name) and n.id == node.name for n in ast.walk(node)):
            var = IRBuilder.name(node.name, bindings.new_variable(function.struct_info))
        self.scope[node.name] = bindings.emit_var_binding(relax.VarBinding(var, function))
