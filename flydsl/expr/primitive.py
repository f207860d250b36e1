"""The primitive operations under one import path: layouts, pointers, tensors, atoms, ``copy`` and ``gemm``."""

from .. import layout
from ..layout import *
from . import (
    atom,
    control,
    copy_atom,
    copying,
    deprecated,
    descriptors,
    enum,
    mma_atom,
    multiplying,
    pointer,
    printing,
    shared_memory,
    tensor,
    tiled_copy,
    tiled_mma,
)
from .atom import *
from .control import *
from .copy_atom import *
from .copying import *
from .deprecated import *
from .descriptors import *
from .enum import *
from .mma_atom import *
from .multiplying import *
from .pointer import *
from .printing import *
from .shared_memory import *
from .tensor import *
from .tiled_copy import *
from .tiled_mma import *
from .tuples import *

__all__ = []
__all__ += atom.__all__
__all__ += control.__all__
__all__ += copy_atom.__all__
__all__ += copying.__all__
__all__ += deprecated.__all__
__all__ += descriptors.__all__
__all__ += enum.__all__
__all__ += layout.__all__
__all__ += mma_atom.__all__
__all__ += multiplying.__all__
__all__ += pointer.__all__
__all__ += printing.__all__
__all__ += shared_memory.__all__
__all__ += tensor.__all__
__all__ += tiled_copy.__all__
__all__ += tiled_mma.__all__
