"""The MMA atoms of a warp."""

from __future__ import annotations

from ...isa import mma, mma_scaled
from ...layout import Layout
from .. import numeric as n
from ..atoms.mma_atom import MmaOp
from ..memory.tensor import Tensor
from ..numeric import Float32, NumericMeta
from ..vector import Vector
from .operands import static_count, tensor_core_formats, words

__all__ = ["MmaSync", "MmaSyncScaled"]

_SCALED: dict[NumericMeta, str] = {
    n.Float8E4M3FN: "e4m3", n.Float8E5M2: "e5m2", n.Float6E2M3FN: "e2m3", n.Float6E3M2FN: "e3m2",
    n.Float4E2M1FN: "e2m1",
}  # fmt: skip
_ONES = 0x7F7F7F7F


def _layouts(p: int) -> tuple[Layout, Layout, Layout]:
    """Of A, B and C, with ``p`` values in a register of the first two."""
    return (
        Layout(((4, 8), (p, 2, 2)), ((16 * p, 1), (16, 8, 64 * p))),
        Layout(((4, 8), (p, 2)), ((8 * p, 1), (8, 32 * p))),
        Layout(((4, 8), (2, 2)), ((32, 1), (16, 8))),
    )


class MmaSync(MmaOp):
    """``mma.sync``: a warp's tensor-core instruction, of shape 16 x 8 x K, which accumulates in ``Float32``.

    K is 32 bytes of the inputs. :func:`~flydsl.expr.gemm` has an example.

    Args:
        a_type: ``Float16``, ``BFloat16``, ``Float32`` (read as tf32), or from sm_89 on ``Float8E4M3FN`` or
            ``Float8E5M2``.
        b_type: by default the same. Only the two fp8 types can be mixed.

    Raises:
        TypeError: for any other types.
    """

    threads = 32

    def __init__(self, a_type: NumericMeta, b_type: NumericMeta | None = None) -> None:
        self.a_type, self.b_type = a_type, b_type or a_type
        self._instruction = mma.MmaSync(*tensor_core_formats(self.a_type, self.b_type))
        p = 32 // a_type.width  # values in a register
        self._shape, self._dtypes = (16, 8, 8 * p), (self.a_type, self.b_type, Float32)
        self._layouts = _layouts(p)

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        sums = self._instruction(*words(a), *words(b), *(value._ir() for value in c.load()))
        d.store(Vector.from_elements(map(Float32, sums)))


class MmaSyncScaled(MmaOp):
    """The block-scaled ``mma.sync`` of sm_120a and sm_121a: MX values, with an E8M0 scale for each 32 along K.

    With fp4 for both inputs the shape is 16 x 8 x 64 (``kind::mxf4``), and a byte holds two values. Otherwise it is
    16 x 8 x 32 (``kind::mxf8f6f4``), and each value has a byte: fp6 its low six bits, and fp4 bits 2 to 5. Such a
    fragment is of ``Uint8``, and its other bits are zeros. The sums are ``Float32``.

    The states ``scale_a`` and ``scale_b`` are 32-bit words of four scales, by default all 1. Lane ``4 * r`` gives those
    of row ``r`` of A and of B, and lane ``4 * r + 1`` those of row ``r + 8`` of A. The static ``byte_a`` and ``byte_b``
    say which byte is the first block's; with two blocks they are 0 or 2.

    Args:
        a_type, b_type: any of the two fp8 types, the two fp6 types and ``Float4E2M1FN``. B's is by default A's.

    Raises:
        TypeError: if a type is none of those.

    Example:
        Four blocks of 32 ones, whose scales in A are 1, 2, 4 and 8. Run this with ``ARCH=sm_120a``.

        >>> @flyc.kernel
        ... def ones_kernel(c):
        ...     atom = fx.make_mma_atom(MmaSyncScaled(fx.Float8E4M3FN))
        ...     mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x)
        ...     a, b, acc = mma.make_fragment_A((16, 32)), mma.make_fragment_B((8, 32)), mma.make_fragment_C((16, 8))
        ...     for fragment, value in ((a, 1), (b, 1), (acc, 0)):
        ...         fragment.fill(value)
        ...     for k in fx.range_constexpr(4):
        ...         fx.gemm(mma, acc, a, b, acc, scale_a=fx.Uint32(0x8281807F), byte_a=k)
        ...     mma.partition_C(fx.local_tile(c, (16, 8), (0, 0))).store(acc.load())
        >>> @flyc.jit
        ... def ones(c):
        ...     ones_kernel(c).launch(block=32)
        >>> ones(c := torch.empty(16, 8))
        >>> c.unique()
        tensor([480.])
    """

    threads, fields = 32, ("scale_a", "scale_b", "byte_a", "byte_b")

    def __init__(self, a_type: NumericMeta, b_type: NumericMeta | None = None) -> None:
        self.a_type, self.b_type = types = a_type, b_type or a_type
        if not all(dtype in _SCALED for dtype in types):
            names = ", ".join(dtype.__name__ for dtype in _SCALED)
            raise TypeError(f"a block-scaled mma.sync takes {names}; got {self.a_type!r} and {self.b_type!r}")
        self._blocks = 2 if all(dtype.width == 4 for dtype in types) else 1
        a, b = (dtype if dtype.width * self._blocks == 8 else n.Uint8 for dtype in types)
        self._shape, self._dtypes, self._layouts = (
            (16, 8, 32 * self._blocks),
            (a, b, Float32),
            _layouts(4 * self._blocks),
        )

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        byte_a, byte_b = (static_count(state.get(name, 0), name, range(0, 4, self._blocks)) for name in self.fields[2:])
        scales = [_scale_word(name, state.get(name, _ONES)) for name in self.fields[:2]]
        instruction = mma_scaled.ScaledMmaSync(_SCALED[self.a_type], _SCALED[self.b_type], byte_a, byte_b)
        sums = instruction(*words(a), *words(b), *(value._ir() for value in (*c.load(), *scales)))
        d.store(Vector.from_elements(map(Float32, sums)))


def _scale_word(name: str, word: object) -> n.Int32:
    if isinstance(word, Vector) and len(word) * word.dtype.width == 32:
        return word.bitcast(n.Int32)[0]
    if not isinstance(word, int | n.Integer):
        raise TypeError(f"{name} is an integer or a vector of 32 bits, got {word!r}")
    return n.Int32(word)
