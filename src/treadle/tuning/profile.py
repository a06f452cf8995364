"""Where a model's time goes: each kernel's time, beside the work that it has to do."""

from __future__ import annotations

import statistics
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.analysis.nest import is_one
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.tuning.probes import Event, Feed, Probed, Run, Sizes
from treadle.tuning.roofline import Roofline
from treadle.tuning.work import Work

_FEWEST_RUNS, _MOST_RUNS = 3, 1000


@dataclass(frozen=True)
class KernelProfile:
    """All the calls that one run makes of one kernel at one set of sizes."""

    calls: Sequence[Event]
    seconds: float
    work: Work
    """Of one call."""
    has_plain_loops: bool

    @property
    def name(self) -> str:
        return self.calls[0].site.name

    @property
    def sizes(self) -> Sizes:
        return self.calls[0].sizes

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(n for call in self.calls for n in call.nodes))

    @property
    def operations(self) -> int:
        return self.work.operations * len(self.calls)

    @property
    def traffic(self) -> int:
        return sum(self.work.traffic) * len(self.calls)

    @property
    def weight_traffic(self) -> int:
        return sum(self.work.traffic[k] for call in self.calls for k in call.site.weights)


@dataclass(frozen=True)
class Profile:
    typical: Run
    """The run that took the median time."""
    runs: int
    kernels: list[KernelProfile]
    """Hottest first. Each one's time is its median."""

    @classmethod
    def measure(cls, probed: Probed, kernels: IRModule, feed: Feed, seconds: float) -> Profile:
        """Run for about this long. `kernels` has the model's kernels before they were scheduled."""
        probed.run(feed)  # the first run pages in the weights and starts the threads
        deadline, runs = time.monotonic() + seconds, list[Run]()
        while len(runs) < (_MOST_RUNS if time.monotonic() < deadline else _FEWEST_RUNS):
            runs.append(probed.run(feed))
        runs.sort(key=lambda run: run.seconds)
        grouped = list(map(_by_kernel, runs))
        middle, rows = len(runs) // 2, []
        for key, calls in grouped[middle].items():
            times = [sum(call.seconds for call in run[key]) for run in grouped if key in run]
            name = calls[0].site.name
            work, is_plain = (
                Work.of(kernels[name], calls[0].sizes),
                _is_plain(probed.scheduled[name]),
            )
            rows.append(KernelProfile(calls, statistics.median(times), work, is_plain))
        return cls(runs[middle], len(runs), sorted(rows, key=lambda row: -row.seconds))

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def weight_traffic(self) -> int:
        """So much passes through the caches between one use of a weight and the next."""
        return sum(kernel.weight_traffic for kernel in self.kernels)

    def bounds(self, kernel: KernelProfile, machine: Roofline) -> dict[str, float]:
        """The least time that a kernel's arithmetic could take, and that of its data."""
        weights, rest = kernel.weight_traffic, kernel.traffic - kernel.weight_traffic
        return {
            "compute": kernel.work.effort * len(kernel.calls) / machine.peak,
            "memory": weights / machine.bandwidth(self.weight_traffic)
            + rest / machine.bandwidth(rest // len(kernel.calls)),
        }


def _is_plain(kernel: tir.PrimFunc) -> bool:
    """Whether one of a scheduled kernel's stages has loops, and no rule has touched any."""
    body = kernel.body.block.body if isinstance(kernel.body, tir.BlockRealize) else kernel.body
    for stage in tir.statements(body):
        loops = [loop for loop in find(tir.For, stage) if not is_one(loop.extent)]
        if loops and all(x.kind == tir.ForKind.SERIAL and not x.annotations for x in loops):
            return True
    return False


def _by_kernel(run: Run) -> dict[Hashable, list[Event]]:
    groups: dict[Hashable, list[Event]] = {}
    for event in run.events:
        groups.setdefault((event.site.name, *event.sizes.values()), []).append(event)
    return groups
