"""The names that FlyDSL files under gfx942. They hold for gfx950 too."""

from . import wave

__all__ = ["s_waitcnt"]


def s_waitcnt(vmcnt: int | None = None, lgkmcnt: int | None = None, expcnt: int | None = None) -> None:
    """:func:`flydsl.expr.rocdl.s_waitcnt`, with the counters by position."""
    wave.s_waitcnt(vmcnt=vmcnt, lgkmcnt=lgkmcnt, expcnt=expcnt)
