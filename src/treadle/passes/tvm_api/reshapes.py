"""The one rule of `SimplifyGraph` that TVM has as a pass."""

from __future__ import annotations

from treadle.ir.transform import Pass, Sequential
from treadle.passes import CanonicalizeBindings
from treadle.passes.peephole import VIEW, peephole_pass
from treadle.passes.rules.identities import merge_views


def RemoveRedundantReshape() -> Pass:
    """Drop a reshape or another view that changes nothing, and make one of two in a row."""
    merge = peephole_pass("MergeReshapes", [(VIEW, merge_views)])
    return Sequential([merge, CanonicalizeBindings()], name="RemoveRedundantReshape")
