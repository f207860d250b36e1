"""The outside values that a trace can have read, as conditions that hold until one of them changes.

The search starts from the function and its static arguments. A function leads to the globals and cells that its
bytecode names, a container to its items, and a module, class or object to each attribute whose name occurs in any code
found so far. That errs on the side of too much, which costs a trace now and then. ``docs/jit.md`` has what it misses.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import importlib.util
import inspect
import keyword
import operator
import os
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .bytecode import names_in
from .conditions import LONG, Source, attempt, is_frozen, require, static_key
from .origins import is_library, is_trusted
from .tripwire import FUNCTION_FIELDS, Tripwire, can_watch

_WORTH_A_TRIPWIRE = 24  # guards; fewer are quicker to check one by one
_REFLECTION = {
    "getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple", "AttributeError",
}  # fmt: skip
_MISSING = object()
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("_", "x").x))  # type: ignore[attr-defined]
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Guard(NamedTuple):
    write: Callable[[Source], str]  # a condition, in which `self` is the method's instance
    storage: tuple[Any, ...]  # dicts or a function, of which one must change before it fails; empty if not known
    was_unset: bool


def _is_static(value: Any) -> bool:
    try:
        static_key(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return not isinstance(value, types.FunctionType)


def _contents(array: Any) -> Hashable:
    """Changes with an array's values. Reading a GPU's memory would wait for it, so there torch's counter serves."""
    if not isinstance(array, np.ndarray):
        if not array.is_cpu:
            return array.shape, array.data_ptr(), array.is_inference() or array._version
        as_bytes = array.detach().flatten().clone().view(sys.modules["torch"].uint8)
        return array.shape, array.dtype, _contents(as_bytes.numpy())
    return array.shape, array.dtype, zlib.crc32(array.tobytes())


def _storage(owner: Any, name: Any) -> tuple[Any, ...]:
    if type(owner) is type:  # `vars` of a class is a proxy, which refers to the dict
        found = tuple(gc.get_referents(*(vars(base) for base in owner.__mro__[:-1])))
    elif type(owner) is types.ModuleType:
        found = (vars(owner),)
    else:
        found = (owner,) if type(owner) is dict or name in FUNCTION_FIELDS else ()
    return found if all(map(can_watch, found)) else ()


