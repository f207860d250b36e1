"""The decorators and their arguments, imported as ``flyc``."""

from ..ir.target import GPUTarget
from .arguments import JitArgumentRegistry
from .jit import JitFunction, jit
from .kernel import KernelCall, KernelFunction, kernel
from .tensor_arguments import TensorArgument, from_c_void_p, from_dlpack, from_torch_tensor

__all__ = [
    "GPUTarget", "JitArgumentRegistry", "JitFunction", "KernelCall", "KernelFunction", "TensorArgument",
    "from_c_void_p", "from_dlpack", "from_torch_tensor", "jit", "kernel",
]  # fmt: skip
