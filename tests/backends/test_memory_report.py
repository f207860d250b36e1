"""flyc.memory_report. The expected counts follow by hand from 32 banks of 4 bytes, and sectors of 32 bytes."""

import functools
import linecache
import re
import runpy
from pathlib import Path

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from benchmarks import checker as benchmark
from flydsl import KernelError
from flydsl.expr import nvvm


@functools.cache
def launcher(kernel, grid=1, block=32):
    @flyc.jit
    def launch(x, step: fx.Int32):
        kernel(x, step).launch(grid=grid, block=block)

    return launch


def counts(kernel, step=1, **shape):
    """(requests, transactions, ideal) by the kind of access, for kernels that have one line of each kind."""
    with flyc.memory_report() as report:
        launcher(kernel, **shape)(flyc.from_torch_tensor(torch.zeros(1 << 12), assumed_align=16), step)
    found = {f"{line.space} {line.access}": (line.requests, line.transactions, line.ideal) for line in report.lines}
    assert len(found) == len(report.lines)
    return found


def strided(words):
    """Each lane moves a vector from global to shared memory, `step` vectors on from its neighbour's."""

    @flyc.kernel
    def kernel(x, step):
        shared, at = fx.make_smem_tensor(1 << 12, fx.Float32, alignment=16), fx.thread_idx.x * step * words
        values = (fx.get_iter(x) + at).aligned(min(16, 4 * words)).load(fx.T.vec(words, fx.Float32))
        (fx.get_iter(shared) + at).aligned(min(16, 4 * words)).store(values)

    return kernel


@pytest.mark.parametrize(
    ("words", "cases"),
    [  # by the step: the wavefronts and their ideal, then the sectors and theirs
        (1, {0: (1, 1, 1, 1), 1: (1, 1, 4, 4), 2: (2, 1, 8, 4), 32: (32, 1, 32, 4), 33: (1, 1, 32, 4)}),
        (2, {1: (2, 2, 8, 8), 2: (4, 2, 16, 8), 17: (2, 2, 32, 8)}),
        (4, {1: (4, 4, 16, 16), 8: (32, 4, 32, 16), 9: (4, 4, 32, 16)}),
    ],
)
def test_strides(words, cases):
    kernel = strided(words)
    for step, expected in cases.items():
        assert counts(kernel, step) == {"shared store": (1, *expected[:2]), "global load": (1, *expected[2:])}


def test_a_vector_of_over_16_bytes_takes_several_requests():
    assert counts(strided(8)) == {"shared store": (2, 16, 8), "global load": (2, 64, 32)}


def test_lanes_share_a_word_and_a_shifted_row_spills_into_a_sector():
    @flyc.kernel
    def kernel(x, step):
        shared = fx.make_smem_tensor(32, fx.Uint8)
        shared[fx.thread_idx.x] = fx.Uint8(x[fx.thread_idx.x + step])

    assert counts(kernel) == {"shared store": (1, 1, 1), "global load": (1, 5, 4)}


@pytest.mark.parametrize(("arch", "wavefronts"), [("gfx942", 4), ("gfx950", 2)])
def test_amd_serves_half_a_wave_at_a_time(arch, wavefronts, monkeypatch):
    monkeypatch.setenv("ARCH", arch)
    assert counts(strided(1), 2, block=64)["shared store"] == (1, wavefronts, 2)


def test_a_buffer_load_counts_only_the_lanes_in_range(gfx950):
    @flyc.kernel
    def kernel(x, step):
        first = fx.rocdl.make_buffer_tensor(fx.get_iter(x).view(fx.make_layout(16, 1)), max_size=False)
        x[64 + fx.thread_idx.x] = fx.get_iter(first)[fx.thread_idx.x]

    assert counts(kernel, block=64) == {"global load": (1, 2, 2), "global store": (1, 8, 8)}


def test_lanes_that_skip_a_trip_stay_in_step():
    @flyc.kernel
    def kernel(x, step):
        for row in range(4 * step):
            for _ in range(1 + fx.thread_idx.x // 16):
                if fx.thread_idx.x // 8 != row:
                    x[32 * row + fx.thread_idx.x] = 1.0

    sectors = 4 * 3 + (2 + 2 + 1 + 1)  # on the inner loop's first trips, and on its second
    assert counts(kernel) == {"global store": (8, sectors, sectors)}


def test_all_warps_and_blocks_add_up():
    """There are more accesses than a worker keeps."""
    assert counts(strided(1), 2, grid=3000, block=256)["shared store"] == (24000, 48000, 24000)


def test_cp_async_counts_once_and_ldmatrix_by_its_rows():
    @flyc.kernel
    def kernel(x, step):
        shared, me = fx.get_iter(fx.make_smem_tensor(1 << 12, fx.Float32, alignment=16)), fx.thread_idx.x
        row, four = (shared + 4 * step * me).aligned(16), fx.make_layout(4, 1)
        fx.copy(fx.make_copy_atom(nvvm.CpAsync(128), 32), (fx.get_iter(x) + 4 * me).view(four), row.view(four))
        nvvm.cp_async_commit()
        nvvm.cp_async_wait()
        fx.barrier()
        halves = fx.recast_iter(fx.Float16, row).view(fx.make_layout(8, 1))
        fragment = fx.make_fragment_like(halves)
        fx.copy(fx.make_copy_atom(nvvm.LdMatrix(4), fx.Float16), halves, fragment)

    for step, wavefronts in ((8, 32), (9, 4)):
        shared = 1, wavefronts, 4
        assert counts(kernel, step) == {"global load": (1, 16, 16), "shared store": shared, "shared load": shared}


@pytest.mark.parametrize(("name", "ways"), [("plain", 32), ("swizzle 3,2,3", 4), ("swizzle 5,0,5", 1)])
def test_the_transposes_that_are_compared_with_ncu(name, ways):
    rows = 256 * 256 // 32
    assert benchmark.our_counts(name) == [ways * rows, (ways - 1) * rows, rows, 0, 4 * rows, 4 * rows]


def test_tma_and_wgmma_are_left_out():
    with flyc.memory_report() as report:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hopper_gemm.py"), run_name="__main__")
    sources = [linecache.getline(line.filename, line.lineno) for line in report.lines]
    assert sources and not [source for source in sources if "mbarrier=" in source or "fx.gemm" in source]


def test_only_calls_within_the_block_count(monkeypatch):
    monkeypatch.setenv("FLYDSL_CHECK", "1")
    launch, x = launcher(strided(1)), torch.zeros(64)
    launch(x, 1)
    with flyc.memory_report() as report:
        assert "no kernel" in str(report)
        launch(x, 1)
        launch(x, 0)  # a race
        with pytest.raises(KernelError, match="out-of-bounds"):
            launch(x, 3)
        with pytest.raises(RuntimeError, match="do not nest"), flyc.memory_report():
            pass
    launch(x, 1)
    with pytest.raises(KernelError, match="race"):
        launch(x, 0)
    assert [line.requests for line in report.lines] == [2, 2]


def test_the_manual(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
    ((code, printed),) = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    (tmp_path / "transpose.py").write_text(code)
    runpy.run_path(str(tmp_path / "transpose.py"))
    assert capsys.readouterr().out == printed
