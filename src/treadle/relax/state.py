"""The attribute by which a function says that its last parameters and results are a model's state.

The function stays a plain one, which takes each tensor and returns its next value. So no pass has
to know of state, and updating it in place is an optimisation, as with XLA's donated buffers.
`runtime.program.StateSpec` gives the order of the parameters, and what may stand for a result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from treadle.relax.expr import Function, Var
from treadle.runtime.tensor import Tensor

STATE = "state"


def declared(
    name: str,
    shape: Sequence[int | str],
    initial: NDArray[Any] | None = None,
    axis: int | None = None,
) -> dict[str, Any]:
    """An entry of the attribute, with the fields of a `StateSpec`. Zeros are not stored."""
    entry: dict[str, Any] = {"name": name, "shape": list(shape)}
    if initial is not None and initial.reshape(-1).view("uint8").any():
        entry["initial"] = Tensor(initial)
    return entry if axis is None else entry | {"axis": axis}


def state_of(func: Function) -> dict[Var, Mapping[str, Any]]:
    """Each parameter that is a tensor of the state, with its entry."""
    entries = func.attrs.get(STATE) or ()
    first = len(func.params) - len(entries) - sum("axis" in entry for entry in entries)
    return dict(zip(func.params[first:], entries, strict=False))
