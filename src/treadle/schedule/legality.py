"""The conditions that several primitives share, and how a refusal is told."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from treadle import tir
from treadle.analysis.dependence import (
    carrying_loops,
    is_elementwise,
    is_single_assignment,
    is_stale,
    overwrites,
    starts_first,
)
from treadle.analysis.nest import BlockSite, LoopSite, Site, inside, touches
from treadle.analysis.reducers import NoReductionError, Reduction
from treadle.errors import ScheduleError
from treadle.ir.traversal import find
from treadle.schedule.handles import Version
from treadle.tir import Buffer, ForKind, IterVar

_SCOPES = ("global", "shared", "warp", "local", "wmma", "texture", "m16n8k8", "metal")


class RefusalError(ScheduleError):
    """Why a step is illegal, and the loops or blocks at fault."""

    def __init__(self, reason: str, *culprits: Site, brief: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.culprits, self.brief = reason, culprits, brief or reason

    def render(self, step: str, level: str) -> str:
        if level != "detail":
            return f"{step} is refused: {self.brief if level == 'fast' else '(not rendered)'}"
        text = f"{step} is refused: {self.reason}"
        if not self.culprits:
            return text
        marked = [s.block if isinstance(s, BlockSite) else s.stmt for s in self.culprits]
        return f"{text}\n\n{self.culprits[0].nest.func.script(obj_to_underline=marked)}"


def require(holds: bool, reason: str, *culprits: Site) -> None:
    """In `reason`, `{0}`, `{1}` and so on stand for the culprits."""
    if not holds:
        for position, site in enumerate(culprits):
            reason = reason.replace(f"{{{position}}}", str(site))
        raise RefusalError(reason, *culprits)


def reduction_of(site: BlockSite) -> Reduction:
    try:
        return Reduction.of(site.block)
    except NoReductionError as error:
        raise RefusalError(str(error).format(site), site) from None


def require_storage_scope(scope: str) -> None:
    known = isinstance(scope, str) and scope.partition(".")[0] in _SCOPES
    require(known, f"{scope!r} is no storage scope; these are {', '.join(_SCOPES)}")


def require_transparent(site: Site) -> None:
    require(site.is_transparent, "{0} holds statements that belong to no block", site)


def require_same_part(first: Site, *others: Site) -> None:
    """The init of a scope runs once and its body each time, so nothing moves between the two."""
    for other in others:
        reason = "one of {0} and {1} is in the init of {2}, and the other in its body"
        require(other.is_in_init == first.is_in_init, reason, first, other, first.scope)


def require_pipeline(version: Version, scope: BlockSite, vetted: Sequence[Site] = ()) -> None:
    """Each block of a scope reads finished values, made in its own iteration of shared loops.

    The caller answers for what the `vetted` blocks load in their bindings and predicates.
    """
    if not (vetted and scope.is_transparent_but(vetted)):
        require_transparent(scope)
    require(not version.rolled, "a rolling buffer passes values between iterations in {0}", scope)
    if (reader := version.stale_reader) is not None:
        reason = "{0} may read what an earlier iteration of a loop wrote, or an unfinished sum"
        require(False, reason, reader)
    if (reader := version.reader_of_unwritten) is not None:
        require(False, "{0} reads scratch memory that no block writes", reader)
    views = {view.buffer.data: view.source.buffer.data for view in scope.block.match_buffers}
    names: dict[tir.Var, Buffer] = {}
    for site in scope.blocks:
        for buffer in (region.buffer for region in (*site.block.reads, *site.block.writes)):
            first = names.setdefault(views.get(buffer.data, buffer.data), buffer)
            require(first is buffer, f"{first.name} and {buffer.name} share their memory", site)


def require_complete(site: BlockSite, reduction: bool = False) -> None:
    """The block alone defines what it writes, from buffers that are final when it runs.

    With `reduction`, it may do so by reducing. Such a block can run at another time, and again.
    """
    kind = "neither a complete block nor a reduction" if reduction else "not a complete block"
    prefix = f"{{0}} is {kind}:"
    reduces = site.block.init is not None
    require(reduction or not reduces, f"{prefix} it has an init", site)
    has_axes = bool(site.bindings(IterVar.CommReduce))
    require(reduces or not has_axes, f"{prefix} it reduces, but has no init", site)
    for buffer in site.outputs:
        require(overwrites(site, buffer), f"{prefix} it reads {buffer.name}, which it writes", site)
        for other in site.scope.blocks:
            writes = other is not site and touches(other.block.writes, buffer)
            require(not writes, f"{prefix} {{1}} writes {buffer.name} too", site, other)
            is_early = other.order < site.order and touches(other.block.reads, buffer)
            require(not is_early, f"{prefix} {{1}} reads {buffer.name} before it", site, other)
    require(is_single_assignment(site), f"{prefix} {_NOT_SINGLE}", site)
    require(not reduces or starts_first(site), f"{prefix} its init does not run first", site)
    for buffer in site.inputs:
        require_final(site, buffer)


_NOT_SINGLE = "the element that it writes is not proved to determine its spatial variables"


def require_final(reader: BlockSite, buffer: Buffer) -> None:
    """No element that a block reads changes afterwards."""
    for writer in reader.scope.writers(buffer):
        reason = f"{{1}} overwrites {buffer.name}, which {{0}} reads"
        require(writer.order < reader.order, reason, reader, writer)
        if writer.shared_loops(reader):
            require(is_single_assignment(writer), reason, reader, writer)


def require_always_right(reader: BlockSite, producers: Iterable[BlockSite]) -> None:
    """All that some producers write is right, and not just what one iteration of `reader` uses.

    A copy may take in more than its own producer made, and so spoil what it wrote before.
    """
    chain = list(producers)
    for producer in chain:
        reason = "{1} may overwrite what {0} reads, in a later iteration"
        require(not is_stale(producer), reason, reader, producer)
        chain += [p for p in producer.producers() if p not in chain and p.shared_loops(producer)]


def require_started(site: BlockSite) -> None:
    """The init of a reduction that turns out to be empty still runs at every spatial point."""
    if site.block.init is None:
        return
    facts, axes = site.scope.inner_facts(), site.block.iter_vars
    for axis in (axis for axis in axes if axis.iter_type == IterVar.DataPar):
        inside(facts, axis.var, axis.domain)
    doubtful = [axis.domain.extent for axis in axes if not facts.prove(axis.domain.extent > 0)]
    if not doubtful:
        return
    sizes = set(tir.variables(*doubtful))
    guards = (set(tir.variables(guard)) for guard in tir.op.conjuncts(site.stmt.predicate))
    cut_short = set().union(*(used for used in guards if used & sizes))
    spatial = set(tir.variables(*site.bindings(IterVar.DataPar).values()))
    for loop in (loop for loop in site.reduction_loops if loop.var in spatial):
        reason = "where {0} has nothing to reduce, {1} would skip its init: decompose it first"
        require(facts.prove(loop.stmt.extent > 0) and loop.var not in cut_short, reason, site, loop)


def require_init_fed(site: BlockSite, buffer: Buffer, loops: Sequence[LoopSite]) -> None:
    """A buffer that is written inside `loops` is there for an init that reads it."""
    init = site.block.init
    if init is None or not any(load.buffer is buffer for load in find(tir.BufferLoad, init)):
        return
    for loop in (loop for loop in site.reduction_loops if loop in loops):
        reason = f"the init of {{0}} reads {buffer.name}, even where {{1}} is empty"
        require(loop.facts().prove(loop.stmt.extent > 0), reason, site, loop)


def is_private(version: Version, loop: LoopSite, buffer: Buffer) -> bool:
    """Whether each iteration of a loop could have a buffer of its own, which lowering gives it."""
    users = [site for site, _ in loop.scope.accesses(buffer)]
    return (
        loop.scope.allocates(buffer)
        and loop.scope.is_transparent
        and all(loop.encloses(site) for site in users)
        and overwrites(users[0], buffer)
        and all(loop.encloses(inner) for site in users for inner in site.reduction_loops)
        and version.stale_reader is None
        and not version.rolled
    )


def written_under(loop: LoopSite) -> list[Buffer]:
    return list(dict.fromkeys(buffer for site in loop.blocks for buffer in site.outputs))


def require_independent(version: Version, loop: LoopSite, buffers: Iterable[Buffer]) -> None:
    """The iterations of a loop can run at once, as far as some buffers go."""
    require_transparent(loop)
    for buffer in buffers:
        if not is_private(version, loop, buffer) and carrying_loops([loop], buffer):
            reason = f"two iterations of {{0}} may touch one element of {buffer.name}"
            require(False, f"{reason}, which {{1}} writes", loop, loop.writers(buffer)[0])


def is_concurrent(loop: LoopSite) -> bool:
    """Whether a loop's iterations run at once, with no way to wait for each other."""
    thread = loop.stmt.thread_binding
    if thread is not None:
        return thread.thread_tag.startswith("blockIdx")
    return loop.stmt.kind in (ForKind.PARALLEL, ForKind.VECTORIZED)


