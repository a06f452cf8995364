"""The one way to reach upward through the layers: a dotted name, resolved on first use."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any


def late(name: str) -> Callable[..., Any]:
    """Return a function that forwards to `"package.module:function"`. It can serve as a method."""
    target: Callable[..., Any] | None = None

    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal target
        if target is None:
            target = resolve_name(name)
        return target(*args, **kwargs)

    forward.__doc__ = f"See `{name}`."
    return forward


def load(module: str) -> None:
    """Import a module for what it declares."""
    resolve_name(module)
