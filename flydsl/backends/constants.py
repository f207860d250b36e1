"""MLIR's constant attributes as LLVM constants."""

import ml_dtypes
import numpy as np

from ..ir.llvm import bits_of, element_of, is_float, lanes_of

_NUMPY = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}


def constant_text(attribute: str, type: str) -> str:
    """The LLVM spelling of an attribute such as ``1.5 : f32``, ``true`` or ``dense<[1, 2]> : vector<2xi8>``."""
    literal, element, lanes = attribute.split(" : ")[0], element_of(type), lanes_of(type)
    if lanes is None:
        return _scalar(literal, element)
    literal = literal.removeprefix("dense<").removesuffix(">")
    if literal.startswith('"'):  # long arrays print as their little-endian bytes
        raw = bytes.fromhex(literal.strip('"').removeprefix("0x"))
        packed = element == "i1" and len(raw) < lanes
        step, number = 1 if packed else 8 * len(raw) // lanes, int.from_bytes(raw, "little")
        items = [hex(number >> step * lane & (1 << bits_of(element)) - 1) for lane in range(lanes)]
    elif literal.startswith("["):
        items = literal[1:-1].split(", ")
    else:
        return f"splat ({element} {_scalar(literal, element)})"
    return "<" + ", ".join(f"{element} {_scalar(item, element)}" for item in items) + ">"


def _scalar(literal: str, type: str) -> str:
    if not is_float(type):
        return literal if literal in ("true", "false") else str(int(literal, 0))
    width = bits_of(type)
    bits = int(literal, 16) if literal.startswith("0x") else _NUMPY[type](float(literal)).view(f"u{width // 8}")
    return f"bitcast (i{width} {bits} to {type})"