def newly_shared(old: Version, new: Version) -> list[Buffer]:
    """The buffers that were private to a concurrent loop, and that a step gave to a new block."""
    added = [site for identity, site in new.sites.items() if identity not in old.sites]
    blocks = (site.block for site in added if isinstance(site, BlockSite))
    used = {region.buffer for block in blocks for region in (*block.reads, *block.writes)}
    return [
        buffer
        for loop in (old.nest.sites if used else ())
        if isinstance(loop, LoopSite) and is_concurrent(loop)
        for buffer in written_under(loop)
        if buffer in used and is_private(old, loop, buffer)
    ]


def require_no_race(
    version: Version, buffers: Sequence[Buffer], exempt: Container[tir.Var] = ()
) -> None:
    for loop in version.nest.sites if buffers else ():
        if isinstance(loop, LoopSite) and is_concurrent(loop) and loop.var not in exempt:
            require_independent(version, loop, [b for b in buffers if loop.writers(b)])


def require_intermediate(site: BlockSite, buffer: Buffer) -> None:
    reason = f"{{0}} is an output block: {buffer.name} is used outside its scope"
    require(site.scope.allocates(buffer), reason, site)


def require_elementwise(site: BlockSite, buffer: Buffer) -> None:
    require(
        is_elementwise(site, buffer), f"{{0}} takes a view or the address of {buffer.name}", site
    )


def require_defined(site: BlockSite, buffer: Buffer) -> None:
    """A buffer is a parameter or a block's allocation, and nothing else names its memory."""
    is_own = any(other.allocates(buffer) for other in site.nest.blocks)
    is_own |= any(buffer is param for param in site.nest.func.buffer_map.values())
    regions = (r for other in site.nest.blocks for r in (*other.block.reads, *other.block.writes))
    is_alone = all(r.buffer is buffer for r in regions if r.buffer.data is buffer.data)
    require(is_own and is_alone, f"{buffer.name} is, or has, a view of other memory", site)
