"""Walks and rewrites of any IR. None takes more stack for a long chain or sum than for a short."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from treadle.ir.node import Node

N = TypeVar("N", bound=Node)
R = TypeVar("R")

Steps = Generator[Any, Any, R]
"""A recursive function for `trampoline`: it yields each recursive call, and is sent its result."""
_Change = Callable[[Any], Node | None]

_LEVELS = 32
"""A rewrite recurses this far, which is twice as fast, before it takes to a stack of its own."""


def walk(*roots: Node, enter: Callable[[Any], bool] | None = None) -> Iterator[Node]:
    """Yield each distinct node once, parents first, entering no atom and none that `enter` bars."""
    seen: set[int] = set()
    stack = list(reversed(roots))
    while stack:
        current = stack.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            if not current.is_atom and (enter is None or enter(current)):
                stack += reversed(current.children())


def find(kind: type[N], *roots: Node) -> list[N]:
    """The distinct nodes of one class, parents first."""
    seen: dict[int, Node] = {}
    stack = list(reversed(roots))
    while stack:  # `walk`, without the cost of a generator
        current = stack.pop()
        if (key := id(current)) not in seen:
            seen[key] = current
            if not current.is_atom:
                stack += current.children()[::-1]
    return [found for found in seen.values() if isinstance(found, kind)]


def postorder(root: Node, enter: Callable[[Any], bool] | None = None) -> Iterator[Node]:
    """Yield each distinct node once, children first."""
    seen: set[int] = set()
    stack = [(root, False)]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif id(current) not in seen:
            seen.add(id(current))
            stack.append((current, True))
            if not current.is_atom and (enter is None or enter(current)):
                stack += [(child, False) for child in reversed(current.children())]


def rewrite(root: Node, after: _Change | None = None, *, before: _Change | None = None) -> Any:
    """Rebuild a tree from the leaves up. What does not change stays the same object.

    `before` sees a node on the way down; if it gives a replacement, that is final. `after` sees it
    with its children rewritten. Either returns None to keep the node. A node that occurs twice is
    rewritten once, so the two must not depend on where it occurs.
    """
    done: dict[int, Node] = {}
    room = _LEVELS

    def visit(old: Node) -> Node:
        nonlocal room
        new = done.get(key := id(old))
        if new is not None:
            return new
        if not room:
            return _rewrite_deep(old, after, before, done)
        if before is None or (new := before(old)) is None:
            room -= 1
            new = old if old.is_atom else old.map_children(visit)  # noqa: F821
            room += 1
            if after is not None and (replacement := after(new)) is not None:
                new = replacement
        done[key] = new
        return new

    try:
        return visit(root)
    finally:
        del visit  # it refers to itself, so only the collector would free it, and `done`


def _rewrite_deep(
    root: Node, after: _Change | None, before: _Change | None, done: dict[int, Node]
) -> Node:
    """`rewrite`, on a stack of its own."""
    stack = [(root, False)]
    while stack:
        old, is_expanded = stack.pop()
        new = old
        if is_expanded:
            new = old.map_children(lambda child: done[id(child)])
        elif id(old) in done:
            continue
        elif before is not None and (replacement := before(old)) is not None:
            done[id(old)] = replacement
            continue
        elif not old.is_atom:
            stack += [(old, True), *[(child, False) for child in reversed(old.children())]]
            continue
        replacement = None if after is None else after(new)
        done[id(old)] = new if replacement is None else replacement
    return done[id(root)]


def trampoline(steps: Steps[R]) -> R:
    """Run a recursive generator on a stack of its own: `x = yield f(y)` stands for `x = f(y)`."""
    stack: list[Steps[Any]] = [steps]
    result: Any = None
    error: BaseException | None = None
    while stack:
        try:
            call = stack[-1].send(result) if error is None else stack[-1].throw(error)
        except StopIteration as stop:
            stack.pop()
            result, error = stop.value, None
        except BaseException as raised:
            stack.pop()
            if not stack:
                raise
            error = raised
        else:
            stack.append(call)
            result, error = None, None
    return result  # type: ignore[no-any-return]
