"""Compares a compiled model with a reference, and finds the node and the pass that make it differ.

Both searches compile the model again, in part or with fewer passes, so they see what a user's
build does and need no help from any pass.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from treadle.driver.build import build, optimised
from treadle.driver.pipeline import by_name, finalize_passes, legalize_passes
from treadle.driver.sources import import_source
from treadle.errors import Error
from treadle.inspection.reference import Node, Reference, RoundingReference
from treadle.inspection.rounding import is_rounding, nudged, steps_apart
from treadle.ir.late import late
from treadle.ir.module import IRModule
from treadle.ir.transform import PassContext
from treadle.lowering.pipeline import STEPS
from treadle.runtime.model import Model
from treadle.target import Target
from treadle.tuning.comparison import difference
from treadle.tuning.probes import Feed

IMPORTED = "imported"
_TOLERANCE, _LOOSER = 1e-4, {"float16": 1e-2, "bfloat16": 1e-1}
"""A short float may be out by about ten units in its last place."""
_MARGIN = 3
"""A quantised model may be out by this many times what one trial of other roundings changed."""
_onnx_reference = late("treadle.inspection.onnx_reference:OnnxReference")
_torch_reference = late("treadle.inspection.torch_reference:TorchReference")


@dataclass(frozen=True)
class WrongNode:
    node: Node
    difference: float
    exposed: Mapping[str, np.ndarray]
    """The outputs of a part of the model that shows the fault, as the reference has them."""


@dataclass(frozen=True)
class WrongPass:
    name: str
    """`IMPORTED` if the answer is wrong before any pass."""
    difference: float


class Comparison(ABC):
    """Judges a model's outputs by those of a reference, which has the `title`."""

    title: str
    tolerance: float

    @abstractmethod
    def differences(self, results: Mapping[str, Any]) -> dict[str, float]: ...

    def is_wrong(self, gap: float) -> bool:
        return not gap <= self.tolerance


