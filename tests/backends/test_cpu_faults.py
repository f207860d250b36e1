"""What is undefined on a GPU raises on the CPU, with the line and the thread. The lines at fault are marked."""

import linecache
import re

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.expr.atom_support import run


def fault(kernel, message, *arguments, **launch):
    with pytest.raises(flydsl.KernelError, match=message) as caught:
        run(kernel, *arguments or [torch.zeros(64, dtype=torch.int32)], **launch)
    error = caught.value
    assert linecache.getline(error.filename, error.lineno).endswith("# fault\n")
    assert f"{__file__}:{error.lineno}" in str(error)
    assert f"thread {error.thread} of block {error.block}" in str(error)
    return error


@flyc.kernel
def shift(x, y, read, write):
    i = fx.thread_idx.x + 32 * fx.block_idx.y
    y[i + write] = x[i + read]  # fault


@pytest.mark.parametrize(
    ("read", "write", "byte", "block", "thread"), [(1, 0, 256, 1, 31), (0, 2, 256, 1, 30), (-1, 0, -4, 0, 0)]
)
def test_global_bounds(read, write, byte, block, thread):
    """The two tensors touch, so each stray access would land in an argument. The process goes on."""
    buffer = torch.arange(192, dtype=torch.int32)
    message = f"out-of-bounds access of 4 bytes at byte {byte} of a tensor that spans 256"
    error = fault(shift, message, buffer[64:128], buffer[128:], read, write, grid=(1, 2), block=32)
    assert (error.block, error.thread) == ((0, block, 0), (thread, 0, 0))
    run(shift, buffer[64:128], buffer[128:], 0, 0, grid=(1, 2), block=32)
    assert buffer.tolist() == [*range(128), *range(64, 128)]


def test_a_wild_pointer():
    @flyc.kernel
    def kernel(x):
        fx.inttoptr(fx.Int32, 0x1234560)[0] = 1  # fault

    fault(kernel, "at 0x1234560, which is in no argument")


@pytest.mark.parametrize("space", ["global", "shared"])
def test_misaligned(space):
    @flyc.kernel
    def kernel(x):
        memory = x if space == "global" else fx.make_smem_tensor(64, fx.Int32)
        source = fx.make_view(fx.get_iter(memory) + 3 * fx.thread_idx.x, fx.make_layout(4, 1))
        fx.copy(fx.make_copy_atom(fx.UniversalCopy128b(), 32), source, fx.make_rmem_tensor(4, fx.Int32))  # fault

    assert fault(kernel, "misaligned .* multiple of 16", block=2).thread == (1, 0, 0)


@pytest.mark.parametrize("make", [fx.make_smem_tensor, fx.make_rmem_tensor])
@pytest.mark.parametrize(("start", "thread"), [(0, 8), (-1, 0)])
def test_shared_and_register_bounds(make, start, thread):
    @flyc.kernel
    def kernel(x):
        make(8, fx.Int32)[start + fx.thread_idx.y] = 1  # fault

    assert fault(kernel, "out-of-bounds access of 4 bytes", block=(1, 9)).thread == (0, thread, 0)


@pytest.mark.parametrize("divide", ["floordiv", "mod"])
def test_division_by_zero(divide):
    @flyc.kernel
    def kernel(x):
        x[0] = getattr(x[1] + 7, f"__{divide}__")(fx.thread_idx.x - 3)  # fault

    assert fault(kernel, "by zero", block=8).thread == (3, 0, 0)


def test_deadlock_between_barriers_lists_who_waits_where():
    @flyc.kernel
    def kernel(x):
        if fx.thread_idx.x < 32:
            fx.barrier()  # fault
        else:
            nvvm.named_barrier(1, 96)

    error = fault(kernel, "deadlock", block=96)
    assert re.search(r"32 at .*, waiting for a block barrier\n  64 at .*, waiting for a named barrier", str(error))


def test_deadlock_on_an_mbarrier_whose_bytes_never_come():
    @flyc.kernel
    def kernel(x):
        full = nvvm.Mbarrier.allocate()
        full.init(1)
        full.arrive(expect_bytes=16)
        full.wait(0)  # fault

    fault(kernel, r"(?s)deadlock.*waiting for an mbarrier")


@pytest.mark.parametrize("flags", [1, 2])
def test_deadlock_spinning_on_atomics(flags):
    @flyc.kernel
    def kernel(x):
        while sum(fx.atomic_load(fx.get_iter(x) + i) for i in fx.range_constexpr(flags)) == 0:  # fault
            pass

    fault(kernel, r"(?s)deadlock.*waiting for an atomic to change", grid=3, block=32)


def test_an_mbarrier_must_be_initialised():
    @flyc.kernel
    def kernel(x):
        nvvm.Mbarrier.allocate().arrive()  # fault

    fault(kernel, "has not been initialised")


def test_a_warp_wide_instruction_needs_the_whole_warp():
    @flyc.kernel
    def kernel(x):
        row, held = fx.make_smem_tensor(8, fx.Int16), fx.make_rmem_tensor(8, fx.Int16)
        if fx.thread_idx.x < 31:
            fx.copy(fx.make_copy_atom(nvvm.LdMatrix(), 16), row, held)  # fault

    fault(kernel, "ldmatrix needs all 32 lanes of the warp, but lane 31 is not running", block=32)


def test_the_shared_memory_of_a_block_that_has_exited():
    @flyc.kernel
    def kernel(x):
        tile = fx.make_smem_tensor(1, fx.Int32)
        if nvvm.cluster_rank() == 1:
            x[0] = nvvm.cluster_load(fx.get_iter(tile), 0)  # fault

    fault(kernel, "block 0 of the cluster, which has exited", grid=2, cluster=(2, 1, 1))


def test_a_block_may_not_exit_under_a_load():
    @flyc.kernel
    def kernel(tma):
        tile, full = fx.make_smem_tensor(32, fx.Int32), nvvm.Mbarrier.allocate()
        full.init(1)
        fx.copy(tma, tma.box_at(0), tile, mbarrier=full)

    @flyc.jit
    def launch(x):
        kernel(nvvm.make_tma_atom(x, fx.make_layout(32, 1))).launch()

    with pytest.raises(flydsl.KernelError, match="exited while this copy into its shared memory was in flight"):
        launch(torch.zeros(32, dtype=torch.int32))


@pytest.mark.parametrize(
    ("message", "error", "shown"),
    [("thread {} is too late", flydsl.KernelError, "thread 3 is too late"), ("bad {x}", ValueError, "for each detail")],
)
def test_a_requirement_of_the_users(message, error, shown):
    @flyc.kernel
    def kernel(x):
        (fx.thread_idx.x < 3).require(message, fx.thread_idx.x)

    with pytest.raises(error, match=shown):
        run(kernel, torch.zeros(1), block=4)
