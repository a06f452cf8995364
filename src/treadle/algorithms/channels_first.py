"""Decides which convolutions had better keep their channels first than pay for two transposes."""

from __future__ import annotations

import math

from treadle.dtype import FLOAT32
from treadle.kernels.definition import known
from treadle.kernels.window import MOST_TAPS, MOST_TERMS
from treadle.passes.peephole import dtype_of, extents, name_of, same_extents
from treadle.relax.expr import Binding, Call, DataflowVar, Expr, Function, Id, Var
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Conv, Convolving
from treadle.relax.usage import parts, uses
from treadle.te.topi import shapes

_MANY_PIXELS = 256
_LONGEST_WINDOW = 16
"""Along a line, where each tap is unrolled for each filter of a tile."""
_TRANSPOSE_COST, _DIRECT_COST = 2, 1.15
"""Of moving one element, and of an FMA in a window's tile, in the time of a GEMM's FMA."""
_LIKELY_FILL = 0.7
"""The share of its vectors' lanes that an image's line of unknown length is taken to fill."""


def final_images(func: Function) -> set[Id]:
    """The images of the convolutions whose results reach no other, and no permutation."""
    values = {x.var.vid: x.value for x in parts(func) if isinstance(x, Binding)}
    images = {vid: image for vid, value in values.items() if (image := _image_of(value))}
    permuted = (x for x in values.values() if name_of(x) == "permute_dims")
    waiting, followed = [*images.values(), *(x.vid for call in permuted for x in uses(call))], set()
    while waiting:
        if (vid := waiting.pop()) in values and vid not in followed:
            followed.add(vid)
            waiting += (x.vid for x in uses(values[vid]))
    return {*images.values()} - {images[vid] for vid in followed & images.keys()}


def _image_of(value: Expr) -> Id | None:
    if isinstance(value, Call) and isinstance(operator_of(value), Convolving):
        return value.args[0].vid if isinstance(value.args[0], Var) else None
    return None


def mixes_an_input(conv: Conv, call: Call) -> bool:
    """Whether it is pointwise, on a large image that arrives channels-first, and adds few channels.

    That is a matrix product as it stands, and its result is about as cheap to transpose.
    """
    data, (_, inputs, *pixels), outputs = call.args[0], extents(call.args[0]), extents(call)[1]
    if isinstance(data, DataflowVar) or conv.groups > 1 or not _is_pointwise(conv, call):
        return False
    is_large = math.prod(known(n) or _MANY_PIXELS for n in pixels) >= _MANY_PIXELS
    return is_large and (known(outputs) or math.inf) <= 2 * (known(inputs) or 0)


def is_faster_in_place(conv: Conv, call: Call, lanes: int) -> bool:
    """Whether vectors of pixels cost less than vectors of channels and two transposes."""
    sizes = shapes.constants(extents(call.args[1]))
    if not sizes or not all(sizes) or not conv.kernel_layout.startswith("OI"):
        return False
    if {dtype_of(x) for x in (call, *call.args)} != {FLOAT32}:
        return False
    filters, terms = sizes[0] // conv.groups, math.prod(sizes[1:])
    if terms > MOST_TERMS or max(sizes[1:]) > MOST_TAPS or sizes[-1] > _LONGEST_WINDOW:
        return False
    shuffles = conv.strides[-1] - 1
    first = terms * (filters + shuffles) * _DIRECT_COST / (lanes * _fill(conv, call, lanes))
    moved = filters + sizes[1] * math.prod(conv.strides)
    return first < terms * math.ceil(filters / lanes) + moved * _TRANSPOSE_COST


def _fill(conv: Conv, call: Call, lanes: int) -> float:
    """The share of the lanes that hold pixels. A pointwise convolution has one long line."""
    pixels = extents(call)[2:]
    is_one_line = conv.rank == 1 or _is_pointwise(conv, call)
    if length := known(math.prod(pixels[1:], start=pixels[0]) if is_one_line else pixels[-1]):
        return length / (math.ceil(length / lanes) * lanes)
    return 1 if is_one_line else _LIKELY_FILL ** conv.strides[-1]


def _is_pointwise(conv: Conv, call: Call) -> bool:
    is_dense = {*conv.strides} == {1} and not any(conv.padding)
    return is_dense and same_extents(extents(call.args[0])[2:], extents(call)[2:])
