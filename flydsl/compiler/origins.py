"""Whose code a module is, which decides how far the search for guards goes into it."""

import functools
import inspect
import os
import sys
import types
from typing import Any

_TRUSTED = {"flydsl", "torch", "numpy", "ml_dtypes", "pytest", "_pytest"}
_STANDARD_LIBRARY = os.path.dirname(inspect.__file__)


def _package(module: Any) -> tuple[str, str]:
    """The name and the file of the top-level package of the module with this name."""
    name = str(module).partition(".")[0]
    return name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""


def is_trusted(module: Any) -> bool:
    """Whether the module of this name is one that nobody changes while a program runs."""
    name, file = _package(module)
    return name in _TRUSTED or (name in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY)))


def is_library(module: Any) -> bool:
    """Whether it belongs to an installed package that holds no kernels, and may be too large to search."""
    name, file = _package(module)
    return ("site-packages" in file or "dist-packages" in file) and not _uses_flydsl(name, len(sys.modules))


@functools.lru_cache(maxsize=64)
def _uses_flydsl(package: str, _modules_loaded: int) -> bool:
    def home(value: Any) -> Any:
        if type(value) is types.ModuleType:
            return value.__name__
        return value.__module__ if type(value) is types.FunctionType else type(value).__module__

    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    values = (value for module in modules for value in [*getattr(module, "__dict__", {}).values()])
    return any(str(found).partition(".")[0] == "flydsl" for found in {*map(home, values)})
