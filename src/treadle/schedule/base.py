"""What every primitive stands on: handles, edits that commit all or nothing, and the trace."""

from __future__ import annotations

import copy
import functools
import random
import reprlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from treadle import tir
from treadle.analysis.nest import BlockSite, LoopSite, Nest, Site
from treadle.arith import Facts
from treadle.errors import BadIndexError, BadTypeError, BadValueError, CheckError, ScheduleError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.schedule.arguments import checker
from treadle.schedule.edits import Edit, edited, site_of
from treadle.schedule.handles import (
    INLINE,
    STAY,
    BlockRV,
    ExprRV,
    Handle,
    Identity,
    LoopRV,
    Version,
)
from treadle.schedule.legality import RefusalError, newly_shared, require, require_no_race
from treadle.schedule.trace import InstructionKind, Trace

S = TypeVar("S", bound="ScheduleBase")
P = ParamSpec("P")
R = TypeVar("R")
BufferName = tuple[str, int] | str | tir.Buffer
"""One of a block's buffers: `("read", 0)`, `("write", 1)`, its name, or itself."""


def primitive(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Make a method a step: it goes into the trace, or else is refused and changes nothing."""
    return _step(method, InstructionKind(method, is_pure=False))


def query(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """A primitive that changes no function, so that a trace may drop it if its result is unused."""
    return _step(method, InstructionKind(method, is_pure=True))


def _step(method: Callable[..., Any], kind: InstructionKind) -> Callable[..., Any]:
    blocks = [p.name for p in kind.inputs if "BlockRV | str" in p.annotation]

    @functools.wraps(method)
    def step(sch: ScheduleBase, *args: Any, **kwargs: Any) -> Any:
        bound = kind.signature.bind(sch, *args, **kwargs)
        bound.apply_defaults()
        for parameter in kind.parameters:
            given = bound.arguments[parameter.name]
            for value in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
                if not checker(parameter.annotation)(value):
                    raise BadTypeError(
                        f"{kind.method_name} takes {parameter.name}: {parameter.annotation}, "
                        f"not {reprlib.repr(value)}"
                    )
        versions, length, outer = sch._versions, len(sch.trace.insts), sch._arguments
        try:
            for name in blocks:
                bound.arguments[name] = sch._with_names_resolved(bound.arguments[name])
            sch._arguments = arguments = dict(bound.arguments)
            result = method(*bound.args, **bound.kwargs)
        except BaseException as error:
            sch._versions = versions
            del sch.trace.insts[length:]
            if isinstance(error, RefusalError):
                raise ScheduleError(error.render(kind.method_name, sch._render_level)) from None
            raise
        finally:
            sch._arguments = outer
        if not outer:  # a step that another takes is a part of that one
            outputs = result if kind.returns_list else [] if result is None else [result]
            sch.trace.append(kind.instruction(arguments, outputs), arguments.get("decision"))
        return result

    return step


class StmtSRef(Handle):
    """A loop or a block of one schedule, as it is now."""

    def __init__(self, sch: ScheduleBase, identity: Identity) -> None:
        self._sch, self._identity = sch, identity

    @property
    def site(self) -> Site | None:
        return self._sch._versions[self._identity.function].sites.get(self._identity)

    @property
    def stmt(self) -> tir.Stmt | None:
        site = self.site
        return site.block if isinstance(site, BlockSite) else None if site is None else site.stmt

    @property
    def parent(self) -> StmtSRef | None:
        parent = self.site and self.site.parent
        return None if parent is None else self._sch._reference(self._sch._identity(parent))


class ScheduleBase:
    def __init__(
        self,
        mod: tir.PrimFunc | IRModule,
        *,
        seed: int | None = None,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        """A refusal shows the function, only its reason, or nothing, by `error_render_level`.

        Steps are checked whatever `debug_mask` and `enable_check` say.
        """
        if not isinstance(mod, tir.PrimFunc | IRModule):
            raise BadTypeError(
                f"a schedule takes a PrimFunc or an IRModule, not {type(mod).__name__}"
            )
        if not (isinstance(debug_mask, int) or debug_mask in ("all", "none")):
            raise BadValueError(f'debug_mask is "all", "none" or an integer, not {debug_mask!r}')
        if error_render_level not in ("detail", "fast", "none"):
            raise BadValueError(
                f'error_render_level is "detail", "fast" or "none", not {error_render_level!r}'
            )
        self._module = mod.clone() if isinstance(mod, IRModule) else IRModule({"main": mod})
        self._versions: Mapping[str, Version] = {
            var.name_hint: Version.of(var.name_hint, func)
            for var, func in self._module.functions.items()
            if isinstance(func, tir.PrimFunc)
        }
        names = list(self._versions)
        self._working_on = "main" if "main" in names else names[0] if len(names) == 1 else None
        self._render_level = error_render_level
        self._random = random.Random(seed)
        self._handles: dict[Handle, Identity] = {}
        self._samples: dict[tir.Var, tir.PrimExpr] = {}
        self._references: dict[Identity, StmtSRef] = {}
        self._arguments: dict[str, Any] = {}
        """Those of the step under way. It may put them in the form that the trace is to keep."""
        self.trace = Trace([], {})

    @property
    def mod(self) -> IRModule:
        """The module as it is now. Later steps leave it alone."""
        module = self._module.clone()
        for name, version in self._versions.items():
            module[name] = version.nest.func
        return module

    @property
    def func_working_on(self) -> GlobalVar | None:
        return None if self._working_on is None else self._module.get_global_var(self._working_on)

    def work_on(self, func_name: str) -> None:
        """Choose the function in which blocks are found by name."""
        self._working_on = self._version_named(func_name).name

    def copy(self) -> Self:
        """An independent schedule, in which the handles made so far work too."""
        other = copy.copy(self)
        other._handles, other._samples = self._handles.copy(), self._samples.copy()
        other._references, other._random = {}, random.Random(self.fork_seed())
        other.trace = Trace(self.trace.insts, self.trace.decisions)
        return other

    def seed(self, seed: int) -> None:
        self._random.seed(seed)

    def fork_seed(self) -> int:
        return self._random.randrange(1, 2**31)

    def show(self, *args: Any, **kwargs: Any) -> None:
        self.mod.show(*args, **kwargs)
        self.trace.show()

    @overload
    def get(self, rand_var_or_sref: BlockRV) -> tir.Block: ...
    @overload
    def get(self, rand_var_or_sref: LoopRV) -> tir.For: ...
    @overload
    def get(self, rand_var_or_sref: ExprRV) -> int: ...
    @overload
    def get(self, rand_var_or_sref: StmtSRef) -> tir.Stmt | None: ...
    def get(self, rand_var_or_sref: Handle | ExprRV) -> tir.Stmt | int | None:
        """The block, loop or number that a handle stands for."""
        if isinstance(rand_var_or_sref, tir.PrimExpr):
            value = self._value(rand_var_or_sref)
            if not isinstance(value, tir.IntImm):
                raise BadIndexError(f"{rand_var_or_sref} was not sampled by this schedule")
            return value.value
        return self.get_sref(rand_var_or_sref).stmt

    def get_sref(self, rand_var_or_stmt: Handle | tir.Stmt) -> StmtSRef:
        if isinstance(rand_var_or_stmt, StmtSRef):
            return rand_var_or_stmt
        if not isinstance(rand_var_or_stmt, tir.Stmt):
            return self._reference(self._identity(self._site(rand_var_or_stmt)))
        references = (self._reference(i) for v in self._versions.values() for i in v.identities)
        found = next((ref for ref in references if ref.stmt is rand_var_or_stmt), None)
        if found is None:
            raise BadIndexError("this statement is no loop or block of the schedule")
        return found

    def remove_rv(self, rand_var: Handle | tir.Var) -> None:
        table: dict[Any, Any] = self._samples if isinstance(rand_var, tir.Var) else self._handles
        if table.pop(rand_var, None) is None:
            raise BadIndexError("this handle does not belong to the schedule")

    @query
    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        """The one block of that name."""
        version = self._version_named(func_name)
        self._arguments["func_name"] = version.name
        blocks = version.nest.blocks
        found = [site for site in blocks if site.block.name_hint == name]
        if not found:
            names = [site.block.name_hint for site in blocks]
            raise RefusalError(
                f"Cannot find a block with the name: {name}. {version.name} has {names}",
                brief="Cannot find a block with the specified name",
            )
        require(len(found) == 1, f"{len(found)} blocks have the name {name!r}", *found)
        return self._block_rv(found[0])

    # From handles to sites, and back

    def _version_named(self, name: str | None) -> Version:
        name = name or self._working_on
        if name is None:
            raise BadValueError(
                "the schedule does not know which function to be working on: call `work_on` with "
                f"one of {list(self._versions)}"
            )
        if name not in self._versions:
            raise BadValueError(f"there is no PrimFunc {name!r} among {list(self._versions)}")
        return self._versions[name]

    def _version(self, site: Site) -> Version:
        return next(version for version in self._versions.values() if version.nest is site.nest)

    def _identity(self, site: Site) -> Identity:
        return self._version(site).identities[site.order]

    def _is_whole(self, site: BlockSite) -> bool:
        identity = self._identity(site)
        return identity.is_whole and identity not in self._version(site).partial

    def _reference(self, identity: Identity) -> StmtSRef:
        return self._references.setdefault(identity, StmtSRef(self, identity))

    def _with_names_resolved(self, blocks: Any) -> Any:
        if isinstance(blocks, list | tuple):
            return list(map(self._with_names_resolved, blocks))
        return self.get_block(blocks) if isinstance(blocks, str) else blocks

    def _site(self, handle: object, kind: type | tuple[type, ...] = (LoopRV, BlockRV)) -> Site:
        if not isinstance(handle, kind):
            expected = kind.__name__ if isinstance(kind, type) else "LoopRV or a BlockRV"
            raise BadTypeError(f"expected a {expected}, not {type(handle).__name__}")
        assert isinstance(handle, Handle)
        if handle not in self._handles:
            raise BadIndexError(f"this {type(handle).__name__} does not belong to the schedule")
        identity = self._handles[handle]
        require(identity not in (STAY, INLINE), "this sampled location is not a loop")
        site = self._versions[identity.function].sites.get(identity)
        if site is None:
            raise ScheduleError(
                f"an earlier step has removed what this {type(handle).__name__} named"
            )
        require(isinstance(site.nest.sites[0], BlockSite), "the function has no root block")
        return site

    def _loop(self, handle: LoopRV) -> LoopSite:
        site = self._site(handle, LoopRV)
        assert isinstance(site, LoopSite)
        return site

    def _block(self, handle: BlockRV | str, root: bool = False) -> BlockSite:
        site = self._site(handle, BlockRV)
        assert isinstance(site, BlockSite)
        require(root or site.parent is not None, "this cannot be done to the root block", site)
        return site

    def _block_rv(self, site: BlockSite) -> BlockRV:
        self._handles[handle := BlockRV()] = self._identity(site)
        return handle

    def _loop_rv(self, site: LoopSite) -> LoopRV:
        self._handles[handle := LoopRV()] = self._identity(site)
        return handle

    def _new_loops(self, nest: Nest, variables: Iterable[tir.Var]) -> list[LoopRV]:
        loops = {site.var: site for site in nest.sites if isinstance(site, LoopSite)}
        return [self._loop_rv(loops[var]) for var in variables]

    def _new_block(self, nest: Nest, block: tir.Block) -> BlockRV:
        return self._block_rv(site_of(nest, block))

    def _value(self, number: ExprRV | int) -> tir.PrimExpr:
        """A number or an expression, with what was sampled put in."""
        value = tir.convert(number)
        if self._samples and not isinstance(value, tir.IntImm):
            return Facts().simplify(tir.substitute(value, self._samples))  # type: ignore[no-any-return]
        return value

    def _region(self, site: BlockSite, buffer: BufferName) -> tir.BufferRegion:
        """The region of a block that names a buffer. The trace keeps it by its position."""
        signature = {"read": site.block.reads, "write": site.block.writes}
        places = {(k, i): r for k, regions in signature.items() for i, r in enumerate(regions)}
        if isinstance(buffer, str | tir.Buffer):
            found = (at for at, r in places.items() if buffer in (r.buffer, r.buffer.name))
            place = max(found, default=None)
        else:
            place = tuple(buffer) if isinstance(buffer, Sequence) else None  # type: ignore[assignment]
        if place not in places:
            known = {at: region.buffer.name for at, region in places.items()}
            wanted = buffer.name if isinstance(buffer, tir.Buffer) else buffer
            raise CheckError(f"{site} has no buffer {wanted!r}; it has {known}")
        self._arguments["buffer"] = place
        return places[place]

    def _indexed_region(self, site: BlockSite, kind: str, parameter: str) -> tir.BufferRegion:
        """The region that an argument picks from the block's reads or writes."""
        regions = site.block.reads if kind == "read" else site.block.writes
        wanted = self._arguments[parameter]
        wanted = wanted.value if isinstance(wanted, tir.IntImm) else wanted
        found = [k for k, r in enumerate(regions) if wanted in (k, r.buffer, r.buffer.name)]
        names = [region.buffer.name for region in regions]
        shown = wanted.name if isinstance(wanted, tir.Buffer) else wanted
        require(bool(found), f"{site} {kind}s {names}, among which is no buffer {shown!r}", site)
        self._arguments[parameter] = found[0]
        return regions[found[0]]

    # Editing

    def _accepts(self, steps: Callable[[], object]) -> bool:
        """Whether some steps would be accepted. Either way, they leave no mark."""
        versions, length, level = self._versions, len(self.trace.insts), self._render_level
        self._render_level = "none"
        try:
            steps()
        except ScheduleError:
            return False
        finally:
            self._versions, self._render_level = versions, level
            del self.trace.insts[length:]
        return True

    def _commit(
        self,
        edits: Mapping[Site, Edit],
        *,
        heirs: Mapping[Site, tir.Block] | None = None,
        moved: Iterable[tir.Buffer] = (),
        partial: Sequence[tir.Block] = (),
    ) -> Nest:
        """Edit a function. Concurrent loops are checked again for races on the `moved` buffers.

        A loop outside the scopes of the edits is not, since it sees the same blocks as before.
        """
        version = self._version(next(iter(edits)))
        around = [set(site.scope.ancestors()) for site in edits]
        outside = {x.var for x in set.intersection(*around) if isinstance(x, LoopSite)}
        return self._replace(version, edited(version.nest, edits), heirs, moved, partial, outside)

    def _replace(
        self,
        version: Version,
        func: tir.PrimFunc,
        heirs: Mapping[Site, tir.Block] | None = None,
        moved: Iterable[tir.Buffer] = (),
        partial: Sequence[tir.Block] = (),
        outside: Container[tir.Var] = (),
    ) -> Nest:
        successor = version.successor(func, heirs or {}, partial)
        self._versions = {**self._versions, version.name: successor}
        buffers = list(dict.fromkeys([*moved, *newly_shared(version, successor)]))
        require_no_race(successor, buffers, outside)
        return successor.nest
