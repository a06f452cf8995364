"""The passes on a function's weights, which are its parameters after the first `num_input`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle import tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.structural import StructuralKey, structural_equal
from treadle.ir.transform import FunctionPass, ModulePass, Pass, PassContext, PassInfo
from treadle.passes.aliases import may_write, mutable_values
from treadle.passes.dead_code import is_exposed
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import (
    Binding,
    Call,
    Expr,
    Function,
    If,
    PrimValue,
    ShapeExpr,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator, rewrite_bindings
from treadle.relax.op.builtin import StopLiftParams
from treadle.relax.op.core import call_pure_packed
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import definable_sizes, used_sizes
from treadle.relax.struct_info import ShapeStructInfo, TupleStructInfo
from treadle.relax.substitution import copy_with_new_vars, instantiate
from treadle.relax.subtyping import matched_sizes
from treadle.relax.usage import bindings, defined_sizes, free_sizes, uses

NUM_INPUT = "num_input"

_consumes = PassContext.declare_option("relax.lift_transform_params.consume_params", False)


def inputs_and_weights(func: Function) -> tuple[Sequence[Var], Sequence[Var]]:
    """With no `num_input`, every parameter is a weight."""
    count = int(func.attrs.get(NUM_INPUT, 0))
    if not 0 <= count <= len(func.params):
        raise BadValueError(f"{NUM_INPUT} is {count}, but there are {len(func.params)} parameters")
    return func.params[:count], func.params[count:]


def _described(values: Sequence[Expr]) -> TupleStructInfo:
    return TupleStructInfo([value.struct_info for value in values])


def BundleModelParams(param_tuple_name: str | None = None) -> Pass:
    """Make one tuple of the weights of each function that has `num_input`."""

    def bundle(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        name = param_tuple_name or "model_params"
        return _bundled(func, name) if NUM_INPUT in func.attrs else func

    return FunctionPass(Function, bundle, PassInfo(1, "BundleModelParams"))


def _bundled(func: Function, name: str) -> Function:
    inputs, weights = inputs_and_weights(func)
    whole = Var(name, _described(weights))
    fields: dict[Expr, int] = {weight: index for index, weight in enumerate(weights)}

    class Unpacker(Mutator):
        def visit_expr(self, expr: Expr) -> Expr:
            if isinstance(expr, Var) and expr in fields:
                return self.builder.emit(TupleGetItem(whole, fields[expr]), expr.name_hint)
            return super().visit_expr(expr)

    return Unpacker().visit_function(func.replace(params=[*inputs, whole]))


def LiftTransformParams(shared_transform: bool | Sequence[str] = False) -> Pass:
    """Move what depends only on weights into `NAME_transform_params`, to be run once.

    That takes the old weights and returns the new ones, as tuples. With `shared_transform`, all the
    public functions, or those named, get one `transform_params`, which does what each of them does.
    A transform that exists is run before the new one.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        if isinstance(shared_transform, bool):
            chosen = [
                var
                for var, func in mod.functions_items()
                if isinstance(func, Function) and NUM_INPUT in func.attrs and is_exposed(func)
                if not var.name_hint.endswith("transform_params")
            ]
        else:
            chosen = list(map(mod.get_global_var, sorted(shared_transform)))
        if shared_transform and chosen:
            _lift(mod, chosen, "transform_params")
        for var in () if shared_transform else chosen:
            _lift(mod, [var], f"{var.name_hint}_transform_params")
        return mod

    return ModulePass(run, PassInfo(1, "LiftTransformParams"))


class _Offer(Mutator):
    """What one function can compute from its weights, said in terms of the shared ones."""

    def __init__(self, func: Function, weights: Sequence[Var], values: dict[StructuralKey, Var]):
        super().__init__()
        self.func, own = func, inputs_and_weights(func)[1]
        self.sizes = matched_sizes([_described(own)], [_described(weights)])
        self.shared: dict[Var, Var] = dict(zip(own, weights, strict=True))
        self.remap.update(self.shared.items())
        mutable = mutable_values(func)
        for binding in func.body.bindings:
            if self._can_lift(binding, mutable):
                value = self.builder.normalize(self.visit_expr(binding.value))
                fresh = Var(binding.var.name_hint, value.struct_info)
                shared = values.setdefault(StructuralKey(value), fresh)
                self.remap[binding.var] = self.shared[binding.var] = shared

    def _can_lift(self, binding: Binding, mutable: set[Var]) -> bool:
        value = binding.value
        return (
            isinstance(binding, VarBinding)
            and not isinstance(value, If | Function)
            and not isinstance(operator_of(value), StopLiftParams)
            and not (may_write(value) or binding.var in mutable)
            and all(var in self.shared and var not in mutable for var in uses(value))
            and all(size in self.sizes for size in free_sizes(binding))
        )

    def without(self, lifted: set[Var]) -> Function:
        """The function less the bindings of these shared values. Their variables are left free."""
        blocks = [
            block.replace(
                bindings=[b for b in block.bindings if self.shared.get(b.var) not in lifted]
            )
            for block in self.func.body.blocks
        ]
        body = self.builder.sequence(blocks, self.func.body.body)
        return self.func.replace(params=inputs_and_weights(self.func)[0], body=body)

    def taking(self, rest: Function, outputs: Sequence[Var]) -> Function:
        """`rest` with a parameter for each output of the transform."""
        mutator = Mutator()
        mutator.sizes = {new: old for old, new in self.sizes.items() if isinstance(new, tir.Var)}
        params = {x: Var(x.name_hint, mutator.visit_struct_info(x.struct_info)) for x in outputs}
        mutator.sizes = {}
        mutator.remap = {own: params[x] for own, x in self.shared.items() if x in params}
        func = mutator.visit_function(rest.replace(params=[*rest.params, *params.values()]))
        return canonicalize_bindings(rewrite_bindings(func, _without_marker))


