"""FLYDSL_CHECK on register tensors: each kernel is clean as written, and raises with any one slip."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.backends.checker_support import on, sides, slips
from tests.expr.atom_support import spread

pytestmark = pytest.mark.usefixtures("checking")


def test_reading_what_nothing_wrote():
    @flyc.kernel
    def kernel(out, slip: fx.Constexpr):
        held, me = fx.make_rmem_tensor(4, fx.Float32), fx.thread_idx.x
        for i in range(3):
            if slip != "one_thread" or me != 5 or i != 1:
                held[i] = 1.0
        out[me] = held.load().reduce("add") if slip == "whole" else held[me % (4 if slip == "indexed" else 3)] + held[1]

    slips(
        on(kernel, block=8),
        whole=r"16 bytes at byte 0 of a register tensor, some of which nothing wrote \(thread \(0,",
        indexed=r"4 bytes at byte 12 .*thread \(3,",
        one_thread=r"4 bytes at byte 4 .*thread \(5,",
    )


def test_setting_part_of_a_byte_is_no_read():
    @flyc.kernel
    def kernel(out, slip: fx.Constexpr):
        codes = fx.make_rmem_tensor(4, fx.Float4E2M1FN)
        codes[0] = codes[1] = 1.0
        out[0] = codes[2 if slip == "other_byte" else 1]

    slips(on(kernel, block=1), other_byte="nothing wrote")


@flyc.kernel
def two_products(b, slip: fx.Constexpr):
    atom = fx.make_mma_atom(nvvm.Wgmma(8, fx.Float16, a_in_registers=True))
    mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1), (0, 0, 0))).get_slice(fx.thread_idx.x)
    sB = fx.make_smem_tensor(nvvm.make_swizzled_layout((8, 16), fx.Float16), fx.Float16)
    spread(b, sB)
    nvvm.fence_proxy_async()
    fx.barrier()
    tCsB, out = mma.partition_B(sB), fx.make_smem_tensor(128, fx.Float32)
    rA, sums = [mma.make_fragment_A((64, 16)) for _ in range(2)], [mma.make_fragment_C((64, 8)) for _ in range(2)]
    for i in fx.range_constexpr(2):
        if slip != "blank_operand":
            rA[i].fill(1)
        nvvm.wgmma_fence()
        fx.gemm(mma, sums[i], rA[i], tCsB, sums[i], accumulate=slip == "blank_sums")
        fx.gemm(mma, sums[i], rA[i], tCsB, sums[i])  # again
        nvvm.wgmma_commit()
    nvvm.wgmma_wait(1)
    out[fx.thread_idx.x] = sums[slip == "sums_read"][0]
    sums[slip == "sums_written"][3] = 0.0
    rA[slip == "operand_written"].fill(2)
    nvvm.wgmma_wait(0)
    out[fx.thread_idx.x] = sums[1][0]
    rA[1].fill(2)


def test_wgmma_holds_its_registers_until_their_group_is_waited_for():
    launch = on(two_products, torch.zeros(8, 16, dtype=torch.float16), block=128)
    held = "of a register tensor that a wgmma in flight is using"
    slips(
        launch,
        blank_operand="nothing wrote",
        blank_sums="nothing wrote",
        sums_written=f"byte 12 {held}",
        operand_written=f"byte 0 {held}",
    )
    lines = [line for line, _, _ in sides(launch, "sums_read")]
    assert lines[0].endswith('sums[slip == "sums_read"][0]') and lines[1].endswith("# again")
