"""The functions of `R` that make a function: its parameters, blocks, bindings and branches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import relax
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import Op
from treadle.ir.names import NameSupply
from treadle.ir.traversal import find
from treadle.relax.conversion import to_expr, to_struct_info
from treadle.relax.normalizer import COMPOUND, Normalizer
from treadle.relax.op.core import call_tir
from treadle.relax.subtyping import FAIL_L0, base_check
from treadle.relax.te_call import TeCall
from treadle.script.builder.frames import Frame, IRBuilder, enclosing, innermost, top_frame
from treadle.script.builder.modules import ModuleFrame, add_attrs, deliver, function_attrs


class _SequenceFrame(Frame):
    """Collects the blocks of a function's body or of a branch."""

    normalizer: Normalizer

    def start(self) -> None:
        outer = innermost(_SequenceFrame)
        self.normalizer = outer.normalizer if outer else Normalizer(applies_hooks=False)
        self.blocks: list[relax.BindingBlock] = []
        self.result: relax.Expr | None = None
        self.normalizer.begin_scope()
        self.normalizer.begin_block()

    def next_block(self, dataflow: bool = False) -> None:
        self.blocks.append(self.normalizer.end_block())
        self.normalizer.begin_block(dataflow)


class FunctionFrame(_SequenceFrame):
    """A function. Inside another, it is left in `function` for the caller to bind.

    If its body tells more of the result than it declares, that counts; but not with `exact_result`.
    """

    def __init__(
        self, is_pure: bool = True, is_private: bool = False, exact_result: bool = False
    ) -> None:
        self.is_pure, self.is_private, self.exact_result = is_pure, is_private, exact_result
        self.name: str | None = None
        self.params: list[relax.Var] = []
        self.attrs: dict[str, Any] = {}
        self.declared: relax.StructInfo | None = None
        self.value = self

    def add_parameters(self, params: Sequence[relax.Var]) -> None:
        self.params += params
        self.normalizer.end_scope()
        self.normalizer.begin_scope(self.params)

    def finish(self) -> None:
        if self.result is None:
            raise BadValueError("a Relax function must return a value")
        self.blocks.append(self.normalizer.end_block())
        self.normalizer.end_scope()
        # What the parameters define is kept in the struct info of the body.
        self.normalizer.begin_scope(self.params)
        body = self.normalizer.sequence(self.blocks, self.result)
        self.normalizer.end_scope()
        is_local = innermost(_SequenceFrame) is not None
        attrs = function_attrs(self.attrs, self.name, self.is_private or is_local)
        self.function = relax.Function(self.params, body, self.declared, self.is_pure, attrs)
        if self.exact_result and self.declared is not None:
            self.function = self.function.replace(ret_struct_info=self.declared)
        self.function._set("span", self.span)
        if not is_local:
            deliver(self.function, self.name)


def _function(caller: str) -> FunctionFrame:
    return enclosing(FunctionFrame, f"R.{caller}", "an R.function")


def arg(name: str, struct_info: Any) -> relax.Var:
    param = relax.Var(name, to_struct_info(struct_info))
    _function("arg").add_parameters([param])
    return param


def func_name(name: str) -> None:
    _function("func_name").name = name


def func_attr(attrs: Mapping[str, Any]) -> None:
    function = _function("func_attr")
    add_attrs(function.attrs, attrs, function.is_private)


def func_ret_struct_info(ret_sinfo: Any) -> None:
    _function("func_ret_struct_info").declared = to_struct_info(ret_sinfo)


def func_ret_value(value: Any) -> None:
    """Give the result. In a dataflow block, this makes outputs of the variables that it uses."""
    function = _function("func_ret_value")
    if innermost(_SequenceFrame) is not function:
        raise BadValueError("a branch cannot return: assign to one name in both, and return that")
    if function.result is not None:
        raise BadValueError("a Relax function returns once, and this one has already")
    function.result = function.normalizer.operand(to_expr(value))
    if isinstance(block := top_frame(), DataflowFrame):
        block.output_vars = [*(block.output_vars or ()), *find(relax.DataflowVar, function.result)]


class DataflowFrame(Frame):
    output_vars: list[relax.Var] | None = None

    def start(self) -> None:
        if isinstance(top_frame(), DataflowFrame):
            raise BadValueError("one R.dataflow block cannot be inside another")
        self.sequence = enclosing(_SequenceFrame, "R.dataflow", "an R.function")
        self.sequence.next_block(dataflow=True)
        self.value = self

    def finish(self) -> None:
        self.sequence.next_block()
        bound = {binding.var for binding in self.sequence.blocks[-1].bindings}
        self.output_vars = self.output_vars or []
        for var in self.output_vars:
            if var not in bound:
                raise BadValueError(f"{var} is an output of a block that does not bind it")
            # Only now is it known what kind of variable this is. Changing it in place, while its
            # block is still being built, spares rebuilding all that uses it.
            var._set("__class__", relax.Var)


def output(*vars: relax.Var) -> None:
    """End a dataflow block, and say which of its variables can be used after it."""
    block = top_frame()
    if not isinstance(block, DataflowFrame):
        raise BadValueError("R.output belongs directly inside `with R.dataflow()`")
    if block.output_vars is not None:
        raise BadValueError("this dataflow block has an R.output already")
    for var in vars:
        if not isinstance(var, relax.Var):
            raise BadTypeError(f"R.output takes variables, not a {type(var).__name__}")
    block.output_vars = list(vars)


