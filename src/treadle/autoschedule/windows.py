"""The rule for a pool or a direct convolution: it gives the block the sizes of its tiles."""

from __future__ import annotations

import math

from treadle.autoschedule.choices import choose
from treadle.autoschedule.stages import Stage
from treadle.dtype import FLOAT32
from treadle.kernels.definition import known
from treadle.kernels.sliding import FILTERS, TILES
from treadle.kernels.window import Window
from treadle.kernels.window_tiles import covering
from treadle.target import Cpu

_PIXELS = 8
"""So many sums side by side hide the latency of an FMA."""
_FILTERS, _SPARE = 12, 4
"""Each filter of a tile writes a stream of its own. Some registers are left for the pixels."""
_NARROWEST = 4


def plan_window(stage: Stage, cpu: Cpu) -> None:
    window = Window.of(stage)
    assert window is not None
    plan = (_planar if window.is_planar else _channels_last)(window, cpu)
    stage.sch.annotate(stage.rv, TILES, plan)
    if window.filters:
        most = min(_FILTERS, cpu.vector_registers - _SPARE)
        stage.sch.annotate(stage.rv, FILTERS, choose("filters", (most, _PIXELS, most // 2)))


def _channels_last(window: Window, cpu: Cpu) -> list[int]:
    lanes = cpu.lanes(window.dtype)
    *_, length, channels = (known(window.stage.extents[x]) for x in window.stage.spatial)
    while channels and lanes > _NARROWEST and lanes >= 2 * channels:
        lanes //= 2
    # A convolution has a sum and a cell for each pixel. A pool keeps all its cells to the end.
    most, spare = _PIXELS, cpu.vector_registers - 2
    while most > 1 and (len(covering(window, most, 1)) if window.is_pool else 2 * most) > spare:
        most -= 1
    most = choose("pixels", (most, math.ceil(most / 2), most + most // 2))
    if length is None:
        return [lanes, *sorted({most, math.ceil(most / 3), 1}, reverse=True)]
    pixels = math.ceil(length / math.ceil(length / most))
    return [lanes, *filter(None, [pixels, length % pixels])]


def _planar(window: Window, cpu: Cpu) -> list[int]:
    """A narrower tile, for the end of a line, is worth having if it loads less."""
    lanes = min(map(cpu.lanes, [FLOAT32, window.dtype]))
    if (length := known(window.run.count)) is not None:
        return [lanes, lanes, *filter(None, [length % lanes])]
    cells = {width: len(covering(window, width, lanes)) for width in range(1, lanes + 1)}
    shares = (math.ceil(cells[lanes] / parts) for parts in (1, 2, 4))
    widest = {max((x for x in cells if cells[x] <= most), default=lanes) for most in shares}
    half = max((x for x in cells if window.line.span(x) <= lanes // 2), default=lanes)
    return [lanes, *sorted({*widest, half}, reverse=True)]
