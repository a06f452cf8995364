"""How a tensor's axes are stored, and what an operator says about working on such a tensor.

An operator's `rearranged` is its layout rule, for `ConvertLayout` and the default pipeline alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle import tir
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, OpPatternKind, operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import TensorStructInfo
from treadle.te.topi import shapes
from treadle.te.topi.layout import Layout


@dataclass(frozen=True)
class Arrangement:
    """For each stored axis, the tensor's own axis that it runs along, and a block size or 0.

    An axis in blocks is stored twice: with 0 to count the blocks, and with their size within one.
    So NCHW as NHWC4c is `((0, 0), (2, 0), (3, 0), (1, 0), (1, 4))`.
    """

    places: tuple[tuple[int, int], ...]

    @classmethod
    def permuted(cls, order: Iterable[int]) -> Arrangement:
        return cls(tuple((axis, 0) for axis in order))

    @classmethod
    def between(cls, old: str, new: str) -> Arrangement:
        """That which gives a tensor of the layout `old`, which has no blocks, the layout `new`."""
        layout = Layout(new, old)
        sizes = {name.lower(): size for name, size in layout.blocks.items()}
        return cls(tuple((old.index(name.upper()), sizes.get(name, 0)) for name in layout.axes))

    @property
    def order(self) -> list[int]:
        return [axis for axis, block in self.places if not block]

    @property
    def blocks(self) -> dict[int, int]:
        return {axis: block for axis, block in self.places if block}

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def is_plain(self) -> bool:
        return not self.blocks and self.order == sorted(self.order)

    def position(self, axis: int) -> int:
        """Where an axis is stored; for one in blocks, where they are counted."""
        return self.places.index((shapes.normalize_axis(axis, self.rank), 0))

    def block(self, axis: int) -> int:
        return self.blocks.get(shapes.normalize_axis(axis, self.rank), 1)

    def without(self, axes: Sequence[int]) -> Arrangement:
        kept = shapes.without(range(self.rank), axes)
        return Arrangement(tuple((kept.index(a), block) for a, block in self.places if a in kept))

    def layout(self, old: str) -> str:
        """The inverse of `between`."""
        return "".join(f"{n}{old[axis].lower()}" if n else old[axis] for axis, n in self.places)

    def shape(self, extents: shapes.Shape) -> list[tir.PrimExpr]:
        return [
            tir.index(block) if block else shapes.simplified(extents[axis] // self.block(axis))
            for axis, block in self.places
        ]

    def fits(self, info: TensorStructInfo) -> bool:
        """Whether a tensor is sure to have this rank, and to fill whole blocks."""
        return info.ndim == self.rank and all(
            info.extents is not None and shapes.equal(info.extents[axis] % block, shapes.ZERO)
            for axis, block in self.blocks.items()
        )


@dataclass(frozen=True)
class Rearranged:
    """A call that does the work of another on operands that are stored differently.

    None, or no entry, means that a value stays as it is. One arrangement for a tuple holds for all
    its fields. An operand of lower rank than its arrangement is first broadcast to that rank.
    """

    operator: Operator
    operands: Sequence[Arrangement | None]
    result: Arrangement | Sequence[Arrangement | None] | None
    replaced: Mapping[int, Expr] = field(default_factory=dict)
    """New values for those operands, by position, that name axes."""


def following(call: Call, position: int, stored: Arrangement) -> Rearranged | None:
    """How a call can take one of its operands as that is stored, if it can."""
    operator, first = operator_of(call), next(leaves(call.args[0].struct_info), None)
    if operator is None:
        return None
    leads = call.struct_info if operator.fusion <= OpPatternKind.BROADCAST else None
    if stored.rank not in (getattr(first, "ndim", None), getattr(leads, "ndim", None)):
        return None
    plan = operator.rearranged(stored, *call.args)
    return plan if plan and stored in plan.operands[position : position + 1] else None


def elementwise(operator: Operator, stored: Arrangement, *operands: Expr) -> Rearranged | None:
    """The rule of an operator to which positions do not matter."""
    ranks = [getattr(operand.struct_info, "ndim", 0) for operand in operands]
    if min(ranks) < 0 or max(ranks) != stored.rank:
        return None
    return Rearranged(operator, [stored if rank else None for rank in ranks], stored)


def along_axis(operator: Operator, stored: Arrangement, *operands: Expr) -> Rearranged | None:
    """The rule of an operator that works along its `axis`, on tensors of its result's rank."""
    if operator["axis"] is None or stored.blocks:
        return None
    moved = operator.replace(axis=stored.position(operator["axis"]))
    return Rearranged(moved, [stored] * len(operands), stored)


def by_layout(operator: Operator, stored: Arrangement, *operands: Expr) -> Rearranged | None:
    """The rule of an operator that has `layout_attributes`: its result follows its data."""
    old = operator[operator.layout_attributes[0]]
    if not old.isalpha() or any(old[axis] not in "NC" for axis in stored.blocks):
        return None
    return in_layouts(operator, [stored.layout(old)])


def in_layouts(operator: Operator, layouts: Sequence[str]) -> Rearranged | None:
    """Give an operator these layouts, in the order of its `layout_attributes`.

    Without one of its own, the result takes the data's, and another operand keeps what it has.
    """
    names = operator.layout_attributes
    new = {names[-1]: layouts[0], **dict(zip(names, layouts, strict=False))}
    if not all(operator[name].isalpha() for name in new):
        return None
    moves = [Arrangement.between(operator[n], new[n]) if n in new else None for n in names]
    return Rearranged(operator.replace(**new), moves[:-1] or moves, moves[-1])
