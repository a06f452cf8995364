"""The decorators that turn a Python function into a script, and what they capture."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType, FunctionType
from typing import Any

from treadle.analysis.well_formed import problems as tir_problems
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import BaseFunc
from treadle.ir.module import IRModule
from treadle.relax import Function
from treadle.relax.well_formed import problems as relax_problems
from treadle.script.builder.frames import IRBuilder
from treadle.script.parser.base import Parser, macro
from treadle.script.parser.evaluator import Evaluator, Scope
from treadle.script.parser.source import Definition, Source, file_source
from treadle.tir import PrimFunc


@dataclass(frozen=True)
class Decorator:
    """Written `@T.prim_func`, or with some of its options as in `@T.prim_func(private=True)`."""

    name: str
    options: Mapping[str, Any]

    def __call__(self, target: Any = None, /, **options: Any) -> Any:
        options.pop("s_tir", None)  # later versions of TVM mark the dialect that 0.23 has anyway
        if unknown := options.keys() - self.options.keys():
            raise BadTypeError(f"{self.name} has no option {min(unknown)!r}: {list(self.options)}")
        configured = replace(self, options={**self.options, **options})
        return configured if target is None else configured.decorate(target, sys._getframe(1))

    def decorate(self, target: Any, caller: FrameType) -> Any:
        """Find the source of a Python object, and the names that it sees. Then `parse`."""
        raise NotImplementedError

    def parse(self, node: Any, source: Source, scope: Scope) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def building(self, node: Definition, source: Source) -> Iterator[IRBuilder]:
        """Build one function or module, and check it. Any error becomes a diagnostic."""
        with source.blaming(node):
            with IRBuilder() as builder:
                yield builder
            built: BaseFunc | IRModule = builder.get()
            built._set("__name__", node.name)
            if self.options["check_well_formed"]:
                _require_well_formed(built, source)


@dataclass(frozen=True)
class FunctionDecorator(Decorator):
    parser: type[Parser]
    is_macro: bool = False

    def decorate(self, target: Any, caller: FrameType) -> Any:
        if not isinstance(target, FunctionType):
            raise BadValueError(f"{self.name} decorates a function; its options are keywords")
        code = target.__code__
        definer = next((f for f in frames_from(caller) if code in f.f_code.co_consts), None)
        if definer is not None and _is_module_body(definer):
            return target  # it is parsed with its class
        source = file_source(code.co_filename, target.__globals__)
        node = source.definition(ast.FunctionDef, code.co_name, code.co_firstlineno)
        if definer is None and "<locals>" in target.__qualname__:
            node = _with_annotations(node, target.__annotations__)
        scope = ChainMap(_closure(target), *_locals(definer), target.__globals__)
        return self.parse(node, source, scope)

    def name_for(self, node: ast.FunctionDef) -> str:
        """The option `name` gives a function a name that Python would not take."""
        return node.name if self.options["name"] is None else str(self.options["name"])

    def parser_for(self, node: ast.FunctionDef, source: Source, scope: Scope) -> Parser:
        own = {k: v for k, v in self.options.items() if k not in ("name", "check_well_formed")}
        return self.parser(node, source, scope, **own)

    def parse(self, node: Any, source: Source, scope: Scope) -> Any:
        if not isinstance(node, ast.FunctionDef):
            raise source.error(node, f"{self.name} decorates a function")
        if self.is_macro:
            return macro(self.parser, node, source, scope, **self.options)
        with self.building(node, source) as builder:
            parser = self.parser_for(node, source, scope)
            parser.declare()
            parser.define(self.name_for(node))
        return builder.get()


def _require_well_formed(built: BaseFunc | IRModule, source: Source) -> None:
    found = tir_problems(built) if isinstance(built, PrimFunc | IRModule) else []
    found += relax_problems(built) if isinstance(built, Function | IRModule) else []
    if found:
        span, message = found[0].span, f"{found[0]} (check_well_formed=False skips this check)"
        if span is not None and span.source_name is source.name:
            raise source.error_at(span, message)
        raise BadValueError(message)


def decorator_of(node: Definition, evaluator: Evaluator) -> Any:
    """The script decorator of a definition, with its options; or None."""
    for written in node.decorator_list:
        function = written.func if isinstance(written, ast.Call) else written
        if isinstance(evaluator.peek(function), Decorator):
            return evaluator.evaluate(written)
    return None


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and "__qualname__" in frame.f_locals


def _locals(frame: FrameType | None) -> list[dict[str, Any]]:
    """The local names that code in a frame sees. Annotations use them without capturing them."""
    if frame is None:
        return []
    return [dict(frame.f_locals), *(_locals(frame.f_back) if _is_class_body(frame) else [])]


def frame_scope(frame: FrameType) -> Scope:
    return ChainMap(*_locals(frame), frame.f_globals)


def _closure(function: FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the name is not bound yet
            captured[name] = cell.cell_contents
    return captured


def _with_annotations(node: ast.FunctionDef, values: Mapping[str, Any]) -> ast.FunctionDef:
    """Put in the annotations that Python evaluated: the names in them have gone out of scope."""
    node = copy.copy(node)
    node.args = copy.deepcopy(node.args)

    def evaluated(name: str, written: ast.expr | None) -> ast.expr | None:
        if written is None or isinstance(values.get(name, ""), str):
            return written
        return ast.copy_location(ast.Constant(values[name]), written)

    for param in node.args.args:
        param.annotation = evaluated(param.arg, param.annotation)
    node.returns = evaluated("return", node.returns)
    return node


def _is_module_body(frame: FrameType) -> bool:
    """Whether a frame is running the body of a class that will be parsed as a module."""
    if not _is_class_body(frame) or frame.f_back is None:
        return False
    source = file_source(frame.f_code.co_filename, frame.f_globals)
    node = source.definition(ast.ClassDef, frame.f_code.co_name, frame.f_code.co_firstlineno)
    return decorator_of(node, Evaluator(source, frame_scope(frame.f_back))) is not None
