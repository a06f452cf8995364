"""What quantising costs a model's outputs, and which layers cost most.

One build holds each layer in both forms, behind a switch that is an input. A run with one switch on
then gives the error that this layer alone causes in the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle import tir
from treadle.driver.build import build, optimised
from treadle.driver.model import compile
from treadle.driver.pipeline import legalize_passes
from treadle.driver.sources import import_source
from treadle.errors import UnsupportedError
from treadle.inspection.check import Comparison
from treadle.ir.module import IRModule
from treadle.ir.span import Span, source_names
from treadle.passes.call_sites import Change, Site, signature_pass
from treadle.passes.peephole import Graph, Rule, name_of
from treadle.passes.quantize_weights import QuantizeWeights
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.state import state_of
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import uses
from treadle.runtime.model import ENTRY, Model
from treadle.runtime.progress import report
from treadle.target import Target
from treadle.tuning.probes import Feed

_TOLERANCES = {"int8": 0.05, "int4": 0.5}


@dataclass(frozen=True)
class LayerError:
    nodes: list[str]
    operator: str
    error: float


class QuantizationCheck(Comparison):
    """Of one model's file on one set of inputs."""

    title = "the unquantised build"

    def __init__(
        self,
        path: Path,
        dims: Mapping[str, int],
        target: Any,
        feed: Feed,
        tolerance: float | None,
        quantize: str,
        cache: bool,
    ) -> None:
        self._source, self._target, self._feed = (path, dims, quantize), Target(target), feed
        self._expected = compile(path, target=target, dims=dims, cache=cache).run(deepcopy(feed))
        self.tolerance = _TOLERANCES[quantize] if tolerance is None else tolerance

    def differences(self, results: Mapping[str, Any]) -> dict[str, float]:
        return {name: relative_error(x, self._expected[name]) for name, x in results.items()}

    def layers(self, output: str) -> list[LayerError]:
        """The error that each layer causes in an output if it alone is quantised, largest first."""
        switches = _Switches()
        model = switches.compiled(import_source(*self._source), self._target)

        def run(states: np.ndarray) -> Any:
            model.state.reset()
            results = model(*deepcopy(self._feed).values(), states)
            return (
                results[list(self._expected).index(output)]
                if isinstance(results, tuple)
                else results
            )

        count, found = len(switches.layers), []
        plain = run(np.zeros(count, bool))
        for number, (span, operator) in enumerate(switches.layers):
            report("Comparing", number, count)
            error = relative_error(run(np.arange(count) == number), plain)
            found.append(LayerError(_names(span), operator, error))
        return sorted(found, key=lambda layer: -layer.error)


def relative_error(actual: Any, expected: Any) -> float:
    """The root mean square of the difference, over that of `expected`.

    For integers it is the share that differ. Shapes, NaNs and infinities must match exactly, or
    the result is infinite.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "biu":
        return np.count_nonzero(actual != expected) / max(expected.size, 1)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    gap, size = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    if not size:
        return math.inf if gap else 0.0
    return float(gap / size)


def _names(span: Span | None) -> list[str]:
    """A script has no nodes, so its layers go by their lines."""
    return [f"{name}:{span.line}" if span and span.line else name for name in source_names(span)]


class _Switches:
    def __init__(self) -> None:
        self.layers: dict[tuple[Span | None, str], int] = {}
        """The number of each one's switch. The parts of a node that was split share it."""
        self._states = _new_states()
        """It stands for the last parameter of whichever function reads it."""

    def compiled(self, mod: IRModule, target: Target) -> Model:
        """The model, with a last input that says which layers are quantised."""
        steps, switching = legalize_passes(target), QuantizeWeights(self._switched)
        cut = [step.info.name for step in steps].index(switching.info.name)
        mod = self._with_parameters(optimised(mod, target, [*steps[:cut], switching]))
        return Model(build(optimised(mod, target, steps[cut + 1 :]), target, pipeline=None))

    def _switched(self, rule: Rule) -> Rule:
        def either(graph: Graph, call: Call) -> Expr | None:
            if (quantized := rule(graph, call)) is None:
                return None
            number = self.layers.setdefault((call.span, name_of(call)), len(self.layers))
            is_on = op.take(self._states, const(np.int64(number)), 0)
            return op.where(is_on, quantized, graph.builder.emit(call))  # which no rule sees again

        return either

    def _with_parameters(self, mod: IRModule) -> IRModule:
        """Each function gets the switches from its caller."""
        own: set[Var] = set()

        def extended(func: Function) -> Function:
            own.add(states := _new_states())
            params, kept = list(func.params), next(iter(state_of(func)), None)
            params.insert(params.index(kept) if kept else len(params), states)
            return func.replace(params=params)

        def change(func: Function, sites: list[Site]) -> Change:
            return Change(extended(func), lambda var, args: Call(var, [*args, self._states]))

        mod = signature_pass("PassSwitches", change)(mod)
        mod[ENTRY] = extended(mod[ENTRY]).without_attr("input_names").without_attr("num_input")
        for var, func in mod.functions_items():
            if isinstance(func, Function) and self._states in uses(func):
                if not own.intersection(func.params):
                    raise UnsupportedError(
                        f"{var.name_hint!r} is a closure or a second entry point"
                    )
                mutator = Mutator()
                mutator.remap[self._states] = own.intersection(func.params).pop()
                mod[var] = mutator.visit_function(func)
        return mod


def _new_states() -> Var:
    return Var("treadle_switches", TensorStructInfo([tir.Var("layers", "int64")], "bool"))
