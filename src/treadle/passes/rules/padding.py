"""Zeros that are put around an image for a convolution, which can do that as it reads."""

from __future__ import annotations

from treadle.passes.peephole import Graph, Rules
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Conv, Pad
from treadle.te.topi.nn.window import SPATIAL


def _padded_convolution(graph: Graph, call: Call) -> Expr | None:
    conv, padding = operator_of(call), graph.producer(call.args[0], "nn.pad")
    pad = padding and operator_of(padding)
    if not (padding and isinstance(conv, Conv) and isinstance(pad, Pad)):
        return None
    layout = conv["data_layout"]
    if (pad.pad_mode, pad.pad_value) != ("constant", 0) or not layout.isalpha():
        return None
    axes = map(layout.index, SPATIAL[conv.rank])
    before, after = zip(*(pad.pad_width[2 * axis : 2 * axis + 2] for axis in axes), strict=True)
    if min(pad.pad_width) < 0 or sum(pad.pad_width) != sum(before + after):
        return None
    widths = [own + more for own, more in zip(conv.padding, before + after, strict=True)]
    return conv.replace(padding=widths)(padding.args[0], call.args[1])


RULES: Rules = [(f"nn.conv{rank}d", _padded_convolution) for rank in (1, 2, 3)]
