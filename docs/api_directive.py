"""The directives of the API reference, and a check that it lists every public name.

``.. api:: module``
    The entries for names of the module's ``__all__``. Its lines choose some: each word is a name, a pattern, or the
    module that defines several. ``:targets:`` is ``all``, ``nvidia``, ``amd``, or the feature that they need.
    ``:names-only:`` lists a large family with no entry for each.
``.. api-tasks::``
    A table of the page's names, with a row for each section.
``.. api-helper-types::``
    The types that the signatures mention and that are not public.
``.. picture:: show(...)``
    In a docstring, a picture from ``flydsl.viz``.
"""

import base64
import enum
import fnmatch
import functools
import inspect
import itertools
import re
import sys
import textwrap
from typing import ClassVar

import api_names as names
from api_signatures import HELPER_TYPES, alias_definition, property_type, public_path, signature
from docutils import nodes
from docutils.parsers.rst import directives
from docutils.statemachine import StringList
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective, switch_source_input
from sphinx.util.parsing import nested_parse_to_nodes

import flydsl.expr as fx
from flydsl.ir.architectures import FEATURES
from flydsl.viz import show

_TARGETS = {"all": "All targets", "nvidia": "sm_80 or later", "amd": "gfx942 or gfx950", **FEATURES}
_VENDORS = "flydsl.expr.nvvm", "flydsl.expr.rocdl"  # their names must say which targets have them
_PREFIXES = {
    "flydsl.compiler": "flyc", "flydsl.extension.coop": "fx.coop", "flydsl.extension.random": "fx.random",
    "flydsl.expr.extern": "flydsl.expr.extern",
}  # fmt: skip
_NAPOLEON = Config(
    napoleon_use_param=False,  # so that arguments which are described together stay together
    napoleon_use_rtype=False,
    napoleon_custom_sections=[("Attributes", "params_style")],
)
_UNTYPED = re.compile(r"(->|:type:|[( ]\*?\w+:) ~typing\.Any\b|py:property:: \w+\n\n")
_SYNONYMS = {"ffi"}
_LAST_PAGE = "api/helper_types"


def _directive(head: str, docstring: str | None, *inner: str) -> str:
    body = "\n\n".join([str(GoogleDocstring(docstring or "", _NAPOLEON)), *inner])
    return f".. py:{head}\n\n{textwrap.indent(body, '   ')}"


def _members(cls: type) -> list[str]:
    entries, first_names = [], {}
    for name, member in names.members(cls).items():
        first = first_names.setdefault(id(member), name)
        text = names.member_docstring(cls, name) if first == name else f"Another name for :obj:`{first}`."
        if isinstance(member, property | functools.cached_property):
            kind = property_type(cls, name, member)
            entries.append(_directive(f"property:: {name}" + (f"\n   :type: {kind}" if kind else ""), text))
        else:
            option = f"\n   :{type(member).__name__}:" if isinstance(member, classmethod | staticmethod) else ""
            entries.append(_directive(f"method:: {name}{signature(member)}{option}", text))
    return entries


def _class_entry(name: str, cls: type, text: str | None) -> str:
    bases = [f":class:`~{path}`" for base in cls.__bases__ if (path := public_path(base.__name__, base))]
    bases += [f"``{base.__name__}``" for base in cls.__bases__ if issubclass(cls, Exception)]
    fields = [f":Subclass of: {', '.join(bases)}"] if bases else []
    if issubclass(cls, enum.Enum | fx.SyncScope):
        choices = getattr(cls, "__members__", None) or [key for key in vars(cls) if key[0].isupper()]
        return _directive(f"class:: {name}", text, *fields, ":Members: " + ", ".join(f"``{key}``" for key in choices))
    if issubclass(cls, Exception):
        return _directive(f"exception:: {name}", text, *fields)
    return _directive(f"class:: {name}{'' if name in names.RESULTS else signature(cls)}", text, *fields, *_members(cls))


def _entry(module: str, name: str) -> str:
    value, text = names.public_names()[module][name], names.description(module, name)
    if name in _SYNONYMS:
        return _directive(f"class:: {name}{signature(value)}", f"Another name for :class:`{value.__name__}`.")
    if inspect.isclass(value):
        return _class_entry(name, value, text)
    if callable(value):
        return _directive(f"function:: {name}{signature(value)}", text)
    if type(value).__module__ in ("types", "typing"):
        return _directive(f"type:: {name}\n   :canonical: {alias_definition(names.assignment(module, name))}", text)
    return _directive(f"data:: {name}\n   :type: ~{public_path('', type(value))}", text)


def _parse(directive: SphinxDirective, path: str, entry: str) -> list[nodes.Node]:
    if _UNTYPED.search(entry):
        logging.getLogger(__name__).warning("%s has a parameter, a result or a property that shows no type", path)
    with switch_source_input(directive.state, lines := StringList(entry.splitlines(), f"docstring of {path}")):
        return nested_parse_to_nodes(directive.state, lines, allow_section_headings=False)


