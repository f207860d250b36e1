"""Kernels with planted bugs, and a clock that says which config is quickest."""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import Config, autotune


@flyc.kernel
def affine_kernel(x, out, bias: fx.Constexpr, accumulate: fx.Constexpr):
    i = fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x
    if i < fx.size(out):
        out[i] = 2 * x[i] + bias + (out[i] if accumulate else 0)


@flyc.jit
def affine(
    x,
    out,
    block: fx.Constexpr,
    floor: fx.Constexpr = False,
    bias: fx.Constexpr = 0,
    accumulate: fx.Constexpr = False,
    stream: fx.Stream = None,
):
    """``out = 2 * x``. With ``floor`` the ragged end is forgotten."""
    blocks = fx.size(out) // block if floor else fx.ceil_div(fx.size(out), block)
    affine_kernel(x, out, bias, accumulate).launch(grid=blocks, block=block, stream=stream)


class Tuned:
    """``function`` under ``@autotune``, where the first config is the quickest and each next one slower.

    Attributes:
        timed: the index of each config that was timed.
        last: the index of the config that ran last.
    """

    def __init__(self, *configs, function=affine, **options):
        self.timed, self.last = [], None
        self.configs = [Config(**each, pre_hook=self._recorder(i)) for i, each in enumerate(configs)]
        self._function = autotune(self.configs, **{"do_bench": self._bench} | options)(function)

    def _recorder(self, index):
        return lambda arguments: setattr(self, "last", index)

    def _bench(self, fn, warmup, rep):
        fn()
        fn()
        self.timed.append(self.last)
        return 1.0 + self.last

    def __call__(self, *args, **kwargs):
        self._function(*args, **kwargs)
        return self
