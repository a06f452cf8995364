"""The one error that lists all that a model uses and Treadle lacks."""

from collections.abc import Mapping, Sequence

from treadle.errors import UnsupportedError

_NAMES_SHOWN = 3


def refuse(model: str, missing: Mapping[str, Sequence[str]]) -> None:
    """`missing` has the names of the nodes that use each thing. If it is empty, all is well."""
    lines = [
        f"  {what} ({len(names)}×): {', '.join(names[:_NAMES_SHOWN])}"
        + (", ..." if len(names) > _NAMES_SHOWN else "")
        for what, names in sorted(missing.items())
    ]
    if lines:
        raise UnsupportedError("\n".join([f"{model} uses what Treadle does not support:", *lines]))
