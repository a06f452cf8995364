"""The values that a module's methods work on. Each operation on one is emitted as it happens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from treadle import relax, tir
from treadle.dtype import FLOAT32, INT64, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.relax import BlockBuilder, TensorStructInfo, TupleStructInfo
from treadle.runtime import tensor as runtime
from treadle.te.topi import shapes

IntExpr: TypeAlias = int | tir.PrimExpr
Extent: TypeAlias = IntExpr | str
"""A string names a symbolic size."""

_default_dtype = FLOAT32


def get_default_dtype() -> DataType:
    """The dtype of parameters and caches that are not given one."""
    return _default_dtype


def set_default_dtype(dtype: str) -> None:
    global _default_dtype
    _default_dtype = DataType(dtype)


def current_builder() -> BlockBuilder:
    if (builder := BlockBuilder.current()) is None:
        raise BadValueError("a module's methods run only while export_tvm or jit traces them")
    return builder


def extents_of(shape: Sequence[Extent]) -> list[tir.PrimExpr]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise BadTypeError(f"a shape is a sequence of extents, not {shape!r}")
    found = [tir.Var(n, INT64) if isinstance(n, str) else tir.index(n) for n in shape]
    for extent in found:
        if not extent.dtype.is_int or (isinstance(extent, tir.IntImm) and extent.value < 0):
            raise BadValueError(f"an extent is a name or a count, not {shapes.shown(extent)}")
    return shapes.wide(found)


class Tensor:
    """A Relax expression of a tensor, which is in `_expr`."""

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class

    def __init__(self, *, _expr: relax.Expr) -> None:
        if not isinstance(getattr(_expr, "struct_info_", None), TensorStructInfo):
            raise BadTypeError(f"a Tensor wraps an expression of a tensor, not {_expr!r}")
        self._expr = _expr

    @staticmethod
    def from_const(data: Any) -> Tensor:
        """As in TVM, 64-bit numbers become 32-bit ones. Integers must fit."""
        constant = relax.const(data)
        if constant.data.dtype in ("float64", "int64"):
            narrow = constant.data.dtype.replace("64", "32")
            values = constant.data.array
            constant = relax.const(values.tolist() if values.size else values, narrow)
        return Tensor(_expr=constant)

    @staticmethod
    def from_scalar(data: float, dtype: str) -> Tensor:
        return Tensor(_expr=relax.const(data, dtype))

    @staticmethod
    def from_struct_info(struct_info: TensorStructInfo, name: str = "tensor") -> Tensor:
        return Tensor(_expr=relax.Var(name, struct_info))

    @staticmethod
    def placeholder(shape: Sequence[Extent], dtype: str, name: str = "tensor") -> Tensor:
        """A tensor that only describes one, such as the result of a kernel."""
        return Tensor.from_struct_info(TensorStructInfo(extents_of(shape), dtype), name)

    @property
    def struct_info(self) -> TensorStructInfo:
        assert isinstance(self._expr.struct_info, TensorStructInfo)
        return self._expr.struct_info

    @property
    def shape(self) -> list[Any]:
        """Python's integers where the extents are constant, and expressions elsewhere."""
        if (extents := self.struct_info.extents) is None:
            raise BadValueError(f"the extents of this {self.struct_info} are unknown")
        return [n.value if isinstance(n, tir.IntImm) else n for n in extents]

    @property
    def ndim(self) -> int:
        return self.struct_info.ndim

    @property
    def dtype(self) -> DataType:
        return self.struct_info.dtype

    def __repr__(self) -> str:
        known = self.struct_info.extents
        shape = "None" if known is None else f"[{', '.join(map(shapes.shown, known))}]"
        return f'Tensor({shape}, "{self.dtype}")'

    def __bool__(self) -> bool:
        raise BadTypeError("a tensor has no value while it is traced; choose with nn.op.where")

    # `nn/methods.py` sets these to the functions of `nn.op`.
    __add__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __radd__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __sub__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __rsub__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __mul__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __rmul__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __truediv__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __rtruediv__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __lt__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __le__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __gt__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __ge__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __matmul__: ClassVar[Callable[[Tensor, Any], Tensor]]
    maximum: ClassVar[Callable[[Tensor, Any], Tensor]]
    minimum: ClassVar[Callable[[Tensor, Any], Tensor]]
    __neg__: ClassVar[Callable[[Tensor], Tensor]]
    astype: ClassVar[Callable[..., Tensor]]
    repeat: ClassVar[Callable[..., Tensor]]

    def reshape(self, *shape: int | tir.PrimExpr) -> Tensor:
        return emit(relax.op.reshape(self._expr, shape), "reshape")

    def permute_dims(self, *axes: int) -> Tensor:
        return emit(relax.op.permute_dims(self._expr, axes or None), "permute_dims")


