"""What a PrimFunc costs, as read from its text: arithmetic, and scratch memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from treadle import tir
from treadle.analysis.nest import size_facts
from treadle.arith import Facts
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, find, trampoline
from treadle.tir import PrimExpr, builtin


def _kernels(mod: IRModule) -> dict[str, tir.PrimFunc]:
    return {v.name_hint: f for v, f in mod.functions.items() if isinstance(f, tir.PrimFunc)}


def _at_most(extent: PrimExpr, facts: Facts) -> int:
    if math.isinf(most := facts.bounds(extent)[1]):
        raise BadValueError(f"the extent {extent} has no constant bound: `specialize` its sizes")
    return max(int(most), 0)


def estimate_tir_flops(stmt_or_mod: tir.Stmt | tir.PrimFunc | IRModule) -> float:
    """How many binary operations run at most, those on indices and in an `init` aside.

    A function's attribute `estimated_flops` is taken at its word.
    """
    if isinstance(stmt_or_mod, IRModule):
        return float(sum(map(estimate_tir_flops, _kernels(stmt_or_mod).values())))
    if isinstance(stmt_or_mod, tir.Stmt):
        return float(trampoline(_operations(stmt_or_mod, Facts())))
    if "estimated_flops" in stmt_or_mod.attrs:
        return float(stmt_or_mod.attrs["estimated_flops"])
    return float(trampoline(_operations(stmt_or_mod.body, size_facts(stmt_or_mod))))


def _operations(node: Node, facts: Facts) -> Steps[int]:
    def each(parts: Iterable[Node | None]) -> Steps[list[int]]:
        counts = []
        for part in parts:
            counts.append(0 if part is None else (yield _operations(part, facts)))
        return counts

    match node:
        case tir.For():
            once = yield _operations(node.body, facts.within_loops([(node.loop_var, node.domain)]))
            step = 1 if node.step is None else max(facts.bounds(node.step)[0], 1)
            return int(once and once * math.ceil(_at_most(node.extent, facts) / step))
        case tir.While():
            raise BadValueError("the operations of a `while` loop cannot be counted")
        case tir.BlockRealize():
            axes = ((axis.var, axis.domain) for axis in node.block.iter_vars)
            return int((yield _operations(node.block.body, facts.within_loops(axes))))
        case tir.Allocate() | tir.DeclBuffer() | tir.AttrStmt() | tir.AssertStmt():
            return int((yield _operations(node.body, facts)))
        case tir.BufferStore():
            return int((yield _operations(node.value, facts)))
        case tir.IfThenElse():
            return int(max((yield each([node.then_case, node.else_case]))))
        case tir.Call() if node.op is builtin.IF_THEN_ELSE:
            return int(max((yield each(node.args[1:]))))
        case tir.BufferLoad() | tir.CmpExpr():
            return 0
    is_counted = isinstance(node, tir.BinaryOpExpr) and not node.dtype.is_bool
    own = node.dtype.lanes if is_counted else 0  # type: ignore[attr-defined]
    return own if node.is_atom else own + int(sum((yield each(node.children()))))


def calculate_allocated_bytes(func_or_mod: tir.PrimFunc | IRModule) -> dict[str, dict[str, int]]:
    """For each function and each scope, the most bytes that its allocations hold at one time.

    They are taken as written: a build moves and shrinks them. A lone function is named "main".
    """
    kernels = _kernels(func_or_mod) if isinstance(func_or_mod, IRModule) else {"main": func_or_mod}
    return {name: dict(trampoline(_peak(func.body, Facts()))) for name, func in kernels.items()}


def _peak(stmt: tir.Stmt, facts: Facts) -> Steps[Counter[str]]:
    peak: Counter[str] = Counter()
    if isinstance(stmt, tir.For):
        facts = facts.within_loops([(stmt.loop_var, stmt.domain)])
    for part in stmt.children():
        if isinstance(part, tir.Stmt):
            peak |= yield _peak(part, facts)
    held = [(b.data, b.dtype, b.shape) for b in getattr(stmt, "alloc_buffers", ())]
    if isinstance(stmt, tir.Allocate):
        held = [(stmt.buffer_var, stmt.dtype, stmt.extents)]
    for data, dtype, extents in held:
        count = math.prod(_at_most(extent, facts) for extent in extents)
        scope = getattr(data.type_annotation, "storage_scope", "") or "global"
        peak[scope] += count * math.ceil(dtype.bits * dtype.lanes / 8)
    return peak


def find_anchor_block(mod: IRModule) -> tir.Block | None:
    """The reduction of a module's functions that computes most, or None if there is none."""

    def cost(block: tir.Block) -> float:
        return math.prod(Facts().bounds(axis.domain.extent)[1] for axis in block.iter_vars)

    blocks = find(tir.Block, *(func.body for func in _kernels(mod).values()))
    return max((block for block in blocks if block.init is not None), key=cost, default=None)
