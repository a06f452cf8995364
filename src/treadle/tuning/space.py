"""The schedules that the rules can give a kernel, found by running them with other answers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping

from treadle.autoschedule.choices import Answers, Decision, steered
from treadle.autoschedule.rules import default_schedule
from treadle.target import Cpu
from treadle.tuning.records import Record, Workload

_Move = tuple[Decision, Hashable]


class Space:
    def __init__(self, workload: Workload, cpu: Cpu) -> None:
        self._workload, self._cpu = workload, cpu

    def derive(self, wanted: Answers) -> tuple[Record, Answers]:
        """What the rules make of these answers, and every decision that they took on the way."""
        with steered(wanted) as taken:
            sch = default_schedule(self._workload.kernel, self._cpu)
        choices = {_label(d): repr(answer) for d, answer in taken.items() if answer != d.options[0]}
        steps = sch.trace.simplified(remove_postproc=False).save_json()
        return Record(self._workload, steps, choices=choices), taken

    def around(self, choices: Mapping[str, str]) -> Iterator[Record]:
        """The schedule with these choices, then those one move from it, and then two.

        Each decision's second option comes before any third. Some may be the same schedule.
        """
        centre, taken = self._recalled(choices)
        yield centre
        moves = [(d, option) for d in taken for option in d.options if option != taken[d]]
        telling: list[_Move] = []
        for decision, option in sorted(moves, key=_rank):
            record, _ = self.derive({**taken, decision: option})
            if record.steps != centre.steps:
                telling.append((decision, option))
            yield record
        pairs = (p for p in itertools.combinations(telling, 2) if p[0][0] != p[1][0])
        for pair in sorted(pairs, key=lambda pair: sum(map(_rank, pair))):
            yield self.derive({**taken, **dict(pair)})[0]

    def _recalled(self, choices: Mapping[str, str]) -> tuple[Record, Answers]:
        """Choices are stored as text, and one answer can bring up another question."""
        wanted: dict[Decision, Hashable] = {}
        while True:
            record, taken = self.derive(wanted)
            found = {
                decision: option
                for decision in taken.keys() - wanted.keys()
                for option in decision.options
                if choices.get(_label(decision)) == repr(option)
            }
            if not found:
                return record, taken
            wanted |= found


def _label(decision: Decision) -> str:
    return f"{decision.name} ({', '.join(map(repr, decision.options))})"


def _rank(move: _Move) -> int:
    return move[0].options.index(move[1])