class Check(Comparison):
    """Of one model's file on one set of inputs. A script's reference is its unoptimised build."""

    def __init__(
        self, path: Path, dims: Mapping[str, int], target: Any, feed: Feed, tolerance: float | None
    ) -> None:
        self._path, self._dims, self._target = path, dims, Target(target)
        self._feed = feed
        """Each run gets a copy, since a model may write to its inputs."""
        self._graph_passes = by_name(legalize_passes(self._target))
        self._stages = [
            IMPORTED,
            *self._graph_passes,
            *by_name(finalize_passes(self._target)),
            *(step.info.name for step in STEPS if step.is_optional),
        ]
        opener = {".py": None, ".pt2": _torch_reference}.get(path.suffix.lower(), _onnx_reference)
        self._reference: Reference | None = opener and opener(path)
        if self._reference:
            self.title, self._expected = self._reference.title, self._reference.outputs(feed)
        else:
            self.title = "the unoptimised build"
            self._expected = list(self._run_to(IMPORTED, import_source(path, dims), {}).values())
        usual = _usual_tolerance([*feed.values(), *self._expected])
        self.tolerance = usual if tolerance is None else tolerance
        self._may_loosen = tolerance is None

    def differences(self, results: Mapping[str, Any]) -> dict[str, float]:
        if len(results) != len(self._expected):
            raise Error(f"{self.title} gives {len(self._expected)} outputs, not {len(results)}")
        gaps = self._gaps(results)
        if self._may_loosen and any(map(self.is_wrong, gaps.values())):
            self.tolerance = max(self.tolerance, _MARGIN * self._cost_of_rounding(list(results)))
        return gaps

    def _gaps(self, results: Mapping[str, Any]) -> dict[str, float]:
        pairs = zip(results.items(), self._expected, strict=True)
        return {name: self._gap(name, got, wanted) for (name, got), wanted in pairs}

    def _gap(self, name: str, got: Any, wanted: Any) -> float:
        gap = difference(got := np.asarray(got), wanted := np.asarray(wanted))
        return steps_apart(got, wanted) if gap == math.inf and name in self._rounded else gap

    @cached_property
    def _rounded(self) -> dict[str, np.ndarray]:
        reference = self._reference
        return reference.rounded(self._feed) if isinstance(reference, RoundingReference) else {}

    def _cost_of_rounding(self, outputs: list[str]) -> float:
        """How far steps in quantised tensors move the reference's outputs, if such steps are all
        that the stages between those tensors differ by. Otherwise 0.
        """
        if not (self._rounded and isinstance(self._reference, RoundingReference)):
            return 0.0
        exposed = dict(zip(outputs, self._expected, strict=True)) | self._rounded
        ours = dict(zip(exposed, self._run_part(exposed), strict=True))
        if any(map(self.is_wrong, self._gaps_of_part(exposed, ours.values()))):
            return 0.0
        changed = {name: nudged(ours[name], x) for name, x in self._rounded.items()}
        moved = dict(zip(outputs, self._reference.outputs_with(self._feed, changed), strict=True))
        return max(filter(math.isfinite, self._gaps(moved).values()), default=0.0)

    def _part(self, exposed: Iterable[str]) -> IRModule:
        """The model with these outputs. It takes the quantised tensors as the reference has them,
        so that a step in one does not spread.
        """
        if isinstance(reference := self._reference, RoundingReference):
            return import_source(reference.cut(list(exposed), self._rounded), self._dims)
        return import_source(reference and reference.cut(list(exposed)), self._dims)

    def _run_part(self, exposed: Iterable[str]) -> Sequence[Any]:
        model = Model(build(self._part(exposed), self._target))
        results = model(*deepcopy(self._feed).values(), *self._rounded.values())
        return results if isinstance(results, tuple) else [results]

    def _gaps_of_part(self, exposed: Mapping[str, Any], results: Iterable[Any]) -> list[float]:
        return [
            0.0 if name in self._rounded and is_rounding(got, x) else self._gap(name, got, x)
            for (name, x), got in zip(exposed.items(), results, strict=True)
        ]

    def first_node(self) -> WrongNode | None:
        """The first node whose result differs, of those that the outputs depend on.

        One build that returns every value usually finds it. But that build fuses nothing, so if it
        is right, the model is cut ever nearer to the node, with only the live values returned.
        """
        if (reference := self._reference) is None:
            return None
        nodes, last_reads = _liveness(*reference.nodes(self._feed))

        def values(count: int, live_only: bool) -> dict[str, np.ndarray]:
            made = (pair for node in nodes[:count] for pair in node.tensors.items())
            return {name: x for name, x in made if last_reads[name] >= count or not live_only}

        def compare(exposed: Mapping[str, np.ndarray]) -> dict[str, float]:
            gaps = self._gaps_of_part(exposed, self._run_part(exposed))
            return dict(zip(exposed, gaps, strict=True))

        gaps = compare(values(len(nodes), live_only=False)) if nodes else {}
        for count, node in enumerate(nodes, 1):
            if self.is_wrong(gap := max(gaps[name] for name in node.tensors)):
                return WrongNode(node, gap, values(count, live_only=False))
        found = self._first(len(nodes), lambda i: compare(values(i + 1, live_only=True)).values())
        return found and WrongNode(nodes[found[0]], found[1], values(found[0] + 1, live_only=True))

    def first_pass(self, near: WrongNode | None = None) -> WrongPass | None:
        """The pass after which the answer differs. It is quicker to find `near` a wrong node."""
        mod = self._part(near.exposed) if near else import_source(self._path, self._dims)

        def gaps(stage: int) -> Iterable[float]:
            results = self._run_to(self._stages[stage], mod, self._rounded if near else {})
            if near:
                return self._gaps_of_part(near.exposed, results.values())
            return self._gaps(results).values()

        found = self._first(len(self._stages), gaps)
        return found and WrongPass(self._stages[found[0]], found[1])

    def _first(
        self, count: int, gaps: Callable[[int], Iterable[float]]
    ) -> tuple[int, float] | None:
        """By bisection, a trial that differs while the one before does not, and by how much."""
        worst = cache(lambda trial: max(gaps(trial)))
        first = bisect_left(range(count), True, key=lambda trial: self.is_wrong(worst(trial)))
        return (first, worst(first)) if first < count else None

    def _run_to(self, stage: str, mod: IRModule, more_inputs: Feed) -> dict[str, Any]:
        """The outputs of a build that leaves out each later pass that it can do without."""
        end = self._stages.index(stage)
        mod = optimised(mod, self._target, list(self._graph_passes.values())[:end])
        with PassContext(disabled_pass=self._stages[max(end, len(self._graph_passes)) + 1 :]):
            model = Model(build(mod, self._target, pipeline=None))
        return model.run({**deepcopy(self._feed), **more_inputs})


def _usual_tolerance(values: Iterable[Any]) -> float:
    dtypes = (np.asarray(value).dtype.name for value in values)
    return max((_LOOSER.get(dtype, _TOLERANCE) for dtype in dtypes), default=_TOLERANCE)


def _liveness(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[list[Node], dict[str, float]]:
    """The nodes that make tensors for the outputs, and for each tensor its last reader among them.

    A value that is no tensor cannot be compared, so its operands live for as long as it does.
    """
    readers: dict[str, float] = dict.fromkeys(outputs, math.inf)
    """Counted back from the end."""
    kept: list[Node] = []
    for node in reversed(nodes):
        if needed := {name: x for name, x in node.results.items() if name in readers}:
            node = Node(node.name, node.operator, node.reads, needed)
            kept += [node] if node.tensors else []
            others = (readers[name] for name in needed.keys() - node.tensors.keys())
            until = max(others, default=-len(kept))
            readers |= {name: max(until, readers.get(name, until)) for name in node.reads}
    return kept[::-1], {name: len(kept) + place for name, place in readers.items()}
