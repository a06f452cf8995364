"""The passes that a module goes through on its way to the back end, and pipelines by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import autoschedule, passes
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo, Sequential
from treadle.passes.symbols import ExposeEntryPoints
from treadle.target import Cpu, Target

_Factory = Callable[..., Pass]
_PIPELINES: dict[str, _Factory] = {}
_DEFAULT = ("default", "default_build")


def default_passes(cpu: Cpu) -> list[Pass]:
    """They take a module at any stage, even one that they have made."""
    return [
        ExposeEntryPoints(),
        passes.LambdaLift(),
        passes.InlinePrivateFunctions(),
        passes.ConvertToDataflow(min_size=1),
        passes.DeadCodeElimination(),
        passes.FoldConstant(),
        passes.RecognizeComposites(),
        autoschedule.ChannelsLast(),
        autoschedule.ChooseAlgorithms(cpu),
        passes.EliminateCommonSubexpr(),
        passes.FoldConstant(),
        passes.LegalizeOps(keep_views=True),
        passes.AnnotateTIROpPattern(),
        passes.FuseOps(),
        passes.FuseTIR(),
        passes.DeadCodeElimination(),
        autoschedule.ApplyDefaultSchedules(cpu),
    ]


def build_passes(cpu: Cpu, pipeline: Pass | str | None = "default") -> list[Pass]:
    """The passes of a build. Another pipeline, or none, is followed by what the back end needs."""
    if pipeline in _DEFAULT:
        return default_passes(cpu)
    if not isinstance(pipeline, Pass | str | None):
        raise BadTypeError(f"a pipeline is a pass or a name, not {type(pipeline).__name__}")
    chosen = get_pipeline(pipeline) if isinstance(pipeline, str) else pipeline
    return [
        ExposeEntryPoints(),
        *([] if chosen is None else [chosen]),
        passes.LambdaLift(),
        passes.LegalizeOps(keep_views=True),
        autoschedule.ApplyDefaultSchedules(cpu),
    ]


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
def get_default_pipeline(target: Any = None) -> Pass:
    """What a build runs for `target`: by default the one that is current when the pass runs."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        cpu = Cpu.of(Target(target or Target.current() or "cpu"))
        return Sequential(default_passes(cpu)).run(mod, ctx)

    return ModulePass(run, PassInfo(0, "default_pipeline"))
