"""A kernel of your own and the prebuilt GEMM, on the best device present, each against a reference."""

import launch_gemm
import torch
from vector_add import vector_add

device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = torch.randn(2, 100_003, device=device)
c = torch.full_like(a, torch.nan)
vector_add(a, b, c)
error = (c - (a + b)).abs().max().item()
print(f"custom kernel (examples/vector_add.py) on {device}: the largest error against torch is {error:.1e}")
assert error == 0
launch_gemm.main()
