"""Handles: names for loops, blocks and sampled numbers that outlive edits of the function."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from treadle import tir
from treadle.analysis.dependence import (
    moves_affinely,
    reader_of_unwritten,
    runs_whole_domain,
    stale_reader,
)
from treadle.analysis.nest import BlockSite, LoopSite, Nest, Site


class Handle:
    def same_as(self, other: object) -> bool:
        return self is other


class LoopRV(Handle):
    """Names a loop in a schedule and in its trace."""


class BlockRV(Handle):
    """Names a block in a schedule and in its trace."""


ExprRV: TypeAlias = tir.PrimExpr
"""An expression of the variables that the sampling primitives return."""


class Identity:
    """What stays the same of a loop or a block as it is rebuilt."""

    def __init__(self, function: str, origin: Site | None) -> None:
        self.function = function
        self._origin = origin

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether a block may as well run at every point of its domain.

        That is to be proved of the function as it was given. The primitives preserve it: they
        leave out only points whose results are not used.
        """
        return not isinstance(self._origin, BlockSite) or runs_whole_domain(self._origin)

    @functools.cached_property
    def is_affine(self) -> bool:
        """Whether a loop, as it was given, is one that may be reordered or run concurrently."""
        return not isinstance(self._origin, LoopSite) or moves_affinely(self._origin)


STAY, INLINE = Identity("", None), Identity("", None)
"""What `sample_compute_location` may name in place of a loop."""


class Version:
    """One state of one function, with the identity of each of its sites."""

    def __init__(self, name: str, nest: Nest, identities: list[Identity], first: Version | None):
        self.partial: frozenset[Identity] = frozenset()
        """The blocks to which a step has given a predicate that is more than a saving."""
        self.rolled: frozenset[Identity] = frozenset()
        """The blocks whose results `rolling_buffer` has made to outlive their iteration."""
        self.name, self.nest, self.identities = name, nest, identities
        self.sites = dict(zip(identities, nest.sites, strict=True))
        self.first = first or self

    @classmethod
    def of(cls, name: str, func: tir.PrimFunc) -> Version:
        nest = Nest(func)
        return cls(name, nest, [Identity(name, site) for site in nest.sites], None)

    @functools.cached_property
    def stale_reader(self) -> BlockSite | None:
        """Like `is_whole`, this is asked of the first version, and preserved from then on."""
        return stale_reader(self.nest) if self.first is self else self.first.stale_reader

    @functools.cached_property
    def reader_of_unwritten(self) -> BlockSite | None:
        if self.first is not self:
            return self.first.reader_of_unwritten
        return next(filter(None, map(reader_of_unwritten, self.nest.blocks)), None)

    def successor(
        self, func: tir.PrimFunc, heirs: Mapping[Site, tir.Block], partial: Sequence[tir.Block]
    ) -> Version:
        """Pair the sites of an edited function with these, by the variables that they define.

        `heirs` gives the blocks that cannot be recognised in that way.
        """
        known = defaultdict(list)
        for identity, site in reversed(self.sites.items()):
            known[_mark(heirs.get(site) or site.stmt)].append(identity)
        nest = Nest(func, self.nest.facts)
        waiting = (known[_mark(site.stmt)] for site in nest.sites)
        identities = [found.pop() if found else Identity(self.name, None) for found in waiting]
        version = Version(self.name, nest, identities, self.first)
        limited = (identities[s.order] for s in nest.blocks if s.block in partial)
        version.partial, version.rolled = self.partial.union(limited), self.rolled
        return version


def _mark(stmt: tir.Stmt) -> Hashable:
    if isinstance(stmt, tir.For):
        return stmt.loop_var
    block = stmt.block if isinstance(stmt, tir.BlockRealize) else stmt
    assert isinstance(block, tir.Block)
    return frozenset([axis.var for axis in block.iter_vars]) or block.name_hint
