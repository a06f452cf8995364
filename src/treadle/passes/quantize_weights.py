"""What `quantize=` does: weights become integers in blocks, and their products may round.

Each format first changes the basis of the depth, in the weights and in the activations alike, which
leaves the product as it was. With 8 bits the trouble is that a few activations are far larger than
the rest. So each block is rotated, which spreads an outlier evenly over it. With 4 bits only the
weights' own error counts. So each channel of the depth is brought to the same size, and one with
small weights, which often meets large activations, keeps its digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32, DataType
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.node import node
from treadle.ir.span import origin
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.constant_arguments import with_constant_arguments_bound
from treadle.passes.dense_layers import DenseLayer
from treadle.passes.peephole import Graph, Rule, dtype_of, extents, peephole_pass
from treadle.passes.rules.identities import lengthened, reshaped
from treadle.passes.tied_weights import table_of, tied_tables
from treadle.relax import op
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, Function
from treadle.relax.op.definition import Operator, define, operator_of
from treadle.relax.op.nn.convolution import Conv
from treadle.relax.op.qdq import dequantize_blocks
from treadle.relax.struct_info import StructInfo, TensorStructInfo

QUANTIZE = "treadle.quantize"
"""A module's attribute: the name of a format."""
_Array = NDArray[Any]
_SMALLEST = 32
"""A narrower weight saves little, and is often a model's last layer."""
_CHUNK = 1 << 16
"""So many weights are quantised at a time, which keeps them in the cache."""
_LEAST_UNIT = 2.0**-8
"""No channel is enlarged by more than the inverse of this."""
_SCALE = DataType("bfloat16")
"""It has float32's range. Its few digits cost nothing, since the steps are found after it."""


@dataclass(frozen=True)
class Format:
    block: int
    least: int
    most: int
    peaks: tuple[float, ...]
    """The steps that a block's peak may be given. That with the least squared error is taken."""
    rotates: bool
    """If not, it equalises the channels."""


FORMATS = {
    "int8": Format(64, -127, 127, (-127,), rotates=True),
    "int4": Format(32, -8, 7, (-8, -7.4, -8.7), rotates=False),
}
_TABLES = FORMATS["int8"]
"""No sum averages an embedding's errors away. A product that is tied to one shares its bytes."""


def with_quantization(mod: IRModule, name: str | None) -> IRModule:
    """A module whose build quantises its weights, if a format is named."""
    require_format(name)
    return mod if name is None else mod.with_attr(QUANTIZE, name)


def require_format(name: object) -> None:
    if not (name is None or (isinstance(name, str) and name in FORMATS)):
        raise BadValueError(f'`quantize` is "int8", "int4" or None, not {name!r}')