class Api(SphinxDirective):
    required_arguments, has_content = 1, True
    option_spec: ClassVar = {"targets": lambda word: directives.choice(word, _TARGETS), "names-only": directives.flag}

    def run(self) -> list[nodes.Node]:
        module = self.arguments[0]
        if module.startswith(_VENDORS) and "targets" not in self.options:
            raise self.error(f"the names of {module} need :targets:, one of {', '.join(_TARGETS)}")
        words = " ".join(self.content).split() or [names.home(module, name) for name in names.public_names()[module]]
        chosen = list(dict.fromkeys(name for word in words for name in self._named_by(word)))
        self.env.ref_context["py:module"] = module
        if "names-only" in self.options:
            targets = "".join(f".. py:class:: {name}\n   :no-typesetting:\n\n" for name in chosen)
            return self.parse_text_to_nodes(targets + ", ".join(f"``{name}``" for name in chosen))
        parsed = [node for name in chosen for node in _parse(self, f"{module}.{name}", _entry(module, name))]
        prefix = _PREFIXES.get(module, module.replace("flydsl.expr", "fx"))
        for head in (node[0] for node in parsed if isinstance(node, addnodes.desc)):
            head.insert(head.first_child_matching_class(addnodes.desc_name), addnodes.desc_addname("", f"{prefix}."))
            head += nodes.inline("", _TARGETS[self.options.get("targets", "all")], classes=["targets"])
        return parsed

    def _named_by(self, word: str) -> list[str]:
        module = self.arguments[0]
        offered = names.public_names()[module]
        if matching := fnmatch.filter(offered, word):
            return matching
        found = [name for name in offered if f"{names.home(module, name)}.".startswith(f"{word}.")]
        if not found:
            raise self.error(f"{word} is not a name of {module}, and defines none")
        order = {name: i for i, name in enumerate(vars(sys.modules[word]))}
        return sorted(found, key=lambda name: order.get(name, len(order)))


class HelperTypes(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        entries: dict[str, str] = {}
        while waiting := HELPER_TYPES.keys() - entries.keys():  # an alias may bring in others
            for path in waiting:
                (module, _, name), found = path.rpartition("."), HELPER_TYPES[path]
                if isinstance(found, names.Assignment):
                    head, text = f"type:: {name}\n   :canonical: {alias_definition(found)}", found.docstring
                else:
                    head, text = f"class:: {name}", names.own_docstring(found)
                if not text:
                    logging.getLogger(__name__).warning("%s is in a public signature, so it needs a docstring", path)
                entries[path] = _directive(f"{head}\n   :module: {module}", text)
        ordered = sorted(entries, key=lambda path: path.rpartition(".")[2].lower())
        return [node for path in ordered for node in _parse(self, path, entries[path])]


class Picture(SphinxDirective):
    required_arguments, final_argument_whitespace = 1, True

    def run(self) -> list[nodes.Node]:
        code = " ".join(self.arguments[0].split())
        svg = base64.b64encode(eval(code, {"fx": fx, "show": show}).svg().encode()).decode()
        caption = nodes.caption("", "", nodes.literal("", code))
        return [nodes.figure("", nodes.image(uri=f"data:image/svg+xml;base64,{svg}", alt=code), caption)]


class Tasks(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return [nodes.container(classes=["api-tasks"])]  # filled in when the page has been read


def _fill_tasks(app: Sphinx, doctree: nodes.document) -> None:
    for place in (node for node in doctree.findall(nodes.container) if "api-tasks" in node["classes"]):
        body = nodes.tbody()
        for section in itertools.islice(doctree.findall(nodes.section), 1, None):
            task = nodes.paragraph("", "", nodes.reference("", section[0].astext(), refid=section["ids"][0]))
            listed = nodes.paragraph()
            for head in (node[0] for node in section if isinstance(node, addnodes.desc)):
                link = nodes.reference("", "", nodes.literal("", head["fullname"]), refid=head["ids"][0])
                listed += [link, nodes.Text(" ")]
            body += nodes.row("", nodes.entry("", task), nodes.entry("", listed))
        place += nodes.table("", nodes.tgroup("", *(nodes.colspec(colwidth=n) for n in (1, 3)), body, cols=2))


def _read_helper_types_last(app: Sphinx, env: BuildEnvironment, docnames: list[str]) -> None:
    """That page, and the pages of source, depend on all the others of the reference."""
    docnames[:] = sorted({*docnames, *(name for name in env.found_docs if name.startswith("api/"))})
    docnames.sort(key=lambda name: name == _LAST_PAGE)


def _check(app: Sphinx, env: BuildEnvironment) -> None:
    listed = env.domains.python_domain.objects
    for module, offered in names.public_names().items():
        for name in offered:
            if f"{module}.{name}" not in listed:
                logging.getLogger(__name__).warning("%s.%s is on no page of docs/api", module, name)


def setup(app: Sphinx) -> None:
    for name, directive in {
        "api": Api,
        "api-tasks": Tasks,
        "api-helper-types": HelperTypes,
        "picture": Picture,
    }.items():
        app.add_directive(name, directive)
    app.connect("env-before-read-docs", _read_helper_types_last)
    app.connect("doctree-read", _fill_tasks)
    app.connect("env-check-consistency", _check)
