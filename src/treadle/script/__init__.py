"""TVMScript: IR written as Python.

`ir`, `tir` and `relax` are the namespaces that scripts call `I`, `T` and `R`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.script import ir, relax, tir
from treadle.script.ir import ir_module
from treadle.script.parser.text import parse_text

__all__ = ["from_source", "ir", "ir_module", "relax", "tir"]


def from_source(
    program: str | bytes,
    extra_vars: Mapping[str, Any] | None = None,
    check_well_formed: bool = True,
    filename: str = "<script>",
) -> Any:
    """Parse text, such as `script()` gives. It is Python: it can do whatever Python can.

    `I`, `T`, `R` and `extra_vars` need no import. The result is the last script in the text.
    """
    names = {"I": ir, "T": tir, "R": relax, "ir": ir, "tir": tir, "relax": relax}
    given = {"__name__": "__script__", **names, **(extra_vars or {})}
    return parse_text(program, filename, given, check_well_formed)
