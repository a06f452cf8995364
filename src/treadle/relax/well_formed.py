"""The rules that every Relax program keeps: scopes, normal form, purity and struct info."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from treadle import tir
from treadle.errors import BadTypeError, BadValueError, Error
from treadle.ir.diagnostics import Problem
from treadle.ir.expr import GlobalVar, Op
from treadle.ir.instrument import PassInstrument
from treadle.ir.module import IRModule
from treadle.ir.span import Span
from treadle.ir.transform import PassInfo
from treadle.relax.effects import is_impure_call
from treadle.relax.expr import (
    Binding,
    Call,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    Id,
    If,
    MatchCast,
    PrimValue,
    SeqExpr,
    ShapeExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.normalizer import COMPOUND, Normalizer
from treadle.relax.sizes import definable_sizes, needed_sizes, shape_variables
from treadle.relax.struct_info import StructInfo
from treadle.relax.subtyping import FAIL_L0, base_check

FORCE_PURE = "relax.force_pure"
"""The attribute of a function that counts as pure whatever it calls."""


def problems(obj: IRModule | Function, check_struct_info: bool = True) -> list[Problem]:
    """One sentence for each broken rule. `check_struct_info` infers every result again."""
    checker = _Checker(obj if isinstance(obj, IRModule) else None, check_struct_info)
    if isinstance(obj, Function):
        checker.check_global(obj.attrs.get("global_symbol", "the function"), obj)
    elif isinstance(obj, IRModule):
        for var, func in obj.functions.items():
            if isinstance(func, Function):
                checker.check_global(var.name_hint, func)
    else:
        raise BadTypeError(f"expected a module or a Relax function, not {type(obj).__name__}")
    return checker.problems


def well_formed(obj: IRModule | Function, check_struct_info: bool = True) -> bool:
    """Whether there are no `problems`. Those that there are go to standard error."""
    found = problems(obj, check_struct_info)
    for problem in found:
        print(f"This IR is not well formed: {problem}", file=sys.stderr)
    return not found


class _Checker:
    def __init__(self, mod: IRModule | None, infers: bool) -> None:
        self.problems: list[Problem] = []
        self._mod, self._infers = mod, infers
        self._builder = Normalizer()
        self._name = ""
        self._span: Span | None = None
        self._function: Function | None = None
        self._owners: dict[Id | tir.Var, Function | None] = {}
        self._defined: dict[Id | tir.Var, None] = {}
        """What is in scope, in the order of definition, so that leaving a scope pops it."""
        self._dataflow: set[Id] | None = None
        """The dataflow variables in scope, or None outside a dataflow block."""
        self._allows_effects = True

    def _report(self, problem: str) -> None:
        self.problems.append(Problem(f"in {self._name}, {problem}", self._span))

    def check_global(self, name: str, func: Function) -> None:
        self._name, self._function, self._span = name, func, func.span
        if (symbol := func.attrs.get("global_symbol", name)) != name:
            self._report(f"the global_symbol is {symbol!r}, which is not the function's name")
        self._check_function(func)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        count, outer = len(self._defined), (self._dataflow, self._allows_effects)
        yield
        while len(self._defined) > count:
            self._defined.popitem()
        self._dataflow, self._allows_effects = outer

    def _check_function(self, func: Function) -> None:
        is_forced = bool(func.attrs.get(FORCE_PURE))
        if is_forced and not func.is_pure:
            self._report(f"a function with {FORCE_PURE} must be declared pure")
        with self._scope():
            self._dataflow, self._allows_effects = None, is_forced or not func.is_pure
            self._define_sizes(param.struct_info for param in func.params)
            for param in func.params:
                self._claim(param.vid, param.name_hint)
                self._define(param)
            self._check_struct_info(func.ret_struct_info)
            self._check_sequence(func.body)

    def _check_sequence(self, sequence: SeqExpr) -> None:
        with self._scope():
            for block in sequence.blocks:
                self._dataflow = set() if isinstance(block, DataflowBlock) else None
                for binding in block.bindings:
                    self._check_binding(binding)
            self._dataflow = None
            self._check_operands([sequence.body])
        if sequence.struct_info_ is None:
            self._report("a sequence has no struct info")

    def _check_binding(self, binding: Binding) -> None:
        var, value = binding.var, binding.value
        self._span = value.span or var.span
        if isinstance(value, Function):
            self._define(var)  # first, since the function may call itself
        self._check_value(value)
        if isinstance(binding, MatchCast):
            self._define_sizes([binding.struct_info])
            self._check_struct_info(binding.struct_info)
        if not isinstance(value, Function):
            self._define(var)
        given = binding.struct_info if isinstance(binding, MatchCast) else value.struct_info_
        if self._infers and given and var.struct_info_:
            self._check_agreement(var.name_hint, var.struct_info_, given)

    def _check_agreement(self, what: object, declared: StructInfo, inferred: StructInfo) -> None:
        if base_check(declared, inferred) is FAIL_L0:
            self._report(f"{what} is annotated as {declared}, but its value is {inferred}")

    def _check_operands(self, operands: Sequence[Expr]) -> None:
        for operand in operands:
            if isinstance(operand, Var):
                self._use(operand)
            elif type(operand) in COMPOUND:
                self._report(f"a nested {type(operand).__name__} must be bound to a variable")
            else:
                self._check_value(operand)

    def _check_value(self, value: Expr) -> None:
        match value:
            case Op():
                return
            case tir.PrimFunc() | SeqExpr():
                self._report(f"a {type(value).__name__} cannot be the value of a binding")
                return
            case Call():
                self._check_call(value)
            case Var():
                self._use(value)
            case GlobalVar() if self._mod is not None and value not in self._mod:
                self._report(f"the global variable {value.name_hint} is not defined")
            case Tuple() | TupleGetItem():
                self._check_operands(value.children())  # type: ignore[arg-type]
            case ShapeExpr() | PrimValue():
                self._check_struct_info(value.struct_info)
            case Function():
                self._check_function(value)
            case If():
                if self._dataflow is not None:
                    self._report("an `if` cannot be inside a dataflow block")
                self._check_operands([value.cond])
                self._check_sequence(value.true_branch)
                self._check_sequence(value.false_branch)
        if value.struct_info_ is None and not isinstance(value, GlobalVar):
            self._report(f"a {type(value).__name__} has no struct info")

    def _check_call(self, call: Call) -> None:
        count = len(self.problems)
        self._check_operands([call.op, *call.args])
        for info in call.sinfo_args:
            self._check_struct_info(info)
        if len(self.problems) > count or call.struct_info_ is None:
            return
        if self._dataflow is not None and is_impure_call(call):
            self._report(f"the impure call {call} cannot be inside a dataflow block")
        elif not self._allows_effects and is_impure_call(call):
            self._report(f"the call {call} is impure, so the function needs `pure=False`")
        hooks = call.op.properties if isinstance(call.op, Op) else {}
        try:
            if "FNormalize" in hooks and hooks["FNormalize"](self._builder, call) is not call:
                self._report(f"the call {call} is not in its operator's normal form")
            elif "FValidate" in hooks:
                hooks["FValidate"](call)
            if self._infers:
                self._check_agreement(call, call.struct_info_, self._builder.infer(call))
        except Error as error:
            self._report(f"the call {call} is invalid: {error}")

    def _use(self, var: Var) -> None:
        if isinstance(var, DataflowVar):
            if var.vid not in (self._dataflow or ()):
                self._report(f"{var.name_hint} is not defined in this dataflow block")
        elif var.vid not in self._defined:
            self._report(f"{var.name_hint} is not defined")

    def _define(self, var: Var) -> None:
        if var.vid in self._defined:
            self._report(f"{var.name_hint} is defined more than once")
        self._defined[var.vid] = None
        if isinstance(var, DataflowVar):
            if self._dataflow is None:
                self._report(f"{var.name_hint} is a dataflow variable outside a dataflow block")
            else:
                self._dataflow.add(var.vid)
        if var.struct_info_ is None:
            self._report(f"{var.name_hint} has no struct info")
        else:
            self._check_struct_info(var.struct_info_)

    def _define_sizes(self, infos: Iterable[StructInfo]) -> None:
        for size in definable_sizes(*infos):
            self._claim(size, size.name)
            self._defined[size] = None

    def _claim(self, variable: Id | tir.Var, name: str) -> None:
        if self._owners.setdefault(variable, self._function) is not self._function:
            self._report(f"{name} is defined, but another function defines it too")

    def _check_struct_info(self, info: StructInfo) -> None:
        for size in needed_sizes(info):
            if size not in self._defined:
                self._report(f"the symbolic size {size.name} is not defined")
        for shape in shape_variables(info):
            self._use(shape)


class WellFormedInstrument(PassInstrument):
    """Checks the module around each pass, other than those that are meant for malformed input."""

    _REPAIRS = ("Normalize", "NormalizeGlobalVar")

    def __init__(self, check_struct_info: bool = True, validate_before_transform: bool = True):
        self._infers, self._checks_input = check_struct_info, validate_before_transform

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        if self._checks_input:
            self._check(mod, "before", info)

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        self._check(mod, "after", info)

    def _check(self, mod: IRModule, moment: str, info: PassInfo) -> None:
        if info.name not in self._REPAIRS and (found := problems(mod, self._infers)):
            listed = "".join(f"\n  {problem}" for problem in found)
            raise BadValueError(f"the module is not well formed {moment} {info.name}:{listed}")
