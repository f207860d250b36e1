"""A Python DSL for GPU kernels, built on CuTe's layout algebra.

The language is :mod:`flydsl.expr` and the decorators are in :mod:`flydsl.compiler`.
"""

from .autotune import Config, autotune
from .errors import CompileError, KernelError, LaunchError, LayoutError

__version__ = "0.1.0"
__all__ = ["CompileError", "Config", "KernelError", "LaunchError", "LayoutError", "__version__", "autotune"]
