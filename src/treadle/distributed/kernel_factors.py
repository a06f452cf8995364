"""The factors of a kernel, from its accesses; and the kernel for one device's part of them.

A loop and an axis are in one class if equal blocks of the loop touch only the matching blocks of
the axis. A class is a factor if nothing else tells its blocks apart: then the same code on shorter
loops and smaller buffers computes any run of blocks.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle import tir
from treadle.analysis.effects import first_effect
from treadle.analysis.nest import BlockSite, Nest
from treadle.arith import Facts
from treadle.distributed.classes import AxisClasses
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite, walk
from treadle.relax.op.factors import Factor
from treadle.relax.op.spreading import has_enough
from treadle.schedule.legality import RefusalError, reduction_of
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Shape
from treadle.tir import Buffer, BufferLoad, BufferStore, PrimExpr, Var
from treadle.tir.specialization import renew_defs

_REDUCTIONS: dict[type, str] = {tir.Add: "sum", tir.Mul: "prod", tir.Min: "min", tir.Max: "max"}
_UNDERSTOOD = tir.SeqStmt, tir.IfThenElse, tir.AssertStmt, tir.LetStmt, tir.Evaluate


class _OpaqueError(Exception):
    """The kernel may touch memory in a way that its loads and stores do not show."""


@dataclass(frozen=True)
class _Context:
    facts: Facts
    loops: Mapping[Var, PrimExpr] = field(default_factory=dict)
    """The extent of each loop around."""
    reducing: Mapping[Var, str] = field(default_factory=dict)
    """Those of the loops whose partial results can be combined afterwards."""


@dataclass(frozen=True, eq=False)
class KernelFactor(Factor):
    members: Sequence[Hashable] = ()
    """Its loops' variables, and its axes as (buffer, position)."""


