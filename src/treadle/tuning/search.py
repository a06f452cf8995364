"""The search: each kernel's best schedule so far meets its neighbours, hottest kernel first."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain

from treadle.tuning.bench import Bench, Subject, TrialError
from treadle.tuning.comparison import Race
from treadle.tuning.database import Database
from treadle.tuning.records import Record, Verdict, machine_of
from treadle.tuning.sampled import SampledSpace
from treadle.tuning.space import Space

_TRIALS_IN_A_TURN = 6
"""Changing kernels costs the worker about as much as one trial."""
_SCREENING_ROUNDS, _FINAL_ROUNDS = 7, 31
_MARGIN = 0.02
"""The least gain that is worth a record."""

_log = logging.getLogger("treadle.tuning")


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    trials: float = math.inf
    trials_per_task: float = math.inf


@dataclass(eq=False)
class Task:
    """One kernel to tune, which a module may have under several names."""

    names: list[str]
    subject: Subject
    space: Space | SampledSpace
    incumbent: Record | None = None
    """What builds use now, if not the rules."""
    calls: int = 1
    seconds: float = math.inf
    """What all its calls take in one run. Unless the model was profiled, the first trial says."""
    winner: Record | None = None
    """The best of this search, if that is not the incumbent."""
    verdicts: list[Verdict] = field(default_factory=list)


def search(
    tasks: Sequence[Task],
    log: Database,
    budget: Budget,
    report: Callable[[Task], None] = lambda task: None,
) -> None:
    """Give each task trials in proportion to its time, until the budget or the candidates run out.

    Each trial goes to `log` as it ends, and none that `log` has as lost is made again. So the
    search may be stopped at any moment, and a later one goes on from there.
    """
    deadline = time.monotonic() + budget.seconds
    with closing(Bench()) as bench:
        contests = {task: _Contest(task, bench, log).steps() for task in tasks}

        def may_go_on(task: Task) -> bool:
            return (
                time.monotonic() < deadline
                and len(task.verdicts) < budget.trials_per_task
                and sum(len(other.verdicts) for other in tasks) < budget.trials
            )

        while waiting := list(filter(may_go_on, contests)):
            task = max(waiting, key=lambda task: task.seconds / (1 + len(task.verdicts)))
            end = len(task.verdicts) + (1 if math.isinf(task.seconds) else _TRIALS_IN_A_TURN)
            while task in contests and may_go_on(task) and len(task.verdicts) < end:
                report(task)
                if not next(contests[task], False):
                    del contests[task]


class _Contest:
    """A descent through one kernel's space. A challenger has to beat the holder and the default."""

    def __init__(self, task: Task, bench: Bench, log: Database) -> None:
        self._task, self._bench, self._log = task, bench, log
        self._subject, self._space = task.subject, task.space
        self._default = Record(task.subject.workload)
        self._holder = task.incumbent or self._default

    def steps(self) -> Iterator[bool]:
        """Yields after each candidate, whether or not that was new and so got a trial."""
        history = self._log.history(self._subject.workload.kernel, self._subject.device)
        if not self._open():
            return
        yield True
        sizes = self._subject.sizes
        tried = {r.key for r in history if r.verdict != "won" and tuple(r.sizes) == sizes}
        tried.add(next(self._space.around(self._default)).key)  # the default, spelled out
        tried.discard(self._default.key)
        tried.add(self._holder.key)
        unconfirmed = [r for r in history if r.verdict == "won" and r.key is not None][-1:]
        candidates = chain([self._default], unconfirmed, self._neighbours())
        while (candidate := next(candidates, None)) is not None:
            if candidate.key not in tried:
                tried.add(candidate.key)
                self._challenge(candidate)
            yield True

    def _neighbours(self) -> Iterator[Record]:
        """Those of the holder, starting afresh whenever that changes."""
        centre = None
        while centre is not self._holder:
            centre = self._holder
            for record in self._space.around(centre):
                yield record
                if centre is not self._holder:
                    break

    def _open(self) -> bool:
        """Make the first start that runs the default. Say whether the kernel can be tuned."""
        task = self._task
        for start in self._space.starts():
            try:
                [times] = self._bench.race(self._subject, [start], _SCREENING_ROUNDS)
                break
            except TrialError as error:
                reason = str(error)
        else:
            _log.warning("%s is not tuned: on generated operands, %s", task.names[0], reason)
            return False
        self._default, self._holder = start, task.incumbent or start
        if math.isinf(task.seconds):
            task.seconds = task.calls * min(times)
        self._judge(self._default, "lost" if task.incumbent else "won", times)
        return True

    def _challenge(self, candidate: Record) -> None:
        others = {r.key: r for r in (self._default, self._holder) if r is not candidate}
        try:
            own, held = self._bench.race(
                self._subject, [candidate, self._holder], _SCREENING_ROUNDS
            )
            wins = min(own) <= min(held) * (1 - _MARGIN / 2)  # noise only ever adds time
            if wins:  # the best of many looks better than it is, so only fresh times count
                field = [candidate, *others.values()]
                own, *theirs = self._bench.race(self._subject, field, _FINAL_ROUNDS)
                wins = all(Race(own, times).is_won(_MARGIN) for times in theirs)
        except TrialError as error:
            _log.info("%s with %s fails: %s", self._task.names[0], candidate.choices, error)
            self._judge(candidate, "failed", [])
            return
        judged = self._judge(candidate, "won" if wins else "lost", own)
        if wins:
            self._holder = self._task.winner = judged

    def _judge(self, candidate: Record, verdict: Verdict, times: Sequence[float]) -> Record:
        record = replace(
            candidate,
            machine=machine_of(self._subject.device),
            sizes=self._subject.sizes,
            seconds=[min(times)] if times else [],
            verdict=verdict,
        )
        self._log.add(record)
        self._task.verdicts.append(verdict)
        return record
