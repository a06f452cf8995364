"""Linear quantisation, and its inverse."""

from __future__ import annotations

from treadle import te
from treadle.dtype import FLOAT32, DataType
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import extents, require_float, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi.nn.quantization import parameter_checks


def _require_quantized(dtype: DataType, name: str) -> None:
    if not (dtype.is_void or dtype.is_int or (dtype.is_float and dtype.bits <= 8)):
        raise BadTypeError(f"`{name}` must be of integers, or floats of up to 8 bits, not {dtype}")


@node()
class Scaling(Operator):
    """`scale` and `zero_point` have one element, or one for each position on `axis`."""

    axis: int = -1
    out_dtype: DataType = DataType("int8")

    fusion = OpPatternKind.BROADCAST

    def require_dtypes(self, data: TensorStructInfo) -> None:
        raise NotImplementedError

    def infer(
        self, data: TensorStructInfo, scale: TensorStructInfo, zero_point: TensorStructInfo
    ) -> StructInfo:
        self.require_dtypes(data)
        require_float(scale, "scale")
        for name, parameter in ("scale", scale), ("zero_point", zero_point):
            shape, own = extents(data), extents(parameter)
            if shape is not None and own is not None:
                parameter_checks(shape, self.axis, name, own)
        result = data.ndim if data.shape is None else data.shape
        return tensor(result, self.out_dtype, data, scale, zero_point)


@node("relax.quantize")
class Quantize(Scaling):
    """`round(data / scale) + zero_point`, saturated. A tie rounds to even."""

    def require_dtypes(self, data: TensorStructInfo) -> None:
        require_float(data, "data")
        _require_quantized(self.out_dtype, "out_dtype")

    def lower(self, data: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        return topi.nn.quantize(data, scale, zero_point, self.axis, self.out_dtype)


@node("relax.dequantize")
class Dequantize(Scaling):
    """`(data - zero_point) * scale`."""

    out_dtype: DataType = FLOAT32

    def require_dtypes(self, data: TensorStructInfo) -> None:
        _require_quantized(data.dtype, "data")
        if not self.out_dtype.is_float:
            raise BadTypeError(f"`out_dtype` must be of floats, not {self.out_dtype}")

    def lower(self, data: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        return topi.nn.dequantize(data, scale, zero_point, self.axis, self.out_dtype)


quantize = define(Quantize)
dequantize = define(Dequantize)
