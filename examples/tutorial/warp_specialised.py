"""Step 6: one warp loads, and the others do nothing but multiply."""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .tiles import store_pairs, whole_tiles
from .tma_wgmma import TILE, WARPS, M, Mainloop, N, swizzled


@flyc.kernel
def warp_specialised_kernel(tma_a, tma_b, c):
    loop, state = Mainloop(tma_a, tma_b, c), nvvm.PipelineState()
    if fx.warp_idx() >= WARPS:
        nvvm.setmaxnreg_dec(40)
        if fx.thread_idx.x == 32 * WARPS:
            for step in range(loop.steps):
                loop.start_loading(step, state)
                state = loop.ring.next(state)
    else:
        nvvm.setmaxnreg_inc(232)
        acc, previous = loop.new_sums(), state
        for step in range(loop.steps):
            loop.start_multiplying(acc, state)
            nvvm.wgmma_wait(1)  # this step stays in flight; the one before is done with its stage
            if step > 0 and fx.lane_id() == 0:
                loop.ring.release(previous)
            previous, state = state, loop.ring.next(state)
        nvvm.wgmma_wait(0)
        store_pairs(loop.tiled_mma, acc, loop.gC)


@flyc.jit
def gemm(a, b, c):
    tma_a, tma_b = nvvm.make_tma_atom(a, swizzled(M)), nvvm.make_tma_atom(b, swizzled(N))
    warp_specialised_kernel(tma_a, tma_b, c).launch(grid=whole_tiles(a, c, TILE), block=32 * WARPS + 128)
