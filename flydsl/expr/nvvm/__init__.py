"""NVIDIA's instructions, as atoms and functions. Each also runs on the CPU back end."""

from . import copies, hardware, mma, pipeline, swizzles, tma, warpgroup
from .copies import *
from .hardware import *
from .mma import *
from .pipeline import *
from .swizzles import *
from .tma import *
from .warpgroup import *

__all__ = []
__all__ += copies.__all__
__all__ += hardware.__all__
__all__ += mma.__all__
__all__ += pipeline.__all__
__all__ += swizzles.__all__
__all__ += tma.__all__
__all__ += warpgroup.__all__
