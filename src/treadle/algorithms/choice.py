"""Replaces matrix products, convolutions and attention by the fastest internal operators."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from treadle.algorithms import winograd
from treadle.algorithms.argmax import vector_search
from treadle.algorithms.attention import VECTORS, TiledAttention
from treadle.algorithms.cached_attention import Cached, over_cache
from treadle.algorithms.grouped import grouped_conv
from treadle.algorithms.layouts import operator_names
from treadle.algorithms.panels import pack_panels, packed_conv, packed_matmul, panel_width
from treadle.algorithms.planar_transposed import as_planar_tiles
from treadle.algorithms.prologues import absorb_prologues
from treadle.algorithms.quantized.choice import quantized_layer
from treadle.algorithms.quantized.integer import with_wanted_sign
from treadle.algorithms.sorting import top_of_sorted, vector_sort
from treadle.algorithms.transposed import as_col2im
from treadle.algorithms.winograd_guard import suits_winograd, winograd_direct, winograd_unsafe
from treadle.dtype import FLOAT32
from treadle.ir.transform import Pass
from treadle.kernels.definition import known
from treadle.kernels.microkernels import NARROWEST, microkernels_of
from treadle.passes.peephole import Graph, Rule, dtype_of, extents, peephole_pass
from treadle.passes.rules.attention import GuardedAttention
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, ShapeExpr
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Conv, Convolving, ConvTranspose
from treadle.relax.op.nn.scaled_attention import Attention, SafeAttention
from treadle.target import Cpu, Gpu
from treadle.te.topi.nn.scaled_attention import attention_shape
from treadle.te.topi.nn.window import SPATIAL
from treadle.tir import index
from treadle.tir.op import ceildiv

# What moving one element costs, in the time of one FMA of a whole vector.
_WEIGHT_COST = 1.5  # from main memory
_PATCH_COST = 2.5  # transforming it, and its way through the last-level cache


def ChooseAlgorithms(cpu: Cpu) -> Pass:
    """Weights are packed by operators of their own, which `FoldConstant` then runs."""
    choose = _Chooser(cpu)
    convolutions = [(name, choose.convolution) for name in operator_names(Convolving)]
    attentions = [(name, choose.attention) for name in operator_names(Attention)]
    layers = ["matmul", *operator_names(Conv)]
    rules: list[tuple[str, Rule]] = [(name, partial(quantized_layer, cpu)) for name in layers]
    rules += [("dequantize", partial(with_wanted_sign, cpu))]
    rules += [("matmul", choose.matmul), ("matmul", absorb_prologues), *convolutions, *attentions]
    rules += [(name, partial(vector_search, cpu)) for name in ("argmax", "argmin")]
    rules += [(name, partial(vector_sort, cpu)) for name in ("sort", "argsort", "topk")]
    rules += [("strided_slice", top_of_sorted)]
    return peephole_pass("ChooseAlgorithms", [(name, _on_cpu(rule)) for name, rule in rules])


def _on_cpu(rule: Rule) -> Rule:
    """A build for the CPU may hold calls that name a GPU as their device."""

    def guarded(graph: Graph, call: Call) -> Expr | None:
        target = getattr(getattr(call.struct_info, "vdevice", None), "target", None)
        return None if target and Gpu.of(target) else rule(graph, call)

    return guarded


def _is_float32(call: Call) -> bool:
    return {dtype_of(x) for x in (call, *call.args)} == {FLOAT32}


def _patches(call: Call, side: int = 1) -> int | None:
    """How many squares of this side cover the images that a convolution gives."""
    batch, *image, _ = extents(call)
    return known(math.prod((ceildiv(n, side) for n in image), start=batch))


def _padded_ahead(data: Expr, conv: Conv) -> tuple[Expr, Conv]:
    """As an operator of its own, the padding lies in the arena, and fuses with what precedes it."""
    if not any(conv.padding):
        return data, conv
    widths = [n for axis in range(conv.rank) for n in conv.padding[axis :: conv.rank]]
    return op.nn.pad(data, [0, 0, *widths, 0, 0]), conv.replace(padding=[0])


@dataclass(frozen=True)
class _Chooser:
    cpu: Cpu

    def matmul(self, graph: Graph, call: Call) -> Expr | None:
        data, weight = call.args
        if (
            not isinstance(weight, Constant)
            or len(weight.data.shape) != 2
            or not weight.data.array.size
        ):
            return None
        depth, columns = weight.data.shape
        rows = known(math.prod(extents(call)[:-1], start=index(1)))
        width = panel_width(self.cpu, dtype_of(call), rows, columns, depth)
        panels = pack_panels(weight, [0, 1], width)
        return packed_matmul(data, panels, operator_of(call), columns)

    def convolution(self, graph: Graph, call: Call) -> Expr | None:
        conv, (data, weight) = operator_of(call), call.args
        assert isinstance(conv, Convolving)
        lanes = self.cpu.lanes(FLOAT32)
        if isinstance(conv, ConvTranspose) and (tiled := as_planar_tiles(conv, call, lanes)):
            return tiled
        wanted = f"{SPATIAL[conv.rank]}IO"
        if {conv["data_layout"], conv["out_layout"]} != {f"N{SPATIAL[conv.rank]}C"}:
            return None
        if len(conv["kernel_layout"]) != len(wanted):
            return None
        axes = [conv["kernel_layout"].index(name) for name in wanted]
        plain, columns = conv.replace(kernel_layout=wanted), known(extents(weight)[axes[-1]])
        if isinstance(plain, ConvTranspose):
            return as_col2im(call, plain, axes, lanes)
        assert isinstance(conv, Conv)
        assert isinstance(plain, Conv)
        if conv.groups > 1 or not columns:
            if grouped := self._grouped(call, plain, axes):
                return grouped
            is_done = conv.kernel_layout == wanted
            return None if is_done else plain(data, op.permute_dims(weight, axes))
        *_, across, inputs, _ = (extents(weight)[axis] for axis in axes)
        if (
            isinstance(weight, Constant)
            and (tile := self._winograd_tile(call, conv, axes))
            and suits_winograd(weight.data.array.transpose(axes[::-1]))
        ):
            return self._winograd(graph, call, conv, axes, tile)
        line = known(inputs * across if conv.dilation[-1] == 1 else inputs)
        width = panel_width(self.cpu, dtype_of(call), _patches(call), columns, line)
        image, unpadded = _padded_ahead(data, plain)
        return packed_conv(image, pack_panels(weight, axes, width), unpadded, columns)

    def _grouped(self, call: Call, plain: Conv, axes: list[int]) -> Expr | None:
        """None if a group has so few channels that vectors had better run across the groups."""
        data, weight = call.args
        *taps, inputs, outputs = shape = [extents(weight)[axis] for axis in axes]
        columns = (known(outputs) or 0) // plain.groups
        if columns < 2 or columns * (known(inputs) or 0) < NARROWEST or not _is_float32(call):
            return None
        if plain.convolution().shape(extents(data), shape)[1]:
            return None  # it has extents to check
        groups = op.reshape(op.permute_dims(weight, axes), [*taps, inputs, plain.groups, columns])
        order = [plain.rank + 1, *range(plain.rank + 1), plain.rank + 2]
        width = panel_width(self.cpu, FLOAT32, _patches(call), columns, known(inputs))
        panels = pack_panels(groups, order, width, 1)
        apart = ShapeExpr([*extents(call)[:-1], plain.groups, columns])
        image, unpadded = _padded_ahead(data, plain)
        return op.reshape(grouped_conv(image, panels, apart, unpadded), ShapeExpr(extents(call)))

    def _winograd_tile(self, call: Call, conv: Conv, axes: list[int]) -> int | None:
        """The side of the tile that makes a convolution cheapest, or None if the direct way is."""
        *taps, inputs, outputs = (int(extents(call.args[1])[axis]) for axis in axes)  # type: ignore[call-overload]
        if taps != [winograd.TAPS] * 2 or {*conv.strides, *conv.dilation} != {1}:
            return None
        if not _is_float32(call) or not inputs:
            return None
        # An unknown extent is taken to be large, and an unknown batch to be one.
        batch, height, width = (
            known(n) or guess for n, guess in zip(extents(call), (1, 64, 64), strict=False)
        )

        def cost(tile: int | None) -> float:
            points = winograd.TAPS**2 if tile is None else (tile + winograd.TAPS - 1) ** 2
            patches = batch * math.ceil(height / (tile or 1)) * math.ceil(width / (tile or 1))
            weights: int = points * inputs * outputs
            product = max(patches * weights / self.cpu.lanes(FLOAT32), weights * _WEIGHT_COST)
            return product + (patches * points * (inputs + outputs) * _PATCH_COST if tile else 0)

        return min([None, *winograd.TILES], key=cost)

    def _winograd(self, graph: Graph, call: Call, conv: Conv, axes: list[int], tile: int) -> Expr:
        (data, weight), side = call.args, tile + winograd.TAPS - 1
        inputs, outputs = (extents(weight)[axis] for axis in axes[2:])
        width = panel_width(
            self.cpu,
            FLOAT32,
            _patches(call, tile),
            max(known(outputs) or 0, self.cpu.lanes(FLOAT32)),
            None,
        )
        # The taps are packed before the transform multiplies them.
        matrix = [ceildiv(outputs, width), inputs, index(width)]
        packed = graph.bound(pack_panels(weight, axes, width, 2))
        taps = op.reshape(packed, ShapeExpr([winograd.TAPS**2, math.prod(matrix)]))
        transformed = op.matmul(const(winograd.kernel_transform(tile), FLOAT32), taps)
        panels = op.reshape(transformed, ShapeExpr([side, side, *matrix]))
        patches = winograd.winograd_image(data, tile, conv.padding)
        products = winograd.winograd_product(patches, panels, outputs)
        is_unsafe = graph.bound(winograd_unsafe(data, tile, conv.padding))
        direct = winograd_direct(
            data, packed, is_unsafe, tile, conv.padding, self.cpu.lanes(FLOAT32)
        )
        return winograd.winograd_result(products, is_unsafe, direct, ShapeExpr(extents(call)), tile)

    def attention(self, graph: Graph, call: Call) -> Expr | None:
        attention = operator_of(call)
        assert isinstance(attention, Attention)
        query, key, value, *bias = call.args
        queries, depth = known(extents(query)[1]), known(extents(query)[3])
        needs_checks = attention_shape(*map(extents, call.args))[1]
        if needs_checks or not depth:
            return None
        caches = [cache for x in (key, value) if (cache := Cached.behind(graph, x))]
        is_cached = len(caches) == 2 and dtype_of(call).bits <= FLOAT32.bits
        is_few = queries is not None and queries < self.cpu.lanes(FLOAT32) // 2
        if not is_cached and (is_few or not _is_float32(call)):  # few would leave most lanes idle
            return None
        for position, term in enumerate(bias):
            padded = op.reshape(term, ShapeExpr([*[1] * (4 - len(extents(term))), *extents(term)]))
            bias[position] = op.permute_dims(padded, [0, 1, 3, 2])
        scale = depth**-0.5 if attention.scale is None else attention.scale
        rows = next(
            shape.rows for shape in microkernels_of(self.cpu).outer if shape.vectors == VECTORS
        )
        tile = self.cpu.lanes(FLOAT32), rows
        mask = attention.causal_mask, attention.window_size
        kind = isinstance(attention, GuardedAttention), isinstance(attention, SafeAttention)
        tiled = TiledAttention(scale, *tile, *mask, *kind)
        return (
            over_cache(tiled, query, caches, bias) if is_cached else tiled(query, key, value, *bias)
        )
