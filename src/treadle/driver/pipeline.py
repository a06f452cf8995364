"""The passes that a module goes through on its way to the back end."""

from __future__ import annotations

from treadle import autoschedule, passes
from treadle.ir.transform import Pass
from treadle.target import Cpu


def default_passes(cpu: Cpu) -> list[Pass]:
    return [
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
