"""A figure as a table of text."""

import os
import shutil
import sys
from collections.abc import Iterator

from .figure import Cell, Figure, Panel


def for_stdout(figure: Figure) -> str:
    """Coloured and folded to fit on a terminal. A pipe or a file gets plain text with whole rows."""
    if not (sys.stdout and sys.stdout.isatty()):
        return render(figure)
    color = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return render(figure, color, shutil.get_terminal_size().columns)


def render(figure: Figure, color: bool = False, room: int = sys.maxsize) -> str:
    blocks = [block for panel in figure.panels for block in _blocks(panel, color, room, numbered=True)]
    if color and figure.legend:
        blocks.append("\n".join(_blocks(figure.legend, color, room, numbered=False)))
    return figure.title + "\n" + "\n\n".join(blocks)


def _blocks(panel: Panel, color: bool, room: int, numbered: bool) -> Iterator[str]:
    """The panel, in as many groups of columns as it takes to fit ``room`` characters."""
    count = len(panel.rows[0])
    width = max(len(str(count - 1)), *(len("".join(cell.lines)) for row in panel.rows for cell in row))
    margin = len(str(len(panel.rows) - 1)) + 2 if numbered else 0
    step = max(1, (room - margin) // (width + 1))
    if 8 < step < count:
        step -= step % 8
    for first in range(0, count, step):
        columns = range(first, min(first + step, count))
        lines = [panel.title] if panel.title and not first else []
        if numbered:
            lines.append(" " * margin + "".join(f" {column:>{width}}" for column in columns))
        for number, row in enumerate(panel.rows):
            label = f"{number:>{margin - 2}} |" if numbered else ""
            lines.append(label + "".join(_cell(row[column], width, color) for column in columns))
        yield "\n".join(lines)


def _cell(cell: Cell, width: int, color: bool) -> str:
    text = f" {''.join(cell.lines):>{width}}"
    return f"\x1b[38;5;16;48;5;{16 + int(cell.color, 6)}m{text}\x1b[0m" if color and cell.color else text
