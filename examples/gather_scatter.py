"""``out[targets[i]] += table[sources[i]]``, skipping negative sources: a gather, then a scatter with an atomic atom."""

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

THREADS, EDGES = 32, 4  # a block takes four edges, and each thread one column of their rows


@flyc.kernel
def route_kernel(table, sources, targets, out):
    reads, writes = fx.make_rmem_tensor(EDGES, fx.Int64), fx.make_rmem_tensor(EDGES, fx.Int64)
    live, values = fx.make_rmem_tensor(EDGES, fx.Boolean), fx.make_rmem_tensor(((1, EDGES),), fx.Float32)
    column = THREADS * fx.block_idx.y + fx.thread_idx.x
    for i in fx.range_constexpr(EDGES):
        edge = EDGES * fx.block_idx.x + i
        live[i] = column < table.shape[1] and edge < fx.size(sources) and sources[edge] >= 0
        if live[i]:
            reads[i] = table.layout(sources[edge], column)
            writes[i] = out.layout(targets[edge], column)
    load, add = (fx.make_copy_atom(op, fx.Float32) for op in (fx.UniversalCopy32b(), fx.UniversalAtomicAdd(fx.Float32)))
    fx.gather(load, fx.get_iter(table), reads, values, pred=live)
    fx.scatter(add, values, fx.get_iter(out), writes, pred=live)


@flyc.jit
def route(table: fx.Tensor, sources: fx.Tensor, targets: fx.Tensor, out: fx.Tensor):
    grid = fx.ceil_div((fx.size(sources), table.shape[1]), (EDGES, THREADS))
    route_kernel(table, sources, targets, out).launch(grid=grid, block=THREADS)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    table = torch.randint(100, (50, 70), device=device).float()  # whole numbers, so the order of the sums plays no part
    sources, targets = torch.randint(-10, 50, (203,), device=device), torch.randint(9, (203,), device=device)
    out = torch.zeros(9, 70, device=device)
    route(table, sources, targets, out)
    kept = sources >= 0
    assert torch.equal(out, torch.zeros_like(out).index_add(0, targets[kept], table[sources[kept]]))
    print(f"gather and scatter on {device}: exact")
