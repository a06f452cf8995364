"""How names and a profile's figures are written, in a terminal and on the page alike."""

from collections.abc import Mapping
from typing import Any

PROFILE_FIGURES = {
    "ms": "{ms:.3f}",
    "share": "{share:.1%}",
    "calls": "{calls}",
    "GFLOP/s": "{gflops:.1f}",
    "GB/s": "{gbs:.1f}",
    "roofline": "{roofline:.0%}",
}


def figures(row: Mapping[str, Any]) -> list[str]:
    return [form.format_map(row) for form in PROFILE_FIGURES.values()]


def printable(text: str) -> str:
    """A model's names may hold anything, a terminal's control codes included."""
    return text if text.isprintable() else repr(text)
