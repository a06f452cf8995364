"""The statements of an `I.ir_module`."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from treadle.errors import BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.script.builder.frames import IRBuilder
from treadle.script.builder.modules import ModuleFrame
from treadle.script.parser.decorators import (
    Decorator,
    FunctionDecorator,
    decorator_of,
    frame_scope,
    frames_from,
)
from treadle.script.parser.evaluator import Evaluator, Scope
from treadle.script.parser.source import Source, file_source
from treadle.script.parser.tir import TIRParser


class _Functions:
    """What the name of the class means inside it: an object with each function as an attribute."""

    def __getattr__(self, name: str) -> GlobalVar:
        raise AttributeError(f"the module has no function {name}; it has {sorted(vars(self))}")


@dataclass(frozen=True)
class ModuleDecorator(Decorator):
    finish: Callable[[IRModule], Any] = lambda mod: mod
    """Makes what the decorator returns from the module."""

    def decorate(self, target: Any, caller: FrameType) -> Any:
        if not isinstance(target, type):
            raise BadValueError(f"{self.name} decorates a class; its options are keywords")
        name = target.__name__
        frame = next((f for f in frames_from(caller) if _defines_class(f, name)), None)
        if frame is None:
            raise BadValueError(f"{self.name} must be applied to {name} where that is defined")
        source = file_source(frame.f_code.co_filename, frame.f_globals)
        node = source.definition(ast.ClassDef, name, frame.f_lineno)
        return self.parse(node, source, frame_scope(frame))

    def parse(self, node: Any, source: Source, scope: Scope) -> Any:
        if not isinstance(node, ast.ClassDef):
            raise source.error(node, f"{self.name} decorates a class")
        with self.building(node, source) as builder, ModuleFrame() as module:
            _ModuleParser(node, source, scope, module).run()
        return self.finish(builder.get())


def _defines_class(frame: FrameType, name: str) -> bool:
    return any(isinstance(c, CodeType) and c.co_name == name for c in frame.f_code.co_consts)


class _ModuleParser(Evaluator):
    def __init__(self, node: ast.ClassDef, source: Source, scope: Scope, module: ModuleFrame):
        self.node, self.module, self.functions = node, module, _Functions()
        super().__init__(source, ChainMap({node.name: self.functions}, *scope.maps))

    def run(self) -> None:
        """Declare every function before any is defined, so that each can call the others."""
        for stmt in self.node.body:
            if not isinstance(stmt, ast.FunctionDef):
                with self.source.blaming(stmt):
                    self._statement(stmt)
        declared = []
        for stmt in self.node.body:
            if isinstance(stmt, ast.FunctionDef):
                with self.source.blaming(stmt):
                    decorator = decorator_of(stmt, self)
                    if not isinstance(decorator, FunctionDecorator):
                        raise BadValueError("a module's function is a T.prim_func or an R.function")
                    if decorator.is_macro:
                        self.scope[stmt.name] = decorator.parse(stmt, self.source, self.scope)
                        continue
                    name = decorator.name_for(stmt)
                    parser = decorator.parser_for(stmt, self.source, self.scope)
                    setattr(self.functions, stmt.name, self.module.declare(name, parser.declare()))
                    declared.append((parser, name))
        # Only its body tells what a PrimFunc takes and whether it is pure, which Relax must know.
        for parser, name in sorted(declared, key=lambda pair: not isinstance(pair[0], TIRParser)):
            with self.source.blaming(parser.node):
                IRBuilder.current().span = self.source.span(parser.node)
                parser.define(name)

    def _statement(self, stmt: ast.stmt) -> None:
        match stmt:
            case ast.Assign(targets=[ast.Name(id=name)]):
                value = self.evaluate(stmt.value)
                value = self.module.define(name, value) if isinstance(value, BaseFunc) else value
                if isinstance(value, GlobalVar):
                    setattr(self.functions, name, value)
                else:
                    self.scope[name] = value
            case ast.Expr():
                self.evaluate(stmt.value)
            case ast.Pass():
                pass
            case _:
                raise BadValueError("a module does not have this kind of statement")
