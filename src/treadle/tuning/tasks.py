"""The kernels that are worth tuning: those of a profiled model, or of a bare module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from treadle.autoschedule.rules import IS_SCHEDULED, is_unscheduled
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.relax.expr import Call
from treadle.target import Cpu, Gpu
from treadle.tir import PrimFunc
from treadle.tuning.bench import Subject, symbolic_sizes
from treadle.tuning.database import Database
from treadle.tuning.profile import Profile
from treadle.tuning.records import Workload, kernels_of, signature_of
from treadle.tuning.replay import replayed
from treadle.tuning.sampled import SampledSpace
from treadle.tuning.search import Task
from treadle.tuning.space import Space
from treadle.tuning.work import Work

GUESSED_SIZE = 64
"""A module comes with no inputs, so each symbolic size is measured at this."""

Sampler = Callable[[Workload], SampledSpace]
"""Gives a space to search in place of that of the rules."""


def tasks_of_profile(profile: Profile, mod: IRModule, cpu: Cpu, current: Database) -> list[Task]:
    """Each kernel is to be measured at the sizes at which it takes longest."""
    tasks = _tasks({row.name: mod[row.name] for row in profile.kernels}, cpu, current)
    for task in tasks:
        hottest, *_ = rows = [row for row in profile.kernels if row.name in task.names]
        task.seconds = sum(row.seconds for row in rows)
        task.subject = replace(
            task.subject,
            sizes=tuple(hottest.sizes[size] for size in symbolic_sizes(mod[hottest.name])),
            weights=tuple(hottest.calls[0].site.weights),
            cold_bytes=profile.weight_traffic,
        )
    return tasks


def tasks_of_module(
    mod: IRModule,
    cpu: Cpu,
    current: Database,
    names: Iterable[str] | None = None,
    gpu: Gpu | None = None,
    sampler: Sampler | None = None,
) -> list[Task]:
    """Those with the most to do come first. A kernel's name must contain one of `names`."""
    parts = [""] if names is None else list(names)
    kernels = {n: f for n, f in kernels_of(mod).items() if any(part in n for part in parts)}
    callees = (x for call in find(Call, *mod.functions.values()) for x in (call.op, *call.args))
    calls = Counter(callee.name_hint for callee in callees if isinstance(callee, GlobalVar))
    tasks = _tasks(kernels, cpu, current, gpu, sampler)
    for task in tasks:
        task.calls = max(sum(calls[name] for name in task.names), 1)

    def amount(task: Task) -> int:
        kernel = kernels[task.names[0]]
        work = Work.of(kernel, dict.fromkeys(symbolic_sizes(kernel), GUESSED_SIZE))
        return task.calls * (work.operations + sum(work.traffic))

    return sorted(tasks, key=amount, reverse=True)


def _tasks(
    kernels: Mapping[str, PrimFunc],
    cpu: Cpu,
    current: Database,
    gpu: Gpu | None = None,
    sampler: Sampler | None = None,
) -> list[Task]:
    """One for each set of equal kernels that their user has left to the rules, or to `sampler`."""
    tasks: list[Task] = []
    for name, kernel in kernels.items():
        own = Gpu.of_kernel(kernel.attrs, gpu)
        if kernel.attrs.get(IS_SCHEDULED) or not (sampler or is_unscheduled(kernel, bool(own))):
            continue
        signature = signature_of(kernel)
        alike = (
            t for t in tasks if (t.subject.workload.signature, t.subject.gpu) == (signature, own)
        )
        if twin := next((task for task in alike if task.subject.workload.matches(kernel)), None):
            twin.names.append(name)
            continue
        workload, device = Workload.of(kernel), own or cpu
        incumbent = current.best(kernel, device)
        if incumbent and (incumbent.key is None or replayed(incumbent, kernel, device) is None):
            incumbent = None
        subject = Subject(workload, cpu, (GUESSED_SIZE,) * len(symbolic_sizes(kernel)), gpu=own)
        space = sampler(workload) if sampler else Space(workload, device)
        tasks.append(Task([name], subject, space, incumbent))
    return tasks
