"""The passes that a module goes through on its way to the back end, and pipelines by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import algorithms, autoschedule, passes
from treadle.driver.tuned import ApplyTunedSchedules
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.late import late
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo, Sequential
from treadle.passes.dataflow import AllowEscapingVars
from treadle.passes.fold_constant import FoldQuantizedWeights
from treadle.passes.legalize_ops import ApplyUserLowerings
from treadle.passes.narrow_weights import KeepWeightsNarrow
from treadle.passes.narrowing import NarrowToUses
from treadle.passes.python_calls import KeepPythonCalls
from treadle.passes.quantize_weights import QuantizeWeights
from treadle.passes.splitting import SplitProducts
from treadle.passes.state_updates import ComposeStateUpdates, UpdateStateInPlace
from treadle.passes.symbols import ExposeEntryPoints, ResolveKernelNames
from treadle.runtime.device import GPUS
from treadle.target import Cpu, Gpu, Target

_Factory = Callable[..., Pass]
_PIPELINES: dict[str, _Factory] = {}
_DEFAULT = ("default", "default_build")

# The search, the printer that it uses and a GPU's rules are no part of a plain build.
_tune = late("treadle.tuning.passes:MetaScheduleTuneIRMod")
_apply_database = late("treadle.tuning.passes:MetaScheduleApplyDatabase")
_choose_for_gpu = late("treadle.autoschedule.gpu:ChooseAlgorithms")


def _opening_passes() -> list[Pass]:
    """They spell out what a module leaves to its build, so every build starts with them."""
    return [ExposeEntryPoints(), ResolveKernelNames(), AllowEscapingVars()]


def simplifying_passes() -> list[Pass]:
    """From operators as they were written to the fewest. Sharding comes after these."""
    return [
        *_opening_passes(),
        KeepPythonCalls(),
        passes.LambdaLift(),
        passes.InlinePrivateFunctions(),
        passes.RealizeVDevice(),
        passes.ConvertToDataflow(min_size=1),
        ApplyUserLowerings(),
        passes.RewriteDataflowReshape(),
        passes.DeadCodeElimination(),
        KeepWeightsNarrow(),
        passes.FoldConstant(),
        passes.RecognizeComposites(),
        NarrowToUses(),
        FoldQuantizedWeights(),
    ]


def _graph_passes(target: Target) -> list[Pass]:
    """From operators to fused kernels. They take a module at any stage, even one that they made."""
    if gpu := Gpu.of(target):  # which is better filled by whole products than by split ones
        choices = [algorithms.ChannelsLast(), QuantizeWeights(), _choose_for_gpu(gpu)]
    elif "gpu" in target.keys:
        choices = [QuantizeWeights()]
    else:
        cpu = Cpu.of(target)
        layouts, choose = algorithms.ChannelsLast(cpu), algorithms.ChooseAlgorithms(cpu)
        choices = [SplitProducts(), layouts, QuantizeWeights(), choose, algorithms.ShareTables()]
    return [
        *simplifying_passes(),
        ComposeStateUpdates(),
        *choices,
        passes.EliminateCommonSubexpr(),
        passes.FoldConstant(),
        UpdateStateInPlace(),
        passes.LegalizeOps(keep_views=True, name_extents=True),
        passes.AnnotateTIROpPattern(),
        passes.FuseOps(max_inputs=gpu.max_inputs) if gpu else passes.FuseOps(),
        passes.FuseTIR(),
        passes.DeadCodeElimination(),
    ]


def _schedule_passes(target: Target) -> list[Pass]:
    cpu, gpu = Cpu.of(target), Gpu.of(target)
    return [ApplyTunedSchedules(cpu, gpu), autoschedule.ApplyDefaultSchedules(cpu, gpu)]


def build_passes(target: Target, pipeline: Pass | str | None = "default") -> list[Pass]:
    """The passes of a build. Another pipeline, or none, is followed by what the back end needs.

    The last gives each kernel its default schedule.
    """
    if pipeline in _DEFAULT:
        return [*_graph_passes(target), *_schedule_passes(target)]
    if not isinstance(pipeline, Pass | str | None):
        raise BadTypeError(f"a pipeline is a pass or a name, not {type(pipeline).__name__}")
    chosen = get_pipeline(pipeline) if isinstance(pipeline, str) else pipeline
    return [
        *_opening_passes(),
        *([] if chosen is None else [chosen]),
        passes.LambdaLift(),
        passes.RealizeVDevice(),
        passes.LegalizeOps(keep_views=True, name_extents=True),
        *_schedule_passes(target),
    ]


def by_name(steps: Sequence[Pass]) -> dict[str, Pass]:
    """A pass's second run is called `FoldConstant.1`."""
    names = NameSupply([], ".")
    return {names.fresh_name(step.info.name): step for step in steps}


