"""Decides which convolutions had better keep their channels first than pay for two transposes."""

from __future__ import annotations

import math

from treadle.algorithms.planar_transposed import planar_sizes, tiles_for
from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32
from treadle.kernels.definition import known
from treadle.kernels.window import LONGEST_WINDOW, MOST_TAPS, MOST_TERMS
from treadle.passes.peephole import dtype_of, extents, name_of
from treadle.relax.expr import Binding, Call, DataflowVar, Expr, Function, Id, Var
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Conv, Convolving, ConvTranspose
from treadle.relax.usage import parts, uses
from treadle.te.topi import shapes
from treadle.te.topi.nn.window import SPATIAL
from treadle.te.topi.shapes import Shape

_MANY_PIXELS = 256
# In the time of one FMA of a GEMM.
_DIRECT_COST = 1.15  # an FMA along a line of pixels
_TRANSPOSE_COST = 2  # one element
_COL2IM_COST = 8  # storing a vector of contributions, and adding it to its pixel
_LIKELY_FILL = 0.7
"""The share of the lanes that a line of unknown length fills, for each step of its stride."""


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


def is_faster_in_place(conv: Convolving, call: Call, lanes: int) -> bool:
    """Whether vectors of pixels cost less than vectors of channels and two transposes.

    Each cost is that of one group, at one pixel of the smaller image.
    """
    if isinstance(conv, ConvTranspose):
        return _beats_col2im(conv, call, lanes)
    assert isinstance(conv, Conv)
    return _beats_gemm(conv, call, lanes)


def _beats_gemm(conv: Conv, call: Call, lanes: int) -> bool:
    sizes = shapes.constants(extents(call.args[1]))
    if not sizes or not all(sizes) or conv.kernel_layout != f"OI{SPATIAL[conv.rank]}":
        return False
    if {dtype_of(x) for x in (call, *call.args)} != {FLOAT32}:
        return False
    filters, terms, stride = sizes[0] // conv.groups, math.prod(sizes[1:]), conv.strides[-1]
    if terms > MOST_TERMS or max(sizes[1:]) > MOST_TAPS or sizes[-1] > LONGEST_WINDOW:
        return False
    pixels = extents(call)[2:]
    if _is_pointwise(conv, call):  # whose lines follow each other, in the image as in the result
        pixels = [math.prod(pixels[1:], start=pixels[0])]
    direct = terms * (filters + stride - 1) * _DIRECT_COST / _filled(pixels, lanes, stride)
    moved = filters + sizes[1] * math.prod(conv.strides)
    return direct < terms * math.ceil(filters / lanes) + moved * _TRANSPOSE_COST


def _beats_col2im(conv: ConvTranspose, call: Call, lanes: int) -> bool:
    if (sizes := planar_sizes(conv, call)) is None:
        return False
    depth, filters, taps = sizes[0] // conv.groups, sizes[1], math.prod(sizes[2:])
    steps = depth * taps * (filters + tiles_for(conv, filters))
    direct = steps * _DIRECT_COST / _filled(extents(call.args[0])[2:], lanes, 1)
    product = depth * math.ceil(filters * taps / lanes)
    col2im = taps * math.ceil(filters / lanes) * _COL2IM_COST
    return direct < product + col2im + (depth + filters * math.prod(conv.strides)) * _TRANSPOSE_COST


def _filled(pixels: Shape, lanes: int, stride: int) -> float:
    """How many lanes of a vector along the last axis hold pixels, on average."""
    if length := known(pixels[-1]):
        return length / math.ceil(length / lanes)
    return lanes * (1 if len(pixels) == 1 else _LIKELY_FILL**stride)


def _is_pointwise(conv: Conv, call: Call) -> bool:
    is_dense = {*conv.strides} == {1} and not any(conv.padding)
    return is_dense and same_extents(extents(call.args[0])[2:], extents(call)[2:])
