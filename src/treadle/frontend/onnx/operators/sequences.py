"""Sequences and optionals. Which tensors they hold is settled at import, and costs no kernels."""

from __future__ import annotations

from typing import Any

from treadle import tir
from treadle.dtype import BOOL
from treadle.errors import BadIndexError, BadValueError
from treadle.frontend.building.arrangement import concat, parts_of, stack
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import integer, integers
from treadle.frontend.building.values import Item, Tensors, Value, fixed
from treadle.frontend.onnx.operators.shapes import squeeze
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.walk import Subgraph
from treadle.ir import limits
from treadle.te.topi.shapes import ONE, replaced


@converts("Identity")
def identity(b: Builder, x: Item) -> list[Item]:
    return [x]


@converts("Optional")
def optional(b: Builder, content: Item = None, type: Any = None) -> list[Item]:
    return [content]


@converts("OptionalHasElement")
def has_element(b: Builder, content: Item = None) -> Value:
    return b.scalar(content is not None, BOOL)


@converts("OptionalGetElement")
def get_element(b: Builder, content: Item) -> list[Item]:
    if content is None:
        raise BadValueError("the optional is empty")
    return [content]


@converts("SequenceEmpty")
def empty(b: Builder, dtype: int = 1) -> Tensors:
    return Tensors([])


@converts("SequenceConstruct")
def construct(b: Builder, *values: Value) -> Tensors:
    return Tensors(values)


@converts("SequenceLength")
def length(b: Builder, sequence: Tensors) -> Value:
    return Value.tracked(tir.index(len(sequence.values)))


def _position(b: Builder, position: Value | int, sequence: Tensors, spare: int = 0) -> int:
    [at], count = fixed([integer(b, position, "a position")], "a position"), len(sequence.values)
    if not -count <= at < count + spare:
        raise BadIndexError(f"a sequence of {count} tensors has no position {at}")
    return at + count if at < 0 else at


@converts("SequenceAt")
def at(b: Builder, sequence: Tensors, position: Value) -> Value:
    return sequence.values[_position(b, position, sequence)]


@converts("SequenceInsert")
def insert(b: Builder, sequence: Tensors, value: Value, position: Value | None = None) -> Tensors:
    at = _position(b, position or len(sequence.values), sequence, spare=1)
    return Tensors([*sequence.values[:at], value, *sequence.values[at:]])


@converts("SequenceErase")
def erase(b: Builder, sequence: Tensors, position: Value | None = None) -> Tensors:
    return Tensors(replaced(sequence.values, _position(b, position or -1, sequence)))


@converts("ConcatFromSequence")
def join(b: Builder, sequence: Tensors, axis: int, new_axis: int = 0) -> Value:
    if not sequence.values:
        raise BadValueError("the sequence is empty")
    return stack(b, sequence.values, axis) if new_axis else concat(b, *sequence.values, axis=axis)


@converts("SplitToSequence")
def split(
    b: Builder, data: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis, sizes = data.axis(axis), [ONE] if split is None else integers(b, split, "the sizes")
    if split is None or split.rank == 0:
        [each], extent = sizes, data.shape[axis]
        b.require(each > 0, "the size of a part must be positive")
        [count] = fixed([b.simplify(tir.op.ceildiv(extent, each))], "the number of parts")
        limits.LIST.check(count, "the sequence")
        sizes = [tir.op.minimum(each, extent - each * i) for i in range(count)]
    parts = parts_of(b, data, axis, sizes)
    return Tensors(parts if keepdims or split else [squeeze(b, part, [axis]) for part in parts])


@converts("SequenceMap")
def map_(b: Builder, first: Tensors, *others: Value | Tensors, body: Subgraph) -> list[Tensors]:
    count = len(first.values)
    columns = [x.values if isinstance(x, Tensors) else [x] * count for x in (first, *others)]
    if any(len(column) != count for column in columns):
        raise BadValueError("the sequences must have one length")
    results: list[list[Value]] = [[] for _ in body.graph.output]
    for inputs in zip(*columns, strict=True):
        for collected, item in zip(results, body(b, inputs, body.shared), strict=True):
            if not isinstance(item, Value):
                raise BadValueError("the body must give tensors")
            collected.append(item)
    return list(map(Tensors, results))
