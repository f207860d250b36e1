"""Recording the launches of a call, so that the next one like it need only allocate and launch.

Launchers get their workspace and call their jit functions through a :class:`Work`. A :class:`Recording` also notes
where each tensor argument lies: at the start of an input or of the output, or in the workspace. A call with a tensor
that lies elsewhere, such as a copy or a slice that torch made on the way, cannot be replayed. Nothing
but those jit functions may write the workspace or the output.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flydsl.compiler as flyc

from ._tensors import VECTOR_BYTES, extent

_ALIGNMENT = 512  # of each piece of the workspace, as from torch's allocator
_MAX_WORKSPACE = 32 << 20  # a recording keeps it alive; and a call that needs more is not bound by the host


def describe(x: torch.Tensor) -> tuple[Any, ...]:
    """All that checks and launchers read of a tensor, apart from where it is."""
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.data_ptr() % VECTOR_BYTES


class Work:
    """Allocates and launches."""

    def empty(self, like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return like.new_empty(shape, dtype=dtype)

    def call(self, function: Any, *arguments: Any) -> None:
        function(*arguments)


DIRECT = Work()


class Replay(NamedTuple):
    """Launches, each of which picks its addresses from those of the inputs, the output and the workspace's pieces."""

    launches: tuple[tuple[Callable[..., bool], Callable[..., Any]], ...]
    sizes: tuple[int, ...]  # in bytes, from the first element to the end of the last, of each input and the output
    new_output: Callable[[], torch.Tensor]
    new_workspace: Callable[[], torch.Tensor]
    offsets: tuple[int, ...]

    def run(self, addresses: list[int], out: torch.Tensor | None) -> torch.Tensor | None:
        """The output, given the inputs' addresses; or ``None`` if the call has to go the long way after all."""
        launches, sizes, new_output, new_workspace, offsets = self
        if out is None:
            out = new_output()
            start = out.data_ptr()
        else:
            start = out.data_ptr()
            end = start + sizes[-1]
            for address, size in zip(addresses, sizes):  # noqa: B905
                if address < end and start < address + size:
                    return None
            torch.autograd.graph.increment_version(out)
        addresses.append(start)
        if offsets:
            workspace = new_workspace()
            base = workspace.data_ptr()
            for offset in offsets:
                addresses.append(base + offset)
        for launch, pick in launches:
            if not launch(*pick(addresses)):
                return None
        return out


class Recording(Work):
    """The work of one call, whose last launch alone writes ``out``."""

    def __init__(self, inputs: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        self._tensors, self._out = [*inputs, out], len(inputs)  # and after them, the pieces of the workspace
        self._calls: list[tuple[Any, tuple[Any, ...], list[int]]] | None = []
        self._offsets, self._bytes = list[int](), 0

    def empty(self, like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        piece = super().empty(like, shape, dtype)
        if self._calls is not None:
            self._tensors.append(piece)
            self._offsets.append(self._bytes)
            self._bytes += -(-piece.nbytes // _ALIGNMENT) * _ALIGNMENT
            if self._bytes > _MAX_WORKSPACE:
                self._give_up()
        return piece

    def call(self, function: Any, *arguments: Any) -> None:
        function(*arguments)
        if self._calls is not None:
            known = [x.data_ptr() for x in self._tensors]
            used = [x.data_ptr() for x in arguments if isinstance(x, torch.Tensor)]
            if all(known.count(address) == 1 for address in used):
                self._calls.append((function, arguments, [known.index(address) for address in used]))
            else:
                self._give_up()

    def _give_up(self) -> None:
        self._calls = None
        del self._tensors[self._out + 1 :]

    def replay(self) -> Replay | None:
        """How to do the same on tensors that :func:`describe` does not tell from these, if that is possible."""
        calls, operands = self._calls or [], self._tensors[: self._out + 1]
        if [i for i, (*_, places) in enumerate(calls) if self._out in places] != [len(calls) - 1]:
            return None
        launches = []
        for function, arguments, places in calls:
            if (launch := flyc.prepare(function, *arguments)) is None:
                return None
            launches.append((launch, operator.itemgetter(*places)))
        sizes, out = tuple(end - start for start, end in map(extent, operands)), operands[-1]
        allocators = _allocator(out.shape, out.dtype, out.device), _allocator((self._bytes,), torch.uint8, out.device)
        return Replay(tuple(launches), sizes, *allocators, tuple(self._offsets))


def _allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """``torch.empty`` spends most of its time in the dispatcher, so this calls what Inductor's code does."""
    empty = functools.partial(torch.empty, *shape, dtype=dtype, device=device)
    bare = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if bare is None:
        return empty
    quick = functools.partial(bare, tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype)
    if device.type == "cpu":
        return quick
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: quick() if current() == index else empty()
