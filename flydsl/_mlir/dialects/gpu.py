"""MLIR's ``gpu`` dialect."""

from __future__ import annotations

from ...expr.gpu import barrier, block_id, shuffle, thread_id  # noqa: F401
from ...expr.numeric import Numeric, Operand
from ...expr.raw.operation import Operation, lacking


class AsyncTokenType:
    """The type of a stream."""

    @classmethod
    def get(cls) -> AsyncTokenType:
        return cls()


class ShuffleOp(Operation):
    def __init__(
        self, value: Operand, offset: Operand | int, width: Numeric | int, mode: str = "xor", *, loc: object = None
    ) -> None:
        self.shuffleResult = shuffle(value, offset, width, mode)
        super().__init__([self.shuffleResult])


__getattr__ = lacking(__name__)
