"""Reads a Relax function into a routine: its bindings, branches, calls and local functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from treadle import tir
from treadle.backend import signature
from treadle.backend.assembly import Assembly
from treadle.backend.code import Code, Held, Value, Weight
from treadle.backend.control import Control
from treadle.backend.kernels import KernelCaller
from treadle.backend.matching import Matcher
from treadle.backend.sizes import literal
from treadle.backend.values import ShapeValue
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import VDevice
from treadle.ir.span import origin
from treadle.ir.structural import StructuralKey
from treadle.relax import expr as rx
from treadle.relax.assertions import is_assertion
from treadle.relax.effects import is_impure_call
from treadle.relax.op import builtin, core, create, memory, vm
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.struct_info import PrimStructInfo, TupleStructInfo
from treadle.relax.subtyping import is_base_of
from treadle.relax.usage import defined_sizes, free_sizes, free_vars
from treadle.runtime.builtins import CALL_PY_FUNC
from treadle.runtime.gpu.program import MOVE
from treadle.runtime.primitives import PRIMITIVES
from treadle.runtime.program import Routine
from treadle.target import Cpu, Target
from treadle.target.gpu import Gpu


def add_function(name: str, func: rx.Function, assembly: Assembly) -> None:
    _Reader(name, func, assembly).read()


class _Reader:
    def __init__(self, name: str, func: rx.Function, assembly: Assembly) -> None:
        self._name, self._func, self._assembly = name, func, assembly
        self._code = Code(name, assembly)
        self._values: dict[rx.Expr, Value] = {}
        self._kernels = KernelCaller(name, self._code, assembly, self.evaluate)
        self._control = Control(self, self._code, assembly)

    def _matcher(self) -> Matcher:
        return Matcher(self._code, self.evaluate)

    def read(self, captured: Sequence[rx.Var] = (), own_name: rx.Var | None = None) -> None:
        """A local function takes what it has `captured` last, and may call itself by `own_name`."""
        func, code, matcher = self._func, self._code, self._matcher()
        params = [*func.params, *captured]
        names = [*(func.attrs.get("input_names") or (p.name_hint for p in func.params))]
        names += (var.name_hint for var in captured)
        held = [Held(code.fresh_register(), param.struct_info) for param in params]
        count = len(func.params)
        if own_name is not None:
            self._values[own_name] = code.emit_early("closure", held[count:], self._name)
        # What is captured comes first, since it may define sizes that the parameters mention.
        for i in [*range(count, len(params)), *range(count)]:
            is_checked = i < count or isinstance(held[i].info, PrimStructInfo)
            self._values[params[i]] = (
                matcher.parameter(i, held[i].info, names[i]) if is_checked else held[i]
            )
        matcher.settle()
        self._return(func.body)
        places = self._assembly.places
        inputs, input_layout = signature.inputs(names, [value.info for value in held], places)
        outputs, output_layout = signature.outputs(func, places)
        self._assembly.routines[self._name] = Routine(
            tuple(names),
            code.registers,
            code.finish(),
            inputs,
            outputs,
            input_layout,
            output_layout,
            signature.state(func, self._assembly),
        )

    def bind_parameters(self, func: rx.Function, arguments: Sequence[Value], name: str) -> None:
        """Of a function that is read in the place of its call."""
        matcher = self._matcher()
        for param, value in zip(func.params, arguments, strict=True):
            what = f"argument {param.name_hint!r} of {name}"
            self._values[param] = matcher.match(value, param.struct_info, what)
        matcher.settle()

    # Sequences and branches

    def _bind(self, bindings: Sequence[rx.Binding]) -> None:
        placed: dict[StructuralKey, Value] = {}
        for binding in bindings:
            var = binding.var
            if isinstance(binding.value, rx.Function):
                value = self._local_function(binding.value, var)
            elif isinstance(operator_of(binding.value), memory.AllocTensor):
                # A memory plan gives each layer the same few views, and Python makes each once.
                key = StructuralKey(binding.value)
                value = placed[key] = placed.get(key) or self.evaluate(binding.value)
            else:
                value = self.evaluate(binding.value)
            if isinstance(value, Held):
                value = Held(
                    value.register, var.struct_info, origin(binding.span) or repr(var.name_hint)
                )
            if isinstance(binding, rx.MatchCast):
                what = origin(binding.span) or f"the match_cast to {var.name_hint!r}"
                if is_assertion(binding):
                    holds, *numbers = cast(list[tir.PrimExpr], value)
                    message = f"{literal(what)}: {var.name_hint}"
                    self._code.stretch.sizes.require(holds, message, *numbers)
                value = self._matcher().settled(value, binding.struct_info, what)
            self._values[var] = value

    def bind_up_to_tail(self, sequence: rx.SeqExpr) -> rx.Expr:
        """Run a sequence up to the branch or the call that gives its value, and give that."""
        bindings, last = sequence.bindings, sequence.body
        while bindings and isinstance(bindings[-1], rx.VarBinding) and bindings[-1].var is last:
            if not isinstance(bindings[-1].value, rx.Var | rx.If | rx.Call):
                break
            last = bindings.pop().value
        self._bind(bindings)
        return last

    def _return(self, sequence: rx.SeqExpr) -> None:
        """Run a sequence and return its value. If a call gives that, it is a tail call."""
        code, declared = self._code, self._func.ret_struct_info
        last = self.bind_up_to_tail(sequence)
        is_proved = is_base_of(declared, sequence.body.struct_info)
        value = self._control.natively(last)
        if value is None and isinstance(last, rx.If):
            otherwise = code.leave("branch", [self.evaluate(last.cond)])
            with code.branch():
                self._return(last.true_branch)
            code.land(otherwise)
            with code.branch():
                self._return(last.false_branch)
            return
        is_tail = value is None and is_proved
        if is_tail and isinstance(last, rx.Call) and (parts := self._callee_and_arguments(last)):
            code.leave("tail_call", parts, _only_reads(last))
            return
        value = self.evaluate(last) if value is None else value
        if not is_proved:
            value = self._matcher().settled(value, declared, f"what {self._name} returns")
        code.leave("return", [value])

    def _choose(self, choice: rx.If) -> Held:
        code, result = self._code, self._code.fresh_register()
        otherwise = code.leave("branch", [self.evaluate(choice.cond)])
        with code.branch():
            code.emit("identity", [self.evaluate(choice.true_branch)], into=result)
        done = code.leave("jump")
        code.land(otherwise)
        with code.branch():
            code.emit("identity", [self.evaluate(choice.false_branch)], into=result)
        code.land(done)
        return Held(result, choice.struct_info)

    def _local_function(self, func: rx.Function, own_name: rx.Var | None) -> Value:
        self._code.require_machine()
        mentioned = dict.fromkeys([*free_sizes(func), *defined_sizes(func)])
        sizes = [size for size in mentioned if self._code.knows(size)]
        free = free_vars(func)
        outer = [var for var in free if var is not own_name]
        name = self._assembly.local_name(self._name)
        captured = [*(rx.Var(size.name, PrimStructInfo(value=size)) for size in sizes), *outer]
        _Reader(name, func, self._assembly).read(captured, own_name if free != outer else None)
        return self._code.emit_early("closure", [*sizes, *map(self.evaluate, outer)], name)

    # Expressions

    def evaluate(self, expr: rx.Expr) -> Value:
        if expr in self._values:
            return self._values[expr]
        if (value := self._control.natively(expr)) is not None:
            return value
        code = self._code
        match expr:
            case rx.Constant():
                return Weight(expr.data.array)
            case rx.Tuple():
                return list(map(self.evaluate, expr.fields))
            case rx.TupleGetItem():
                if isinstance(whole := self.evaluate(expr.tuple_value), list):
                    return whole[expr.index]
                return replace(code.emit_early("field", [whole], expr.index), info=expr.struct_info)
            case rx.ShapeExpr():
                return ShapeValue(expr.values)
            case rx.PrimValue():
                return expr.value
            case rx.StringImm():
                return code.emit_early("identity", [], str(expr.value))
            case rx.DataTypeImm():
                return code.emit_early("dtype", [], str(expr.value))
            case rx.ExternFunc():
                return code.emit_early("registered", [], expr.global_symbol)
            case GlobalVar():
                return self._closure(expr, [])
            case rx.Function():
                return self._local_function(expr, None)
            case rx.SeqExpr():
                self._bind(expr.bindings)
                return self.evaluate(expr.body)
            case rx.If():
                return self._choose(expr)
            case rx.Call():
                value = self._call(expr)
                return replace(value, info=expr.struct_info) if isinstance(value, Held) else value
            case rx.Var():
                raise BadValueError(f"{self._name} uses {expr.name_hint!r} before it is defined")
        raise UnsupportedError(f"{self._name} uses a {type(expr).__name__} as a value")

    def _closure(self, var: rx.Expr, captured: Sequence[Value]) -> Value:
        func = self._assembly.mod[var] if isinstance(var, GlobalVar) else var
        if isinstance(func, rx.ExternFunc) and not captured:
            return self.evaluate(func)
        if not isinstance(var, GlobalVar) or isinstance(func, rx.ExternFunc):
            raise UnsupportedError(f"{self._name}: a closure is made from a function of the module")
        return self._code.emit_early("closure", captured, self._assembly.refer(var))

    def _fields(self, packed: rx.Expr) -> list[Value]:
        if isinstance(value := self.evaluate(packed), list):
            return value
        info = packed.struct_info
        assert isinstance(info, TupleStructInfo)
        return [self.evaluate(rx.TupleGetItem(packed, i)) for i in range(len(info.fields))]

    def _callee_and_arguments(self, call: rx.Call) -> list[Value] | None:
        """Of a call whose value is that of a function which the machine calls."""
        match operator_of(call):
            case None if not self._kernels.runs_natively(call.op):
                return list(map(self.evaluate, [call.op, *call.args]))
            case core.CallPurePacked():
                return list(map(self.evaluate, call.args))
            case core.InvokeClosure() | core.InvokePureClosure():
                return [self.evaluate(call.args[0]), *self._fields(call.args[1])]
            case core.CallPyFunc():
                caller = self.evaluate(rx.ExternFunc(CALL_PY_FUNC))
                return [caller, *map(self.evaluate, call.args)]
            case core.CallBuiltinWithCtx():  # no builtin needs the machine, so it gets None
                machine = self._code.emit_early("relax.null_value")
                return [self.evaluate(call.args[0]), machine, *self._fields(call.args[1])]
        return None

    def _call(self, call: rx.Call) -> Value:
        code, kernels, args = self._code, self._kernels, call.args
        if parts := self._callee_and_arguments(call):
            return code.emit("call", parts, _only_reads(call))
        match operator := operator_of(call):
            case None:
                return kernels.call_directly(call.op, list(map(self.evaluate, args)), call)
            case vm.CallTIRDyn():
                *tensors, sizes = self._fields(args[1])
                return kernels.call_directly(args[0], [*tensors, *kernels.extents(sizes)], call)
            case core.CallTIR() if kernels.runs_natively(args[0]):
                return kernels.call(call, self._fields(args[1]))
            case core.CallDPSPacked() | core.CallTIR():
                result, outputs = kernels.allocate(call)
                inputs = [self.evaluate(args[0]), *self._fields(args[1])]
                code.emit("call", [*inputs, *outputs, *map(self.evaluate, args[2:])], True)
                return result
            case core.MakeClosure():
                return self._closure(args[0], self._fields(args[1]))
            case builtin.ToVDevice(dst_vdevice=VDevice(target=Target() as target)):
                if Gpu.of(target) is None:
                    Cpu.of(target)  # which refuses any other device
                return self._moved(args[0], call)
            case builtin.Placement():
                return self.evaluate(args[0])
            case builtin.NextCount(counter=name):
                counters = self._assembly.counters
                return code.emit_early("count", [], counters.setdefault(name, len(counters)))
            case builtin.AfterWrites():
                return self.evaluate(args[1])
            case builtin.WriteRows():
                return kernels.write_rows(call)
            case create.TensorToShape() if code.is_nested:
                return kernels.read_extents(call)
            case memory.Release():  # a register is emptied when it is last read
                return []
        return self._operator(operator, call)

    def _moved(self, data: rx.Expr, call: rx.Call) -> Value:
        source, target = (self._assembly.places.of(x.struct_info) for x in (data, call))
        value = self.evaluate(data)
        return value if source == target else self._code.emit(MOVE, [value], target)

    def _operator(self, operator: Operator, call: rx.Call) -> Value:
        code, kernels, name = self._code, self._kernels, operator.op.name
        if isinstance(info := call.struct_info, PrimStructInfo) and info.value is not None:
            return info.value
        if operator.is_view:
            return kernels.view(call)
        if isinstance(operator, builtin.AllocTensor) and kernels.can_allocate(call.struct_info):
            return kernels.allocate(call)[0]
        if name not in PRIMITIVES:
            operands = ", ".join(str(arg.struct_info) for arg in call.args)
            reason = (
                "it has no lowering"
                if operator.op.get_attr("FLegalize") is None
                else "a match_cast must first name the extents of its operands and its result"
            )
            raise UnsupportedError(
                f"{origin(call.span) or self._name}: cannot build {name} of {operands}: {reason}"
            )
        values = list(map(self.evaluate, call.args))
        if name == "relax.shape_of" and (extents := kernels.known_extents(values[0])) is not None:
            return ShapeValue(extents)
        is_early = operator.allocates or isinstance(operator, memory.View)
        return code.emit_early(name, values) if is_early else code.emit(name, values)


def _only_reads(call: rx.Call) -> bool:
    """Whether the callee has promised to leave its arguments as they are."""
    return not (is_impure_call(call) or isinstance(call.attrs, core.CallInplacePacked))
