"""The check that what a script defines is well formed."""

from __future__ import annotations

from treadle.errors import BadValueError
from treadle.ir.expr import BaseFunc
from treadle.ir.module import IRModule
from treadle.relax.well_formed import problems
from treadle.tir import PrimFunc


def require_well_formed(built: BaseFunc | IRModule) -> None:
    found = [] if isinstance(built, PrimFunc) else problems(built)  # type: ignore[arg-type]
    if found:
        raise BadValueError(
            f"the program is not well formed (check_well_formed=False allows that): {found[0]}"
        )
