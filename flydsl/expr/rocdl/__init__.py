"""AMD's instructions, as atoms and functions. Each also runs on the CPU back end."""

from . import buffer, cdna3, cdna4, copies, mfma, wave
from .buffer import *
from .copies import *
from .mfma import *
from .wave import *

__all__ = ["cdna3", "cdna4"]
__all__ += buffer.__all__
__all__ += copies.__all__
__all__ += mfma.__all__
__all__ += wave.__all__
