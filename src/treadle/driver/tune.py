"""Tunes a whole model: profiles it, searches, confirms the winners, and stores those that hold."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from treadle.driver.kernels import Kernels
from treadle.runtime import store
from treadle.runtime.progress import report
from treadle.tuning.confirmation import FEWEST_RUNS, Confirmation, confirm
from treadle.tuning.database import Database
from treadle.tuning.probes import Feed
from treadle.tuning.profile import Profile
from treadle.tuning.replay import replayed
from treadle.tuning.search import Budget, Task, search
from treadle.tuning.tasks import tasks_of_profile

_TRIALS = "trials"
"""Every trial is kept, but in a folder that builds do not read."""
_PROFILE_SHARE, _CONFIRMATION_SHARE = 0.02, 0.15
"""Of the budget."""


@dataclass(frozen=True)
class Outcome:
    profile: Profile
    tasks: list[Task]
    confirmation: Confirmation
    was_interrupted: bool


def tune(kernels: Kernels, feed: Feed, others: Sequence[Feed], seconds: float) -> Outcome:
    """Spend about `seconds` on making the model faster on `feed`, and no slower on the `others`.

    Ctrl-C ends the search early, and what it has found is confirmed as usual.
    """
    probed, deadline = kernels.probed, time.monotonic() + seconds
    report("Profiling", 0, 1)
    profile = Profile.measure(probed, kernels.mod, feed, _PROFILE_SHARE * seconds)
    folder = store.tuning_directory()
    adopted, log = Database.at(folder), Database.at(folder / _TRIALS)
    tasks = tasks_of_profile(profile, kernels.mod, kernels.cpu, adopted)
    confirming = max(_CONFIRMATION_SHARE * seconds, FEWEST_RUNS * profile.typical.seconds)
    start = time.monotonic()
    searching = max(deadline - start - probed.link_seconds - confirming, seconds / 2)

    def show(task: Task) -> None:
        report("Tuning", round(1000 * (time.monotonic() - start) / searching), 1000)

    was_interrupted = True
    with suppress(KeyboardInterrupt):
        search(tasks, log, Budget(searching), show)
        was_interrupted = False
    winners = {task: task.winner for task in tasks if task.winner}
    confirmation = Confirmation()
    if winners:
        rivals = {
            name: rival
            for task, winner in winners.items()
            for name in task.names
            if (rival := replayed(winner, kernels.mod[name], kernels.cpu)) is not None
        }
        both, progress = kernels.probed_with(rivals), partial(report, "Confirming")
        spare = 0 if was_interrupted else min(deadline - time.monotonic(), confirming)
        confirmation = confirm(both, list(winners), feed, others, spare, progress)
    for task in confirmation.kept:
        adopted.add(winners[task])
    return Outcome(profile, tasks, confirmation, was_interrupted)
