"""The search and the confirmation, on a clock that the tests control."""

import itertools
from collections import Counter, namedtuple

import numpy as np
import pytest

from treadle import te
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.tuning.bench import Bench, TrialError
from treadle.tuning.comparison import Race, agree
from treadle.tuning.confirmation import confirm
from treadle.tuning.database import Database
from treadle.tuning.probes import Event, Run
from treadle.tuning.search import Budget, Task, search
from treadle.tuning.tasks import tasks_of_module


@pytest.fixture
def tuned(matmul, cpu, monkeypatch):
    """Search `matmul`, whose schedules take `cost(record, rounds)` seconds."""

    def run(cost, trials, log=None, current=None):
        def race(bench, subject, records, rounds):
            return [[cost(record, rounds)] * rounds for record in records]

        monkeypatch.setattr(Bench, "race", race)
        [task] = tasks_of_module(IRModule({"f": matmul}), cpu, current or Database())
        search([task], log or Database(), Budget(trials=trials))
        return task

    return run


def by_changes(record, rounds):
    return [1.0, 0.9, 0.8, 2.0][min(len(record.choices), 3)]


def test_gains_add_up(tuned):
    task = tuned(by_changes, 8)
    assert len(task.winner.choices) == 2
    assert Counter(task.verdicts) == {"won": 3, "lost": 5}


def test_a_gain_that_is_gone_when_measured_again_is_no_win(tuned):
    assert tuned(lambda r, rounds: 0.5 if r.choices and rounds < 10 else 1.0, 4).winner is None


def test_the_search_goes_on_past_failures(tuned):
    failures = [TrialError("it crashed")] * 2

    def cost(record, rounds):
        if record.choices and failures:
            raise failures.pop()
        return by_changes(record, rounds)

    assert tuned(cost, 4).verdicts == ["won", "failed", "failed", "won"]


def test_a_later_search_takes_up_the_winner_and_repeats_no_loser(tuned, tmp_path):
    first = tuned(by_changes, 6, Database.at(tmp_path))
    second = tuned(by_changes, 5, log := Database.at(tmp_path))
    assert second.winner.steps == first.winner.steps
    losers = [record.steps for record in log.records if record.verdict == "lost"]
    assert len(losers) == len(set(losers)) == 6


def test_a_stored_trace_gives_way_to_rules_that_have_overtaken_it(tuned):
    (adopted := Database()).add(tuned(by_changes, 2).winner)
    assert tuned(by_changes, 2, current=adopted).winner is None
    assert tuned(lambda r, _: 1 + len(r.choices), 2, current=adopted).winner.steps is None


def test_the_hottest_kernel_goes_first_and_equal_kernels_are_one_task(matmul, cpu, monkeypatch):
    x = te.placeholder((1 << 20,))
    large = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] + 1)])
    mod = IRModule({"a": matmul, "b": large, "c": matmul.with_attr("note", 1)})
    cold, hot = tasks = tasks_of_module(mod, cpu, Database())
    assert [task.names for task in tasks] == [["b"], ["a", "c"]]

    def race(bench, subject, records, rounds):
        return [[1.0 if subject is hot.subject else 0.01] * rounds] * len(records)

    monkeypatch.setattr(Bench, "race", race)
    search(tasks, Database(), Budget(trials=6))
    assert (len(cold.verdicts), len(hot.verdicts)) == (1, 5)


def test_a_win_needs_both_a_margin_and_more_rounds_than_chance_gives():
    assert Race([0.9] * 10 + [1.5], [1] * 11).is_won(0.02)
    assert not Race([0.99] * 11, [1] * 11).is_won(0.02)
    assert not Race([0.5] * 7 + [1.5] * 4, [1] * 11).is_won(0.02)


def test_results_agree_within_their_precision():
    x = np.float32([1000, 1, np.nan])
    assert agree([x + 0.01], [x])
    assert not agree([x + 1], [x])
    assert not agree([np.nan_to_num(x)], [x])
    assert not agree([np.int64([10**9 + 1])], [np.int64([10**9])])


Site = namedtuple("Site", "name")


class Scripted:
    """A probed model. `feed` gives each kernel's time with its rival, where without it is one."""

    def __init__(self, overhead=0.0, wrong=()):
        self.overhead, self.wrong = overhead, set(wrong)

    def outputs(self, feed, replaced=()):
        return [np.float32([len(self.wrong & set(replaced))])]

    def run(self, feed, replaced=()):
        if not feed:
            raise BadValueError("the model does not take these sizes")
        times = {name: feed[name] if name in replaced else 1.0 for name in feed}
        events = [Event(Site(name), {}, 0, t) for name, t in times.items()]
        return Run(sum(times.values()) + self.overhead * len(replaced), events)


@pytest.mark.parametrize(
    ("model", "others", "kept", "ratio"),
    [
        (Scripted(), [{}], "ab", 0.8),
        (Scripted(), [{"a": 1.0, "b": 1.3, "c": 1.0}], "a", 2.5 / 3),
        (Scripted(overhead=0.4), [], "", 1),
        (Scripted(wrong="b"), [], "", 1),
    ],
)
def test_only_what_makes_the_whole_model_faster_is_kept(model, others, kept, ratio):
    winners, feed = [Task([name], None, None) for name in "abc"], {"a": 0.5, "b": 0.9, "c": 1.1}
    result = confirm(model, winners, feed, others, 0, lambda done, total: None)
    assert "".join(task.names[0] for task in result.kept) == kept
    assert result.ratio == pytest.approx(ratio)


def test_a_gain_shows_though_every_run_with_it_is_interrupted():
    feed = dict.fromkeys("abcdefghijkl", 0.9)
    victims = itertools.cycle(feed)

    class Interrupted(Scripted):
        def run(self, feed, replaced=()):
            victim = next(victims) if replaced else None
            return super().run(
                {name: t + 9 * (name == victim) for name, t in feed.items()}, replaced
            )

    winners = [Task([name], None, None) for name in feed]
    result = confirm(Interrupted(), winners, feed, [], 0, lambda done, total: None)
    assert result.kept == winners
    assert result.ratio == pytest.approx(0.9)
