"""The passes that a module goes through on its way to the back end."""

from __future__ import annotations

from treadle.ir.transform import Pass
from treadle.target import Cpu


def default_passes(cpu: Cpu) -> list[Pass]:
    return []
