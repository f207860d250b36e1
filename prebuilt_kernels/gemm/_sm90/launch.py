"""Launching a product on Hopper: plan it, allocate the workspace, and run the pass over A and then the GEMM."""

from __future__ import annotations

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.extension.schedulers import PersistentScheduler

from ..._operator import Work
from ...mx._formats import FORMATS
from .._activation import Activation
from .._config import GemmConfig
from .._groups import TileTable, traced
from .._operands import Part
from .._widen import Narrow, batch_last, empty_bf16, widened
from .epilogue import Output, subtile_shape
from .fold import MAX_KEPT, Factors, Flags, Folding, Workspace, error_limit, launch_fold
from .kernel import Inputs, hopper_kernel
from .packing import PANEL_BYTES, packed_tile_bytes
from .plan import Plan, make_plan
from .scheduler import TileScheduler
from .storage import a_layout, b_layout
from .weights import packed

_GROUP_M = 5  # tiles of A that sweep over B together, so that both stay in L2
_MANY_WAVES = 8
_MAX_CLUSTERS = 65535
_SMALL_VALUES = 1 << 22  # of A. Writing so many in bf16 too takes little longer than the kernel that sets the flags


def launch(part: Part, config: GemmConfig, work: Work) -> None:
    (problem, a), b, plan = part[:2], packed(part), plan_for(part, config)
    table = part.tile_table(plan.tile_m, work)
    tiles = (
        problem.tiles(plan.tile_m, plan.tile_n) if table is None else (len(table) - 1) * -(-problem.n // plan.tile_n)
    )
    blocks = min(tiles, part.sms * plan.blocks_per_sm) if plan.parts_k == 1 else tiles
    if blocks > _MAX_CLUSTERS:
        raise ValueError(f"config splits K, which is for at most {_MAX_CLUSTERS} tiles, but there are {tiles}")
    tile = plan.tile_m * plan.tile_n
    spill = work.empty(part.out, (blocks * plan.parts_k * tile,), torch.float32) if plan.long_k else None
    grid = blocks, plan.padding_bytes(-(-blocks * plan.split_k // part.sms))
    operands = a.data, a.scales, a.sources, b.tiles, b.factors, part.bias, part.out, table, spill, *grid
    if plan.folds:
        folding = make_folding(part, plan)
        is_small = blocks == tiles and problem.batch * problem.m * problem.k <= _SMALL_VALUES
        extra = b.columns, b.summary, b.outliers, *folding.allocate(part, table, work), part.sms, is_small
        work.call(_launch_folded, *operands, *extra, (plan, part.activation, folding))
    else:
        wide = None if plan.single_token else empty_bf16(part, work)
        work.call(_launch_bf16, *operands, wide, problem.k, (plan, part.activation, problem.a))


def _rounds_to_bf16(part: Part) -> bool:
    """Whether the product's own error may hide under that rounding. An activation's input has none."""
    return part.out.dtype == torch.bfloat16 and part.activation is None


def plan_for(part: Part, config: GemmConfig) -> Plan:
    return make_plan(config, part.problem, _rounds_to_bf16(part))


def _fewest_blocks(tiles: fx.IntLike, blocks: fx.Int32) -> fx.Int32:
    """A long folded product is limited by power, so it gains from the fewest blocks that need no further wave."""
    waves = fx.ceildiv(tiles, blocks)
    return fx.Int32(fx.where(waves < _MANY_WAVES, blocks, fx.ceildiv(tiles, waves)))


def make_folding(part: Part, plan: Plan) -> Folding:
    forms, tile = (FORMATS[part.problem.a], plan.form), (plan.tile_m, plan.tile_n)
    return Folding(*forms, error_limit(_rounds_to_bf16(part)), plan.promotion, tile, part.problem.k > MAX_KEPT)


@flyc.jit
def _launch_bf16(
    data: fx.Tensor, scales: fx.Tensor | None, sources: fx.Tensor | None, b: fx.Tensor, row_factors: fx.Tensor,
    bias: fx.Tensor | None, out: fx.Tensor, table: fx.Tensor | None, spill: fx.Tensor | None, blocks: fx.Int32,
    padding: fx.Int32, wide: fx.Tensor | None, k: fx.Int32, static: fx.Constexpr[tuple[Plan, Activation | None, str]],
) -> None:  # fmt: skip
    plan, activation, format = static
    narrow = Narrow(data, scales, FORMATS.get(format), sources)
    a, token = ([], narrow) if plan.single_token else ([widened(narrow, wide, out.shape[0].unpack())], None)
    output = Output(out, None, bias, activation, table is not None, row_factors, None, None, spill)
    _launch_gemm(plan, blocks, padding, b, a, token, None, traced(table), k, output)


@flyc.jit
def _launch_folded(
    data: fx.Tensor, scales: fx.Tensor | None, sources: fx.Tensor | None, b: fx.Tensor, row_factors: fx.Tensor,
    bias: fx.Tensor | None, out: fx.Tensor, table: fx.Tensor | None, spill: fx.Tensor | None, blocks: fx.Int32,
    padding: fx.Int32, columns: fx.Tensor, summary: fx.Tensor, outliers: fx.Tensor, e4m3: fx.Tensor, wide: fx.Tensor,
    token_factors: fx.Tensor, products: fx.Tensor, token_flags: fx.Tensor, row_flags: fx.Tensor, counters: fx.Tensor,
    sms: fx.Int32, is_small: fx.Boolean, static: fx.Constexpr[tuple[Plan, Activation | None, Folding]],
) -> None:  # fmt: skip
    plan, activation, folding = static
    workspace = Workspace(e4m3, wide, token_factors, products, Flags(token_flags, row_flags, counters))
    narrow, scanned = Narrow(data, scales, folding.a, sources), (row_factors, columns, summary, outliers)
    factors = launch_fold(folding, narrow, traced(table), workspace, *scanned, sms, is_small)
    forms = wide[0, None, None], fx.recast_iter(fx.Float8E4M3FN, fx.get_iter(e4m3)).view(e4m3.layout)
    a, k = [batch_last(x, out.shape[0].unpack()) for x in forms], fx.Int32(e4m3.shape[1].unpack())
    output = Output(out, None, bias, activation, table is not None, row_factors, token_factors, products, spill)
    _launch_gemm(plan, blocks, padding, b, a, None, (workspace.flags, factors, is_small), traced(table), k, output)


def _launch_gemm(
    plan: Plan, blocks: fx.Int32, padding: fx.Int32, b: fx.Tensor, a: list[fx.Tensor], token: Narrow | None,
    folded: tuple[Flags, Factors, fx.Boolean] | None, table: TileTable | None, k: fx.Int32, output: Output,
) -> None:  # fmt: skip
    """Make the TMA atoms and the scheduler. Under split-K, ``blocks`` counts clusters."""
    (batch, m, _), (matrices, atoms, length, _) = map(fx.Int32, output.tensor.shape.unpack()), b.shape.unpack()
    n = fx.Int32(output.row_factors.shape[1].unpack())
    rows = packed_tile_bytes(plan.form) // PANEL_BYTES
    shape, stride = (matrices * atoms, length // rows, rows, PANEL_BYTES), b.stride[1].unpack()
    gB = fx.get_iter(b).view(fx.make_layout(shape, (stride, rows * PANEL_BYTES, PANEL_BYTES, 1)))
    tma_b, tma_a = nvvm.make_tma_atom(gB, b_layout(plan)), [nvvm.make_tma_atom(x, a_layout(plan, x.dtype)) for x in a]

    gC, subtile = fx.select(output.tensor, (2, 1, 0)), subtile_shape(plan, output.activation)
    tma_c = nvvm.make_tma_atom(gC, nvvm.make_swizzled_layout(subtile, gC.dtype, 0)) if plan.store_bytes else None
    order = PersistentScheduler(fx.ceildiv(m, plan.tile_m), fx.ceildiv(n, plan.tile_n), batch, _GROUP_M)
    is_even = plan.folds and plan.blocks_per_sm == 1 and table is None
    flags, factors, is_small = folded or (None, None, False)
    flags, has_one_tile = (flags, is_small) if plan.parts_k == 1 else (None, True)
    folding_blocks = _fewest_blocks(order.tiles, blocks) if is_even else blocks
    scheduler = TileScheduler(plan.tile_m, order, table, flags, factors, has_one_tile, folding_blocks)
    inputs = Inputs(tma_b, tma_a, token, batch, fx.Int32(atoms), k)
    hopper_kernel(plan, scheduler, inputs, output._replace(tensor=gC, tma=tma_c)).launch(
        grid=(plan.split_k, blocks),
        block=plan.threads,
        smem=padding,
        cluster=plan.split_k if plan.parts_k > 1 else None,
        dependent=True,
        value_attrs={"nvvm.minctasm": plan.blocks_per_sm},
    )
