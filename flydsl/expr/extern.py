"""Calling functions that were compiled elsewhere. :func:`flydsl.compiler.extern_link.link_extern` gives their code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from ..ir import builder
from ..ir.source import user_site
from . import numeric as n

__all__ = ["ExternFunction", "ffi"]

_TYPES = {dtype.__name__.lower(): dtype for dtype in (n.Int32, n.Uint32, n.Int64, n.Uint64, n.Float32, n.Float64)}


@dataclasses.dataclass(frozen=True)
class ExternFunction:
    """A C function that kernels can call. Its signature is checked against its code when the kernel is compiled.

    Args:
        symbol: its name.
        arg_types, ret_type: ``"int32"``, ``"uint32"``, ``"int64"``, ``"uint64"``, ``"float32"`` or ``"float64"``, and
            ``"void"`` for no result. A C pointer is a 64-bit integer.
        is_pure: whether it writes no memory, so that a call whose result is unused may be dropped.

    Raises:
        TypeError: if ``symbol`` is empty or no string, or ``arg_types`` is one string and not a list.
        ValueError: for another type.
    """

    symbol: str
    arg_types: Sequence[str]
    ret_type: str
    is_pure: bool = False
    _library: tuple[str, str] | None = dataclasses.field(default=None, repr=False, kw_only=True)  # path, base64
    _on_load: Callable[[Any], object] | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.symbol, str) or not self.symbol:
            raise TypeError(f"a symbol is a non-empty string, got {self.symbol!r}")
        if isinstance(self.arg_types, str):
            raise TypeError(f"arg_types is a list of type names, got {self.arg_types!r}")
        object.__setattr__(self, "arg_types", tuple(self.arg_types))
        for name in (*self.arg_types, *[self.ret_type] * (self.ret_type != "void")):
            if name not in _TYPES:
                raise ValueError(f"{self.symbol} can take and return {', '.join(_TYPES)}, or return void; got {name!r}")

    def __call__(self, *args: n.OperandLike) -> Annotated[Any, n.Numeric | None]:
        """Trace a call of the function.

        Args:
            args: numbers. They are converted to the parameters' types, but a float never to an integer.

        Returns:
            A scalar of the function's result type, or ``None`` for ``"void"``.

        Raises:
            TypeError: if there are too many or too few, or one does not suit its parameter.
        """
        kernel = builder.current_kernel(f"the extern function {self.symbol}")
        if len(args) != len(self.arg_types):
            raise TypeError(f"{self.symbol} takes {len(self.arg_types)} arguments, got {len(args)}")
        operands = [self._operand(value, name) for value, name in zip(args, self.arg_types, strict=True)]
        result = _TYPES.get(self.ret_type)
        signature = result._mlir if result else "void", *(operand.type for operand in operands)
        _list(kernel, "fly.externs", (self.symbol, signature, str(user_site())))
        if self._library:  # the code is part of the module, and so of whatever is keyed by it
            _list(kernel, "fly.libraries", self._library)
        if self._on_load:
            kernel.trace.on_load[self._on_load] = None
        attributes = {"symbol": self.symbol, "signature": signature, "pure": bool(self.is_pure)}
        results = kernel.op("fly.call", operands, signature[:1] if result else (), attributes)
        return result(*results) if result else None

    def _operand(self, value: n.OperandLike, name: str) -> builder.Value:
        dtype = _TYPES[name]
        if not isinstance(value, n.Numeric | int | float) or (dtype.is_integer and n.literal_type(value).is_float):
            raise TypeError(f"{self.symbol} takes a scalar for its {name} (fx.ptrtoint gives addresses), got {value!r}")
        return dtype(value)._ir()


def _list(kernel: builder.Function, attribute: str, item: object) -> None:
    listed = kernel.attributes.setdefault(attribute, [])
    if item not in listed:
        listed.append(item)


ffi = ExternFunction
