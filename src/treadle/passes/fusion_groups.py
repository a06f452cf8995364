"""Decides which steps of a dataflow graph fuse.

A step joins the group of its post-dominator, the first step that every path from it meets,
together with all that lies between. So a group has one result: that of its last step.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.relax.op.definition import OpPatternKind as Kind


@dataclass
class Step:
    """A binding. Steps are numbered in the order in which they run."""

    kind: Kind
    escapes: bool
    """Whether the result is seen outside the graph."""
    overwrites: bool = False
    """Whether it writes into an operand, so that no earlier step may be put off past it."""
    inputs: int = 1
    """How many tensors it takes."""
    users: set[int] = field(default_factory=set)


def partition(steps: Sequence[Step], max_size: int, max_inputs: float = math.inf) -> list[int]:
    """For each step, the last step of its group."""
    groups = _Groups(steps, max_size, max_inputs)
    # Injective steps wait a round, so that they cannot take an epilogue away from its matmul.
    for late in (False, True):
        for position in range(len(steps)):
            groups.try_to_fuse(position, late)
    return [groups.last(position) for position in range(len(steps))]


class _Groups:
    """A union-find over steps. A group's kind, size and inputs are kept at its last step."""

    def __init__(self, steps: Sequence[Step], max_size: int, max_inputs: float) -> None:
        self.steps, self.max_size, self.max_inputs = steps, max_size, max_inputs
        self.parent = list(range(len(steps)))
        self.kind = [step.kind for step in steps]
        self.size = [1] * len(steps)
        self.inputs = [step.inputs for step in steps]
        self.overwriters = [position for position, step in enumerate(steps) if step.overwrites]

    def last(self, position: int) -> int:
        while self.parent[position] != position:
            self.parent[position] = self.parent[self.parent[position]]
            position = self.parent[position]
        return position

    def try_to_fuse(self, source: int, late: bool) -> None:
        if self.last(source) != source or not (path := self._path_to_post_dominator(source)):
            return
        if not self._allowed(self.kind[source], path, late):
            return
        merged = {source, *map(self.last, path)}
        target = max(merged)
        size = sum(self.size[group] for group in merged)
        # An upper bound, since each group but the last gives another at least one of its inputs.
        inputs = sum(self.inputs[group] - 1 for group in merged) + 1
        if size > self.max_size or inputs > self.max_inputs:
            return
        passed = self.overwriters[
            bisect(self.overwriters, source) : bisect(self.overwriters, target)
        ]
        if any(self.last(position) not in merged for position in passed):
            return
        for group in merged:
            self.parent[group] = target
        self.size[target], self.inputs[target] = size, inputs
        if self.kind[source] == Kind.OUT_ELEMWISE_FUSABLE:
            self.kind[target] = Kind.OUT_ELEMWISE_FUSABLE

    def _path_to_post_dominator(self, source: int) -> list[int]:
        """The steps after `source`, up to its post-dominator; none if they could never fuse."""
        path: list[int] = []
        waiting: set[int] = set()
        step = self.steps[source]
        while step.users and not step.escapes and len(path) < self.max_size:
            waiting |= step.users
            path.append(min(waiting))
            waiting.remove(path[-1])
            if not waiting:
                return path
            step = self.steps[path[-1]]
            if step.kind > Kind.INJECTIVE:
                break
        return []

    def _allowed(self, kind: Kind, path: Sequence[int], late: bool) -> bool:
        loosest = max(self.steps[position].kind for position in path)
        *between, sink = (self.kind[self.last(position)] for position in path)
        if kind == Kind.OUT_ELEMWISE_FUSABLE:
            return not late and loosest == Kind.ELEMWISE and max([*between, sink]) <= Kind.BROADCAST
        if kind <= Kind.BROADCAST:
            return loosest <= Kind.COMM_REDUCE and all(k <= Kind.INJECTIVE for k in between)
        return late and kind == Kind.INJECTIVE and max([*between, sink]) <= Kind.INJECTIVE
