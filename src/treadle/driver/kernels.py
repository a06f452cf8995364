"""A model that is compiled only as far as its kernels, for them to be timed, tuned or shown."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from treadle.driver.build import optimised
from treadle.driver.pipeline import finalize_passes, legalize_passes
from treadle.driver.progress import report
from treadle.driver.sources import import_source
from treadle.target import Cpu, Target
from treadle.tuning.probes import Probed


class Kernels:
    def __init__(self, source: Any, target: Any = "cpu", dims: Mapping[str, int] | None = None):
        self.target = Target(target)
        self.cpu = Cpu.of(self.target)
        report("Importing", 0, 1)
        imported = import_source(source, dims or {})
        self.mod = optimised(imported, self.target, legalize_passes(self.target))
        """Calls of fused kernels, which no rule has scheduled yet."""

    def probed(self) -> Probed:
        """What `compile` would build, with a clock around each kernel."""
        scheduled = optimised(self.mod, self.target, finalize_passes(self.target))
        return Probed(scheduled, self.cpu, report=partial(report, "Generating code"))
