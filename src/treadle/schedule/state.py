"""A schedule's functions as TVM's interface shows them: references, scopes and dependences."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import IntEnum

from treadle.analysis.nest import BlockSite, touches
from treadle.errors import BadValueError
from treadle.schedule.base import ScheduleBase, StmtSRef


class DepKind(IntEnum):
    RAW = 0
    WAW = 1
    WAR = 2
    OPAQUE = 3


class ScheduleDebugMask(IntEnum):
    VERIFY_SREF_TREE = 1
    VERIFY_CACHED_FLAGS = 2


@dataclass(frozen=True)
class Dependency:
    src: StmtSRef
    dst: StmtSRef
    kind: DepKind


@dataclass(frozen=True)
class BlockScope:
    dependencies: list[Dependency]

    def get_deps_by_src(self, block: StmtSRef) -> list[Dependency]:
        return [dependency for dependency in self.dependencies if dependency.src is block]

    def get_deps_by_dst(self, block: StmtSRef) -> list[Dependency]:
        return [dependency for dependency in self.dependencies if dependency.dst is block]


class ScheduleState(ScheduleBase):
    """A module whose loops and blocks can be referred to. A `Schedule` is its own state."""

    @property
    def state(self) -> ScheduleState:
        return self

    def get_block_scope(self, block_sref: StmtSRef) -> BlockScope:
        """The dependences, buffer by buffer, between the outermost blocks inside a block."""
        scope = block_sref.site
        if not isinstance(scope, BlockSite):
            raise BadValueError("only a block that is still in the schedule has a scope")
        found = []
        for earlier, later in itertools.combinations(scope.blocks, 2):
            src, dst = (self._reference(self._identity(site)) for site in (earlier, later))
            a, b = earlier.block, later.block
            pairs = (a.writes, b.reads), (a.writes, b.writes), (a.reads, b.writes)
            for kind, (first, second) in zip(DepKind, pairs, strict=False):
                found += [Dependency(src, dst, kind) for r in first if touches(second, r.buffer)]
        return BlockScope(found)
