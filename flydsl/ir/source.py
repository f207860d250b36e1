"""Finding the user's line: the innermost frame that is not this package's."""

import os
import sys
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Site(NamedTuple):
    """A line of Python source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def is_internal(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def user_site() -> Site:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return Site("<unknown>", 0)
