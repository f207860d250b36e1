"""Pictures of layouts, swizzles, tiled copies and MMAs: SVG in a notebook or a file, a table in a terminal."""

from .picture import Picture, show

__all__ = ["Picture", "show"]
