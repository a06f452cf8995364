"""BlockBuilder: writes the functions of a module, one binding at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.late import late
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.structural import StructuralKey, structural_equal
from treadle.relax.conversion import to_expr
from treadle.relax.expr import BindingBlock, Call, Function, Var
from treadle.relax.normalizer import Normalizer
from treadle.relax.op import core
from treadle.relax.te_call import TeCall

_name_public_functions = late("treadle.relax.substitution:name_public_functions")

_current: ContextVar[BlockBuilder | None] = ContextVar("block_builder", default=None)


@dataclass
class _OpenFunction:
    name: str
    params: Sequence[Var] | None
    attrs: Mapping[str, Any]
    is_pure: bool
    blocks: list[BindingBlock] = field(default_factory=list)
    is_finished: bool = False


class BlockBuilder(Normalizer):
    """Builds on a copy of `mod`.

    builder = BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.exp(x))
        builder.emit_func_output(y)
    mod = builder.finalize()
    """

    def __init__(self, mod: IRModule | None = None, *, applies_hooks: bool = True) -> None:
        super().__init__(applies_hooks)
        self._mod = IRModule() if mod is None else mod.clone()
        self._functions: list[_OpenFunction] = []
        self._function_names = NameSupply(separator="")
        self._private: dict[StructuralKey, GlobalVar] | None = None

    @staticmethod
    def current() -> BlockBuilder | None:
        """The builder of the innermost `with builder.function(...)`."""
        return _current.get()

    # The module

    def get(self) -> IRModule:
        """The module so far. It goes on changing with the builder."""
        return self._mod

    def finalize(self) -> IRModule:
        """The finished module, in which each public function has the name that it asked for."""
        finished: IRModule = _name_public_functions(self._mod)
        return finished

    def add_func(self, func: BaseFunc, func_name: str) -> GlobalVar:
        """Add a function under a fresh name, unless the module has an equal one."""
        if not isinstance(func, BaseFunc):
            raise BadTypeError(f"a module holds functions, not {type(func).__name__}")
        if (symbol := func.attrs.get("global_symbol")) is not None:
            for name, known in self._mod.functions.items():
                if known.attrs.get("global_symbol") == symbol and structural_equal(known, func):
                    return name
            return self._add(func, func_name)
        if self._private is None:
            self._private = {
                StructuralKey(known): var
                for var, known in reversed(self._mod.functions.items())
                if "global_symbol" not in known.attrs
            }
        key = StructuralKey(func)
        if (var := self._private.get(key)) is None or var not in self._mod:
            var = self._private[key] = self._add(func, func_name)
        return var

    def _add(self, func: BaseFunc, name_hint: str) -> GlobalVar:
        name = name_hint
        while name in self._mod:
            name = self._function_names.fresh_name(name_hint)
        var = GlobalVar(name).set_struct_info(func.struct_info)
        self._mod[var] = func
        return var

    def update_func(self, gv: GlobalVar, updated_func: BaseFunc) -> None:
        old = self._mod.functions.get(gv)
        if self._private is not None and old is not updated_func:
            if old is not None and "global_symbol" not in old.attrs:
                self._private.pop(StructuralKey(old), None)
            if "global_symbol" not in updated_func.attrs:
                self._private.setdefault(StructuralKey(updated_func), gv)
        self._mod[gv] = updated_func

    # Functions

    @contextmanager
    def function(
        self,
        name: str,
        params: Var | Sequence[Var] | None = None,
        attrs: Mapping[str, Any] | None = None,
        pure: bool = True,
        private: bool = False,
    ) -> Iterator[None]:
        """Build one function, which `emit_func_output` ends. It may give the parameters."""
        symbol = {} if private else {"global_symbol": name}
        opened = _OpenFunction(name, _parameters(params), {**(attrs or {}), **symbol}, pure)
        blocks, scopes = len(self._blocks), len(self._scopes)
        token = _current.set(self)
        self._functions.append(opened)
        self.begin_scope(opened.params)
        self.begin_block()
        try:
            yield
        finally:
            del self._blocks[blocks:], self._scopes[scopes:], self._functions[-1]
            _current.reset(token)
        if not opened.is_finished:
            raise BadValueError(f"the function {name} has no result: call emit_func_output")

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        """Build a dataflow block of the current function."""
        was_dataflow = self.current_block_is_dataflow()
        self._next_block(dataflow=True)
        try:
            yield
        finally:
            self._next_block(was_dataflow)

    def _next_block(self, dataflow: bool) -> None:
        self._function.blocks.append(self.end_block())
        self.begin_block(dataflow)

    @property
    def _function(self) -> _OpenFunction:
        if not self._functions:
            raise BadValueError("no function is open: use `with builder.function(...)`")
        return self._functions[-1]

    def emit_func_output(self, output: Any, params: Var | Sequence[Var] | None = None) -> GlobalVar:
        """End the current function with this result, and add it to the module."""
        opened = self._function
        if opened.is_finished:
            raise BadValueError(f"the function {opened.name} has its result already")
        opened.is_finished = True
        given = _parameters(params) if opened.params is None else opened.params
        if given is None or (params is not None and opened.params is not None):
            raise BadValueError(
                f"give the parameters of {opened.name} once: to function() or to emit_func_output()"
            )
        if self.current_block_is_dataflow():
            self._next_block(dataflow=False)
        result = self.operand(to_expr(output))
        self._next_block(dataflow=False)
        body = self.sequence(opened.blocks, result)
        return self.add_func(Function(given, body, None, opened.is_pure, opened.attrs), opened.name)

    @contextmanager
    def testing_scope(self, def_vars: Sequence[tir.Var]) -> Iterator[None]:
        """A block, outside any function, in which these sizes are defined."""
        self.begin_scope()
        self._scopes[-1].update(def_vars)
        self.begin_block()
        try:
            yield
        finally:
            self.end_block()
            self.end_scope()

    def _begin_binding_block(self) -> None:
        self.begin_block()

    def _begin_dataflow_block(self) -> None:
        self.begin_block(dataflow=True)

    _end_block = Normalizer.end_block

    # Tensor expressions

    def call_te(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
        """A `call_tir` of the kernel that `func` computes, given `te` tensors for Relax's.

        `primfunc_name_hint` and `primfunc_attrs` are for the kernel; the rest goes to `func`.
        """
        kernel, traced = self._add_kernel(func, args, kwargs)
        return core.call_tir(kernel, traced.operands, traced.results, traced.tir_vars)

    def call_te_with_grad(
        self,
        func: Callable[..., Any],
        *args: Any,
        te_grad_name: str,
        te_grad_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Call:
        """As `call_te`, for a kernel whose gradient is registered under `te_grad_name`."""
        kernel, traced = self._add_kernel(func, args, kwargs)
        return core.call_tir_with_grad(
            kernel, traced.operands, traced.results, te_grad_name, te_grad_kwargs, traced.tir_vars
        )

    def emit_te(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Var:
        name_hint = kwargs.pop("name_hint", "")
        return self.emit(self.call_te(func, *args, **kwargs), name_hint)

    def _add_kernel(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[GlobalVar, TeCall]:
        name = kwargs.pop("primfunc_name_hint", None) or getattr(func, "__name__", "kernel")
        traced = TeCall(func, args, kwargs, self.normalize)
        return self.add_func(traced.kernel, name), traced


def _parameters(params: Var | Sequence[Var] | None) -> list[Var] | None:
    if params is None:
        return None
    listed = [params] if isinstance(params, Var) else list(params)
    for param in listed:
        if not isinstance(param, Var):
            raise BadTypeError(f"a parameter is a relax.Var, not {type(param).__name__}")
    return listed
