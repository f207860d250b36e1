"""Choosing how to run a decode: pure functions of the problem and the target."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from flydsl.compiler import GPUTarget

TILE = 16  # tokens: the unit in which work is divided, and the K of one MMA
_STAGES_BYTES = 128 << 10  # for an SM: several times an H100's share of bandwidth times latency
_MAX_THREADS = 512  # more would leave a thread too few registers
_SHARING_WARPS, _SHARED_STAGES = 8, 8  # at most: on an SM, so that a thread may have 255 registers; and in a block
_SCORES_BYTES = 32 * 4 * 4  # what a warp hands to the one that has the other half of the columns


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """How :func:`decode_attention` runs. It changes the speed, and the order in which sums are rounded.

    Attributes:
        tensor_cores: whether to use NVIDIA's tensor cores and asynchronous copies, or only what every target has.
        warps: the warps in a block. Each works alone, on one KV head and a range of tokens. If the head size is over
            256, or several tokens' queries are too many for one warp, a block has up to so many warps that share their
            stages.
        blocks: the blocks that are launched for each SM.
        stages: with tensor cores, the tiles of 16 keys and values that a warp keeps in shared memory.

    Raises:
        TypeError: if ``tensor_cores`` is not a bool.
        ValueError: unless ``warps`` and ``blocks`` are ints from 1 to 16, and ``stages`` is one from 2 to 16.
    """

    tensor_cores: bool = True
    warps: int = 8
    blocks: int = 1
    stages: int = 2

    def __post_init__(self) -> None:
        if type(self.tensor_cores) is not bool:
            raise TypeError(f"config.tensor_cores must be a bool, got {self.tensor_cores!r}")
        for name, least, most in (("warps", 1, 16), ("blocks", 1, 16), ("stages", 2, 16)):
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise ValueError(f"config.{name} must be an int in {least}..{most}, got {value!r}")


class Problem(NamedTuple):
    """What one KV head of a call looks like."""

    dim: int
    value_dim: int  # if it is less, the cache is latent: a value is the start of its key
    element_bytes: int
    group: int
    tokens: int = 1

    @property
    def stage_bytes(self) -> int:
        return TILE * mma_columns(self.dim) * self.element_bytes * (2 if self.value_dim == self.dim else 1)

    @property
    def heads(self) -> int:
        """The queries whose accumulators fit into a warp's registers, or fewer if that is all."""
        return 16 if self.group * self.tokens > 8 and self.dim <= 128 else 8

    @property
    def slices(self) -> int:
        """The warps that divide a head's columns."""
        return 1 if self.dim <= 256 else 2

    def team(self, most: int = _SHARING_WARPS) -> int:
        """The warps that work on one copy of a tile in shared memory: a power of two."""
        if self.tokens == 1 and self.slices == 1:
            return 1
        wanted = self.slices * next_power_of_two(-(-self.group * self.tokens // self.heads))
        return max(self.slices, min(wanted, next_power_of_two(most + 1) // 2, _SHARING_WARPS))


class Plan(NamedTuple):
    """All that the kernels are specialised for, beside the types of their arguments."""

    tensor_cores: bool
    warps: int
    stages: int
    dim: int
    value_dim: int
    heads: int  # the queries that one warp serves
    cooperative: bool
    slices: int = 1
    team: int = 1  # 1, or all the block's warps

    @property
    def is_latent(self) -> bool:
        return self.value_dim != self.dim


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def mma_columns(dim: int) -> int:
    """The tensor cores take the columns two steps of 16 at a time."""
    return -(-dim // 32) * 32


def choose_config(problem: Problem, target: GPUTarget) -> AttentionConfig:
    if target.is_amd:
        return AttentionConfig(tensor_cores=False, warps=4, blocks=4)
    if (team := problem.team()) > 1:
        stages = min(_STAGES_BYTES, target.max_shared_bytes - team * _SCORES_BYTES) // problem.stage_bytes
        blocks = min(_SHARING_WARPS // team, stages // 2)  # one block computes while another is at a barrier
        return AttentionConfig(warps=team, blocks=blocks, stages=min(stages // blocks, _SHARED_STAGES))
    stages = min(_STAGES_BYTES, target.max_shared_bytes) // problem.stage_bytes
    is_short = problem.stage_bytes < 8192
    warps = min(8 if is_short else 4, stages // 2)  # fewer leave less to merge; short rows need more to keep up
    return AttentionConfig(warps=warps, stages=stages // warps)


def make_plan(config: AttentionConfig, problem: Problem, schedule: str, target: GPUTarget) -> Plan:
    """Raises ``ValueError`` if the target cannot run the config."""
    if config.warps * target.warp_size > _MAX_THREADS:
        raise ValueError(f"config.warps is at most {_MAX_THREADS // target.warp_size} on {target.arch}, got {config}")
    cooperative = schedule == "cooperative"  # "auto" splits: only those launches can overlap their neighbours
    dims = problem.dim, problem.value_dim
    if not config.tensor_cores:
        return Plan(False, config.warps, 0, *dims, 1 if problem.group * problem.tokens == 1 else 4, cooperative)
    if target.is_amd:
        raise ValueError(f"config.tensor_cores needs an NVIDIA GPU, but the target is {target.arch}")
    team = problem.team(config.warps)
    warps = config.warps if team == 1 else team
    nbytes = warps // team * config.stages * problem.stage_bytes + (problem.slices > 1) * warps * _SCORES_BYTES
    if nbytes > target.max_shared_bytes:
        raise ValueError(f"config needs {nbytes} bytes of shared memory; {target.arch} has {target.max_shared_bytes}")
    return Plan(True, warps, config.stages, *dims, problem.heads, cooperative, problem.slices, team)
