"""The host benchmark's vector add, in Triton."""

import triton
import triton.language as tl


@triton.jit
def add_kernel(a, b, c, size, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    tl.store(c + i, tl.load(a + i, inside) + tl.load(b + i, inside), inside)
