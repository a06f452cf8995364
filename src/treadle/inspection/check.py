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
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from treadle.driver.build import build, optimised
from treadle.driver.pipeline import by_name, finalize_passes, legalize_passes
from treadle.driver.sources import import_source
from treadle.errors import Error
from treadle.inspection.reference import Node, Reference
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
            self._expected = self._run_to(IMPORTED, import_source(path, dims))
        usual = _usual_tolerance([*feed.values(), *self._expected])
        self.tolerance = usual if tolerance is None else tolerance

    def differences(self, results: Mapping[str, Any]) -> dict[str, float]:
        if len(results) != len(self._expected):
            raise Error(f"{self.title} gives {len(self._expected)} outputs, not {len(results)}")
        return dict(zip(results, _differences(results.values(), self._expected), strict=True))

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
            mod = import_source(reference.cut(list(exposed)), self._dims)
            results = Model(build(mod, self._target))(*deepcopy(self._feed).values())
            given = results if isinstance(results, tuple) else [results]
            return dict(zip(exposed, _differences(given, exposed.values()), strict=True))

        gaps = compare(values(len(nodes), live_only=False)) if nodes else {}
        for count, node in enumerate(nodes, 1):
            if self.is_wrong(gap := max(gaps[name] for name in node.tensors)):
                return WrongNode(node, gap, values(count, live_only=False))
        found = self._first(len(nodes), lambda i: compare(values(i + 1, live_only=True)).values())
        return found and WrongNode(nodes[found[0]], found[1], values(found[0] + 1, live_only=True))

    def first_pass(self, near: WrongNode | None = None) -> WrongPass | None:
        """The pass after which the answer differs. It is quicker to find `near` a wrong node."""
        source, expected = self._path, self._expected
        if near and self._reference:
            source, expected = self._reference.cut(list(near.exposed)), list(near.exposed.values())
        mod, stages = import_source(source, self._dims), self._stages
        found = self._first(
            len(stages), lambda i: _differences(self._run_to(stages[i], mod), expected)
        )
        return found and WrongPass(stages[found[0]], found[1])

    def _first(
        self, count: int, gaps: Callable[[int], Iterable[float]]
    ) -> tuple[int, float] | None:
        """By bisection, a trial that differs while the one before does not, and by how much."""
        worst = cache(lambda trial: max(gaps(trial)))
        first = bisect_left(range(count), True, key=lambda trial: self.is_wrong(worst(trial)))
        return (first, worst(first)) if first < count else None

    def _run_to(self, stage: str, mod: IRModule) -> list[Any]:
        """The outputs of a build that leaves out each later pass that it can do without."""
        end = self._stages.index(stage)
        mod = optimised(mod, self._target, list(self._graph_passes.values())[:end])
        with PassContext(disabled_pass=self._stages[max(end, len(self._graph_passes)) + 1 :]):
            model = Model(build(mod, self._target, pipeline=None))
        return list(model.run(deepcopy(self._feed)).values())


def _usual_tolerance(values: Iterable[Any]) -> float:
    dtypes = (np.asarray(value).dtype.name for value in values)
    return max((_LOOSER.get(dtype, _TOLERANCE) for dtype in dtypes), default=_TOLERANCE)


def _differences(actual: Iterable[Any], expected: Iterable[Any]) -> list[float]:
    pairs = zip(actual, expected, strict=True)
    return [difference(np.asarray(got), np.asarray(wanted)) for got, wanted in pairs]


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
