"""A model's inputs as the parameters of a function, with one variable for each named size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral

from treadle import relax, tir
from treadle.dtype import DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.naming import NamedSizes, refuse_unknown
from treadle.frontend.onnx.package import messages
from treadle.frontend.onnx.reading import read_dtype
from treadle.ir.names import NameSupply

Extent = int | str | tir.PrimExpr | None
"""An extent as a user or a model gives it: a number, a name, an expression, or unknown."""


class Signature:
    """Makes parameters, and remembers the sizes that they name."""

    def __init__(self, pinned: Mapping[str, int], sanitize: bool) -> None:
        self._sizes = NamedSizes(pinned)
        self._sanitize = sanitize
        self._names = NameSupply()

    def inputs(
        self,
        inputs: Sequence[messages.ValueInfoProto],
        shapes: Mapping[str, Sequence[Extent]],
        dtypes: str | Mapping[str, str],
    ) -> dict[str, relax.Var]:
        """`shapes` overrides what the model declares, and `dtypes` fills in what it does not."""
        refuse_unknown("input", list(shapes), [info.name for info in inputs])
        given = {i.name: shapes[i.name] if i.name in shapes else _declared_shape(i) for i in inputs}
        taken = NameSupply(n for shape in given.values() for n in shape if isinstance(n, str))
        params = {}
        for info in inputs:
            name, code = info.name, info.type.tensor_type.elem_type
            if name in params:
                raise BadValueError(f"the model has two inputs named {name!r}")
            shape = [
                self._size(taken.fresh_name(f"{name}_dim{axis}") if _is_unknown(n) else n)
                for axis, n in enumerate(given[name])
            ]
            fallback = dtypes if isinstance(dtypes, str) else dtypes.get(name, "float32")
            params[name] = self.parameter(name, shape, read_dtype(code) if code else fallback)
        self._sizes.refuse_unused()
        return params

    def parameter(self, name: str, shape: Sequence[tir.PrimExpr], dtype: str) -> relax.Var:
        if self._sanitize:
            name = re.sub(r"\W", "_", name)
            name = self._names.fresh_name(name if name.isidentifier() else f"input_{name}")
        return relax.Var(name, relax.TensorStructInfo(shape, DataType(dtype)))

    def _size(self, extent: Extent) -> tir.PrimExpr:
        return self._sizes(extent) if isinstance(extent, str) else tir.index(extent)


def _declared_shape(info: messages.ValueInfoProto) -> Sequence[Extent]:
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"the input {info.name!r} must be a tensor, but has {kind}")
    if not info.type.tensor_type.HasField("shape"):
        raise UnsupportedError(f"the input {info.name!r} has no rank: give it in `shape_dict`")
    dims = info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims]


def _is_unknown(extent: Extent) -> bool:
    if isinstance(extent, str):
        return extent in ("", "?", "*", "-1", "None")
    return extent is None or (isinstance(extent, Integral) and extent < 0)