class _Search:
    """``guards`` maps each place, an owner's identity and a name in it, to its guard."""

    def __init__(self, roots: Iterable[Any], instance: Any) -> None:
        self.guards: dict[tuple[int, Any], _Guard] = {}
        self.stored: set[str] = set()
        self._instance, self._queue = instance, [*roots, instance]
        self._attributes: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._strings: set[str] = set()
        self._variables: set[str] = set()  # what may name an environment variable
        self._reads_environment = False
        known = -1
        while known < len(self._seen):
            known = len(self._seen)
            for owner in self._owners:  # again, since the code that was just found names more attributes
                self._visit_attributes(owner)
            while self._queue:
                self._visit(self._queue.pop())
        if instance is not None:
            self._hold_instance(instance)
        if self._reads_environment:
            self._hold_environment()

    def _hold_instance(self, instance: Any) -> None:
        """Instances share code if their attributes agree, unless the trace can have told them apart in another way."""
        if _is_static(instance):  # an enum, say, or a frozen dataclass that is hashed
            self.guards[id(instance), "=="] = _Guard(lambda source: source.equals("self", instance), (), False)
        elif isinstance(instance, tuple | frozenset):
            self._hold(instance, "is", "{0} is {1}", instance)
        if others := {key for key, each in self._seen.items() if type(each) is type(instance) and each is not instance}:
            self._hold(instance, "is not", "id({0}) not in {1}", others)

    def _hold_environment(self) -> None:
        """A name may reach ``os.environ`` from a constant or a caller, so any string in capitals counts as one."""
        data, encode = os.environ._data, os.environ.encodekey  # type: ignore[attr-defined]
        for name in self._variables | {each for each in self._strings if each.isupper() and each.isidentifier()}:
            self._hold(data, name, "{0}.get({1}) == {2}", encode(name), data.get(encode(name)))

    def _bind(self, owner: Any, name: Any, path: str, value: Any, *keys: Any) -> None:
        """Guard that ``path``, a format for the names of ``owner`` and ``keys``, still leads to ``value``."""
        if (id(owner), name) in self.guards:
            return
        held, by_value = None if owner is self._instance else owner, _is_static(value)

        def guard(source: Source) -> str:
            expression = path.format("self" if held is None else source(held), *map(source, keys))
            return source.equals(expression, value) if by_value else f"{expression} is {source(value)}"

        self.guards[id(owner), name] = _Guard(guard, _storage(held, name), value is None)
        self._queue.append(value)

    def _hold(self, owner: Any, name: Any, condition: str, *values: Any) -> None:
        held = None if owner is self._instance else owner

        def guard(source: Source) -> str:
            return condition.format("self" if held is None else source(held), *map(source, values))

        self.guards.setdefault((id(owner), name), _Guard(guard, _storage(held, name), True))

    def _visit(self, value: Any) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        if value is self._instance and id(value) in self._seen:  # reached in another way too, so the code is its alone
            self._hold(value, "is", "{0} is {1}", value)
        if kind is str:
            self._strings.add(value)
        if value is None or kind in (int, bool, float, str, bytes) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is types.FunctionType and not is_trusted(value.__globals__.get("__name__")):
            self._visit_function(value)
        elif kind in _WRAPPERS:
            self._queue += (getattr(value, name) for name in _WRAPPERS[kind])
        elif isinstance(value, types.ModuleType | type):
            if not is_trusted(value.__module__ if isinstance(value, type) else value.__name__):
                self._owners.append(value)
                self._queue += value.__bases__ if isinstance(value, type) else ()
        elif isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
            self._hold(value, "[]", "{1}({0}) == {2}", _contents, _contents(value))
        else:
            self._visit_items(value)
            if not is_trusted(kind.__module__) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
                self._owners.append(value)
                self._queue.append(kind)
            elif is_frozen(value):
                self._queue += getattr(value, "__dict__", {}).values()
            if callable(value):  # such as another jit function
                self._queue.append(getattr(value, "__dict__", {}).get("__wrapped__"))

    def _visit_items(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._queue += value
        elif isinstance(value, set | bytearray):
            self._hold(value, "[]", "{0} == {1}", value.copy())
            self._queue += value if isinstance(value, set) else ()
        elif isinstance(value, list | collections.deque) and len(value) > LONG:
            self._hold(value, "[]", "len({0}) == len({1}) and all(map({2}, {0}, {1}))", [*value], operator.is_)
            self._queue += value
        elif isinstance(value, dict) and len(value) > LONG:
            items = [*value], [*value.values()], operator.is_
            self._hold(value, "[]", "[*{0}] == {1} and all(map({3}, {0}.values(), {2}))", *items)
            self._queue += *value, *value.values()
        elif isinstance(value, list | collections.deque):
            self._hold(value, "[]", f"len({{0}}) == {len(value)}")
            for i, item in enumerate(value):
                self._bind(value, i, f"{{0}}[{i}]", item)
        elif isinstance(value, dict | types.MappingProxyType | collections.ChainMap | collections.UserDict):
            self._hold(value, "[]", "[*{0}] == {1}", [*value])
            self._queue += value
            for key, item in [*value.items()]:
                self._bind(value, (key,), "{0}.get({1})", item, key)

    def _visit_function(self, function: types.FunctionType) -> None:
        names, scope = names_in(function.__code__), function.__globals__
        if is_library(scope.get("__name__")):  # its globals are trusted, but it may read the objects that it is given
            self._attributes |= names.attributes - _REFLECTION
            return
        mentioned = names.globals | names.attributes
        self._attributes |= names.attributes | (mentioned & _REFLECTION)
        self.stored |= names.stored_globals | names.stored_attributes | names.stored_cells
        self.stored |= names.strings if mentioned & {"setattr", "__setattr__"} else set()
        self._bind(function, "__code__", "{0}.__code__", function.__code__)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._bind(function, name, f"{{0}}.{name}", getattr(function, name))
        if vars(function):
            self._owners.append(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not bound yet
                self._bind(cell, name, "{0}.cell_contents", cell.cell_contents)
        module = sys.modules.get(scope.get("__name__", ""))
        everything = {name for name in scope if name[:2] != "__"} if names.globals & {"globals", "eval"} else ()
        for name in names.globals.union(everything):
            if name not in scope:
                self._hold(scope, name, f"{name!r} not in {{0}}")
            elif getattr(module, "__dict__", None) is scope and name.isidentifier():  # an attribute is quicker
                self._bind(module, name, f"{{0}}.{name}", scope[name])
            else:
                self._bind(scope, name, f"{{0}}[{name!r}]", scope[name])
        for name in names.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, scope.get("__package__"))
                self._queue += sys.modules.get(name), sys.modules.get(name.partition(".")[0])
        self._strings |= names.strings
        if mentioned & {"environ", "getenv"}:
            self._reads_environment = True
            self._variables |= names.strings

    def _visit_attributes(self, owner: Any) -> None:
        is_class, reflective = isinstance(owner, type), bool(self._attributes & _REFLECTION)
        if is_class or isinstance(owner, types.ModuleType):
            reflective &= not is_library(owner.__module__ if is_class else owner.__name__)
        else:
            reflective |= is_library(type(owner).__module__)
        own = getattr(owner, "__dict__", {})
        if reflective and not is_frozen(owner) and hasattr(owner, "__dict__"):
            self._hold(owner, "[]", "{0}.__dict__.keys() == {1}", {*own})
        for name, found in _attributes(owner).items():
            # Operators are called without being named.
            if name not in self._attributes and not (_is_own_method(found) if name[:2] == "__" else reflective):
                continue
            if is_class:
                if isinstance(found, classmethod):
                    self._bind(owner, name, f"{{0}}.{name}.__func__", found.__func__)
                elif isinstance(found, _FIELDS):
                    continue
                elif (value := getattr(owner, name, _MISSING)) is getattr(owner, name, None):
                    self._bind(owner, name, f"{{0}}.{name}", value)
                self._queue.append(found)
            elif name in own or isinstance(found, types.MemberDescriptorType) or not hasattr(found, "__get__"):
                value = getattr(owner, name, _MISSING)
                if is_frozen(owner) and owner is not self._instance:
                    self._queue.append(value)
                elif value is not _MISSING:
                    self._bind(owner, name, f"{{0}}.{name}", value)
            elif hasattr(owner, "__dict__") and not is_frozen(owner):
                self._hold(owner, name, f"{name!r} not in {{0}}.__dict__")  # which would hide the method


def _attributes(owner: Any) -> Mapping[str, Any]:
    """What the user's own code has put on a module, class or object, read without running any of that code."""
    found: dict[str, Any] = {}
    for base in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
        if not is_trusted(base.__module__):
            found.update(vars(base))
    if not isinstance(owner, type):
        own, torch = getattr(owner, "__dict__", {}), sys.modules.get("torch")
        found.update(own)
        if torch and isinstance(owner, torch.nn.Module):
            found.update(own["_modules"] | own["_parameters"] | own["_buffers"])
    return {k: v for k, v in found.items() if isinstance(k, str) and k.isidentifier() and not keyword.iskeyword(k)}


def _is_own_method(method: Any) -> bool:
    """As opposed to the methods that ``dataclass`` and ``NamedTuple`` generate."""
    function = inspect.unwrap(method) if callable(method) else getattr(method, "__func__", None)
    if not isinstance(function, types.FunctionType):
        return False
    module = str(function.__globals__.get("__name__"))
    generated = module.startswith("namedtuple_") or function.__code__.co_qualname.startswith("__create_fn__")
    return not (generated or is_trusted(module))


def _all_of(guards: Iterable[_Guard]) -> Callable[..., bool]:
    source = Source()
    return source.define("self=None", [*attempt([require(guard.write(source) for guard in guards)]), "return True"])


class Guards:
    """Conditions under which a trace would come out the same again."""

    def __init__(self, guards: Iterable[_Guard]) -> None:
        self._guards = list(guards)
        wired = [guard for guard in self._guards if guard.storage]
        if len(wired) >= _WORTH_A_TRIPWIRE:
            holds = Tripwire((each for guard in wired for each in guard.storage), _all_of(wired)).holds
            self._guards = [guard for guard in self._guards if not guard.storage]
            self._guards.append(_Guard(lambda source: f"{source(holds)}()", (), False))
        self.hold = _all_of(self._guards)

    def write(self, source: Source) -> list[str]:
        return [guard.write(source) for guard in self._guards]


def watch(trace: Callable[[], Any], roots: list[Any], instance: Any) -> tuple[Any, Guards]:
    """The result of ``trace()``, and its guards. ``instance`` is the ``self`` of a method, else ``None``."""
    before = _Search(roots, instance)
    result = trace()
    after = _Search(roots, instance)
    guards = after.guards | before.guards
    found = Guards(guards.values())
    return result, found if found.hold(instance) else Guards(_without_side_effects(guards, before, after, instance))


def _without_side_effects(
    guards: dict[Any, _Guard], before: _Search, after: _Search, instance: Any
) -> Iterator[_Guard]:
    """What a trace changes itself, such as a counter, is no input of it: it would be traced again for ever."""
    changed = {place for place, guard in guards.items() if not _all_of([guard])(instance)}
    for place, guard in guards.items():
        owner, name = place
        if (owner, "[]") in changed and (isinstance(name, int) or place not in before.guards):
            continue  # an item of a list that grows, or one that the trace has added
        if place not in changed:
            yield guard
        elif name != "[]" and name in after.stored and place in after.guards and guard.was_unset:
            yield after.guards[place]  # initialised on first use
        elif isinstance(name, str) and name != "[]" and name not in after.stored:
            yield guard  # changed by another thread, so the next call traces again
