"""The statements of a `T.prim_func`."""

from __future__ import annotations

import ast
from typing import Any

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.type import PrimType
from treadle.relax import FuncStructInfo, PrimStructInfo, TupleStructInfo
from treadle.script.builder import prim_funcs, statements
from treadle.script.builder.frames import Frame, IRBuilder, MetaVar, innermost
from treadle.script.builder.intrinsics import INTRINSICS, as_type, call_function
from treadle.script.parser.base import Parser
from treadle.script.parser.evaluator import OPERATORS, Scope
from treadle.script.parser.source import Source
from treadle.tir.expr import ExprOp


class TIRParser(Parser):
    language = "TensorIR"
    call_function = staticmethod(call_function)

    def __init__(
        self,
        node: ast.FunctionDef,
        source: Source,
        scope: Scope,
        private: bool = False,
        root_block: bool = True,
    ) -> None:
        super().__init__(node, source, scope)
        self.function_frame = prim_funcs.PrimFuncFrame(private, root_block)
        self.named: set[tir.Var] = set()

    def declare(self) -> FuncStructInfo:
        returns = self.node.returns
        returned = self.function_frame.ret_type = as_type(returns and self.evaluate(returns))
        is_scalar = isinstance(returned, PrimType)
        result = PrimStructInfo(returned.dtype) if is_scalar else TupleStructInfo([])  # type: ignore[attr-defined]
        return FuncStructInfo.opaque_func(ret=result)

    def define(self, name: str) -> None:
        with self.function_frame:
            prim_funcs.func_name(name)
            for param, annotation in self.parameters():
                with self.source.blaming(param):
                    self._define(param.arg, prim_funcs.arg(param.arg, self._declared(annotation)))
            self._suite(self.node.body)

    def expand(self) -> None:
        self._suite(self.node.body)

    def _suite(self, body: list[ast.stmt]) -> None:
        with self.suite():
            self.run(body)

    def _declared(self, annotation: ast.expr) -> Any:
        """A new variable or buffer, as an annotation describes it."""
        value = self.evaluate(annotation)
        return value() if callable(value) else value

    def _define(self, name: str, value: Any) -> None:
        """Give a name to what is being declared, unless that has one."""
        if isinstance(self.scope.maps[0].get(name), tir.Var | tir.Buffer):
            raise BadValueError(f"{name} is defined already in this scope, and cannot change")
        self.scope[name] = value
        several = isinstance(value, list | tuple)
        for position, part in enumerate(value) if several else [(0, value)]:
            if isinstance(part, tir.Var):
                self.named.add(part)
            if isinstance(part, tir.Var | tir.Buffer) and not part.name:
                IRBuilder.name(f"{name}_{position}" if several else name, part)

    def _bind_all(self, target: ast.expr, value: Any) -> None:
        for name, part in self.unpack(target, value):
            self._define(self.name_of(name), part)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            stored = value.value if isinstance(value, MetaVar) else value
            statements.buffer_store(
                self.evaluate(target.value), stored, self.evaluate(target.slice)
            )
        elif isinstance(value, MetaVar):
            self.scope[self.name_of(target)] = value.value
        elif isinstance(value, Frame):
            self._define(self.name_of(target), value.open())
        elif isinstance(value, ExprOp | int | float) and not self._is_declaration(value):
            self._define(self.name_of(target), statements.LetStmt(value).open())
        else:
            self._define(self.name_of(target), value)

    def _is_declaration(self, value: Any) -> bool:
        """Whether `x = value` introduces a variable, as against binding a copy of its value."""
        return isinstance(value, tir.Var) and value not in self.named

    def visit_Assign(self, node: ast.Assign) -> None:
        target, value = self.only_target(node), self.evaluate(node.value)
        if isinstance(node.value, ast.Name) and isinstance(value, tir.Var):
            self.named.add(value)
        if isinstance(target, ast.Tuple | ast.List) and self._is_declaration(value):
            value = [value]
        for part, item in self.unpack(target, value):
            self._assign(part, item)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Subscript):
            raise BadValueError("a variable cannot change: keep the value in a buffer")
        operands = self.evaluate(node.target), self.evaluate(node.value)
        self._assign(node.target, OPERATORS[type(node.op)](*operands))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        var = self._declared(node.annotation)
        if not isinstance(var, tir.Var):
            raise self.source.error(node.annotation, "expected a type such as T.int32")
        if node.value is not None:
            statements.LetStmt(self.evaluate(node.value), var=var).open()
        self._define(self.name_of(node.target), var)

    def visit_Expr(self, node: ast.Expr) -> None:
        value = self.evaluate(node.value)
        if isinstance(value, Frame):
            value.open()
        elif isinstance(value, tir.Stmt):
            statements.emit(value)
        elif isinstance(value, ExprOp | int | float) and not self._is_declaration(value):
            statements.evaluate(value)
        elif not isinstance(value, str | tir.Var | tir.Buffer | None) and value is not ...:
            raise BadTypeError(f"a {type(value).__name__} is not a statement of TensorIR")

    def visit_Assert(self, node: ast.Assert) -> None:
        message = self.evaluate(node.msg) if node.msg else f"{ast.unparse(node.test)} is false"
        statements.Assert(self.evaluate(node.test), message).open()

    def visit_Return(self, node: ast.Return) -> None:
        value = self.evaluate(node.value) if node.value else None
        if value is None:
            raise BadValueError("`return` needs a value in TensorIR")
        statements.evaluate(tir.builtin.ret(value))

    def visit_Break(self, node: ast.Break) -> None:
        self._jump("break")

    def visit_Continue(self, node: ast.Continue) -> None:
        self._jump("continue")

    def _jump(self, keyword: str) -> None:
        if not (innermost(statements.ForFrame) or innermost(statements.While)):
            raise BadValueError(f"`{keyword}` belongs inside a loop")
        statements.evaluate(INTRINSICS[f"{keyword}_loop"]())

    def visit_For(self, node: ast.For) -> None:
        header = node.iter
        if isinstance(header, ast.Call) and self.evaluate(header.func) is range:
            with self.source.blaming(header):
                loop = self.call(statements.python_range, header)
        else:
            loop = self.evaluate(header)
        if not isinstance(loop, statements.ForFrame):
            raise self.source.error(header, "a loop runs over range, T.grid, T.serial or the like")
        with self.suite():
            variables = loop.open()
            is_pattern = isinstance(node.target, ast.Tuple | ast.List)
            self._bind_all(node.target, list(loop.domains) if is_pattern else variables)
            self._loop_body(node)

    def visit_While(self, node: ast.While) -> None:
        with statements.While(self.evaluate(node.test)):
            self._loop_body(node)

    def _loop_body(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise self.source.error(node.orelse[0], "a loop has no `else` in TensorIR")
        self._suite(node.body)

    def visit_With(self, node: ast.With) -> None:
        with self.suite():
            for item in node.items:
                value = self.frame(item.context_expr).open()
                if item.optional_vars is not None:
                    if value is None:
                        raise self.source.error(item.optional_vars, "this scope defines nothing")
                    self._bind_all(item.optional_vars, value)
            self._suite(node.body)

    def visit_If(self, node: ast.If) -> None:
        """A condition that Python can decide chooses the branch that is parsed."""
        rest: list[ast.stmt] = [node]
        with self.suite():
            while len(rest) == 1 and isinstance(link := rest[0], ast.If):
                condition = self.evaluate(link.test)
                if not isinstance(condition, ExprOp):
                    rest = link.body if condition else link.orelse
                    continue
                statements.If(condition).open()
                with statements.Then():
                    self._suite(link.body)
                if rest := link.orelse:
                    statements.Else().open()
            self.run(rest)
