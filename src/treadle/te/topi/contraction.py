"""Einstein summation. Operands are contracted two at a time, the smallest result first."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from treadle import tir
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_TYPICAL_EXTENT = 256
"""What a symbolic extent counts as, in choosing the order."""


class Equation:
    """The label of each axis of the operands and of the result.

    The axes under an ellipsis are labelled by their distance from its end, so that they broadcast.
    """

    def __init__(self, subscripts: str, ranks: Sequence[int]) -> None:
        self._text = subscripts
        given, arrow, wanted = subscripts.replace(" ", "").partition("->")
        terms = given.split(",")
        if len(terms) != len(ranks):
            raise BadValueError(f"{subscripts!r} takes {len(terms)} operands, not {len(ranks)}")
        self.inputs = list(map(self._labels, terms, ranks))
        uses = Counter(label for labels in self.inputs for label in labels)
        if not arrow:
            wanted = "..." + "".join(sorted(x for x in uses if x.isalpha() and uses[x] == 1))
        unnamed = sum(x.isdigit() for x in uses) if "..." in wanted else 0
        self.output = self._labels(wanted, len(wanted.replace("...", "")) + unnamed)
        if len(set(self.output)) != len(self.output) or not uses.keys() >= set(self.output):
            raise BadValueError(
                f"the result of {subscripts!r} must name distinct axes of the operands"
            )

    def _labels(self, term: str, rank: int) -> list[str]:
        if (match := _TERM.fullmatch(term)) is None:
            raise BadValueError(f"in {self._text!r}, {term!r} is not letters and one ellipsis")
        before, dots, after = match.groups()
        unnamed = rank - len(before) - len(after)
        if unnamed < 0 or (unnamed and not dots):
            raise BadValueError(f"in {self._text!r}, {term!r} cannot label {rank} axes")
        return [*before, *map(str, range(unnamed, 0, -1)), *after]

    def extents(self, operands: Sequence[Shape]) -> tuple[dict[str, PrimExpr], bool, Checks]:
        """Each label's extent, whether those of the result are settled, and what is assumed."""
        seen: dict[str, list[Shape]] = {}
        checks: Checks = []
        for labels, shape in zip(self.inputs, operands, strict=True):
            own: dict[str, PrimExpr] = {}
            for label, extent in zip(labels, shape, strict=True):
                first = own.setdefault(label, extent)
                checks += shapes.require_equal(first, extent, f"the extents of {label!r}")
            for label, extent in own.items():
                seen.setdefault(label, []).append([extent])
        found, settled = {}, True
        for label, candidates in seen.items():
            [found[label]], is_sure = shapes.broadcast_shape(*candidates)
            settled &= is_sure or label not in self.output
            checks += [c for x in candidates for c in shapes.require_broadcast(x, [found[label]])]
        return found, settled, checks


@dataclass(frozen=True, eq=False)
class _Factor:
    tensor: Tensor
    labels: Sequence[str]


def einsum(subscripts: str, *operand: Tensor) -> Tensor:
    """NumPy's `einsum`."""
    equation = Equation(subscripts, [x.ndim for x in operand])
    extents, _, checks = equation.extents([x.shape for x in operand])
    factors = list(map(_Factor, operand, equation.inputs))

    def kept(chosen: Sequence[_Factor]) -> list[str]:
        """The labels of these factors that the result or another factor still needs."""
        needed = {*equation.output, *(x for f in factors if f not in chosen for x in f.labels)}
        return list(dict.fromkeys(x for f in chosen for x in f.labels if x in needed))

    def cost(chosen: Sequence[_Factor]) -> int:
        sides = (extents[label] for label in kept(chosen))
        return math.prod(n.value if isinstance(n, tir.IntImm) else _TYPICAL_EXTENT for n in sides)

    def contract(chosen: Sequence[_Factor]) -> None:
        labels = equation.output if len(chosen) == len(factors) else kept(chosen)
        product = _Factor(_summed_product(chosen, labels, extents, list(checks)), labels)
        factors[:] = [product, *(f for f in factors if f not in chosen)]
        checks.clear()

    for factor in list(factors):
        if len(factors) > 1 and len(kept([factor])) < len(set(factor.labels)):
            contract([factor])
    while len(factors) > 2:
        contract(min(combinations(factors, 2), key=cost))
    contract(list(factors))
    return converted(factors[0].tensor, operand[0].dtype)


def _summed_product(
    factors: Sequence[_Factor], labels: Sequence[str], extents: dict[str, PrimExpr], checks: Checks
) -> Tensor:
    summed = dict.fromkeys(x for factor in factors for x in factor.labels if x not in labels)
    over = [reduction.reduce_axis((0, extents[label]), "k") for label in summed]

    def element(i: Index) -> PrimExpr:
        at = dict(zip([*labels, *summed], [*i, *(k.var for k in over)], strict=True))

        def read(factor: _Factor) -> PrimExpr:
            whole, index = [extents[x] for x in factor.labels], [at[x] for x in factor.labels]
            return precise(
                factor.tensor(*shapes.broadcast_index(factor.tensor.shape, whole, index))
            )

        first, *rest = map(read, factors)
        term = first * rest[0] if rest else first
        return reduction.sum(term, over) if over else term

    return tabulate([extents[label] for label in labels], element, "T_einsum", checks)


def tensordot(a: Tensor, b: Tensor, axes: int | Sequence[shapes.Axes]) -> Tensor:
    """NumPy's `tensordot`: sum over the last and the first `axes` axes, or over two lists."""
    ours, theirs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = shapes.normalize_axes(ours, a.ndim), shapes.normalize_axes(theirs, b.ndim)
    checks = shapes.require_shape([b.shape[n] for n in right], [a.shape[n] for n in left], "b")
    first = [f"a{n}" for n in range(a.ndim)]
    second = [first[left[right.index(n)]] if n in right else f"b{n}" for n in range(b.ndim)]
    extents = dict(zip([*second, *first], [*b.shape, *a.shape], strict=True))
    kept = shapes.without(first, left) + shapes.without(second, right)
    product = _summed_product([_Factor(a, first), _Factor(b, second)], kept, extents, checks)
    return converted(product, a.dtype)
