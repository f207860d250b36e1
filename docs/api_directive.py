"""The directive ``.. api:: module``, and a check that the reference lists every public name.

It documents the names in the module's ``__all__``, in the order of their source. Its lines narrow them down: each is a
name, or the module or package that defines some. The check warns of what no directive has taken.
"""

import enum
import functools
import importlib
import inspect
from typing import Any

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

PUBLIC = (
    "flydsl", "flydsl.autotune", "flydsl.compiler", "flydsl.expr", "flydsl.compiler.extern_link",
    "flydsl.compiler.protocol", "flydsl.expr.arith", "flydsl.expr.extern", "flydsl.expr.nvvm", "flydsl.expr.rocdl",
    "flydsl.expr.rocdl.cdna3", "flydsl.expr.rocdl.cdna4", "flydsl.extension.coop", "flydsl.extension.random",
    "flydsl.runtime.device", "flydsl.viz", "prebuilt_kernels", "prebuilt_kernels.compat",
)  # fmt: skip


@functools.cache
def public_names() -> dict[str, dict[str, Any]]:
    """Each module's objects by name. One that several modules offer under one name belongs to the first."""
    names: dict[str, dict[str, Any]] = {}
    for path in PUBLIC:
        module = importlib.import_module(path)
        offered = {name: getattr(module, name) for name in module.__all__ if name != "__version__"}
        names[path] = {
            name: value
            for name, value in offered.items()
            if not inspect.ismodule(value) and not any(earlier.get(name) is value for earlier in names.values())
        }
    return names


def home(value: Any) -> str:
    return (value.func if isinstance(value, functools.partial) else value).__module__


def description(name: str, value: Any) -> str | None:
    """The object's own docstring; for a constant, the one under its assignment if there is one."""
    if not callable(value) and (lines := ModuleAnalyzer.for_module(home(value)).find_attr_docs().get(("", name))):
        return "\n".join(lines)
    return value.__doc__ and inspect.cleandoc(value.__doc__)


def owners(cls: type) -> list[type]:
    """The classes whose members are listed under this one: itself, and our bases that have no entry to show them."""
    public = [value for names in public_names().values() for value in names.values() if inspect.isclass(value)]
    shown = {each for base in cls.__mro__[1:] if base in public for each in base.__mro__}
    return [base for base in cls.__mro__ if base not in shown and base.__module__.partition(".")[0] in PUBLIC]


def _entry(name: str, value: Any) -> str:
    if not callable(value):
        return f".. py:data:: {name}\n\n   " + (description(name, value) or "").replace("\n", "\n   ")
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    kind = "exception" if issubclass(value, Exception) else "class"
    others = (base.__name__ for base in value.__mro__ if base not in owners(value))
    entry = f".. auto{kind}:: {name}\n   :inherited-members: {', '.join(others)}"
    lists_choices = issubclass(value, enum.Enum) or home(value) == "flydsl.expr.enum"
    return f"{entry}\n   :undoc-members:" if lists_choices else entry


class Api(SphinxDirective):
    required_arguments, has_content = 1, True

    def run(self) -> list[Node]:
        module = self.arguments[0]
        names, chosen = public_names()[module], []
        for word in " ".join(self.content).split() or dict.fromkeys(map(home, names.values())):
            chosen += [word] if word in names else self._defined_in(word, names)
        entries = (_entry(name, names[name]) for name in dict.fromkeys(chosen))
        return self.parse_text_to_nodes("\n\n".join([f".. py:currentmodule:: {module}", *entries]))

    def _defined_in(self, package: str, names: dict[str, Any]) -> list[str]:
        found = [name for name, value in names.items() if f"{home(value)}.".startswith(f"{package}.")]
        if not found:
            raise self.error(f"{package} is not a name of {self.arguments[0]}, and defines none")
        order = {name: i for i, name in enumerate(vars(importlib.import_module(package)))}
        return sorted(found, key=lambda name: order.get(name, len(order)))


def _check(app: Sphinx, env: BuildEnvironment) -> None:
    listed = env.domains.python_domain.objects
    for module, names in public_names().items():
        for name in names:
            if f"{module}.{name}" not in listed:
                logging.getLogger(__name__).warning("%s.%s is on no page of docs/api", module, name)


def setup(app: Sphinx) -> None:
    app.add_directive("api", Api)
    app.connect("env-check-consistency", _check)
