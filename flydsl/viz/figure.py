"""What a picture holds, whichever way it is rendered."""

from typing import NamedTuple

# A colour is the red, green and blue level, each 0 to 5, of the cube that 256-colour terminals have.
_HUES = (
    ("544", "533", "522", "511"),
    ("543", "542", "531", "520"),
    ("554", "553", "551", "440"),
    ("454", "353", "252", "141"),
    ("455", "355", "244", "144"),
    ("345", "245", "235", "135"),
    ("445", "435", "335", "325"),
    ("545", "535", "524", "414"),
)
BANKS = 32


class Cell(NamedTuple):
    lines: tuple[str, ...]
    color: str | None = None


class Panel(NamedTuple):
    title: str
    rows: list[list[Cell]]


class Figure(NamedTuple):
    title: str
    panels: list[Panel]
    legend: Panel | None = None


def bank_color(bank: int) -> str:
    """The four banks of a 16-byte access share a hue, which is strongest in the first."""
    return _HUES[bank // 4][3 - bank % 4]


def thread_color(thread: int) -> str:
    """Neighbours differ in hue, and no two threads of a warp look alike."""
    return _HUES[thread % 8][thread // 8 % 4]
