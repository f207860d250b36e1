"""The protocols through which a program's own types join the language, and a free function for each method."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from ..expr.memory.pointer import Pointer, PointerType
from ..expr.memory.storable import dsl_align_of, dsl_size_of, peek_from_ptr, poke_into_ptr
from ..expr.numeric import NumericMeta
from ..expr.values.structure import Leaf, leaves_of, map_leaves
from ..ir import builder
from ..ir.source import user_site
from ..keywords import also_keyword
from .arguments.kinds import describe
from .compiled import get_backend

__all__ = [
    "DslType", "JitArgument", "Storable", "c_abi_spec", "cache_signature", "construct_from_ir_values", "dsl_align_of",
    "dsl_size_of", "extract_to_ir_values", "get_ir_types", "peek_from_ptr", "poke_into_ptr",
]  # fmt: skip

_T = TypeVar("_T")


@runtime_checkable
class DslType(Protocol):
    """An object that holds traced values, and so can be passed to a kernel or carried through a loop."""

    def __extract_to_ir_values__(self) -> Sequence[Any]: ...

    @classmethod
    def __construct_from_ir_values__(cls, values: Sequence[Any], exemplar: object = None) -> Any: ...


@runtime_checkable
class JitArgument(Protocol):
    """An object that a jit function takes as it is. Its methods are those that
    :meth:`flydsl.compiler.JitArgumentRegistry.register` explains.
    """

    def __get_ir_types__(self) -> Sequence[Any]: ...

    def __cache_signature__(self) -> Hashable: ...

    def __c_abi_spec__(self) -> Sequence[Any]: ...


@runtime_checkable
class Storable(Protocol):
    """A type that has a place in memory."""

    @classmethod
    def __dsl_size_of__(cls) -> int: ...

    @classmethod
    def __dsl_align_of__(cls) -> int: ...

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Any: ...

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: object) -> None: ...


@also_keyword(obj="value")
def extract_to_ir_values(value: object) -> list[Leaf]:
    """The scalars, vectors and pointers that a value holds, in a fixed order."""
    return list(value.__extract_to_ir_values__()) if isinstance(value, DslType) else leaves_of(value)


@also_keyword(args="exemplar")
def construct_from_ir_values(dsl_type: type[_T], values: Sequence[Leaf], exemplar: object = None) -> _T:
    """The inverse of :func:`extract_to_ir_values`. The language's own types take all else from ``exemplar``.

    FlyDSL's order, with the exemplar first, works too: if just one of the two is a list, that one holds the values.

    Raises:
        ValueError: if ``exemplar`` holds another number of values.
    """
    if isinstance(exemplar, list) and not isinstance(values, list):
        values, exemplar = exemplar, values
    if construct := getattr(dsl_type, "__construct_from_ir_values__", None):
        return construct(values) if exemplar is None else construct(values, exemplar)
    if exemplar is None and len(values) == 1 and isinstance(values[0], dsl_type):
        return values[0]
    if len(values) != len(leaves_of(exemplar)):
        raise ValueError(f"{len(values)} values need an exemplar that holds as many, got {exemplar!r}")
    remaining = iter(values)
    return map_leaves(exemplar, lambda _: next(remaining))


@also_keyword(obj="argument")
def get_ir_types(argument: object) -> list[NumericMeta | PointerType]:
    """The scalar and pointer types of what is passed at run time for an argument of a jit function."""
    if isinstance(argument, JitArgument):
        return list(argument.__get_ir_types__())
    with builder.Trace(get_backend().target, {}).function("types", False, user_site()) as function:
        leaves = leaves_of(describe(argument, None)[0].trace(function))
    return [
        PointerType.get(leaf.dtype, leaf.address_space, leaf.alignment) if isinstance(leaf, Pointer) else leaf.dtype
        for leaf in leaves
    ]


@also_keyword(obj="argument")
def cache_signature(argument: object) -> Hashable:
    """Arguments with equal signatures share their code."""
    return argument.__cache_signature__() if isinstance(argument, JitArgument) else describe(argument, None)[0]


@also_keyword(obj="argument")
def c_abi_spec(argument: object) -> list[int | float]:
    """The numbers and addresses that are passed at run time for an argument."""
    return list(argument.__c_abi_spec__() if isinstance(argument, JitArgument) else describe(argument, None)[1])
