"""A match in progress. It is immutable, so giving up a choice needs no undoing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from treadle.relax.expr import Expr, Var
from treadle.relax.sizes import StructInfoMap, substituted
from treadle.relax.struct_info import StructInfo
from treadle.relax.subtyping import is_base_of, matched_sizes

if TYPE_CHECKING:
    from treadle.relax.dpl.pattern import DFPattern


@dataclass(frozen=True)
class Match:
    values: Mapping[Var, Expr]
    """The bindings that patterns may look through."""
    exprs: Mapping[DFPattern, Expr] = field(default_factory=dict)
    demands: tuple[tuple[StructInfo, StructInfo], ...] = ()
    """Pairs of the struct info that a pattern asks for and the one that was found."""

    def resolve(self, expr: Expr) -> Expr:
        """The value behind a variable, through any aliases."""
        while isinstance(expr, Var) and expr in self.values:
            expr = self.values[expr]
        return expr

    def bound(self, pattern: DFPattern, expr: Expr) -> Match:
        return Match(self.values, {**self.exprs, pattern: expr}, self.demands)

    def demanding(self, wanted: StructInfo, found: StructInfo) -> Match:
        return replace(self, demands=(*self.demands, (wanted, found)))

    def is_consistent(self) -> bool:
        """Whether one value for each symbolic size of the patterns meets all the demands."""
        sizes = matched_sizes([wanted for wanted, _ in self.demands], [f for _, f in self.demands])
        concrete = StructInfoMap(lambda value: substituted(value, sizes), lambda shape: shape)
        return all(is_base_of(concrete(wanted), found) for wanted, found in self.demands)
