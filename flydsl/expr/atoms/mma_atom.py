"""MMA atoms: one multiply-accumulate instruction, and which threads hold which values."""

from __future__ import annotations

from ...layout import IntTuple, Layout, size
from ..enum import MmaOperand
from ..math import fma
from ..memory.tensor import Tensor
from ..numeric import NumericMeta, scalar_type
from .atom import Atom, Operation

__all__ = ["MmaAtom", "UniversalFMA", "make_mma_atom"]


class MmaOp(Operation):
    """An MMA instruction, such as :class:`~flydsl.expr.nvvm.MmaSync` or :class:`~flydsl.expr.rocdl.MFMA`."""

    _shape: tuple[int, int, int]
    _dtypes: tuple[NumericMeta, NumericMeta, NumericMeta]  # of A, B and C
    _layouts: tuple[Layout, Layout, Layout]

    def prepare(self, operand: MmaOperand, tensor: Tensor) -> Tensor:
        """The form of a ``(V, rows, K)`` operand whose slices ``call`` takes.

        :meta private:
        """
        self.check(operand, tensor)
        return tensor

    def check(self, operand: MmaOperand, tensor: Tensor) -> None:
        """Integers may carry packed data; anything else must have the atom's type.

        :meta private:
        """
        dtype, values = self._dtypes[min(operand, 2)], int(size(self._layouts[min(operand, 2)][1]))
        if tensor.dtype is not dtype and not (tensor.dtype.is_integer and operand < MmaOperand.C):
            raise TypeError(f"{self} takes {dtype.__name__} for {operand.name}, got {tensor}")
        if size(tensor.shape[0]) * tensor.dtype.width != values * dtype.width:
            raise ValueError(
                f"{self} takes {values} values per thread in the first mode of {operand.name}, got {tensor}"
            )

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        """``first`` says whether this is the first step along K.

        :meta private:
        """
        raise NotImplementedError


class UniversalFMA(MmaOp):
    """The 1x1x1 MMA instruction of a single thread, whose operands and accumulator have the type ``ty``.

    Raises:
        TypeError: if that is not a float type.
    """

    def __init__(self, ty: NumericMeta) -> None:
        if not scalar_type(ty).is_float:
            raise TypeError(f"UniversalFMA needs a float type, got {ty.__name__}")
        self.ty = ty
        self._shape, self._dtypes, self._layouts = (1, 1, 1), (ty,) * 3, (Layout((1, 1), (0, 0)),) * 3

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        d[0] = fma(a[0].bitcast(self.ty), b[0].bitcast(self.ty), c[0])


class MmaAtom(Atom):
    """An MMA operation. Build one with :func:`make_mma_atom`.

    Attributes:
        shape_mnk: the extents of one call.
        layout_A_tv, layout_B_tv, layout_C_tv: map (thread, value) to a column-major index in the call's ``(M, K)``,
            ``(N, K)`` and ``(M, N)``.
    """

    def __init__(self, op: MmaOp) -> None:
        super().__init__(op)
        self.shape_mnk = IntTuple(op._shape)
        self.layout_A_tv, self.layout_B_tv, self.layout_C_tv = op._layouts


def make_mma_atom(mma_op_type: MmaOp) -> MmaAtom:
    """The atom of one multiply-accumulate instruction. It knows which thread holds which value of each operand.

    Args:
        mma_op_type: the instruction, such as ``fx.nvvm.MmaSync(fx.Float16)`` or ``fx.UniversalFMA(fx.Float32)``.

    Returns:
        An atom for :func:`gemm`, or to lay out over threads with :func:`make_tiled_mma`.

    Raises:
        TypeError: if the argument is not an MMA instruction.

    Example:
        >>> atom = fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float32))
        >>> atom.shape_mnk, atom.layout_C_tv
        (IntTuple<(16,8,8)>, Layout<((4,8),(2,2)):((32,1),(16,8))>)

    .. picture:: show(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float32)))
    """
    if not isinstance(mma_op_type, MmaOp):
        raise TypeError(
            f"make_mma_atom needs an MMA operation, such as fx.UniversalFMA(fx.Float32); got {mma_op_type!r}"
        )
    return MmaAtom(mma_op_type)