def normalizer() -> Normalizer:
    """What bindings are emitted into, at a place where there may be one."""
    frame = top_frame()
    if isinstance(frame, DataflowFrame):
        if frame.output_vars is not None:
            raise BadValueError("R.output ends a dataflow block, so nothing can be bound after it")
        frame = frame.sequence
    if not isinstance(frame, _SequenceFrame):
        raise BadValueError("a Relax binding belongs inside an R.function")
    if frame.result is not None:
        raise BadValueError("nothing can be bound after the function has returned")
    return frame.normalizer


@dataclass(frozen=True)
class MatchCast:
    """What `R.match_cast` gives: a binding that waits for its variable."""

    value: Any
    struct_info: Any


@dataclass(frozen=True)
class EmitAs:
    """What `R.emit_as` gives: a value whose variable is to have exactly this struct info."""

    value: Any
    struct_info: Any


def emit(value: Any, annotate_struct_info: Any = None) -> relax.Var:
    """Bind a value to a new variable.

    An annotation takes the place of inference for a call with no other call among its operands. Any
    other value has struct info of its own, which it keeps, and the annotation must not contradict.
    """
    builder = normalizer()
    info = None if annotate_struct_info is None else to_struct_info(annotate_struct_info)
    if isinstance(value, MatchCast):
        var = builder.match_cast(value.value, value.struct_info)
    elif isinstance(value, EmitAs):
        var = new_variable(to_struct_info(value.struct_info))
        builder.emit_normalized(relax.VarBinding(var, builder.normalize(value.value)))
    elif info is not None and _is_flat_call(value) and value.struct_info_ is None:
        op = value.op if isinstance(value.op, Op) else builder.operand(value.op)
        args = [builder.operand(x) for x in value.args]
        call = relax.Call(op, args, value.attrs, value.sinfo_args)
        call._set("span", value.span)
        return builder.emit(call.set_struct_info(info))
    else:
        var = builder.emit(value)
    var._set("span", IRBuilder.current().span)
    if info is not None and base_check(info, var.struct_info) is FAIL_L0:
        raise BadTypeError(f"the annotation is {info}, but the value has {var.struct_info}")
    return var


def _is_flat_call(value: Any) -> bool:
    return isinstance(value, relax.Call) and not any(isinstance(x, relax.Call) for x in value.args)


def new_variable(info: relax.StructInfo) -> relax.Var:
    """A variable of the kind that the current block binds."""
    return (relax.DataflowVar if normalizer().current_block_is_dataflow() else relax.Var)("v", info)


def emit_match_cast(value: Any, struct_info: Any) -> relax.Var:
    return emit(MatchCast(value, struct_info))


def emit_var_binding(value: relax.VarBinding) -> relax.Var:
    normalizer().emit_normalized(value)
    return value.var


def emit_te(func: Callable[..., Any], *args: Any, **kwargs: Any) -> relax.Call:
    """Add the kernel that a tensor expression computes to the module, and return a call of it."""
    module = enclosing(ModuleFrame, "R.emit_te", "an I.ir_module")
    hint = kwargs.pop("primfunc_name_hint", None) or getattr(func, "__name__", "kernel")
    traced = TeCall(func, args, kwargs, normalizer().normalize)
    kernel = module.define(NameSupply(module.names, separator="").fresh_name(hint), traced.kernel)
    return call_tir(kernel, traced.operands, traced.results, traced.tir_vars)


class If(Frame):
    """Holds a `Then` and an `Else`, which end by binding one name. The choice is left in `var`."""

    def __init__(self, condition: Any) -> None:
        self.condition = normalizer().operand(to_expr(condition))
        self.branches: list[tuple[str, relax.SeqExpr]] = []
        self.value = self

    def finish(self) -> None:
        if len(self.branches) != 2:
            raise BadValueError("an `if` in Relax has a value, so it needs an `else`")
        (name, then), (other, otherwise) = self.branches
        if name != other:
            raise BadValueError(
                f"both branches must end by binding the same name, not {name} and {other}"
            )
        self.var = IRBuilder.name(name, emit(relax.If(self.condition, then, otherwise)))


class _Branch(_SequenceFrame):
    position: int

    def start(self) -> None:
        parent = top_frame()
        if not isinstance(parent, If) or len(parent.branches) != self.position:
            raise BadValueError("R.If holds one R.Then, and after it one R.Else")
        self.parent = parent
        super().start()

    def finish(self) -> None:
        blocks = [block for block in (*self.blocks, self.normalizer.end_block()) if block.bindings]
        if not blocks:
            raise BadValueError("a branch must end by binding its result to a name")
        *others, last = blocks[-1].bindings
        is_alias = isinstance(last, relax.VarBinding) and type(last.value) not in COMPOUND
        if is_alias and not isinstance(blocks[-1], relax.DataflowBlock):
            blocks[-1], result = relax.BindingBlock(others), last.value
        else:
            result = self.normalizer.normalize(last.var)
        self.normalizer.end_scope()
        self.parent.branches.append((last.var.name_hint, self.normalizer.sequence(blocks, result)))


class Then(_Branch):
    position = 0


class Else(_Branch):
    position = 1
