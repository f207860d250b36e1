"""All that is static in a launch of the Hopper kernel, and the shared memory and registers that follow from it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...mx._formats import FORMATS, Format
from .._config import ATOM_ROWS, GemmConfig, Problem
from .fold import promotion_interval
from .packing import PANEL_BYTES, PANEL_K, TILE_K, WARPGROUP, packed_tile_bytes

SHARED_BYTES = 227 * 1024
_RESERVED = 2048  # for barriers, the queue of tiles, alignment, and the 1 KiB that the driver keeps for each block
LONG_K = 16384  # the tensor cores' f32 sums round toward zero; this many values should lose under 2e-4
_INBOX_BYTES, _SHALLOW_BYTES = 16 << 10, 114 << 10
_SMALL_SUBTILE_M, _LARGE_SUBTILE_M = 32, 48  # at most, and at least
_SHORT_K = 4096  # up to which a tile's end counts for more than a fourth stage
_TOKEN_VALUES = 16384  # that a block has room for, of a single token


class Plan(NamedTuple):
    """A config, as it applies to one problem. The first six fields are those of :class:`GemmConfig`."""

    tile_m: int
    tile_n: int
    warpgroups: int
    split_k: int
    stage_k: int
    blocks_per_sm: int
    form: Format  # of B
    terms: int  # the bf16 values that add up to one of A
    folds: bool  # whether the fp8 loop is there beside the bf16 one
    promotion: int  # the values of K that the fp8 loop sums on the tensor cores, before it adds them in f32
    long_k: bool  # whether a warpgroup's part of K may exceed LONG_K
    store_bytes: int  # of an output element, if TMA stores the output; else 0
    subtile_m: int  # the tokens that the epilogue stores at a time
    single_token: bool = False  # whether A is one row, which the block widens and keeps in shared memory

    @property
    def n_groups(self) -> int:
        """The warpgroups along N."""
        return min(self.warpgroups, self.tile_n // ATOM_ROWS)

    @property
    def k_groups(self) -> int:
        """The warpgroups along K. Each takes an equal share of every stage."""
        return self.warpgroups // self.n_groups

    @property
    def parts_k(self) -> int:
        """The warpgroups, of all blocks, whose sums add up to an output. With several, a block has only one tile."""
        return self.split_k * self.k_groups

    @property
    def atoms(self) -> int:
        """The ``wgmma`` atoms that each warpgroup has along N."""
        return self.tile_n // (ATOM_ROWS * self.n_groups)

    @property
    def consumers(self) -> int:
        return WARPGROUP * self.warpgroups

    @property
    def subtiles(self) -> int:
        return self.tile_m // self.subtile_m * (self.tile_n // ATOM_ROWS)

    @property
    def owned_subtiles(self) -> int:
        """The most that a block stores."""
        return -(-self.subtiles // self.split_k)

    # Shared memory

    @property
    def panels(self) -> int:
        """Of A in a stage. A panel is one TMA box: ``tile_m`` swizzled rows of 128 bytes."""
        return self.stage_k // TILE_K * self.terms

    def k_tiles(self, folded: bool) -> int:
        """The packed tiles of B along K in a stage. A panel holds twice as many values of e4m3 as of bf16."""
        return self.stage_k // TILE_K * (1 + folded)

    def stages_together(self, folded: bool) -> int:
        """The stages that a loop takes at a time: a partial sum may span two."""
        return max(1, self.promotion // (PANEL_K * self.panels)) if folded else 1

    @property
    def a_bytes(self) -> int:
        """Of A in a stage."""
        return 0 if self.single_token else self.panels * self.tile_m * PANEL_BYTES

    @property
    def b_bytes(self) -> int:
        """Of one TMA box of B. A stage of the bf16 loop has one, and a stage of the fp8 loop two."""
        return self.k_tiles(False) * self.tile_n // ATOM_ROWS * packed_tile_bytes(self.form)

    @property
    def token_bytes(self) -> int:
        """Of a single token. Each term is followed by a row of padding."""
        return self.single_token * (2 * _TOKEN_VALUES + self.terms * PANEL_BYTES)

    @property
    def _factor_bytes(self) -> int:
        """Each warpgroup has a copy of the tokens' factors."""
        return 4 * self.tile_m * self.warpgroups * self.folds

    @property
    def _buffer_bytes(self) -> int:
        """Of a subtile for each warpgroup."""
        return self.warpgroups * self.subtile_m * ATOM_ROWS * self.store_bytes

    @property
    def _stage_bytes(self) -> int:
        return self.a_bytes + (1 + self.folds) * self.b_bytes

    @property
    def received_bytes(self) -> int:
        """Under split-K, of the other parts of one subtile."""
        return (self.parts_k - 1) * 4 * ATOM_ROWS * self.subtile_m

    @property
    def inbox_bytes(self) -> int:
        """What a block receives has room of its own if it is small, which saves a barrier. Or it overwrites stages."""
        needed = self.owned_subtiles * self.received_bytes
        return needed if needed <= min(_INBOX_BYTES, self._room - 2 * (self._buffer_bytes + self._stage_bytes)) else 0

    @property
    def _room(self) -> int:
        """For the stages, the inbox and the epilogue's buffers."""
        return SHARED_BYTES // self.blocks_per_sm - _RESERVED - self._factor_bytes - self.token_bytes

    @property
    def stages(self) -> int:
        """With few tokens, a deep pipeline is slower."""
        most = max(4, -(-_SHALLOW_BYTES // self._stage_bytes)) if self.tile_m <= 16 else 16
        return min(16, most, (self._room - self.inbox_bytes - 2 * self._buffer_bytes) // self._stage_bytes)

    @property
    def buffers(self) -> int:
        """The epilogue also gets what the stages leave. With more buffers it waits less for TMA."""
        fitting = (self._room - self.inbox_bytes - self.pipeline_bytes) // max(1, self._buffer_bytes)
        return max(2, min(fitting, self.atoms * self.tile_m // self.subtile_m))

    @property
    def epilogue_bytes(self) -> int:
        return self.buffers * self._buffer_bytes + self._factor_bytes

    @property
    def pipeline_bytes(self) -> int:
        return max(self.stages * self._stage_bytes, self.owned_subtiles * self.received_bytes - self.inbox_bytes)

    def padding_bytes(self, resident: int) -> int:
        """Unused, so that an SM holds at most so many blocks. With PDL they crowd onto the SMs that empty first."""
        used = self.pipeline_bytes + self.inbox_bytes + self.epilogue_bytes + self.token_bytes
        return max(0, SHARED_BYTES // (resident + 1) + 1 - used)

    # Registers

    @property
    def consumer_registers(self) -> int | None:
        """What each consumer thread takes from the producer's warpgroup, where an even share would not do."""
        crowded = self.tile_m // 2 * (self.atoms + self.folds) >= 96
        of_two = 240 if self.folds and self.tile_m * self.atoms >= 176 else 232
        return {2: of_two, 3: 160}.get(self.warpgroups) if crowded and self.blocks_per_sm == 1 else None

    @property
    def producer_registers(self) -> int:
        """What that leaves."""
        return self._launch_registers // 8 * 8 * (self.warpgroups + 1) - self.warpgroups * (
            self.consumer_registers or 0
        )

    @property
    def threads(self) -> int:
        return self.consumers + (WARPGROUP if self.consumer_registers else 32)

    @property
    def _launch_registers(self) -> int:
        warps_on_a_scheduler = -(-self.blocks_per_sm * self.threads // WARPGROUP)
        return min(255, 512 // warps_on_a_scheduler)

    @property
    def _spare_registers(self) -> int:
        """Of a consumer thread, beside its accumulator, its two fragments of B, and addresses."""
        taken = self.tile_m // 2 * self.atoms + (48 if self.folds else 32)
        return (self.consumer_registers or self._launch_registers) - taken

    @property
    def fp8_m(self) -> int:
        """The tokens in one fp8 ``wgmma``, whose partial sums take registers of their own."""
        roomy = self.tile_m <= 176 and self.tile_m // 2 + 16 <= self._spare_registers
        return self.tile_m if roomy or self.tile_m % 16 else self.tile_m // 2

    @property
    def fits_registers(self) -> bool:
        """To ptxas, one instruction cannot use more than a thread has at its launch."""
        return self.folds * self.fp8_m // 2 <= self._spare_registers and self.tile_m // 2 + 32 <= self._launch_registers


@functools.lru_cache(maxsize=4096)
def make_plan(config: GemmConfig, problem: Problem, bf16_output: bool | None = None) -> Plan:
    """The longest partial sums need bf16's rounding to hide under. By default a 16-bit output is taken for bf16."""
    form, is_bf16 = FORMATS[problem.b], problem.out == "16-bit" if bf16_output is None else bf16_output
    plan = Plan(
        *(config.tile_m, config.tile_n, config.warpgroups, config.split_k, config.stage_k, config.blocks_per_sm),
        form=form,
        terms=problem.terms,
        folds=config.fold and problem.may_fold,
        promotion=promotion_interval(FORMATS[problem.a], form, problem.n, is_bf16) if problem.may_fold else PANEL_K,
        long_k=False,
        store_bytes={"16-bit": 2, "f32": 4, "narrow": 0}[problem.out] * config.wide_stores,
        subtile_m=max(tokens for tokens in _subtile_ms(config) if tokens <= _SMALL_SUBTILE_M),
    )
    plan = plan._replace(long_k=problem.k > LONG_K * plan.parts_k, folds=plan.folds and plan.k_groups == 1)
    if plan.atoms > 1 or plan.stages < 2 * plan.stages_together(plan.folds):  # the loop over pairs of panels needs that
        plan = plan._replace(promotion=min(plan.promotion, PANEL_K))
    if not plan.fits_registers or plan.stages < 2:  # the fp8 loop needs more of both
        plan = plan._replace(folds=False)
    if not plan.fits_registers:
        raise ValueError(f"config needs more registers than a thread can have: {config}")
    if plan.stages < 2:
        raise ValueError(f"config does not leave room for two stages in shared memory: {config}")
    if problem.a != "bf16" and problem.batch == problem.m == 1 and plan.tile_m == 8 and not plan.folds:
        steps, kept = -(-problem.k // (plan.stage_k * plan.split_k)), plan._replace(single_token=True)
        if steps * plan.stage_k * plan.terms <= _TOKEN_VALUES and kept.stages >= 2:
            return kept
    if plan.parts_k == 1 and plan.store_bytes:  # each subtile costs a fence and a barrier, so fewer are worth a stage
        tokens = next((each for each in _subtile_ms(config) if each >= _LARGE_SUBTILE_M), plan.subtile_m)
        enough = 3 if plan.panels > 1 and problem.k <= _SHORT_K else 4
        if (larger := plan._replace(subtile_m=tokens)).stages >= min(plan.stages, enough):
            return larger
    return plan


def _subtile_ms(config: GemmConfig) -> list[int]:
    """Those that divide the tile, and under split-K give each block a subtile."""
    most = max(8, config.tile_m * (config.tile_n // ATOM_ROWS) // config.split_k)
    return [tokens for tokens in range(8, most + 1, 8) if config.tile_m % tokens == 0]
