"""`tvm.topi.testing`: of TVM's references in NumPy, only slicing."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from treadle.errors import BadValueError


def strided_slice_python(
    data: Any,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None,
    slice_mode: str = "end",
    axes: Sequence[int] | None = None,
) -> Any:
    """In the mode "size", `end` holds lengths, of which -1 is the rest, and the strides are 1."""
    if slice_mode not in ("end", "size"):
        raise BadValueError(f'slice_mode is "end" or "size", not {slice_mode!r}')
    index = [slice(None)] * data.ndim
    bounds = zip_longest(begin, end, () if strides is None else strides)
    for axis, (start, stop, step) in zip(axes or range(data.ndim), bounds, strict=False):
        if slice_mode == "size":
            stop, step = None if stop is None or stop < 0 else (start or 0) + stop, 1
        index[axis] = slice(start, stop, step)
    return data[tuple(index)]
