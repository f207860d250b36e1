"""``fx.inline_asm``: typed values into and out of the registers of a vendor's assembly."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from ..errors import CompileError
from ..ir import builder
from ..ir.source import user_site
from ..ir.types import shaped
from ..isa.inline_asm import InlineAsm, marked
from .memory.pointer import Pointer, ptrtoint
from .numeric import SIGNED, Boolean, Float32, Float64, Int32, Numeric, NumericMeta, as_numeric
from .vector import Vector, value_type

__all__ = ["inline_asm"]

_Value = Numeric | Vector
_ValueType = NumericMeta | type[Vector]

_PLACEHOLDER = re.compile(r"\$(\$|\{:uid\}|\d+|\{\d+\})?")
_PTX_LETTERS = {"i1": "b", "i16": "h", "i32": "rf", "f32": "fr", "i64": "ld", "f64": "dl"}  # the first is the default
_AMD_CLASS = re.compile(r"[vsa]|\{(?:[vsa](?:\d+|\[\d+:\d+\])|vcc|m0)\}")
_CLOBBER = re.compile(r"~\{[\w\[\]:]+\}")


def inline_asm(
    text: str,
    *inputs: _Value | Pointer | int | float,
    results: _ValueType | Sequence[_ValueType] = (),
    constraints: str | None = None,
    pure: bool = False,
    model: Callable[..., object] | None = None,
) -> Annotated[Any, _Value | tuple[_Value, ...] | None]:
    """Put PTX, or AMD's assembly, into a kernel::

        flipped = fx.inline_asm("brev.b32 $0, $1;", word, results=fx.Uint32, pure=True, model=reverse_bits)

    Args:
        text: the instructions. ``$0``, ``$1``, ... are the results and then the inputs; ``$$`` is a dollar sign, and
            ``${:uid}`` a number for labels that differs in each copy of the statement.
        inputs: scalars, vectors, and pointers to global or shared memory. A pointer is passed as its address, and its
            tensor counts as written.
        results: a scalar or vector type, or a sequence of them.
        constraints: LLVM's, as in ``"=v,s,0"``: one for each result and input. By default they follow from the types,
            and on AMD are all VGPRs.
        pure: the results depend on the inputs alone, and nothing else happens. The statement may then be moved,
            merged or dropped. Otherwise it keeps its place among the kernel's accesses to memory.
        model: what the CPU back end traces in place of the assembly. It takes the inputs and returns the results.

    Returns:
        A value of the type ``results``; for a sequence of types, a tuple; and with no results, ``None``.

    Raises:
        CompileError: if the assembler refuses the text, or the kernel is for the CPU and there is no model.
        TypeError, ValueError: if a type fits no register, or the text or the constraints do not match the operands.

    Example:
        >>> @flyc.kernel
        ... def count_kernel(x):
        ...     x[0] = fx.inline_asm("popc.b32 $0, $1;", x[0], results=fx.Int32, pure=True, model=fx.ctpop)
        >>> @flyc.jit
        ... def count(x):
        ...     count_kernel(x).launch()
        >>> count(x := torch.tensor([0b1011], dtype=torch.int32))
        >>> x.item()
        3
    """
    target = builder.current_kernel("inline assembly").trace.target
    if not isinstance(text, str) or not re.fullmatch(r"[ -~\t\n]*", text):
        raise TypeError(f"inline assembly is a string of printable ASCII, got {text!r}")
    is_many = isinstance(results, list | tuple)
    types = [value_type(each) for each in (results if isinstance(results, list | tuple) else [results])]
    given = [each if isinstance(each, Pointer) else as_numeric(each) for each in inputs]
    values = [_address(each) if isinstance(each, Pointer) else each for each in given]
    slots = [_slot(*each, target.is_amd) for each in (*types, *((each.dtype, each._lanes) for each in values))]
    if pure and not types:
        raise ValueError("pure inline assembly without results would do nothing")
    chosen, clobbers = _constraints(constraints, slots, len(types), target.is_amd)
    body = _renumbered(text, slots)
    if target.backend == "cpu":
        outputs = _modelled(text, model, given, types)
    else:
        operands = [part for each, slot in zip(values, slots[len(types) :], strict=True) for part in slot.pack(each)]
        listed = [*_spread(chosen, slots), *clobbers, *["~{memory}"] * (not pure)]
        body = marked(body if target.is_amd else f"{{\n\t{body}\n\t}}", user_site()) if body.strip() else ""
        held = tuple(slot.type for slot in slots[: len(types)] for _ in range(slot.operands))
        parts = iter(InlineAsm(body, ",".join(listed), held, bool(pure))(*operands))
        outputs = [slot.unpack([*itertools.islice(parts, slot.operands)]) for slot in slots[: len(types)]]
    return (tuple(outputs) or None) if is_many else outputs[0]


def _address(pointer: Pointer) -> Numeric:
    if pointer._swizzle is not None:
        raise TypeError(f"inline assembly would not apply the swizzle of {pointer}: pass a plain pointer")
    return ptrtoint(pointer)


class _Slot(NamedTuple):
    """An operand of ``lanes`` of ``dtype``, which travels in ``words`` of the type ``word``.

    AMD's assembly takes several words as one operand. In PTX each is an operand, and the text gets ``{a, b, ...}``.
    """

    dtype: NumericMeta
    lanes: int | None
    word: NumericMeta
    words: int
    is_amd: bool

    @property
    def operands(self) -> int:
        return 1 if self.is_amd else self.words

    @property
    def type(self) -> str:
        return shaped(self.word._mlir, self.words if self.words > self.operands else None)

    def pack(self, value: _Value) -> list[builder.Value]:
        packed: Any = value if self.dtype is self.word else value.bitcast(self.word)
        is_whole = self.lanes is None or self.words > self.operands
        return [packed._ir()] if is_whole else [word._ir() for word in packed]

    def unpack(self, parts: list[builder.Value]) -> _Value:
        if self.lanes is None:
            packed = self.word(*parts)
        elif self.words > self.operands:
            packed = Vector(parts[0], None, self.word)
        else:
            packed = Vector.from_elements(map(self.word, parts))
        return packed if self.dtype is self.word else packed.bitcast(self.dtype)


def _slot(dtype: NumericMeta, lanes: int | None, is_amd: bool) -> _Slot:
    bits = dtype.width * (lanes or 1)
    if dtype is Boolean and lanes is None and not is_amd:
        return _Slot(dtype, None, Boolean, 1, is_amd)
    if dtype is Boolean or dtype.width > 64 or (bits != 16 and bits % 32):
        name = f"{lanes} x {dtype.__name__}" if lanes else dtype.__name__
        raise TypeError(
            f"an operand of inline assembly fills 16 bits, or whole words of 32; got {name}: convert it to an integer "
            "that does, or pack it into a vector"
        )
    word = dtype if dtype in (Float32, Float64) else SIGNED[min(bits, max(32, dtype.width))]
    if is_amd and bits > word.width:
        word = Int32
    return _Slot(dtype, lanes, word, bits // word.width, is_amd)


def _constraints(given: str | None, slots: list[_Slot], results: int, is_amd: bool) -> tuple[list[str], list[str]]:
    """One for each operand, and the clobbers. LLVM would end the process on most of what is refused here."""
    if given is None:
        usual = ["v" if is_amd else _PTX_LETTERS[slot.type][0] for slot in slots]
        # A result gets registers of its own, since it may be written before the last input is read.
        return [f"=&{each}" for each in usual[:results]] + usual[results:], ["~{vcc}", "~{scc}"] * is_amd
    if not isinstance(given, str):
        raise TypeError(f'constraints are one string, as in "=r,r"; got {given!r}')
    listed = [each.strip() for each in given.split(",") if each.strip()]
    chosen = [each for each in listed if not _CLOBBER.fullmatch(each)]
    if len(chosen) != len(slots):
        raise ValueError(f"{results} results and {len(slots) - results} inputs need a constraint each, got {given!r}")
    for i, (constraint, slot) in enumerate(zip(chosen, slots, strict=True)):
        prefix = "=" * (i < results)
        letter = constraint.removeprefix("=&" if prefix and constraint.startswith("=&") else prefix)
        letters = "vsa" if is_amd else _PTX_LETTERS[slot.type]
        if not prefix and letter in map(str, range(results)):
            tied = slots[int(letter)]
            if (tied.type, tied.operands) != (slot.type, slot.operands) or chosen.count(letter) > 1:
                raise ValueError(f"${i} is tied to the result ${letter}, which takes one input, of its own type")
        elif not (constraint.startswith(prefix) and (_AMD_CLASS.fullmatch(letter) if is_amd else letter in [*letters])):
            options = " or ".join(repr(prefix + each) for each in letters) + ", or a result's number" * (not prefix)
            raise ValueError(f"the constraint of ${i}, a {slot.dtype.__name__}, is {options}; got {constraint!r}")
    return chosen, [each for each in listed if is_amd and each not in chosen]  # PTX has no registers to clobber


def _numbers(slots: list[_Slot]) -> list[range]:
    """The numbers of LLVM's operands, for each of the user's."""
    ends = itertools.accumulate(slot.operands for slot in slots)
    return [range(end - slot.operands, end) for end, slot in zip(ends, slots, strict=True)]


def _spread(chosen: list[str], slots: list[_Slot]) -> list[str]:
    """A constraint for each of LLVM's operands."""
    numbers, spread = _numbers(slots), list[str]()
    for constraint, slot in zip(chosen, slots, strict=True):
        spread += map(str, numbers[int(constraint)]) if constraint.isdigit() else [constraint] * slot.operands
    return spread


