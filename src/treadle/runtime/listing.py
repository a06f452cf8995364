"""An executable as text, for a person to read. The form is no promise."""

from __future__ import annotations

import json
from collections.abc import Sequence

from treadle.runtime.executable import Executable


def stats(executable: Executable) -> str:
    weights, objects = executable.constants, executable.objects
    return "\n".join(
        [
            f"target: {executable.triple}",
            f"functions: {', '.join(map(repr, executable.functions))}",
            f"stretches: {len(executable.stretches)}",
            f"code: {sum(map(len, objects)):,} bytes in {len(objects)} object files",
            f"weights: {sum(array.nbytes for array in weights):,} bytes in {len(weights)} tensors",
            *(f"{code.kind}: {len(code.kernels)} kernels" for code in executable.device_code),
        ]
    )


def as_text(executable: Executable) -> str:
    """The instructions of each function, which `program.Instruction` explains."""
    lines = []
    for name, routine in executable.functions.items():
        lines.append(f"{name!r}({_registers(range(len(routine.parameters)))}):")
        for position, one in enumerate(routine.code):
            results = f"{_registers(one.results)} = " if one.results else ""
            details = json.dumps(one.details) if one.details else ""
            lines.append(f"{position:4}  {results}{one.op}{details}({_registers(one.operands)})")
    return "\n".join(lines)


def _registers(numbers: Sequence[int]) -> str:
    return ", ".join(f"%{number}" for number in numbers)
