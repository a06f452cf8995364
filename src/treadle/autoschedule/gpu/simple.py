"""TVM's `DefaultGPUSchedule`: a thread for each element of each block, and nothing more."""

from __future__ import annotations

import math

from treadle import tir
from treadle.arith import Facts
from treadle.autoschedule.gpu.fallback import digits, launched
from treadle.autoschedule.rules import IS_SCHEDULED
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.lowering.gpu.threads import bound_loop, has_launch
from treadle.schedule import Schedule
from treadle.target import Target
from treadle.tir import For, ForKind, IntImm, IterVar, PrimFunc, Stmt, Var, builtin, op

_MOST_BLOCKS = 256
"""Beyond so many blocks, a thread takes several elements."""


def target_to_schedule(func: PrimFunc, what: str) -> Target | None:
    """The function's own target, or else the current one. None if it is not to be scheduled."""
    returns = any(call.op is builtin.RET for call in find(tir.Call, func.body))
    if returns or func.attrs.get(IS_SCHEDULED) or func.attrs.get("tir.is_host_func"):
        return None
    if (target := func.attrs.get("target") or Target.current()) is None:
        raise BadValueError(f"{what} needs a target: use `with Target('cuda'):`")
    return Target(target)


def DefaultGPUSchedule() -> Pass:
    """Bind the spatial loops of every block that has no bound loop yet."""

    def apply(func: PrimFunc, mod: IRModule, ctx: PassContext) -> PrimFunc:
        target = target_to_schedule(func, "DefaultGPUSchedule")
        if target is None or "gpu" not in target.keys:
            return func
        if isinstance(func.body, tir.BlockRealize):
            root, sch = func.body.block, Schedule(func)
            nests = [_bound(sch, x, target.max_num_threads) for x in tir.statements(root.body)]
            body: Stmt = func.body.replace(block=root.replace(body=tir.sequence(nests)))
        else:
            body = launched(func.body)
        return func.with_body(body).with_attr(IS_SCHEDULED, True)

    return FunctionPass(PrimFunc, apply, PassInfo(0, "DefaultGPUSchedule"))


def _bound(sch: Schedule, nest: Stmt, threads: int) -> Stmt:
    """A thread's number has a digit for each spatial loop. The other loops run inside it."""
    loops, realize = [], nest
    while isinstance(realize, For) and realize.kind == ForKind.SERIAL and realize.step is None:
        loops.append(realize)
        realize = realize.body
    if not isinstance(realize, tir.BlockRealize) or not realize.block.iter_vars:
        return launched(nest)
    if has_launch(realize):
        return nest
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    meant = set(tir.variables(*(x for axis, x in pairs if axis.iter_type == IterVar.DataPar)))
    spatial = [loop for loop in loops if loop.loop_var in meant]
    own = {loop.loop_var for loop in loops}
    if not own.isdisjoint(tir.variables(*(loop.extent for loop in spatial))):
        return launched(nest)
    _require_independent(sch, realize.block, meant)
    count = math.prod((loop.extent for loop in spatial), start=tir.const(1))
    block, thread, turn = (Var(name, count.dtype) for name in ("block", "thread", "turn"))
    if isinstance(count, IntImm) and count.value <= _MOST_BLOCKS * threads:
        threads = min(max(count.value, 1), threads)
        blocks, turns, number = op.ceildiv(count, threads), None, block * threads + thread
    else:
        blocks = tir.const(_MOST_BLOCKS, count.dtype)
        turns = Facts().simplify(op.ceildiv(count, _MOST_BLOCKS * threads))
        number = turn * (_MOST_BLOCKS * threads) + block * threads + thread
    if not Facts().prove(count % (threads if turns is None else _MOST_BLOCKS * threads) == 0):
        realize = realize.replace(predicate=op.all(realize.predicate, number < count))
    body: Stmt = realize
    for loop in reversed([loop for loop in loops if loop.loop_var not in meant]):
        body = loop.replace(body=body)
    body = tir.substitute(body, digits(number, spatial))
    body = body if turns is None else For.over(turn, turns, body)
    body = bound_loop(thread, tir.const(threads, count.dtype), "threadIdx.x", body)
    return bound_loop(block, blocks, "blockIdx.x", body)


def _require_independent(sch: Schedule, block: tir.Block, counters: set[Var]) -> None:
    root = sch.get_block(sch.mod["main"].body.block.name_hint)
    [rv] = (rv for rv in sch.get_child_blocks(root) if sch.get(rv) is block)
    for loop in sch.get_loops(rv):
        if sch.get(loop).loop_var in counters:
            sch.copy().bind(loop, "blockIdx.x")
