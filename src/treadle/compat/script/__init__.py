"""`tvm.script`, which is `tvm.script.parser` too."""

import sys
from collections.abc import Mapping
from typing import Any

from treadle import script as _script
from treadle.script import ir_module

from .._modules import ALIASES
from . import ir, relax, tir

# TVM 0.24 and 0.25 split `tir` in two.
ALIASES.update(
    {
        f"{package}.{name}": f"{package}.tir"
        for package in (__name__, f"{__name__}.ir_builder")
        for name in ("tirx", "s_tir")
    }
)


def from_source(
    program: str | bytes, extra_vars: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """Parse a script's text, in which `tvm`, `I`, `T` and `R` need no import."""
    names = {"tvm": sys.modules["tvm"], "T": tir, "tir": tir, **(extra_vars or {})}
    options.pop("s_tir", None)
    return _script.from_source(program, names, **options)


parse = from_source