def _without_marker(value: Expr, mutator: Mutator) -> Expr:
    is_marker = isinstance(value, Call) and isinstance(operator_of(value), StopLiftParams)
    return value.args[0] if isinstance(value, Call) and is_marker else value


def _shared_weights(mod: IRModule, chosen: Sequence[GlobalVar]) -> Sequence[Var]:
    for var in chosen:
        if not isinstance(mod[var], Function) or NUM_INPUT not in mod[var].attrs:
            raise BadValueError(f"{var.name_hint} has no {NUM_INPUT}, so it has no weights")
    weights, *others = (inputs_and_weights(copy_with_new_vars(mod[var]))[1] for var in chosen)
    for var, own in zip(chosen[1:], others, strict=True):
        if not structural_equal(_described(own), _described(weights), map_free_vars=True):
            raise BadValueError(
                f"to share a transform, {var.name_hint} must have the weights of "
                f"{chosen[0].name_hint}, {_described(weights)}, but has {_described(own)}"
            )
    info = _described(weights)
    if undefined := [size.name for size in used_sizes(info) if size not in definable_sizes(info)]:
        raise UnsupportedError(f"the weights' shapes use {undefined}, which only inputs define")
    return weights


def _lift(mod: IRModule, chosen: Sequence[GlobalVar], name: str) -> None:
    weights = _shared_weights(mod, chosen)
    values: dict[StructuralKey, Var] = {}
    offers = [_Offer(mod[var], weights, values) for var in chosen]
    common = set.intersection(*(set(offer.shared.values()) for offer in offers))
    computed = {var: key.value for key, var in values.items() if var in common}
    # What depends on no weight is cheap to make and large to store, so each side makes its own.
    lifted = set(weights)
    for var, value in computed.items():
        if not lifted.isdisjoint(uses(value)):
            lifted.add(var)

    rests = [offer.without(lifted) for offer in offers]
    read = {o.shared.get(var) for o, rest in zip(offers, rests, strict=True) for var in uses(rest)}
    outputs = [var for var in (*weights, *computed) if var in lifted and var in read]
    needed = {
        offer.sizes[size]
        for offer, rest in zip(offers, rests, strict=True)
        for size in (*free_sizes(rest), *defined_sizes(rest.body))
        if size in offer.sizes
    }
    needed = needed.union(used_sizes(_described(outputs))) - {*definable_sizes(_described(outputs))}
    if untold := [size for size in definable_sizes(_described(weights)) if size in needed]:
        outputs.insert(0, Var("tir_vars", ShapeStructInfo(untold)))
        computed[outputs[0]] = ShapeExpr(untold)

    for function, offer, rest in zip(chosen, offers, rests, strict=True):
        mod[function] = offer.taking(rest, outputs)
    transform = _transform(weights, computed, outputs)
    if name in mod:
        transform = _composed(mod[name], transform)
    transform = remove_all_unused(canonicalize_bindings(transform))
    mod[name] = (_consuming(transform) if _consumes() else transform).with_attr(
        "global_symbol", name
    )


def _transform(
    weights: Sequence[Var], computed: Mapping[Var, Expr], outputs: Sequence[Var]
) -> Function:
    copier = Mutator()
    builder = copier.builder
    with builder.function("transform", weights, {NUM_INPUT: 0}, private=True):
        with builder.dataflow():
            for var, value in computed.items():
                value = copier.visit_expr(value)
                is_inline = isinstance(value, ShapeExpr)
                copier.remap[var] = value if is_inline else builder.emit(value, var.name_hint)
            result = builder.emit_output(copier.visit_expr(Tuple(outputs)))
        transform = builder.emit_func_output(result)
    return _bundled(builder.get()[transform], "params")


def _composed(first: Function, second: Function) -> Function:
    builder = BlockBuilder()
    with builder.function("transform", first.params, {**first.attrs}, first.is_pure, private=True):
        between = builder.emit(first.body)
        transform = builder.emit_func_output(instantiate(second, [between], builder))
    composed: Function = builder.get()[transform]
    return composed


def _consuming(transform: Function) -> Function:
    """Release each field of the parameter once it has been taken for the last time."""
    last = {
        item.index: binding
        for binding in bindings(transform)
        if isinstance(item := binding.value, TupleGetItem) and item.tuple_value in transform.params
    }
    indices = {binding: index for index, binding in last.items()}

    class Consumer(Mutator):
        def visit_binding(self, binding: Binding) -> None:
            super().visit_binding(binding)
            if binding in indices:
                operands = transform.params[0], PrimValue(tir.const(indices[binding], "int32"))
                nothing = TupleStructInfo([])
                reset = call_pure_packed(
                    "vm.builtin.tuple_reset_item", *operands, sinfo_args=nothing
                )
                self.builder.emit(reset)

    return Consumer().visit_function(transform)