def QuantizeWeights(wrap: Callable[[Rule], Rule] = lambda rule: rule) -> Pass:
    """It takes products, channels-last convolutions and tables of embeddings.

    `wrap` gets each rule that quantises a layer, and gives the rule to apply.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        if (name := mod.get_attr(QUANTIZE)) is None:
            return mod
        require_format(name)
        mod = with_constant_arguments_bound(mod)
        graphs = (func for func in mod.functions.values() if isinstance(func, Function))
        tied = {weight: table for func in graphs for weight, table in tied_tables(func).items()}
        quantizer = _Quantizer(FORMATS[name], tied)
        layers = ["matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d"]
        rules = [(layer, wrap(quantizer.layer)) for layer in layers]
        rules += [("take", wrap(quantizer.lookup)), ("matmul", _restated), ("einsum", _restated)]
        return peephole_pass("QuantizeWeights", rules).run(mod, ctx)

    return ModulePass(run, PassInfo(0, "QuantizeWeights"))


@node("relax.treadle.hadamard")
class Hadamard(Operator):
    """Multiplies each block of the last axis by Sylvester's matrix of ones and minus ones."""

    size: int

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data

    def expand(self, builder: BlockBuilder, data: Expr) -> Expr:
        shape = extents(data)
        blocks = reshaped(data, [*shape[:-1], shape[-1] // self.size, self.size])
        return reshaped(op.matmul(blocks, const(_inverse_hadamard(self.size) * self.size)), shape)


hadamard = define(Hadamard)


@cache
def _inverse_hadamard(size: int) -> _Array:
    halves = [np.array([[0.5, 0.5], [0.5, -0.5]], np.float32)] * int(math.log2(size))
    return reduce(np.kron, halves)


class _Quantized(NamedTuple):
    """A weight with its depth last. Zeros fill the last block."""

    steps: Constant
    scales: Constant
    block: int
    units: Constant | None
    """What each channel was divided by."""

    def real(self, pick: Callable[[Constant], Expr] = lambda part: part, **options: bool) -> Expr:
        parts = pick(self.steps), pick(self.scales), const(np.int8(0))
        return dequantize_blocks(*parts, -1, FLOAT32, self.block, **options)


def _quantized(weights: _Array, form: Format) -> _Quantized:
    *outer, depth = weights.shape
    block = form.block if depth % form.block == 0 else _SMALLEST
    rows, blocks = weights.reshape(-1, depth), -(-depth // block)
    units = None if form.rotates else _units(rows)
    steps = np.empty((len(rows), blocks * block), np.int8)
    scales = np.empty((len(rows), blocks), _SCALE.numpy)
    for first in range(0, len(rows), count := max(_CHUNK // depth, 16)):
        part = slice(first, first + count)
        real: _Array = np.zeros(steps[part].shape, np.float32)
        real[:, :depth] = rows[part] if units is None else rows[part] / units
        real = real.reshape(-1, block).T  # NumPy reduces fastest across its rows
        real = _inverse_hadamard(block) @ real if form.rotates else np.ascontiguousarray(real)
        scale = _best_scale(real, form)
        steps[part] = _steps(real, scale, form).T.reshape(-1, blocks * block)
        scales[part] = scale.reshape(-1, blocks)
    parts = const(steps.reshape(*outer, -1)), const(scales.reshape(*outer, -1))
    return _Quantized(*parts, block, None if units is None else const(units))


def _units(rows: _Array) -> _Array:
    """The size of each column's weights, over that of the largest."""
    sizes = np.sqrt(np.einsum("nk,nk->k", rows, rows, dtype=np.float64, casting="unsafe"))
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_UNIT).astype(np.float32)  # type: ignore[no-any-return]


def _steps(real: _Array, scale: _Array, form: Format) -> _Array:
    return np.rint(real / np.where(scale, scale, 1)).clip(form.least, form.most)


def _best_scale(real: _Array, form: Format) -> _Array:
    """For each column. It may be negative, so that the peak gets the longer side of the range."""
    low, high = real.min(0), real.max(0)
    peak = np.where(high > -low, high, low)
    scales = np.stack([peak / np.float32(step) for step in form.peaks])
    if len(scales) > 1:
        unit, errors = real / np.where(peak, peak, 1), []
        for scale, step in zip(scales, form.peaks, strict=True):
            steps = np.rint(unit * step).clip(form.least, form.most)
            along, length = np.einsum("kn,kn->n", steps, unit), np.einsum("kn,kn->n", steps, steps)
            fit = along / np.maximum(length, 1)
            scale[:] = fit * peak
            errors.append(-fit * along)
        scales = np.take_along_axis(scales, np.argmin(errors, 0)[None], 0)
    return scales[0].astype(_SCALE.numpy).astype(np.float32)  # type: ignore[no-any-return]


class _Quantizer:
    def __init__(self, form: Format, tied: Mapping[Constant, Constant]) -> None:
        self._form, self._tied = form, tied
        self._done: dict[tuple[Constant, int, Format], _Quantized] = {}

    def _once(self, call: Call, weight: Constant, axis: int, form: Format) -> _Quantized:
        if (key := (weight, axis, form)) not in self._done:
            if not np.isfinite(array := weight.data.array).all():
                where = origin(call.span) or call.op
                raise BadValueError(
                    f"cannot quantise {where}: its weight holds a NaN or an infinity"
                )
            self._done[key] = _quantized(np.moveaxis(array, axis, -1), form)
        return self._done[key]

    def layer(self, graph: Graph, call: Call) -> Expr | None:
        operator, (data, weight) = operator_of(call), call.args
        if not isinstance(weight, Constant) or not _is_large_float(weight) or operator is None:
            return None
        shape, axis = weight.data.shape, 0
        if isinstance(operator, Conv):
            if (
                operator.groups > 1
                or not operator.data_layout.endswith("C")
                or not (operator.data_layout + operator.kernel_layout).isalpha()
            ):
                return None
            axis, columns = (operator.kernel_layout.index(name) for name in "IO")
        elif len(shape) == 2:
            columns = 1
        else:
            return None
        depth = shape[axis]
        if min(depth, shape[columns]) < _SMALLEST or not same_extents(extents(data)[-1:], [depth]):
            return None
        if not dtype_of(data).is_float or dtype_of(call).bits > 32 or not dtype_of(call).is_float:
            return None
        own = (
            (self._tied[weight], 1, _TABLES) if weight in self._tied else (weight, axis, self._form)
        )
        done = self._once(call, *own)
        order = list(range(len(shape) - 1))
        order.insert(axis, len(shape) - 1)
        rows = data if dtype_of(data) is FLOAT32 else op.astype(data, FLOAT32)
        rows = rows if done.units is None else op.multiply(rows, done.units)
        if short := -depth % done.block:
            rows = lengthened(rows, len(extents(data)), short)
        rows = hadamard(rows, done.block) if done.units is None else rows
        real = op.permute_dims(done.real(allows_rounding=True), order)
        result = operator.replace(out_dtype=FLOAT32)(rows, real)
        return result if dtype_of(call) is FLOAT32 else op.astype(result, dtype_of(call))

    def lookup(self, graph: Graph, call: Call) -> Expr | None:
        take, table = operator_of(call), table_of(call)
        if not (take and table and _is_large_float(table) and min(table.data.shape) >= _SMALLEST):
            return None
        done = self._once(call, table, 1, _TABLES)
        real: Expr = hadamard(done.real(lambda part: take(part, call.args[1])), done.block)
        if (width := table.data.shape[1]) % done.block:
            real = op.strided_slice(real, [len(extents(call)) - 1], [0], [width])
        return real if dtype_of(call) is FLOAT32 else op.astype(real, dtype_of(call))


def _restated(graph: Graph, call: Call) -> Expr | None:
    """A product that `_Quantizer.layer` does not know, as one that it does."""
    weight = call.args[-1]
    if isinstance(weight, Constant) and len(weight.data.shape) == 2:
        return None
    if (layer := DenseLayer.of(graph, call)) is None or not _is_large_float(matrix := layer.matrix):
        return None
    return layer.as_matmul(matrix) if min(matrix.data.shape) >= _SMALLEST else None


def _is_large_float(weight: Constant) -> bool:
    return weight.data.dtype.is_float and 16 <= weight.data.dtype.bits <= 32
