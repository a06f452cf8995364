"""The default schedule of a kernel: which stages go together, and which rule takes them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from treadle import tir
from treadle.autoschedule.contractions import contraction_in, plan_contraction
from treadle.autoschedule.elementwise import schedule_elementwise
from treadle.autoschedule.inlining import decoders_among, inline_stages, is_worth_inlining
from treadle.autoschedule.pipelines import Pipeline
from treadle.autoschedule.raising import has_plain_loops, schedule_plain_loops
from treadle.autoschedule.reductions import chain_ending_in, schedule_chain
from treadle.autoschedule.stages import Stage
from treadle.autoschedule.windows import plan_window
from treadle.dtype import FLOAT32
from treadle.errors import ScheduleError
from treadle.ir.late import late
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.kernels.blend import BLEND, Blend
from treadle.kernels.expansion import expand_kernels
from treadle.kernels.index_types import with_one_index_type
from treadle.kernels.lookup import LOOKUP, Lookup
from treadle.kernels.plan import PANEL_WIDTH
from treadle.kernels.window import Window
from treadle.schedule import Schedule
from treadle.target import Cpu, Gpu
from treadle.tir import ForKind, PrimFunc

IS_SCHEDULED = "tir.is_scheduled"

_Rule = tuple[list[Stage], Callable[[Schedule], None]]
"""Some stages, and what schedules them."""

_enabled = PassContext.declare_option("treadle.default_schedules", True)
_log = logging.getLogger("treadle.autoschedule")
scheduled_for_gpu = late("treadle.autoschedule.gpu:scheduled")  # a CPU's build does not need it


def ApplyDefaultSchedules(cpu: Cpu, gpu: Gpu | None = None) -> Pass:
    """Schedule each kernel that nobody has scheduled: for `gpu`, unless it names another device."""

    def apply(func: PrimFunc, mod: IRModule, ctx: PassContext) -> PrimFunc:
        own = Gpu.of_kernel(func.attrs, gpu)
        if _enabled() and own is None and has_plain_loops(func):
            return schedule_plain_loops(func, lambda blocks: apply(blocks, mod, ctx))
        if not _enabled() or not is_unscheduled(func, with_predicates=own is not None):
            return func if own else expand_kernels(func)
        done = scheduled_for_gpu(func, own) if own else default_schedule(func, cpu).mod["main"]
        return expand_kernels(done).with_attr(IS_SCHEDULED, True)

    return FunctionPass(PrimFunc, apply, PassInfo(1, "ApplyDefaultSchedules"))


def is_unscheduled(func: PrimFunc, with_predicates: bool = False) -> bool:
    """Whether the function is a row of blocks, each in plain loops that run over its domain."""
    if func.attrs.get(IS_SCHEDULED) or not isinstance(func.body, tir.BlockRealize):
        return False
    for nest in tir.statements(func.body.block.body):
        extents = {}
        while isinstance(nest, tir.For):
            if nest.kind != ForKind.SERIAL or nest.annotations or nest.step is not None:
                return False
            extents[nest.loop_var], nest = nest.extent, nest.body
        if not isinstance(nest, tir.BlockRealize):
            return False
        if tir.op.conjuncts(nest.predicate) and not with_predicates:
            return False
        bound = [value for value in nest.iter_values if not isinstance(value, tir.IntImm)]
        if len(set(bound)) != len(bound) or set(bound) != extents.keys():
            return False
    return True


def default_schedule(func: PrimFunc, cpu: Cpu) -> Schedule:
    """Apply the rules, last stage first. Stages that no rule can take keep their plain loops."""
    func = with_one_index_type(func)
    assert isinstance(func.body, tir.BlockRealize)
    sch = Schedule(func, error_render_level="fast")
    local = set(func.body.block.alloc_buffers)
    root = sch.get_block(func.body.block.name_hint)
    blocks = (Stage.of(sch, rv) for rv in sch.get_child_blocks(root))
    regular = [stage for stage in blocks if stage.is_regular]
    is_wanted = partial(is_worth_inlining, decoders=decoders_among(regular))
    everything = waiting = inline_stages(_told_of_panels(regular), local, is_wanted)
    while waiting:
        taken, rule = _next_rule(waiting, everything, local, cpu)
        waiting = [stage for stage in waiting if stage not in taken]
        attempt = sch.copy()
        try:
            rule(attempt)
            sch = attempt
        except ScheduleError as refusal:
            _log.info("%s keeps its plain loops: %s", taken[0].block.name_hint, refusal)
    return sch


def _told_of_panels(stages: list[Stage]) -> list[Stage]:
    """A stage that unpacks panels is about to be inlined, so its readers take its annotation."""
    sources = [stage for stage in stages if PANEL_WIDTH in stage.block.annotations]
    for reader in filter(contraction_in, stages if sources else []):
        for source in sources:
            if any(
                reader.means(x.indices[-1], reader.spatial[-1]) for x in reader.loads_of(source)
            ):
                reader.sch.annotate(reader.rv, PANEL_WIDTH, source.block.annotations[PANEL_WIDTH])
                break
    return [stage.now() for stage in stages]


def _next_rule(
    waiting: list[Stage], everything: list[Stage], local: set[tir.Buffer], cpu: Cpu
) -> _Rule:
    """The last stage with those that join it, and the rule for them."""
    *earlier, last = waiting

    def readers(stage: Stage) -> list[Stage]:
        return [other for other in everything if other.loads_of(stage)]

    def feeding(stage: Stage) -> list[Stage]:
        """The stages that nothing but this one reads."""
        return [x for x in earlier if x.store.buffer in local and readers(x) == [stage]]

    def tiled(stage: Stage) -> _Rule | None:
        """The rule for a stage that is computed in register tiles, if it is such a stage.

        Its epilogue and a window's padding keep their plain loops, for the kernel to take in.
        """
        if window := Window.of(stage):
            padding = filter(window.padded_by, feeding(stage))
            return [stage, *padding], lambda sch: plan_window(stage.now(sch), cpu)
        if contraction_in(stage):
            return [stage], lambda sch: plan_contraction(stage.now(sch), cpu)
        return None

    if rule := tiled(last):
        return rule
    match [stage for stage in earlier if last.loads_of(stage) and stage.is_reduction]:
        case [source] if source in feeding(last) and last.finishes(source):
            if rule := tiled(source):
                return [last, *rule[0]], rule[1]
    plain = [x for x in earlier if x.store.buffer in local and not (tiled(x) or _resampling(x))]
    if chain := chain_ending_in(last, plain, readers):
        return chain, lambda sch: schedule_chain([x.now(sch) for x in chain], cpu)
    if key := _resampling(last):
        return [last], lambda sch: sch.annotate(last.rv, key, cpu.lanes(FLOAT32))
    pipeline = Pipeline(last)
    for stage in reversed(plain):
        pipeline.admit(stage, readers(stage))
    # A small tensor that is only broadcast is no reason to tile the large one.
    is_map = all(len(x.extents) < len(last.extents) for x in pipeline.stages[1:])
    if is_map and not any(x.reduced for x in pipeline.stages):
        return [last], lambda sch: schedule_elementwise(last.now(sch), cpu)
    return pipeline.stages, lambda sch: pipeline.schedule(sch, cpu)


def _resampling(stage: Stage) -> str | None:
    """The annotation for a stage that picks within lines, or mixes whole ones."""
    return LOOKUP if Lookup.of(stage) else BLEND if Blend.of(stage) else None
