"""What the ``torch.library`` operators share.

The dispatcher costs more than a launch, so a public function calls its operator only while torch is tracing. On that
way it does little but flatten its arguments, since Dynamo must follow it: the operator makes the checks when it runs.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling


def is_traced(x: Any) -> bool:
    """Whether a call on ``x`` is being compiled or traced, is seen by a dispatch mode, or has no real memory."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing() or isinstance(x, FakeTensor)


def detached(x: Any) -> Any:
    """For the inputs of an operator that records no gradients."""
    return x.detach() if isinstance(x, torch.Tensor) else x


def config_to_text(config: Any, kind: type, fields: tuple[str, ...]) -> str | None:
    """A config as an operator can take it."""
    if config is None:
        return None
    if not isinstance(config, kind):
        raise TypeError(f"config must be of the type {kind.__name__}, got {type(config).__name__}")
    return "(" + "".join([_literal(getattr(config, name)) + "," for name in fields]) + ")"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return "'" + value + "'"
    return str(value if isinstance(value, bool) else operator.index(value))  # which makes a symbolic integer static


def field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@functools.cache
def config_from_text(text: str | None, kind: type) -> Any:
    if text is None:
        return None
    return kind(**dict(zip(field_names(kind), ast.literal_eval(text), strict=True)))
