import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

INPUTS = range(-8, 24)


@pytest.fixture
def run(device):
    """`run(f, ...)` gives, for each function, what it returns in a kernel for each x in -8..23."""

    def run(*functions, inputs=INPUTS):
        helpers = [flyc.jit(function) for function in functions]

        @flyc.kernel
        def kernel(xs, out):
            for n, helper in enumerate(helpers):
                out[n, fx.thread_idx.x] = helper(xs[fx.thread_idx.x])

        @flyc.jit
        def launch(xs, out):
            kernel(xs, out).launch(block=len(inputs))

        out = torch.full((len(helpers), len(inputs)), torch.nan, dtype=torch.float64, device=device)
        launch(torch.tensor(inputs, dtype=torch.int32, device=device), out)
        return out.tolist()

    return run


@pytest.fixture
def same(run):
    """Checks that functions answer in a kernel as they do in Python, or as `expected` does."""

    def same(*functions, expected=None, inputs=INPUTS):
        for function, answers in zip(functions, run(*functions, inputs=inputs), strict=True):
            assert answers == [(expected or function)(x) for x in inputs], function.__name__

    return same
