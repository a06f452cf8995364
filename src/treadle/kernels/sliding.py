"""The loops of a pool or a direct convolution. They read the image in place, unpadded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from treadle import tir
from treadle.arith import Facts
from treadle.kernels.boxes import Box, boxes, extents_of
from treadle.kernels.definition import known
from treadle.kernels.shuffles import mask
from treadle.kernels.window import Window
from treadle.kernels.window_tiles import ChannelsTile, Masks, PlanarTile, covering, vector_for
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Stmt, op

TILES = "treadle.window"
"""A block's annotation: the lanes of a vector, then the pixels of each tile, the largest first."""
FILTERS = "treadle.window_filters"
"""A block's annotation: the most filters in a tile, where they share an image."""
LEAST_STEPS = 8
"""What a result costs, however few its taps."""
FILTERS_IN_A_STEP = 4
"""So many filters that share their pixels cost what one that loads its own does."""
_LEAST_CHANNELS, _UNCUT_CHANNELS = 32, 128
"""A task takes all of few channels, so that it reads runs which the processor can foresee."""


def sliding(window: Window, lanes: int, tiles: Sequence[int], filters: int = 1) -> Stmt:
    code, stage = Procedure("window"), window.stage
    steps, pixel = max(window.taps, LEAST_STEPS), window.line.pixel
    if window.is_planar:
        extents = extents_of(stage, window.run)
        if shared := window.filters:  # along their axis, a box counts tiles of even heights
            count = math.ceil(shared.group / filters)
            filters = math.ceil(shared.group / count)
            extents[shared.axis] = extents[shared.axis] // shared.group * count
            steps *= math.ceil(filters / FILTERS_IN_A_STEP)
        with boxes(code, extents, steps, {pixel: tiles[0]}) as box:
            _planar(box, window, lanes, tiles, filters)
    else:  # a band of rows, few channels deep, finds in the first cache the rows that it shares
        *outer, _, channel = stage.spatial
        depth = known(stage.extents[channel])
        least = depth if depth and depth <= _UNCUT_CHANNELS else math.lcm(_LEAST_CHANNELS, lanes)
        units = {pixel: tiles[0], channel: least}
        with boxes(code, extents_of(stage), steps, units, band=outer[-1] if outer else None) as box:
            _channels_last(box, window, lanes, tiles)
    return code.get()


def _channels_last(box: Box, window: Window, lanes: int, tiles: Sequence[int]) -> None:
    """Each size of tile takes what the larger ones leave of the line."""
    code, (*outer, pixel, channel) = box.code, window.stage.spatial
    has_tail = not Facts().prove(window.stage.extents[channel] % lanes == 0)
    done, channels = tir.index(0), box.count[channel]
    masks = Masks(mask(code, lanes, tir.index(0), channels % lanes), {})
    for pixels in tiles:
        count = code.named("tiles", (box.count[pixel] - done) // pixels)
        with box.points(outer) as point, code.loop(count) as tile:
            point[pixel] = box.first[pixel] + done + tile * pixels
            with code.loop(channels // lanes) as vector:
                origin = point | {channel: box.first[channel] + vector * lanes}
                ChannelsTile(code, window, origin, pixels, lanes).write()
            origin = point | {channel: box.first[channel] + channels // lanes * lanes}
            tail = ChannelsTile(code, window, origin, pixels, lanes, masks)
            code.cases((has_tail and channels % lanes > 0, tail.write))
        done += count * pixels


@contextmanager
def _lines(box: Box, window: Window, filters: int) -> Iterator[Callable[..., PlanarTile]]:
    """Over the lines of a box. It gives what makes a tile from its first pixel and its sizes."""
    code, pixel, repeats = box.code, window.line.pixel, tir.index(0)
    with box.points([var for var in box.count if var is not pixel]) as point:
        if shared := window.filters:  # the last tile of a group moves back, to lie within it
            number, count = point[shared.axis], math.ceil(shared.group / filters)
            first = number % count * filters
            if shared.group % filters:
                repeats = code.named("repeats", op.maximum(first + filters - shared.group, 0))
            first += number // count * shared.group - repeats
            point[shared.axis] = code.named("filter", first)

        def tile(at: PrimExpr, pixels: int, lanes: int, masks: Masks | None = None) -> PlanarTile:
            origin = point | {pixel: at}
            return PlanarTile(code, window, origin, pixels, lanes, masks, filters, repeats)

        yield tile


def _planar(box: Box, window: Window, lanes: int, tiles: Sequence[int], filters: int) -> None:
    """The inner tiles need no mask. One at a border keeps its masks for all the rows of the box."""
    code, line, low, high = box.code, window.line, window.source.low, window.source.high
    high = window.run.count if len(window.run.variables) > 1 else high
    pixels, first, count = tiles[0], box.first[line.pixel], box.count[line.pixel]
    step, column = pixels * line.stride, first * line.stride + line.offset
    reach = covering(window, pixels, lanes)[-1] + lanes
    start = code.named("start", op.maximum(op.ceildiv(low - column, step), 0))
    fitting = (high - column - reach) // step + 1
    inner = code.named("inner", op.maximum(op.minimum(fitting, count // pixels) - start, 0))

    def inside() -> None:
        with _lines(box, window, filters) as tile, code.loop(inner) as step:
            tile(first + (start + step) * pixels, pixels, lanes).write()

    def border(at: PrimExpr, width: int) -> None:
        cell, left = min(lanes, vector_for(line.span(width))), at * line.stride + line.offset
        cells = {
            x: mask(code, cell, low - left - x, high - left - x)
            for x in covering(window, width, cell)
        }
        masks = Masks(mask(code, vector_for(width), tir.index(0), first + count - at), cells)
        with _lines(box, window, filters) as tile:
            tile(at, width, cell, masks).write()

    code.cases((inner > 0, inside))
    with code.loop(op.ceildiv(count, pixels) - inner) as tile:
        done = code.named("done", tir.Select(tile < start, tile, tile + inner) * pixels)
        code.cases(
            *(
                (width == pixels or count - done <= width, partial(border, first + done, width))
                for width in reversed(tiles)
            )
        )
