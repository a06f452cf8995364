"""Makes a function fetch each weight when it is needed, and hand over each result when it is ready.

So a model can be converted with only a few of its weights in memory at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, ModulePass, Pass, PassContext, PassInfo
from treadle.passes.dataflow import without_dataflow
from treadle.passes.dead_code import is_exposed
from treadle.passes.tvm_api.weights import NUM_INPUT, inputs_and_weights
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import (
    Binding,
    Call,
    Expr,
    ExternFunc,
    Function,
    MatchCast,
    PrimValue,
    StringImm,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op import vm
from treadle.relax.sizes import definable_sizes, used_sizes
from treadle.relax.struct_info import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    TupleStructInfo,
)
from treadle.relax.usage import defined_sizes, free_sizes, uses
from treadle.relax.well_formed import FORCE_PURE

_ANYTHING = ObjectStructInfo()
_CALLBACK = [PrimStructInfo("int64"), _ANYTHING]
"""Its parameters: a position, and a name or a value."""

_Step = Binding | Expr
"""An expression is there for its effect."""


def LazyGetInput() -> Pass:
    """Replace each public function's weights by a callback, `fget_param(position, name)`."""

    def run(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        if not is_exposed(func):
            return func
        body, get = _Body.of(func), Var("fget_param", FuncStructInfo(_CALLBACK, _ANYTHING))
        inputs, weights = inputs_and_weights(func)
        body.fetch({x: get(PrimValue(k), StringImm(x.name_hint)) for k, x in enumerate(weights)})
        return body.function([*inputs, get], func.is_pure).with_attr(NUM_INPUT, len(inputs) + 1)

    return FunctionPass(Function, run, PassInfo(0, "LazyGetInput"))


def LazySetOutput() -> Pass:
    """Give each public function's results to a callback, `fset_output(position, value)`."""

    def run(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        if not is_exposed(func):
            return func
        body, at = _Body.of(func), int(func.attrs.get(NUM_INPUT, len(func.params)))
        put = Var("fset_output", FuncStructInfo(_CALLBACK, TupleStructInfo([]), purity=False))
        results, after = body.take_results(), defaultdict(list)
        made = dict.fromkeys(func.params, -1) | body.positions(lambda binding: [binding.var])
        for k, result in enumerate(results):
            after[made.get(result, len(body.steps))].append(put(PrimValue(k), result))
        body.insert(after)
        lazy = body.function([*func.params[:at], put, *func.params[at:]], is_pure=False)
        return lazy.with_attr(NUM_INPUT, at + 1) if NUM_INPUT in func.attrs else lazy

    return FunctionPass(Function, run, PassInfo(0, "LazySetOutput"))


def LazyTransformParams(
    fget_item: str | None = "get_item",
    fset_item: str | None = "set_item",
    extra_get_item_params: Sequence[Var] | None = None,
    extra_set_item_params: Sequence[Var] | None = None,
) -> Pass:
    """Both, through registered functions, for each function whose name ends in `transform_params`.

    The extra parameters are passed on to those, before the position. Sizes stay parameters.
    """
    getting, setting = extra_get_item_params or (), extra_set_item_params or ()

    def call(name: str, extra: Sequence[Var], position: int, *value: Expr) -> Call:
        return Call(ExternFunc(name), [*extra, PrimValue(position), *value], None, [_ANYTHING])

    def lazy(func: Function) -> Function:
        body = _Body.of(func := _unbundled(func) if fget_item else func)
        (inputs, weights), loads = inputs_and_weights(func), {}
        if fget_item:
            loads = {x: call(fget_item, getting, k) for k, x in enumerate(weights) if _is_data(x)}
        body.fetch(loads)
        if fset_item:
            body.release(loads, lambda k, result: call(fset_item, setting, k, result))
        kept = [weight for weight in weights if weight not in loads]
        return body.function([*inputs, *getting, *setting, *kept], False).without_attr(FORCE_PURE)

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        for var, func in mod.functions_items():
            if isinstance(func, Function) and var.name_hint.endswith("transform_params"):
                mod[var] = lazy(func)
        return mod

    return ModulePass(run, PassInfo(0, "LazyTransformParams"))


def _is_data(weight: Var) -> bool:
    return not isinstance(weight.struct_info, ShapeStructInfo | PrimStructInfo)


def _unbundled(func: Function) -> Function:
    """If the weights are one tuple, a parameter for each of its fields."""
    match inputs_and_weights(func):
        case inputs, [Var(struct_info=TupleStructInfo(fields=infos)) as whole]:
            fields = [Var(f"{whole.name_hint}_{k}", info) for k, info in enumerate(infos)]
        case _:
            return func

    class Unpacker(Mutator):
        def visit_expr(self, expr: Expr) -> Expr:
            if isinstance(expr, TupleGetItem) and expr.tuple_value is whole:
                return fields[expr.index]
            return Tuple(fields) if expr is whole else super().visit_expr(expr)

    return Unpacker().visit_function(func.replace(params=[*inputs, *fields]))


@dataclass
class _Body:
    """A function's outermost bindings, as a list to edit."""

    func: Function
    steps: list[_Step]
    result: Expr

    @classmethod
    def of(cls, func: Function) -> _Body:
        func = without_dataflow(func)
        return cls(func, [*func.body.bindings], func.body.body)

    def fetch(self, loads: dict[Var, Call]) -> None:
        """Bind each of these parameters just before it, or a size that only it tells, is used."""
        waiting, steps = dict(loads), self.steps
        given = [param.struct_info for param in self.func.params if param not in loads]
        known = set(definable_sizes(TupleStructInfo(given)))

        def learn(sizes: Sequence[object]) -> None:
            for size in sizes:
                tellers = (x for x in waiting if size in set(definable_sizes(x.struct_info)))
                if size not in known and (teller := next(tellers, None)):
                    load(teller)

        def load(weight: Var) -> None:
            if (call := waiting.pop(weight, None)) is not None:
                known.update(definable_sizes(weight.struct_info))
                learn(used_sizes(weight.struct_info))
                fetched = Var(weight.name_hint, _ANYTHING)
                self.steps.append(VarBinding(fetched, call))
                self.steps.append(MatchCast(weight, fetched, weight.struct_info))

        self.steps = []
        for step in [*steps, self.result]:
            for var in uses(step):
                load(var)
            learn([*free_sizes(step), *defined_sizes(step)])
            self.steps.append(step)
        self.steps.pop()

    def take_results(self) -> list[Expr]:
        """The fields of the result, or else the result. The function then returns nothing."""
        result, self.result = self.result, Tuple([])
        match self.steps[-1:]:
            case [VarBinding(var=var, value=Tuple() as whole)] if var is result:
                self.result = Var(var.name_hint, TupleStructInfo([]))
                self.steps[-1] = VarBinding(self.result, Tuple([]))
                result = whole
        if isinstance(result, Tuple):
            return list(result.fields)
        if isinstance(info := result.struct_info, TupleStructInfo):
            return [TupleGetItem(result, k) for k in range(len(info.fields))]
        return [result]

    def release(self, weights: dict[Var, Call], put: Callable[[int, Expr], Call]) -> None:
        """After its last use, hand over each result and free each weight."""
        results, after = self.take_results(), defaultdict(list)
        last = self.positions(lambda binding: [binding.var, *uses(binding)])
        held = [x.var for x in self.steps if isinstance(x, VarBinding) and x.value in weights]
        for k, result in enumerate(results):
            after[last.get(result, len(self.steps))].append(put(k, result))
        for var in held:
            calls = after[last[var]]
            calls.insert(len(calls) if var in results else 0, vm.kill_object(var))
        self.insert(after)

    def positions(self, mentions: Callable[[Binding], list[Var]]) -> dict[Expr, int]:
        """The last binding that mentions each variable."""
        bindings = ((k, x) for k, x in enumerate(self.steps) if isinstance(x, Binding))
        return {var: k for k, binding in bindings for var in mentions(binding)}

    def insert(self, after: defaultdict[int, list[Call]]) -> None:
        edited = (x for k, step in enumerate(self.steps) for x in (step, *after[k]))
        self.steps = [*after[-1], *edited, *after[len(self.steps)]]

    def function(self, params: Sequence[Var], is_pure: bool) -> Function:
        builder = BlockBuilder()
        with builder.function("lazy", params, {**self.func.attrs}, is_pure, private=True):
            for step in self.steps:
                if isinstance(step, Binding):
                    builder.emit_normalized(step.replace(value=builder.normalize(step.value)))
                else:
                    builder.emit(step, "_")
            name = builder.emit_func_output(self.result)
        lazy: Function = builder.get()[name]
        return lazy