class KernelAnalysis:
    """For a kernel that reads its first `inputs` parameters, and writes its other buffers."""

    def __init__(self, kernel: tir.PrimFunc, inputs: int) -> None:
        self.kernel, self._inputs = kernel, inputs
        self.buffers = [kernel.buffer_map[p] for p in kernel.params if p in kernel.buffer_map]
        self._classes = AxisClasses()
        self._extents: dict[Hashable, PrimExpr] = {}
        self._loop_of: dict[Var, Var] = {}
        """For each variable of a block that runs just as a loop does."""
        self._barred: set[Hashable] = set()
        self._apart: list[Sequence[Hashable]] = []
        """No two of one of these may be in one class: a nest of loops, or a buffer's axes."""
        self._reductions: dict[Hashable, str] = {}
        self._nest = Nest(kernel)
        try:
            self._read()
        except _OpaqueError:
            self._extents.clear()

    def _read(self) -> None:
        if any(p not in self.kernel.buffer_map for p in self.kernel.params[: len(self.buffers)]):
            raise _OpaqueError
        for buffer in self.buffers:
            self._declare(buffer)
        stack: list[tuple[Node, _Context]] = [(self.kernel.body, _Context(self._nest.facts))]
        while stack:
            stack += self._visit(*stack.pop())

    def _declare(self, buffer: Buffer) -> None:
        if buffer.strides or not shapes.is_constant(buffer.elem_offset, 0):
            raise _OpaqueError
        self._apart.append(axes := [(buffer, axis) for axis in range(len(buffer.shape))])
        self._extents.update(zip(axes, shapes.wide(buffer.shape), strict=True))

    def _visit(self, node: Node, at: _Context) -> list[tuple[Node, _Context]]:
        children = [] if node.is_atom else node.children()
        match node:
            case tir.For():
                [extent] = shapes.wide([node.extent])
                self._extents[node.loop_var] = extent
                self._apart.append([*at.loops, node.loop_var])
                if not shapes.is_constant(node.min, 0) or node.step is not None:
                    self._barred.add(node.loop_var)
                facts = at.facts.copy().bind(node.loop_var, node.domain)
                inside = _Context(facts, {**at.loops, node.loop_var: extent})
                return [(node.min, at), (node.extent, at), (node.body, inside)]
            case tir.BlockRealize():
                return self._enter(node, at)
            case BufferLoad() | BufferStore():
                children = self._access(node, at)
            case Var():
                if node.dtype.is_handle:
                    raise _OpaqueError
                self._barred.add(self._loop_of.get(node, node))
            case tir.Call() if first_effect(tir.PrimFunc([], tir.Evaluate(node))):
                raise _OpaqueError
            case tir.Stmt() if not isinstance(node, _UNDERSTOOD):
                raise _OpaqueError
        return [(child, at) for child in children]

    def _enter(self, realize: tir.BlockRealize, at: _Context) -> list[tuple[Node, _Context]]:
        block = realize.block
        parts: list[Node] = [realize.predicate]
        if block.match_buffers:
            raise _OpaqueError
        for buffer in block.alloc_buffers:
            self._declare(buffer)
            parts += buffer.shape  # which may depend on a loop
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            loop = self._loop_of.get(value, value) if isinstance(value, Var) else None
            spans = loop in at.loops and shapes.is_constant(axis.domain.min, 0)
            if loop is not None and spans and at.facts.equal(axis.domain.extent, at.loops[loop]):
                self._loop_of[axis.var] = loop
            else:
                parts.append(value)
                at = replace(at, facts=at.facts.copy().bind(axis.var, axis.domain))
        inside = replace(at, reducing=self._reducing(realize))
        return [(part, inside) for part in [*parts, block.init, block.body] if part is not None]

    def _reducing(self, realize: tir.BlockRealize) -> dict[Var, str]:
        """The loops of a reduction whose target is the only output, and is no other's business."""
        [site] = (x for x in self._nest.sites if x.stmt is realize)
        assert isinstance(site, BlockSite)
        if realize.block.init is None or len(self.buffers) != self._inputs + 1:
            return {}
        try:
            reduction, output = reduction_of(site), self.buffers[-1]
        except RefusalError:
            return {}
        how = _REDUCTIONS.get(type(reduction.combiner.result[0]))
        elsewhere = walk(self.kernel.body, enter=lambda node: node is not realize)
        is_shared = any(
            isinstance(x, BufferLoad | BufferStore) and x.buffer is output for x in elsewhere
        )
        if how is None or is_shared or output.dtype.is_bool:
            return {}
        is_output = [target.buffer for target in reduction.targets] == [output]
        return {loop.var: how for loop in site.reduction_loops if is_output}

    def _access(self, access: BufferLoad | BufferStore, at: _Context) -> list[Node]:
        """Join what the indices relate. Give the parts of the access that remain to be seen."""
        buffer, joined = access.buffer, set()
        remaining: list[Node] = [access.predicate] if access.predicate is not None else []
        for axis, written in enumerate(access.indices):
            if (buffer, axis) not in self._extents:
                raise _OpaqueError
            index = tir.substitute(written, self._loop_of)
            if not find(BufferLoad, index) and index.dtype.lanes == 1:
                index = at.facts.simplify(index)
                loop, index = self._leading_loop(index, (buffer, axis), at)
                joined.add(loop)
            else:
                self._barred.add((buffer, axis))
            remaining.append(index)
        if isinstance(access, BufferStore):
            if any(buffer is given for given in self.buffers[: self._inputs]):
                raise _OpaqueError
            remaining.append(access.value)
            for loop in at.loops.keys() - joined:
                if loop in at.reducing:
                    self._reductions[loop] = at.reducing[loop]
                else:  # its iterations meet in one element
                    self._barred.add(loop)
        return remaining

    def _leading_loop(
        self, index: PrimExpr, axis: Hashable, at: _Context
    ) -> tuple[Var | None, PrimExpr]:
        """The loop whose blocks are those of the axis, and what else the index depends on."""
        facts, extent = at.facts, self._extents[axis]
        for loop in (var for var in tir.variables(index) if var in at.loops):
            count = at.loops[loop]
            if index is loop and facts.equal(count, extent):
                self._classes.join(count, loop, axis)
                return loop, shapes.ZERO
            steps, length = shapes.constants([count, extent]) or (0, 0)
            if not (steps and length):
                continue
            if length % steps == 0:
                rest = facts.simplify(index - loop * (stride := length // steps))
                if loop not in set(tir.variables(rest)) and facts.prove(
                    tir.op.all(rest >= 0, rest < stride)
                ):
                    self._classes.join(count, loop, axis)
                    return loop, rest
            elif steps % length == 0 and facts.equal(index, loop // (steps // length)):
                self._classes.join(extent, loop, axis)
                return loop, shapes.ZERO
            elif steps % length == 0 and facts.equal(index, loop % length):
                self._classes.join(tir.index(steps // length), loop)
                index = shapes.ZERO
                break
        self._barred.add(axis)
        return None, index

    def factors(self, tensors: Sequence[Shape]) -> list[Factor]:
        """Those of a call on inputs and outputs of these extents."""
        if list(map(len, tensors)) != [len(buffer.shape) for buffer in self.buffers]:
            return []
        root, classes = self._classes.root, dict[Hashable, list[Hashable]]()
        for member in self._extents:
            classes.setdefault(root(member), []).append(member)
        spoiled = set(map(root, self._barred))
        for roots in ([*map(root, members)] for members in self._apart):
            spoiled.update(x for x in roots if roots.count(x) > 1)
        found = (self._factor(xs, tensors) for key, xs in classes.items() if key not in spoiled)
        return [factor for factor in found if factor]

    def _factor(self, members: Sequence[Hashable], tensors: Sequence[Shape]) -> Factor | None:
        size, inside = self._classes.count(members[0]), set(members)
        axes = [
            next((n for n in range(len(buffer.shape)) if (buffer, n) in inside), None)
            for buffer in self.buffers
        ]
        operands, results = axes[: self._inputs], axes[self._inputs :]
        reduction = next((self._reductions[x] for x in members if x in self._reductions), None)
        if size is None or set(operands) <= {None} or (set(results) == {None}) != bool(reduction):
            return None
        triples = zip(self.buffers, tensors, axes, strict=True)
        pairs = [(self._extents[b, n], given[n]) for b, given, n in triples if n is not None]
        if not isinstance(size, tir.IntImm):  # the kernel's own size, which the call gives a value
            size = pairs[0][1]
            pairs = [(size, given) for _, given in pairs]
        if not has_enough(size, 2) or not all(shapes.equal(*pair) for pair in pairs):
            return None
        return KernelFactor(size, operands, results, reduction, members)

    def local_kernel(
        self, parts: Mapping[Factor, int | None], tensors: Sequence[Shape]
    ) -> tuple[tir.PrimFunc, list[PrimExpr]]:
        """The kernel for one of so many equal parts of each factor; with None, for any part.

        It takes last the sizes of the whole that it still needs, whose values come with it.
        """
        extents: dict[Hashable, PrimExpr] = {}
        for factor, count in parts.items():
            assert isinstance(factor, KernelFactor)
            extents |= self._shortened(factor.members, count)
        extents |= {var: extents[loop] for var, loop in self._loop_of.items() if loop in extents}
        kernel = _resized(self.kernel, extents)
        extent_fields = [n for buffer in find(Buffer, kernel) for n in buffer.shape]
        defined = {*kernel.params, *(n for b in kernel.buffer_map.values() for n in b.shape)}
        needed = set(tir.variables(kernel.body, *extent_fields)) - defined
        values = {
            own: value
            for buffer, shape in zip(self.buffers, tensors, strict=True)
            for own, value in zip(buffer.shape, shape, strict=True)
            if own in needed
        }
        return renew_defs(kernel.replace(params=[*kernel.params, *values])), list(values.values())

    def _shortened(
        self, members: Sequence[Hashable], parts: int | None
    ) -> dict[Hashable, PrimExpr]:
        whole = {member: self._extents[member] for member in members}
        if parts is not None:
            return {member: extent // parts for member, extent in whole.items()}
        given = [x[0].shape[x[1]] for x in members if isinstance(x, tuple) and x[0] in self.buffers]
        if shapes.constants(list(whole.values())) is None:
            return dict.fromkeys(members, tir.SizeVar("part", given[0].dtype))
        sizes = {extent: tir.SizeVar("part", extent.dtype) for extent in given}
        return {
            member: sizes[extent] if extent in sizes else sizes[given[0]] * extent // given[0]
            for member, extent in whole.items()
        }


def _resized(kernel: tir.PrimFunc, extents: Mapping[Hashable, PrimExpr]) -> tir.PrimFunc:
    """The kernel with other extents for some loops, variables of blocks and axes."""

    def new(member: Hashable, old: PrimExpr) -> PrimExpr:
        return extents[member].astype(old.dtype) if member in extents else old

    def shorten(node: Node) -> Node | None:
        match node:
            case tir.For():
                return node.replace(extent=new(node.loop_var, node.extent))
            case tir.Block():
                return node.replace(iter_vars=[shorten_axis(x) for x in node.iter_vars])
            case tir.BufferRegion(buffer=buffer):
                sides = zip(node.region, buffer.shape, strict=True)
                return node.replace(
                    region=[
                        tir.Range(new((buffer, n), extent))
                        if (buffer, n) in extents and shapes.equal(side.extent, extent)
                        else side
                        for n, (side, extent) in enumerate(sides)
                    ]
                )
        return None

    def shorten_axis(axis: tir.IterVar) -> tir.IterVar:
        extent = new(axis.var, axis.domain.extent)
        return axis.replace(dom=tir.Range(extent)) if axis.var in extents else axis

    buffers = {
        buffer: buffer.replace(shape=[new((buffer, n), x) for n, x in enumerate(buffer.shape)])
        for buffer in {member[0] for member in extents if isinstance(member, tuple)}
    }
    result: tir.PrimFunc = tir.substitute(rewrite(kernel, shorten), buffers)
    return result
