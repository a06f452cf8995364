"""The schedules that the rules can give a kernel, found by running them with other answers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from treadle.autoschedule.choices import Answers, Choices, Decision, choices_of, steered
from treadle.target import Cpu, Gpu
from treadle.tuning.records import Record, Workload, by_rules

_Move = tuple[Decision, Hashable]


class Space:
    def __init__(self, workload: Workload, device: Cpu | Gpu) -> None:
        self._workload, self._device = workload, device

    def starts(self) -> Iterator[Record]:
        yield Record(self._workload)

    def _derive(self, wanted: Choices) -> tuple[Record, Answers]:
        """What the rules make of these choices, and every decision that they took on the way."""
        with steered(wanted) as taken:
            trace = by_rules(self._workload.kernel, self._device).trace
        is_whole = isinstance(self._device, Cpu)  # a GPU's rules also write loops of their own
        steps = trace.simplified(remove_postproc=False).save_json() if is_whole else None
        return Record(self._workload, steps, choices=choices_of(taken)), taken

    def around(self, centre: Record) -> Iterator[Record]:
        """The schedule with the centre's choices, then those one move from it, and then two.

        Each decision's second option comes before any third. Some may be the same schedule.
        """
        centre, taken = self._derive(centre.choices)
        yield centre
        moves = [(d, option) for d in taken for option in d.options if option != taken[d]]
        telling: list[_Move] = []
        for decision, option in sorted(moves, key=_rank):
            record, _ = self._derive(choices_of({**taken, decision: option}))
            if record.key != centre.key:
                telling.append((decision, option))
            yield record
        pairs = (p for p in itertools.combinations(telling, 2) if p[0][0] != p[1][0])
        for pair in sorted(pairs, key=lambda pair: sum(map(_rank, pair))):
            yield self._derive(choices_of({**taken, **dict(pair)}))[0]


def _rank(move: _Move) -> int:
    return move[0].options.index(move[1])
