"""Valid PTX that NVIDIA's assembler gets wrong (seen in CUDA 13.0), and the PTX that takes its place.

LLVM chooses these instructions itself, so they can only be replaced in its output.
"""

import re

_REGISTER = re.compile(r"%(rs|r|rd)\d+")
_WIDTHS = {"rs": 16, "r": 32, "rd": 64}
_PAIRED_ADD = re.compile(r"^\tadd\.[su]16x2\s+(\S+), (\S+), (\S+);", re.MULTILINE)
_STORE = re.compile(r"^\t(st\.\S*[bsu](8|16|32)\s+\[[^]]*\], )([^;]*);", re.MULTILINE)


def avoid_errata(ptx: str) -> str:
    return _STORE.sub(_truncate_first, _PAIRED_ADD.sub(_add_halves, ptx))


def _add_halves(add: re.Match[str]) -> str:
    """Where only one half of the sum is used, a constant operand is taken for zero."""
    total, a, b = add.groups()
    return (
        f"\t{{ .reg .b16 %a<2>, %b<2>; mov.b32 {{%a0, %a1}}, {a}; mov.b32 {{%b0, %b1}}, {b}; "
        f"add.s16 %a0, %a0, %b0; add.s16 %a1, %a1, %b1; mov.b32 {total}, {{%a0, %a1}}; }}"
    )


def _truncate_first(store: re.Match[str]) -> str:
    """A store narrower than its register converts, and does not truncate, what a float instruction left there."""
    head, bits, values = store[1], int(store[2]), store[3]
    masks: list[str] = []

    def masked(register: re.Match[str]) -> str:
        width, low = _WIDTHS[register[1]], f"%low{len(masks)}"
        if width <= bits:
            return register[0]
        masks.append(f".reg .b{width} {low}; and.b{width} {low}, {register[0]}, {2**bits - 1}; ")
        return low

    values = _REGISTER.sub(masked, values)
    return f"\t{{ {''.join(masks)}{head}{values}; }}" if masks else store[0]