def register_pipeline(name: str) -> Callable[[_Factory], _Factory]:
    """A decorator that names a function which returns a pass, for `get_pipeline` to call."""

    def register(factory: _Factory) -> _Factory:
        if name in _PIPELINES:
            raise BadValueError(f"there is a pipeline named {name!r} already")
        _PIPELINES[name] = factory
        return factory

    return register


def get_pipeline(name: str = "zero", **kwargs: Any) -> Pass:
    """The pipeline of this name, made with these options."""
    if name not in _PIPELINES:
        raise BadValueError(f"there is no pipeline {name!r}; there are {sorted(_PIPELINES)}")
    return _PIPELINES[name](**kwargs)


@register_pipeline("zero")
def zero_pipeline(*, enable_warning: bool = False) -> Pass:
    """Lower, fold and fuse, with nothing that depends on a target."""
    steps = [
        passes.LegalizeOps(enable_warning=enable_warning),
        passes.AnnotateTIROpPattern(),
        passes.FoldConstant(),
        passes.FuseOps(),
        passes.FuseTIR(),
    ]
    return Sequential(steps, name="zero_pipeline")


@register_pipeline("default")
@register_pipeline("default_build")
def default_build_pipeline() -> Pass:
    """What a build runs, for the target that is current when the pass runs."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        return get_default_pipeline(Target.current() or "cpu").run(mod, ctx)

    return ModulePass(run, PassInfo(0, "default_pipeline"))


@register_pipeline("static_shape_tuning")
def static_shape_tuning_pipeline(
    total_trials: int,
    target: Any,
    work_dir: str = "tuning_logs",
    cpu_weight_prepack: bool = False,
    max_trials_per_task: int | None = None,
) -> Pass:
    """A build's graph passes, which always pack constant weights; then tuning, and its traces."""
    tune = _tune(None, work_dir, total_trials, max_trials_per_task)
    steps = [*legalize_passes(target), tune, _apply_database(work_dir)]

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        with Target(target):
            return Sequential(steps).run(mod, ctx)

    return ModulePass(run, PassInfo(0, "static_shape_tuning_pipeline"))


def get_default_pipeline(target: Any) -> Pass:
    """The four stages below, in a row. That is what a build runs."""
    stages = library_dispatch_passes, legalize_passes, dataflow_lower_passes, finalize_passes
    return Sequential([step for stage in stages for step in stage(target)], name="default_pipeline")


def _can_be_built(target: Any) -> bool:
    """False for another kind of GPU, whose kernels are left for their user to schedule."""
    chosen = Target(target)
    if chosen.kind.name in ("llvm", *GPUS):
        return True
    if "gpu" not in chosen.keys:
        raise BadValueError(f"a pipeline for {chosen.kind.name} is not yet supported: use llvm")
    return False


def library_dispatch_passes(target: Any) -> list[Pass]:
    """None, since no operator is handed to a library."""
    _can_be_built(target)
    return []


def legalize_passes(target: Any) -> list[Pass]:
    """Simplify, choose algorithms, lower and fuse."""
    _can_be_built(target)
    return _graph_passes(Target(target))


def dataflow_lower_passes(target: Any) -> list[Pass]:
    """None, since the back end takes dataflow blocks as they are."""
    _can_be_built(target)
    return []


def finalize_passes(target: Any) -> list[Pass]:
    """Schedule the kernels."""
    return _schedule_passes(Target(target)) if _can_be_built(target) else []
