"""Cooperative launch: the grid barrier, residency, and what is refused."""

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx

ROUNDS, THREADS = 5, 64


@flyc.kernel
def pass_along(x):
    """In each round, every block takes the next block's row, plus one."""
    blocks, me = fx.grid_dim.x * fx.grid_dim.y, fx.block_idx.x + fx.grid_dim.x * fx.block_idx.y
    for _ in range(ROUNDS):
        value = x[(me + 1) % blocks, fx.thread_idx.x]
        fx.gpu.grid_sync()
        x[me, fx.thread_idx.x] = value + 1
        fx.gpu.grid_sync()


@flyc.jit
def run(x, height: fx.Int32):
    pass_along(x).launch(grid=(x.shape.unpack()[0] // height, height), block=THREADS, cooperative=True)


@flyc.kernel
def note(count, value):
    count[0] = value


@flyc.jit
def query(x, count):
    note(count, pass_along(x).resident_blocks(block=THREADS)).launch()


def rows(count, device):
    return torch.arange(count * THREADS, dtype=torch.int32, device=device).view(count, THREADS)


def resident(device):
    count = torch.zeros(1, dtype=torch.int32, device=device)
    query(rows(2, device), count)
    return count.item()


def test_the_largest_grid_synchronises_and_a_larger_one_is_refused(device):
    most = resident(device)
    for blocks, height in ((1, 1), (3, 1), (6, 2), (most, 1)):
        x = rows(blocks, device)
        run(x, height)
        assert torch.equal(x, rows(blocks, device).roll(-ROUNDS, 0) + ROUNDS)
    x = rows(most + 1, device)
    with pytest.raises(flydsl.LaunchError, match=rf"test_cooperative.py:\d+: .* {most} blocks .* got {most + 1}"):
        run(x, 1)
    assert torch.equal(x, rows(most + 1, device))


@pytest.mark.gpu
def test_graph_replay():
    x, graph = rows(100, "cuda"), torch.cuda.CUDAGraph()
    run(x, 1)
    with torch.cuda.graph(graph):
        run(x, 1)
    graph.replay()
    graph.replay()
    assert torch.equal(x, rows(100, "cuda").roll(-3 * ROUNDS, 0) + 3 * ROUNDS)


def test_the_query_and_the_launch_share_one_kernel():
    traces = []

    @flyc.kernel
    def count(x):
        traces.append(1)
        x[fx.block_idx.x] = fx.grid_dim.x + fx.nvvm.cluster_rank()

    @flyc.jit
    def fill(x):
        call = count(x)
        call.launch(grid=call.resident_blocks(block=32), block=32, cooperative=True)

    x = torch.zeros(9, dtype=torch.int32)
    fill(x)
    assert (x.tolist(), traces) == ([8] * 8 + [0], [1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, flydsl.CompileError, r"test_cooperative.py:\d+: fx.gpu.grid_sync needs"),
        ({"cooperative": True, "cluster": 2}, ValueError, "neither cluster"),
        ({"cooperative": True}, flydsl.KernelError, "(?s)deadlock.*32 at .* every thread of the grid"),
    ],
)
def test_mistakes(options, error, message):
    @flyc.kernel
    def only_the_first(x):
        if fx.block_idx.x == 0:
            fx.gpu.grid_sync()

    @flyc.jit
    def launch(x):
        only_the_first(x).launch(grid=2, block=32, **options)

    with pytest.raises(error, match=message):
        launch(torch.zeros(1))
