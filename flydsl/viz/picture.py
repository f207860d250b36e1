""":func:`show`, and the picture that it returns."""

import os
from pathlib import Path

from ..errors import LayoutError
from ..expr import MmaAtom, TiledCopy, TiledMma
from ..layout import ComposedLayout, CoordSwizzle, IntTupleLike, Layout, Swizzle, to_tree
from ..layout.composed import Inner
from ..layout.tree import wrap
from . import cells, svg, terminal
from .figure import Figure
from .parse import parse


class Picture:
    """What :func:`show` returns. A notebook displays it as SVG; ``print`` and the prompt give a table."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure

    def svg(self) -> str:
        """The text of an SVG file."""
        return svg.render(self._figure)

    def table(self) -> str:
        """The table as plain text, whatever the standard output is."""
        return terminal.render(self._figure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to the file at ``path``.

        Raises:
            ValueError: if its name does not end in ``.svg``.
        """
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"a picture is saved as SVG, so the file's name must end in .svg; got {os.fspath(path)!r}")
        Path(path).write_text(self.svg(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return terminal.for_stdout(self._figure)


def show(
    x: str | Inner | TiledCopy | MmaAtom | TiledMma, *, bits: int | None = None, tile: IntTupleLike = None
) -> Picture:
    """The picture of a layout or a swizzle, coloured by bank, or of a tiled copy or an MMA, coloured by thread.

    Args:
        x: a static layout, composed layout or swizzle, or the text of one; a tiled copy; an MMA atom or a tiled MMA.
        bits: the width of a layout's elements, which decides their shared-memory banks. By default 32.
        tile: a shape. It makes ``x`` a layout from (thread, value) to a column-major index in that tile.

    Returns:
        A picture, which a notebook draws and ``print`` gives as a table. :meth:`Picture.save` writes it to a file.

    Raises:
        LayoutError: if the text is not a layout, or the picture would have more than 32,768 cells.
        TypeError: if ``x`` is of another kind.
        ValueError: if ``bits`` is given for a picture that has no banks.

    Example:
        >>> show("(2,(2,3)):(2,(1,4))")
        (2,(2,3)):(2,(1,4))
             0  1  2  3  4  5
        0 |  0  1  4  5  8  9
        1 |  2  3  6  7 10 11
        >>> show(fx.make_layout((4, 8))).save("layout.svg")
    """
    x = parse(x) if isinstance(x, str) else x
    if tile is not None:
        if not isinstance(x, Layout):
            raise LayoutError(f"a tile goes with a plain thread-value layout, got {x!r}")
        figure = cells.thread_value_figure(x, _extents(tile))
    elif isinstance(x, TiledCopy):
        figure = cells.copy_figure(x)
    elif isinstance(x, MmaAtom | TiledMma):
        figure = cells.mma_figure(x)
    elif isinstance(x, Swizzle):
        figure = cells.swizzle_figure(x, _width(bits))
    elif isinstance(x, Layout | ComposedLayout):
        figure = cells.layout_figure(x, _width(bits))
    else:
        error = LayoutError if isinstance(x, CoordSwizzle) else TypeError
        raise error(f"show draws a layout, a swizzle of offsets, a tiled copy, an MMA atom or a tiled MMA; got {x!r}")
    if bits is not None and figure.legend is None:
        raise ValueError(f"bits chooses the banks of offsets, but the picture of {figure.title} has none")
    return Picture(figure)


def _width(bits: int | None) -> int:
    if bits is not None and (type(bits) is not int or bits < 1):
        raise ValueError(f"bits must be a positive integer, got {bits!r}")
    return bits or 32


def _extents(tile: IntTupleLike) -> tuple[int, ...]:
    extents = wrap(to_tree(tile))
    if not all(type(extent) is int and extent > 0 for extent in extents):
        raise LayoutError(f"a tile is a flat shape of positive static extents, got {tile!r}")
    return extents
