"""The README's chart: a bar for Treadle's speed against each peer on each workload, as SVG."""

from __future__ import annotations

from html import escape

from turns import Ratio

_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 680, 130, 60, 44, 14, 10
_COLOURS = ["#2563a8", "#e08a2e"]
_INK = "#24292f"


def bar_chart(speeds: dict[str, dict[str, Ratio]]) -> str:
    """`speeds` is by workload, then by peer. A whisker spans the quartiles."""
    colours = dict(zip(next(iter(speeds.values())), _COLOURS, strict=False))
    most = max(1, *(ratio.high for row in speeds.values() for ratio in row.values()))
    pitch = len(colours) * _BAR + _GAP
    bottom = _TOP + len(speeds) * pitch

    def x(speed: float) -> int:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * speed / most)

    parts = [_box(0, 0, _WIDTH, bottom + 26, "white")]
    parts.append(_text(_LEFT - 8, 20, "Treadle's speed", "end"))
    for column, (peer, colour) in enumerate(colours.items()):
        left = _LEFT + 180 * column
        parts += [_box(left, 14, 12, 12, colour), _text(left + 18, 20, f"against {peer}")]
    for row, (title, ratios) in enumerate(speeds.items()):
        top = _TOP + row * pitch
        parts.append(_text(_LEFT - 8, top + (pitch - _GAP) // 2, title, "end"))
        for bar, (peer, ratio) in enumerate(ratios.items()):
            y = top + bar * _BAR
            parts += [
                _box(_LEFT, y, x(ratio.median) - _LEFT, _BAR - 1, colours[peer]),
                _box(x(ratio.low), y + _BAR // 2 - 1, x(ratio.high) - x(ratio.low), 1, _INK),
                _text(x(ratio.high) + 5, y + _BAR // 2, f"{ratio.median:.2f}×"),
            ]
    parts.append(_box(x(1), _TOP - 6, 1, bottom - _TOP + 6, _INK))
    parts.append(_text(x(1), bottom + 11, "equal speed", "middle"))
    frame = f'viewBox="0 0 {_WIDTH} {bottom + 26}" width="{_WIDTH}"'
    style = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def _box(x: int, y: int, width: int, height: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: int, middle: int, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{middle + 4}" text-anchor="{anchor}">{escape(words)}</text>'