class Parameter(Tensor):
    """A weight. It becomes a parameter of each exported function; `data` may hold its value."""

    def __init__(self, shape: Sequence[Extent], dtype: str | None = None) -> None:
        info = TensorStructInfo(extents_of(shape), dtype or get_default_dtype())
        super().__init__(_expr=relax.Var("param", info))
        self._data: runtime.Tensor | None = None
        self.attrs: dict[str, Any] = {}

    def __bool__(self) -> bool:
        """True, since `if self.bias:` asks whether there is one."""
        return True

    @property
    def data(self) -> runtime.Tensor | None:
        """It can be set to anything with `__dlpack__`, which is copied."""
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        if value is None:
            self._data = None
            return
        array = runtime.as_array(value.detach() if hasattr(value, "detach") else value)
        pairs = zip(self.shape, array.shape, strict=False)
        if array.ndim != self.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
            raise BadValueError(f"the value of {self} cannot have the shape {list(array.shape)}")
        if DataType(array.dtype) is not self.dtype:
            raise BadValueError(f"the value of {self} cannot have the dtype {array.dtype}")
        self._data = runtime.tensor(array)

    def to(self, dtype: str | None = None) -> None:
        """Change the dtype, and convert the value if there is one."""
        if dtype is not None:
            self._expr = relax.Var("param", TensorStructInfo(self.shape, dtype))
            if self._data is not None:
                self.data = np.asarray(self._data, self.dtype.numpy)


class Object:
    """A Relax expression of something opaque, such as a cache, which is in `_expr`."""

    def __init__(self, *, _expr: relax.Expr, _name: str) -> None:
        if not isinstance(_expr, relax.Var):
            _expr = current_builder().emit(_expr, _name)
        if not isinstance(_expr.struct_info, relax.ObjectStructInfo):
            raise BadTypeError(f"an Object cannot wrap a value of {_expr.struct_info}")
        self._expr = _expr


def wrap_nested(expr: relax.Expr, name: str) -> Any:
    """Emit an expression. Return it as a `Tensor`, an `Object`, or nested tuples of them."""
    if not isinstance(expr, relax.DataflowVar):
        expr = current_builder().emit(expr, name)
    if isinstance(info := expr.struct_info, TupleStructInfo):
        fields = (relax.TupleGetItem(expr, n) for n in range(len(info.fields)))
        return tuple(wrap_nested(field, f"{name}_{n}") for n, field in enumerate(fields))
    is_object = isinstance(info, relax.ObjectStructInfo)
    return Object(_expr=expr, _name=name) if is_object else Tensor(_expr=expr)


def emit(expr: relax.Expr, name: str) -> Tensor:
    return Tensor(_expr=current_builder().emit(expr, name))


def unwrap(value: Any) -> relax.Expr:
    """The expression of a `Tensor` or an `Object`, or of nested sequences of them."""
    if isinstance(value, list | tuple):
        return relax.Tuple(list(map(unwrap, value)))
    if not isinstance(value, Tensor | Object):
        raise BadTypeError(f"expected an nn.Tensor, not {type(value).__name__}")
    return value._expr
