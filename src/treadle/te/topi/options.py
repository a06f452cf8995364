"""Arguments that name one of a few ways to do something."""

from __future__ import annotations

from collections.abc import Collection

from treadle.errors import BadValueError


def require_option(name: str, given: object, options: Collection[object]) -> None:
    if given not in options:
        raise BadValueError(f"`{name}` is one of {tuple(options)}, not {given!r}")
