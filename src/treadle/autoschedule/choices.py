"""How a rule names a decision that measurement could overrule.

A search learns what there is to decide by running the rules, so a new `choose` needs no other step.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar, cast

T = TypeVar("T", bound=Hashable)


class Decision(NamedTuple):
    """Within a kernel, the same question with the same options always gets the same answer."""

    name: str
    options: tuple[Hashable, ...]


Answers = Mapping[Decision, Hashable]

_steering: ContextVar[tuple[Answers, dict[Decision, Hashable]] | None] = ContextVar(
    "steering", default=None
)


def choose(name: str, options: Iterable[T]) -> T:
    """The first option, which is the rule's best guess, unless a search is trying another.

    Every option must give a right result at every size. Put the likelier ones earlier.
    """
    if (steering := _steering.get()) is None:
        return next(iter(options))
    wanted, taken = steering
    decision = Decision(name, tuple(dict.fromkeys(options)))
    return cast(T, taken.setdefault(decision, wanted.get(decision, decision.options[0])))


@contextmanager
def steered(wanted: Answers) -> Iterator[Answers]:
    """Give these answers to the rules. What this yields fills with every decision they take."""
    taken: dict[Decision, Hashable] = {}
    token = _steering.set((wanted, taken))
    try:
        yield taken
    finally:
        _steering.reset(token)
