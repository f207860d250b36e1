"""From an MLIR module to running code."""

from .backend import Backend, Binary, backend_for

__all__ = ["Backend", "Binary", "backend_for"]
