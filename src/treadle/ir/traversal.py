"""Walks and rewrites of any IR. None recurses, so a long chain or sum costs no stack."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from treadle.ir.node import Node

N = TypeVar("N", bound=Node)
R = TypeVar("R")

Steps = Generator[Any, Any, R]
"""A recursive function for `trampoline`: it yields each recursive call, and is sent its result."""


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
    return [found for found in walk(*roots) if isinstance(found, kind)]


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


def rewrite(
    root: Node,
    after: Callable[[Any], Node | None] | None = None,
    *,
    before: Callable[[Any], Node | None] | None = None,
) -> Any:
    """Rebuild a tree from the leaves up. What does not change stays the same object.

    `before` sees a node on the way down; if it gives a replacement, that is final. `after` sees it
    with its children rewritten. Either returns None to keep the node. A node that occurs twice is
    rewritten once, so the two must not depend on where it occurs.
    """
    done: dict[int, Node] = {}

    def rewritten(child: Node) -> Node:
        return done[id(child)]

    stack: list[tuple[Node, list[Node] | None]] = [(root, None)]
    while stack:
        old, children = stack.pop()
        new = old
        if children is not None:
            for child in children:
                if done[id(child)] is not child:
                    new = old.map_children(rewritten)
                    break
        elif id(old) in done:
            continue
        elif before is not None and (replacement := before(old)) is not None:
            done[id(old)] = replacement
            continue
        elif not old.is_atom and (children := old.children()):
            stack.append((old, children))
            stack += [(child, None) for child in reversed(children)]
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
