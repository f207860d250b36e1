"""A figure as SVG. It has its own background and no style sheet, so it looks the same on any page."""

import math
from html import escape
from typing import NamedTuple

from .figure import Figure, Panel

_LEVELS = (0, 95, 135, 175, 215, 255)
_FONT, _TITLE_FONT = 11, 13
_ADVANCE = 0.61  # a monospaced character's width, in font sizes
_MARGIN, _GAP, _LINE = 10, 16, 12
_PAGE = 900  # panels stand side by side up to this width


class _Box(NamedTuple):
    width: int
    height: int
    elements: list[str]


def render(figure: Figure) -> str:
    boxes = [_grid(panel, numbered=True) for panel in figure.panels]
    elements = [_heading(figure.title, _MARGIN, _MARGIN + _TITLE_FONT, _TITLE_FONT)]
    right = _MARGIN + _width(figure.title, _TITLE_FONT)
    x, top, bottom = _MARGIN, 2 * _MARGIN + _TITLE_FONT, 0
    legend = _legend(figure.legend, max(box.width for box in boxes)) if figure.legend else None
    for box in [*boxes, legend] if legend else boxes:
        if x > _MARGIN and (x + box.width > _PAGE or box is legend):
            x, top = _MARGIN, bottom + _GAP
        elements += [f'<g transform="translate({x} {top})">', *box.elements, "</g>"]
        right, bottom = max(right, x + box.width), max(bottom, top + box.height)
        x += box.width + _GAP
    width, height = right + _MARGIN, bottom + _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="{_FONT}" text-anchor="middle">'
    )
    background = f'<rect width="{width}" height="{height}" fill="#fff"/>'
    return "\n".join([opening, f"<title>{escape(figure.title)}</title>", background, *elements, "</svg>\n"])


def _legend(panel: Panel, room: int) -> _Box:
    """On one line, or on two under a narrow picture."""
    whole, (cells,) = _grid(panel, numbered=False), panel.rows
    halves = [cells[: len(cells) // 2], cells[len(cells) // 2 :]]
    return whole if whole.width <= room else _grid(Panel(panel.title, halves), numbered=False)


def _grid(panel: Panel, numbered: bool) -> _Box:
    rows, columns = len(panel.rows), len(panel.rows[0])
    cells = [cell for row in panel.rows for cell in row]
    longest = max([str(columns - 1), *(line for cell in cells for line in cell.lines)], key=len)
    width, height = max(_width(longest) + 6, 20), _LINE * max(len(cell.lines) for cell in cells) + 6
    left = _width(str(rows - 1)) + 6 if numbered else 0
    top = (_LINE + 4) * (bool(panel.title) + numbered)
    elements = [_heading(panel.title, left, _FONT, _FONT)] if panel.title else []
    if numbered:
        across = (_text(str(column), left + column * width + width // 2, top - 4) for column in range(columns))
        down = (_text(str(row), left // 2 - 1, top + row * height + height // 2 + 4) for row in range(rows))
        elements.append(f'<g fill="#666">{"".join(across)}{"".join(down)}</g>')
    for row, line in enumerate(panel.rows):
        for column, cell in enumerate(line):
            x, y = left + column * width, top + row * height
            baseline = y + (height - _LINE * len(cell.lines)) // 2 + _LINE - 2
            labels = "".join(_text(text, x + width // 2, baseline + _LINE * i) for i, text in enumerate(cell.lines))
            fill = _fill(cell.color)
            elements.append(f'<rect x="{x}" y="{y}" width="{width - 1}" height="{height - 1}" fill="{fill}"/>{labels}')
    return _Box(left + max(columns * width, _width(panel.title)), top + rows * height, elements)


def _fill(color: str | None) -> str:
    return "#" + "".join(f"{_LEVELS[int(level)]:02x}" for level in color) if color else "#e8e8e8"


def _width(text: str, font: int = _FONT) -> int:
    return math.ceil(len(text) * font * _ADVANCE)


def _text(text: str, x: int, y: int) -> str:
    return f'<text x="{x}" y="{y}">{escape(text)}</text>'


def _heading(text: str, x: int, y: int, font: int) -> str:
    return f'<text x="{x}" y="{y}" font-size="{font}" font-weight="bold" text-anchor="start">{escape(text)}</text>'
