"""Draws a function's flow of data as a history of commits is drawn: a row a step, a lane a value.

That takes linear time, and leaves the labels to be ordinary text, which a browser can search.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from treadle.inspection.markup import tag
from treadle.inspection.tables import printable
from treadle.ir.expr import GlobalVar, Op
from treadle.ir.span import source_names
from treadle.relax.expr import Binding, Call, Expr, Function, MatchCast, Var
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.relax.usage import parts, uses
from treadle.te.topi.shapes import shown

ROW_HEIGHT = 24
_LANE_WIDTH, _MOST_WIDTH, _MARGIN, _COLOURS = 14, 280, 8, 6


@dataclass(frozen=True)
class Step:
    operation: str
    kernel: str | None
    result: str
    nodes: Sequence[str]
    operands: Sequence[int]
    """The earlier steps that it reads."""

    @property
    def is_terminal(self) -> bool:
        """Whether it is an input or the output, whose `nodes` are then the names of values."""
        return self.operation in ("input", "output") and not self.kernel


def steps_of(function: Function) -> list[Step]:
    """An input comes just before its first use. A branch or a local function is one step."""
    steps: list[Step] = []
    places: dict[Var, int] = {}
    unread = set(function.params)

    def read(expr: Expr) -> list[int]:
        for var in (used := dict.fromkeys(uses(expr))):
            if var in unread:
                unread.remove(var)
                places[var] = len(steps)
                steps.append(Step("input", None, _type(var.struct_info), [var.name_hint], []))
        return [places[var] for var in used if var in places]

    for binding in function.body.bindings:
        operands = read(binding.value)
        if isinstance(binding.value, Var) and not isinstance(binding, MatchCast) and operands:
            places[binding.var] = operands[0]
            continue
        places[binding.var] = len(steps)
        result, nodes = _type(binding.var.struct_info), source_names(binding.value.span)
        steps.append(Step(*_operation(binding), result, nodes, operands))
    operands, names = read(function.body.body), function.attrs.get("output_names", [])
    return [*steps, Step("output", None, _type(function.ret_struct_info), names, operands)]


def _operation(binding: Binding) -> tuple[str, str | None]:
    if not isinstance(value := binding.value, Call):
        return "match_cast" if isinstance(binding, MatchCast) else type(value).__name__, None
    if callee := next((part for part in parts(value) if isinstance(part, GlobalVar)), None):
        return callee.name_hint, callee.name_hint
    return value.op.name.removeprefix("relax.") if isinstance(value.op, Op) else "call", None


def _type(info: StructInfo) -> str:
    def described(leaf: StructInfo) -> str:
        if not isinstance(leaf, TensorStructInfo):
            return type(leaf).__name__.removesuffix("StructInfo")
        extents = ["..."] if leaf.extents is None else map(shown, leaf.extents)
        return f"{leaf.dtype}[{', '.join(map(printable, extents))}]"

    return ", ".join(map(described, leaves(info)))


def lanes_of(steps: Sequence[Step]) -> list[int]:
    """A step's result holds a lane until its last reader, which takes the leftmost free one."""
    last = {operand: row for row, step in enumerate(steps) for operand in step.operands}
    lanes: list[int] = []
    free = list(range(len(steps)))
    for row, step in enumerate(steps):
        for operand in set(step.operands):
            if last[operand] == row:
                heapq.heappush(free, lanes[operand])
        lanes.append(heapq.heappop(free) if row in last else free[0])
    return lanes


def drawing(steps: Sequence[Step]) -> Element:
    """To stand on the left of a table that has a row of `ROW_HEIGHT` for each step."""
    lanes = lanes_of(steps)
    pitch = min(_LANE_WIDTH, _MOST_WIDTH / (max(lanes) + 1))
    xs = [round(_MARGIN + lane * pitch, 1) for lane in lanes]
    ys = range(ROW_HEIGHT // 2, ROW_HEIGHT * len(steps), ROW_HEIGHT)

    def shapes() -> Iterator[Element]:
        for step, x, y in zip(steps, xs, ys, strict=True):
            for source in step.operands:
                bend = f"V{y - ROW_HEIGHT * 2 // 3}Q{xs[source]} {y} {x} {y}"
                path = f"M{xs[source]} {ys[source]}{bend}"
                yield tag(f"path.lane{lanes[source] % _COLOURS}", d=path)
        for step, lane, x, y in zip(steps, lanes, xs, ys, strict=True):
            filled = "" if step.is_terminal else ".filled"
            yield tag(f"circle.lane{lane % _COLOURS}{filled}", cx=x, cy=y, r=3.5)

    return tag("svg", shapes(), width=max(xs) + _MARGIN, height=ROW_HEIGHT * len(steps))
