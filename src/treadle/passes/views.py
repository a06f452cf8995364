"""Reads a chain of slices, transposes and unit reshapes as one section of the tensor under it."""

from __future__ import annotations

from collections.abc import Callable

from treadle.arith.facts import same_extents
from treadle.passes.peephole import VIEW, dtype_of, extents, is_open_to_rules, name_of
from treadle.passes.rules.identities import permutation, reshaped
from treadle.relax import op
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import operator_of
from treadle.relax.sections import NO_AXIS, ReadSection, Section
from treadle.te.topi.shapes import size

VIEWS = VIEW, "permute_dims", "treadle.read_section"
"""The names of the calls that may be such a step."""


def section_read_by(value: Expr | None) -> Section | None:
    """What a call takes of its first operand, if that is all it does."""
    if not (isinstance(value, Call) and name_of(value) in VIEWS and is_open_to_rules(value)):
        return None
    source = value.args[0]
    if isinstance(operator := operator_of(value), ReadSection):
        return operator.section(value.args[1])
    if name_of(value) != VIEW:
        return Section.transposed(extents(source), permutation(value))
    is_retyped = dtype_of(source) != dtype_of(value)
    return None if is_retyped else Section.reshaped(extents(source), extents(value))


def viewed(definition: Callable[[Expr], Expr | None], tensor: Expr) -> tuple[Expr, Section]:
    """The first tensor of the chain that ends in this one, and what the chain takes of it."""
    section = Section.whole(extents(tensor))
    while (step := section_read_by(value := definition(tensor))) is not None:
        assert isinstance(value, Call)
        tensor, section = value.args[0], step.then(section)
    return tensor, section


def view(tensor: Expr, section: Section) -> Call:
    """A section of a tensor, by the plainest operator that can take it."""
    shape, axes = extents(tensor), list(section.axes)
    if same_extents([*section.counts, size(section.shape)], [*shape, size(shape)]):
        walked = [axis for axis in axes if axis != NO_AXIS]
        if walked == sorted(walked):
            return reshaped(tensor, section.shape)
        if len(walked) == len(axes) == len(section.shape):
            return op.permute_dims(tensor, [axes.index(axis) for axis in range(len(axes))])
    return section.read(tensor)
