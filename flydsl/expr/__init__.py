"""The language, imported as ``fx``. Importing it loads neither torch nor a compiler."""

# isort: off
from . import typing, arith, atomic, derived, gpu, math, nvvm
from .arith import *
from .atomic import *
from .gpu import *
from .math import *
from .typing import *  # last: fx.select picks modes, and is not arith.select

__all__ = ["arith", "derived", "gpu", "math", "nvvm"]
__all__ += arith.__all__
__all__ += atomic.__all__
__all__ += gpu.__all__
__all__ += math.__all__
__all__ += typing.__all__
