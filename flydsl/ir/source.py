"""Finding the user's line: the innermost frame that is not this package's."""

import functools
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Site(NamedTuple):
    """A line of Python source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def is_internal(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


@functools.cache
def _is_library(filename: str) -> bool:
    standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return standard or filename.startswith((_PACKAGE, "<frozen ")) or f"-packages{os.sep}numpy{os.sep}" in filename


def is_users(code: CodeType) -> bool:
    """Whether code is neither this package's nor that of a library which it calls, such as a dataclass's methods."""
    filename = code.co_filename
    return not _is_library(filename) and not (filename == "<string>" and code.co_name.startswith("__"))


def user_line() -> tuple[str, int]:
    """:func:`user_site` as a plain tuple, which is quicker to make for every operation."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (code := frame.f_code).co_filename.startswith(_PACKAGE) and is_users(code):
            return code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "<unknown>", 0


def user_site() -> Site:
    return Site(*user_line())
