"""Whose code something is, which decides how far the search for guards goes into it."""

import collections.abc
import functools
import inspect
import os
import sys
import types
from typing import Any

_TRUSTED = {"flydsl", "torch", "numpy", "ml_dtypes", "pytest", "_pytest"}
MIXED = {"os", "sys", "torch", "numpy"}  # of which some functions are pure, and others not
_STANDARD_LIBRARY = os.path.dirname(inspect.__file__)
# The modules of the standard library that compute from their arguments alone, or only write. `_abc` counts as `abc`.
_PURE = {
    "abc", "argparse", "array", "base64", "bisect", "builtins", "cmath", "collections", "contextlib", "copy",
    "dataclasses", "decimal", "enum", "fractions", "functools", "hashlib", "heapq", "inspect", "itertools", "json",
    "logging", "math", "numbers", "operator", "pprint", "re", "statistics", "string", "struct", "textwrap", "thread",
    "traceback", "types", "typing", "warnings", "zlib",
}  # fmt: skip
# What the pure modules, NumPy and torch's operators have that is not pure.
_IMPURE = {
    "input", "__import__", "load", "loadtxt", "genfromtxt", "fromfile", "from_file", "rand", "randn", "randint",
    "randperm", "rand_like", "randn_like", "randint_like", "normal", "bernoulli", "multinomial", "poisson",
}  # fmt: skip

_frozen: set[str] = set()


def freeze(module: str) -> None:
    """Declare that a module, and those below it, stay as they are, so that warm calls need not check.

    Each global that a kernel can reach costs every call a comparison, which adds up in a library of many modules. The
    globals, functions and classes of a frozen module cost nothing, and nothing that its code reads is warned of. Its
    objects and closures, and the environment, are still guarded. ``FLYDSL_CHECK=1`` finds a promise that was broken.

    Args:
        module: the name of a module or package, as in ``flyc.freeze(__name__)`` in its ``__init__.py``. It holds for
            what is traced from now on.

    Raises:
        ValueError: if no module of that name has been imported.
    """
    if not isinstance(module, str) or module not in sys.modules:
        raise ValueError(f"flyc.freeze takes the name of a module that has been imported, got {module!r}")
    _frozen.add(module)


def is_declared_frozen(module: object) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in _frozen)


def _package(module: object) -> tuple[str, str]:
    """The name and the file of the top-level package of the module with this name."""
    name = str(module).partition(".")[0]
    return name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""


def is_standard(module: object) -> bool:
    name, file = _package(module)
    return name in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))


def is_trusted(module: object) -> bool:
    """Whether the module of this name is one whose code nobody changes while a program runs."""
    return _package(module)[0] in _TRUSTED or is_standard(module)


def is_library(module: object) -> bool:
    """Whether it belongs to an installed package that holds no kernels, and may be too large to search."""
    name, file = _package(module)
    return ("site-packages" in file or "dist-packages" in file) and not _uses_flydsl(name, len(sys.modules))


@functools.lru_cache(maxsize=64)
def _uses_flydsl(package: str, _modules_loaded: int) -> bool:
    def home(value: object) -> Any:
        if type(value) is types.ModuleType:
            return value.__name__
        return value.__module__ if type(value) is types.FunctionType else type(value).__module__

    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    values = (value for module in modules for value in [*getattr(module, "__dict__", {}).values()])
    return any(str(found).partition(".")[0] == "flydsl" for found in {*map(home, values)})


def hides_state(value: object) -> bool:
    """Whether a trusted module's function, class or object can give what no guard sees: a file, a clock, a setting."""
    if any(value is each for each in (os.environ, os.getenv, sys.stdout, sys.stderr)):  # watched, or only written
        return False
    if isinstance(value, types.ModuleType):
        name = getattr(value, "__name__", "")
        return name not in MIXED and not name.startswith("torch.") and _is_impure(name)
    if isinstance(value, type):
        return _package(value.__module__)[0] != "torch" and _is_impure(str(value.__module__))
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return _is_impure_function(value)
    if isinstance(value, collections.abc.Iterator | collections.abc.MappingView):
        return is_trusted(type(value).__module__)
    if (torch := sys.modules.get("torch")) and _package(type(value).__module__)[0] == "torch":
        constants = torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.Stream
        return not isinstance(value, (torch.Tensor, torch.nn.Module, tuple, *constants))
    return any(map(hides_state, type(value).__mro__))


def _is_impure_function(function: types.FunctionType | types.BuiltinFunctionType) -> bool:
    module = str(function.__module__)
    if not is_trusted(module) or module.startswith("flydsl"):
        return False
    is_operator = function.__qualname__.startswith("_VariableFunctionsClass.") or module.endswith(".functional")
    return function.__name__ in _IMPURE or (not is_operator and _is_impure(module))


def _is_impure(module: str) -> bool:
    name = _package(module)[0]
    if is_standard(module):
        return name.lstrip("_") not in _PURE
    return name == "torch" or module.startswith("numpy.random")
