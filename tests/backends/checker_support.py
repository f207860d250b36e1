"""For kernels that take the name of a slip, which is "none" for the right code."""

import linecache
import re

import pytest
import torch

import flydsl.compiler as flyc
from flydsl import KernelError
from flydsl.expr import Constexpr


def on(kernel, tensor=None, **launch):
    """`launch(slip)`, each time on a fresh copy of the tensor."""

    @flyc.jit
    def host(x, slip: Constexpr):
        kernel(x, slip).launch(**launch)

    tensor = torch.zeros(64) if tensor is None else tensor
    return lambda slip: host(flyc.from_torch_tensor(tensor.clone(), assumed_align=16), slip)


def slips(launch, **errors):
    launch("none")
    for slip, error in errors.items():
        with pytest.raises(KernelError, match=f"(?s){error}"):
            launch(slip)


def sides(launch, slip):
    """The source line, the thread and the block of each side of the error."""
    with pytest.raises(KernelError) as caught:
        launch(slip)
    found = re.findall(r"(\S+\.py):(\d+).*\(thread \((.*)\) of block \((.*)\)\)", str(caught.value))
    return [
        (linecache.getline(file, int(line)).strip(), *(tuple(map(int, each.split(","))) for each in indices))
        for file, line, *indices in found
    ]
