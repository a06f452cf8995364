"""Which builds the on-disk cache may hold, and under what key."""

from __future__ import annotations

from collections.abc import Callable

from treadle.backend import nvrtc
from treadle.ir.expr import Op
from treadle.ir.module import IRModule
from treadle.ir.serialization import digest
from treadle.ir.transform import PassContext
from treadle.ir.traversal import find
from treadle.runtime import store
from treadle.runtime.executable import Executable
from treadle.target import Cpu, Gpu, Target


def cached(
    mod: IRModule, target: Target, tuning: str, build: Callable[[], Executable]
) -> Executable:
    """What `build` gives, from the cache if it is there. A damaged entry is built again.

    `tuning` identifies the tuning records that `build` may use.
    """
    if not is_cacheable(mod):
        return build()
    if (executable := store.read(path := store.entry(*_key(mod, target), tuning))) is None:
        store.write(path, executable := build())
    return executable


def is_cacheable(mod: IRModule) -> bool:
    return not (PassContext.current().instruments or _depends_on_user_code(mod))


def _depends_on_user_code(mod: IRModule) -> bool:
    """Whether a user's rule for an operator, which no key can cover, may shape the result."""

    def is_ours(rule: object) -> bool:
        return getattr(rule, "__module__", "").startswith("treadle.")

    operators = map(Op.get, Op.list_op_names())
    changed = {
        op
        for op in operators
        if any(rule and not is_ours(rule) for rule in map(op.get_attr, ("definition", "FLegalize")))
    }
    if any(is_ours(op.get_attr("definition")) for op in changed):
        return True  # a pass may bring this one in
    return bool(changed) and not changed.isdisjoint(find(Op, *mod.functions.values()))


def pass_options() -> tuple[object, ...]:
    ctx = PassContext.current()
    return ctx.opt_level, ctx.required_pass, ctx.disabled_pass, sorted(ctx.config.items())


def _key(mod: IRModule, target: Target) -> list[object]:
    key: list[object] = [digest(mod), Cpu.of(target).identity, pass_options()]
    if gpu := Gpu.of(target):
        key += [gpu, nvrtc.architecture(gpu) if gpu.kind == "cuda" else ""]
    return key
