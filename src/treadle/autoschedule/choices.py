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

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(map(repr, self.options))})"


Answers = Mapping[Decision, Hashable]
Choices = Mapping[str, str]
"""The answers that are not the first option, as text, which is how they are stored."""

_steering: ContextVar[tuple[Choices, dict[Decision, Hashable]] | None] = ContextVar(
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
    named = (option for option in decision.options if repr(option) == wanted.get(str(decision)))
    return cast(T, taken.setdefault(decision, next(named, decision.options[0])))


def choices_of(answers: Answers) -> Choices:
    return {str(d): repr(answer) for d, answer in answers.items() if answer != d.options[0]}


@contextmanager
def steered(wanted: Choices) -> Iterator[Answers]:
    """Give these answers to the rules. What this yields fills with every decision they take."""
    taken: dict[Decision, Hashable] = {}
    token = _steering.set((wanted, taken))
    try:
        yield taken
    finally:
        _steering.reset(token)