def _renumbered(text: str, slots: list[_Slot]) -> str:
    numbers = _numbers(slots)

    def replace(placeholder: re.Match[str]) -> str:
        if placeholder[1] in ("$", "{:uid}"):
            return placeholder[0]
        if placeholder[1] is None:
            raise ValueError(
                f"a $ in inline assembly is followed by an operand's number, or by another $; got {text!r}"
            )
        if (index := int(placeholder[1].strip("{}"))) >= len(slots):
            raise ValueError(f"the text names ${index}, but the results and inputs are {len(slots)} in all, from $0 on")
        names = ", ".join(f"${{{number}}}" for number in numbers[index])
        return f"{{{names}}}" if slots[index].operands > 1 else names

    return _PLACEHOLDER.sub(replace, text)


def _modelled(
    text: str,
    model: Callable[..., object] | None,
    inputs: list[_Value | Pointer],
    types: list[tuple[NumericMeta, int | None]],
) -> list[_Value]:
    if model is None:
        raise CompileError(
            f"the CPU back end cannot run the inline assembly {text.strip()!r}: give it a model=, a function that does "
            "the same in the language"
        )
    returned = model(*inputs)
    outputs: list[Any] = [*returned] if isinstance(returned, tuple | list) else [] if returned is None else [returned]
    if len(outputs) != len(types):
        raise TypeError(f"the assembly has {len(types)} results, but its model returns {len(outputs)}")
    for i, (dtype, lanes) in enumerate(types):
        if isinstance(outputs[i], int | float) and lanes is None:
            outputs[i] = dtype(outputs[i])
        if not isinstance(outputs[i], _Value) or (outputs[i].dtype, outputs[i]._lanes) != (dtype, lanes):
            name = f"{lanes} x {dtype.__name__}" if lanes else dtype.__name__
            raise TypeError(f"the result ${i} of the assembly is {name}, but its model returns {outputs[i]!r}")
    # As on a GPU, a result is a run-time value, and a vector is flat.
    return [Vector(each) if isinstance(each, Vector) else each.dtype(each._ir()) for each in outputs]
