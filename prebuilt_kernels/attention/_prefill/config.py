"""Choosing how to run a prefill: pure functions of the problem and the target."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from flydsl.compiler import GPUTarget

PADDING = 8  # elements after each row of the portable kernel's tiles, so that eight rows fall on different banks
PAGE_BOX = 16  # the tokens that one TMA load takes from a page
WGMMA_ROWS = 64
REGISTERS = {2: (40, 232), 3: (32, 160)}  # of a producer's thread and a consumer's, by the number of consumers

# FlashAttention-3's (tile_m, tile_n) by the head size of the values, but with keys that divide the queries where
# an H100 ran faster so: fewer tiles are then masked.
_WGMMA_TILES = {64: (192, 128), 80: (128, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
TILES_M = {"wgmma": (128, 192), "mma": (64, 128)}
_BARRIER_BYTES = 1024  # for the mbarriers and the scheduler's pipeline
_L2_BYTES = 16 << 20  # for keys and values: a third of an H100's


@dataclasses.dataclass(frozen=True)
class PrefillConfig:
    """How :func:`prefill_attention` runs. It changes the speed, and the order in which sums are rounded.

    Attributes:
        kernel: ``"wgmma"`` is Hopper's, ``"mma"`` runs on ``mma.sync`` or MFMA, and ``"auto"`` is the first that the
            GPU has.
        tile_m: the queries in a tile: 128 or 192 for ``"wgmma"``, and 64 or 128 for ``"mma"``. With 0 it is chosen.
        tile_n: the keys in a tile, a multiple of 16 up to 256. With 0 it is chosen.
        stages: for ``"wgmma"``, the tiles of keys, and of values, in shared memory.

    Raises:
        ValueError: if a field has none of these values, or ``stages`` is not from 2 to 8.

    Example:
        >>> q = k = v = torch.ones(1, 5, 2, 64, dtype=torch.bfloat16)
        >>> prefill_attention(q, k, v, config=PrefillConfig("mma", tile_n=32)).shape
        torch.Size([1, 5, 2, 64])
    """

    kernel: str = "auto"
    tile_m: int = 0
    tile_n: int = 0
    stages: int = 2

    def __post_init__(self) -> None:
        if self.kernel not in ("auto", *TILES_M):
            raise ValueError(f'config.kernel must be "auto", "wgmma" or "mma", got {self.kernel!r}')
        for name, allowed in (("tile_m", (0, 64, 128, 192)), ("tile_n", range(0, 257, 16)), ("stages", range(2, 9))):
            if type(value := getattr(self, name)) is not int or value not in allowed:
                raise ValueError(f"config.{name} must be one of {list(allowed)}, got {value!r}")


class Plan(NamedTuple):
    """What a kernel is specialised for, beside the types of its arguments. The last three are Hopper's."""

    kernel: str
    dim: int
    value_dim: int
    tile_m: int
    tile_n: int
    stages: int = 1
    q_stages: int = 1
    store_columns: int = 0  # of a TMA store's box; with 0 the result goes straight from the registers

    @property
    def shared_bytes(self) -> int:
        if self.kernel == "mma":
            keys, values = self.dim + PADDING, self.value_dim + PADDING
            return 2 * (self.tile_m * keys + self.tile_n * (keys + values))
        row = self.q_stages * self.dim + 2 * self.store_columns
        return 2 * (self.tile_m * row + self.stages * self.tile_n * (self.dim + self.value_dim)) + _BARRIER_BYTES


def make_plan(config: PrefillConfig, dim: int, value_dim: int, target: GPUTarget) -> Plan:
    """The first choice that fits in shared memory. Raises ``ValueError`` if the target cannot run the config."""
    kernel = config.kernel if config.kernel != "auto" else "wgmma" if target.has("wgmma") else "mma"
    if kernel == "wgmma" and not target.has("wgmma"):
        raise ValueError(f'config.kernel="wgmma" needs sm_90a, but the target is {target.arch}')
    if config.tile_m not in (0, *TILES_M[kernel]):
        raise ValueError(f"config.tile_m must be one of {TILES_M[kernel]} for {kernel!r}, got {config.tile_m}")
    if kernel == "wgmma":
        tile_m, tile_n = _WGMMA_TILES[value_dim]
        plan = Plan(kernel, dim, value_dim, config.tile_m or tile_m, config.tile_n or tile_n, config.stages)
        widths = [columns for columns in (64, 32, 16) if value_dim % columns == 0]
        plans = [plan._replace(store_columns=columns, q_stages=stages) for columns in (*widths, 0) for stages in (2, 1)]
    else:
        tiles_m = [config.tile_m] if config.tile_m else [128, 64] if dim <= 128 else [64]
        tiles_n = [config.tile_n] if config.tile_n else [64, 32, 16]
        plans = [Plan(kernel, dim, value_dim, tile_m, tile_n) for tile_m in tiles_m for tile_n in tiles_n]
    for plan in plans:
        if plan.shared_bytes <= target.max_shared_bytes:
            return plan
    raise ValueError(
        f"config needs {plan.shared_bytes} bytes of shared memory; {target.arch} has {target.max_shared_bytes}"
    )


def heads_together(heads: int, kv_heads: int, head_bytes: int) -> int:
    """How many query heads to work on at once, so that L2 holds a request's keys and values: ``head_bytes`` a head."""
    fitting = [count for count in range(1, kv_heads + 1) if kv_heads % count == 0 and count * head_bytes <= _L2_BYTES]
    return heads // kv_heads * max(fitting, default=1)
