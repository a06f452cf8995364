"""Traces the methods of a module into Relax functions.

A function takes the method's arguments, then the effects, then the parameters. With effects, it
returns the pair of the method's result and their new states.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from treadle import relax, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError
from treadle.frontend.nn import spec as specs
from treadle.frontend.nn.effects import Effect, IOEffect, threaded
from treadle.frontend.nn.llm.kv_cache import require_attention_used
from treadle.frontend.nn.module import Module
from treadle.frontend.nn.tensor import Extent, Parameter, Tensor, unwrap
from treadle.ir.module import IRModule
from treadle.relax import StructInfo, TensorStructInfo, TupleStructInfo, Var
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.usage import free_sizes, free_vars

INITIALIZER = "_initialize_effect"
"""The function that gives the first state of every effect."""


def export(
    module: Module,
    spec: specs.ModuleSpec | Mapping[str, Any],
    debug: bool = False,
    allow_extern: bool = False,
) -> tuple[Any, ...]:
    """The Relax module with a function for each method in `spec`, and the named parameters.

    `debug` adds the effect that `debug_func` and `print_` need. With `allow_extern`, a list of
    external modules follows, which is empty.
    """
    whole = specs.ModuleSpec.from_raw(spec, module)
    mod = traced(whole, debug)
    return (mod, whole.named_params, []) if allow_extern else (mod, whole.named_params)


def traced(spec: specs.ModuleSpec, debug: bool) -> IRModule:
    paths: dict[Effect, str] = {IOEffect(): "_io"} if debug else {}
    for path, effect in spec.named_effects:
        paths.setdefault(effect, path.replace(".", "_"))
    builder = relax.BlockBuilder()
    if paths:
        with builder.function(INITIALIZER, []):
            with builder.dataflow():
                states = [var for e, name in paths.items() for var in e.emit_init(name, builder)]
                output = builder.emit_output(builder.emit(relax.Tuple(states)))
            builder.emit_func_output(output)
    for name, method in zip(spec.method_names, spec.method_specs, strict=True):
        if name == "forward" and spec.module.define_subroutine:
            method = replace(method, method=spec.module)
        effects = {} if method.effect_mode == "none" else paths
        weights = [] if method.param_mode == "none" else spec.named_params
        with _restoring([weight for _, weight in weights], list(effects)):
            _Method(builder, method, weights, effects).trace(name)
    return builder.finalize()


@contextmanager
def _restoring(weights: Sequence[Parameter], effects: Sequence[Effect]) -> Iterator[None]:
    """Tracing points each parameter at a function's variable, until that function is done."""
    before, token = [weight._expr for weight in weights], threaded.set(effects)
    try:
        yield
    finally:
        threaded.reset(token)
        for weight, expr in zip(weights, before, strict=True):
            weight._expr = expr


class _Method:
    def __init__(
        self,
        builder: relax.BlockBuilder,
        spec: specs.MethodSpec,
        weights: Sequence[tuple[str, Parameter]],
        effects: Mapping[Effect, str],
    ) -> None:
        self.builder, self.spec, self.weights, self.effects = builder, spec, weights, effects
        self.sizes: dict[str, tir.Var] = {}
        """The one variable for each name."""

    def trace(self, name: str) -> None:
        spec, builder = self.spec, self.builder
        # The parameters go first, since the module may hold on to the variables in their shapes.
        weights = [
            Var(path.replace(".", "_"), self._tensor(weight.shape, weight.dtype))
            for path, weight in self.weights
        ]
        arguments = list(zip(spec.arg_names, spec.arg_specs, strict=True))
        inputs = [Var(arg, self._describe(given, arg)) for arg, given in arguments]
        states = {effect: effect.create(path) for effect, path in self.effects.items()}
        flat = [var for state in states.values() for var in state]
        effect_params = _signature(flat, spec.effect_mode if flat else "none", "packed_effects")
        weight_params = _signature(weights, spec.param_mode, "packed_params")
        params = [*inputs, *effect_params, *weight_params]
        with builder.function(name, params, {"num_input": len(params) - len(weight_params)}):
            with builder.dataflow():
                unpacked = self._unpacked(flat, effect_params)
                for effect, state in states.items():
                    effect.set_state(list(islice(unpacked, len(state))))
                for (_, weight), var in zip(
                    self.weights, self._unpacked(weights, weight_params), strict=True
                ):
                    weight._expr = var
                values = map(self._value, spec.arg_specs, inputs)
                result = unwrap(spec.method(**dict(zip(spec.arg_names, values, strict=True))))
                if last := [var for effect in states for var in effect.finalize()]:
                    result = relax.Tuple([result, relax.Tuple(last)])
                output = builder.emit_output(result)
            added = builder.emit_func_output(output)
        builder.update_func(added, _closed(builder.get()[added], name))

    def _extent(self, given: Extent) -> tir.PrimExpr:
        extent = tir.Var(given, INT64) if isinstance(given, str) else tir.index(given)
        sizes = {
            size: self.sizes.setdefault(size.name, size if size.dtype is INT64 else size.renamed())
            for size in tir.variables(extent)
        }
        return tir.substitute(extent, sizes).astype(INT64)  # type: ignore[no-any-return]

    def _tensor(self, shape: Sequence[Extent], dtype: str) -> TensorStructInfo:
        return TensorStructInfo(list(map(self._extent, shape)), dtype)

    def _describe(self, given: specs.Argument, name: str) -> StructInfo:
        match given:
            case specs.Tensor():
                return self._tensor(given.shape, given.dtype)
            case specs.Int():
                return relax.ShapeStructInfo([self._extent(name)])
            case specs.Tuple():
                fields = enumerate(given.elements)
                return TupleStructInfo([self._describe(x, f"{name}_{n}") for n, x in fields])
        return relax.ObjectStructInfo()

    def _value(self, given: specs.Argument, var: Var) -> Any:
        """What the method sees of an argument."""
        match given, var.struct_info:
            case specs.Int(), relax.ShapeStructInfo(values=[size]):
                return size
            case specs.Object(object_type=kind), _:
                return kind(_expr=var, _name=var.name_hint)
            case specs.Tuple(elements=elements), _:
                fields = (self.builder.emit(var[n]) for n in range(len(elements)))
                values = map(self._value, elements, fields)
                return list(values) if isinstance(elements, list) else tuple(values)
        return Tensor(_expr=var)

    def _unpacked(self, parts: list[Var], params: list[Var]) -> Iterator[Var]:
        for n, part in enumerate(parts):
            yield part if params is parts else self.builder.emit(params[0][n], part.name_hint)


def _signature(parts: list[Var], mode: str, name: str) -> list[Var]:
    if mode == "packed":
        return [Var(name, TupleStructInfo([part.struct_info for part in parts]))]
    return parts


def _closed(func: Any, name: str) -> relax.Function:
    """A traced function with variables of its own, once it is sure to define all that it uses."""
    if stray := free_vars(func):
        raise BadValueError(
            f"{name} uses a {stray[0].struct_info} from outside. A parameter must be reached "
            f"through attributes, ModuleList and ModuleDict, and `param_mode` must not be 'none'"
        )
    if unknown := free_sizes(func):
        raise BadValueError(f"{name} uses the size {unknown[0].name}, which no argument gives")
    require_attention_used(func, name)
    return copy_with_new_vars(func)
