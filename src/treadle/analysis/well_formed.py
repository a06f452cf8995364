"""Whether TensorIR defines each variable once, and uses it only where it is in scope."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.diagnostics import Problem
from treadle.ir.module import IRModule
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import Steps, trampoline
from treadle.tir import Buffer, Var

_THREAD_KEYS = ("thread_extent", "virtual_thread")


class _Scopes:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.redefinitions = 0
        self.undefined: dict[Var, None] = {}
        self._live: dict[Var, int] = {}
        """For each variable in scope, how many blocks with variables are around its definition."""
        self._loops: set[Var] = set()
        self._definers: dict[Var, Node] = {}
        self._threads: set[Var] = set()
        self._depth = 0

    def _report(self, node: Node, problem: str) -> None:
        self.problems.append(Problem(problem, node.span))

    def function(self, func: tir.PrimFunc) -> Steps[None]:
        self._threads = set()
        buffers = func.buffer_map.values()
        defined = [*func.params, *self._implied(buffers, func.params)]
        yield self._within(func, defined, [*_layouts(buffers), func.body])

    def _visit(self, node: Node, owner: Node) -> Steps[None]:
        match node:
            case Var():
                self._use(node, owner)
            case tir.For():
                yield self._each([node.min, node.extent, node.step], node)
                self._loops.add(node.loop_var)
                yield self._within(node, [node.loop_var], [node.body])
            case tir.LetStmt() | tir.Let():
                yield self._visit(node.value, node)
                yield self._within(node, [node.var], [node.body])
            case tir.Allocate() | tir.AllocateConst():
                yield self._each(node.extents, node)
                yield self._within(node, [node.buffer_var], [node.body])
            case tir.AttrStmt():
                yield self._attribute(node)
            case tir.Block():
                yield self._block(node)
            case tir.Reduce():
                parts = [*node.source, node.condition, *node.init]
                yield self._within(node, [axis.var for axis in node.axis], parts)
            case _ if not node.is_atom:
                yield self._each(node.children(), node if isinstance(node, tir.Stmt) else owner)

    def _each(self, parts: Iterable[Node | None], owner: Node) -> Steps[None]:
        for part in parts:
            if isinstance(part, Var):
                self._use(part, owner)
            elif part is not None and not part.is_atom:
                yield self._visit(part, owner)

    def _attribute(self, node: tir.AttrStmt) -> Steps[None]:
        defined: list[Var] = []
        if node.attr_key in _THREAD_KEYS and isinstance(node.node, tir.IterVar):
            defined = [] if node.node.var in self._live else [node.node.var]
            if node.node.var in self._threads:  # a function may launch one thread many times
                self._definers.pop(node.node.var, None)
            self._threads.update(defined)
        elif node.attr_key == "buffer_bind_scope" and isinstance(node.node, Sequence):
            defined = self._implied(node.node[:1])
        yield self._visit(node.value, node)
        yield self._within(node, defined, [node.body])

    def _block(self, block: tir.Block) -> Steps[None]:
        yield self._each((axis.dom for axis in block.iter_vars), block)
        views = [view.buffer for view in block.match_buffers]
        defined = [axis.var for axis in block.iter_vars] + [b.data for b in block.alloc_buffers]
        defined += self._implied(views, defined)
        signature = [*block.reads, *block.writes, *(view.source for view in block.match_buffers)]
        layouts = _layouts([*block.alloc_buffers, *views])
        self._depth += bool(block.iter_vars)
        yield self._within(block, defined, [*signature, *layouts, block.init, block.body])
        self._depth -= bool(block.iter_vars)

    def _implied(self, buffers: Iterable[Buffer], known: Iterable[Var] = ()) -> list[Var]:
        """The variables that matching some buffers defines: fields that are nothing else."""
        fields = (part for b in buffers for part in (b.data, *_layouts([b])))
        taken = {*known, *self._live}
        return list(dict.fromkeys(v for v in fields if isinstance(v, Var) and v not in taken))

    def _within(
        self, definer: Node, variables: Sequence[Var], parts: Iterable[Node | None]
    ) -> Steps[None]:
        fresh = [var for var in variables if self._define(var, definer)]
        yield self._each(parts, definer)
        for var in fresh:
            del self._live[var]

    def _define(self, var: Var, definer: Node) -> bool:
        first, is_nested = self._definers.get(var), var in self._live
        repeats = (
            isinstance(first, tir.Let)
            and isinstance(definer, tir.Let)
            and structural_equal(first.value, definer.value)
        )
        if first is not None and not repeats:
            self.redefinitions += 1
            self._report(
                definer,
                f"TIR is ill-formed, due to multiple {'nested ' * is_nested}definitions of "
                f"variable {var.name}. It was first defined at {_place(first)}, and was "
                f"{'later ' * (not is_nested)}re-defined at {_place(definer)}",
            )
        self._definers.setdefault(var, definer)
        self._live.setdefault(var, self._depth)
        return not is_nested

    def _use(self, var: Var, owner: Node) -> None:
        if var not in self._live:
            self.undefined[var] = None
            ended = ", where it is no longer in-scope." if var in self._definers else ""
            self._report(
                owner, f"Invalid use of undefined variable {var.name} at {_place(owner)}{ended}"
            )
        elif var in self._loops and self._live[var] < self._depth:
            self._report(
                owner,
                f"{_place(owner)} uses the loop variable {var.name} inside a block that has "
                "variables of its own: bind one of those to it",
            )


def _layouts(buffers: Iterable[Buffer]) -> Iterator[tir.PrimExpr]:
    return (part for b in buffers for part in (*b.shape, *b.strides, b.elem_offset))


def _place(node: Node) -> str:
    name = f" {node.name_hint!r}" if isinstance(node, tir.Block) else ""
    line = "" if node.span is None else f" on line {node.span.line}"
    return f"the {type(node).__name__}{name}{line}"


def _checked(program: tir.PrimFunc | IRModule) -> _Scopes:
    scopes = _Scopes()
    for func in program.functions.values() if isinstance(program, IRModule) else [program]:
        if isinstance(func, tir.PrimFunc):
            trampoline(scopes.function(func))
    return scopes


def problems(program: tir.PrimFunc | IRModule) -> list[Problem]:
    """What is wrong with the variables of a PrimFunc, or of those of a module."""
    return _checked(program).problems


def verify_well_formed(obj: tir.PrimFunc | IRModule, assert_mode: bool = True) -> bool:
    """Whether there are no `problems`. In `assert_mode` the first of them is raised."""
    found = problems(obj)
    if found and assert_mode:
        raise BadValueError(found[0])
    return not found


def verify_ssa(func: tir.PrimFunc) -> bool:
    """Whether no variable is defined twice, unless by `Let`s of one value."""
    return not _checked(func).redefinitions


def undefined_vars(node: tir.Stmt | tir.PrimExpr, defs: Sequence[Var] | None = None) -> list[Var]:
    """The variables that are used and not defined, in order, but for those of `defs`."""
    scopes = _Scopes()
    trampoline(scopes._within(node, defs or (), [node]))
    return list(scopes.undefined)
