"""How a product runs: the public config, and the problem that one is chosen for."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

ATOM_ROWS = 64  # of B, in one wgmma
_CHOICES = {
    "kernel": ("hopper", "gfx950", "mma", "mfma", "fma", "sm120"),
    "tile_m": tuple(range(8, 257, 8)),
    "tile_n": (64, 128, 192, 256, 384),
    "warpgroups": (1, 2, 3, 4),
    "split_k": (1, 2, 3, 4, 5, 6, 7, 8),
    "stage_k": (64, 128, 192, 256, 512),
    "blocks_per_sm": (1, 2, 3, 4),
    "fold": (False, True),
    "wide_stores": (False, True),
    "tile_k": (128, 256),
    "use_async_copy": (False, True),
}
_MMA_CHOICES = {
    "block_m": (8, 16, 32, 48, 64, 96, 128),
    "block_n": (32, 64, 128, 256, 512),
    "block_k": (128, 256, 512, 1024),
    "warps_n": (1, 2, 4, 8),
    "warps_k": (1, 2, 4, 8),
    "stages": tuple(range(1, 9)),
    "k_splits": tuple(range(1, 17)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How :func:`launch_gemm` runs. Every config meets the same accuracy bound.

    Attributes:
        kernel: ``"hopper"``, ``"gfx950"``, ``"mma"`` (``mma.sync``) or ``"mfma"``. The last two take only the fields
            from ``block_m`` on, and choose any that is ``None``. ``"fma"`` is whichever of them the device has.
            ``"sm120"`` takes the same fields, and multiplies MX operands as they are. It has never run on hardware.
            gfx950 takes the tile, ``split_k``, ``wide_stores`` and ``use_async_copy``. The rest is Hopper's.
        tile_m, tile_n: the part of the output that a block computes.
        warpgroups: how many of them multiply, each on an equal share of ``tile_n``. If that would be under 64, they
            split ``stage_k`` too, and the product does not fold.
        split_k: how many blocks split each tile's K. On Hopper they are a cluster.
        stage_k: the values of K in a stage of the pipeline. A folded product has twice as many.
        blocks_per_sm: how many blocks share an SM's registers and shared memory.
        fold: whether to use the fp8 tensor cores where the formats and the data allow it.
        wide_stores: whether to store by TMA, or on gfx950 16 bytes at a time, where the output is aligned for it.
        tile_k: on gfx950, the values of K in a tile.
        use_async_copy: on gfx950, whether activations go straight to shared memory, and not through registers.
        block_m, block_n, block_k: the part of the output that a block computes, and the values of K in a stage.
        warps_n, warps_k: how many warps divide ``block_n``, and how many ``block_k``.
        stages: of the pipeline in shared memory: 2 or more for ``"mma"``, and 1 for ``"mfma"``.
        k_splits: how many blocks split each tile's K.

    Raises:
        ValueError: if a field is not one of its choices, which the message lists, or the warpgroups cannot divide
            ``tile_n`` and ``stage_k`` in multiples of 64.
    """

    kernel: str = "hopper"
    tile_m: int = 128
    tile_n: int = 128
    warpgroups: int = 2
    split_k: int = 1
    stage_k: int = 64
    blocks_per_sm: int = 1
    fold: bool = True
    wide_stores: bool = True
    tile_k: int = 256
    use_async_copy: bool = True
    block_m: int | None = None
    block_n: int | None = None
    block_k: int | None = None
    warps_n: int | None = None
    warps_k: int | None = None
    stages: int | None = None
    k_splits: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (_CHOICES | _MMA_CHOICES).items():
            if (value := getattr(self, name)) is None and name in _MMA_CHOICES:
                continue
            if type(value) is not type(choices[0]) or value not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        k_groups, rest = divmod(ATOM_ROWS * self.warpgroups, self.tile_n)
        if self.tile_n % (ATOM_ROWS * self.warpgroups) and (rest or self.stage_k % (ATOM_ROWS * k_groups)):
            raise ValueError(
                f"each of {self.warpgroups} warpgroups takes a multiple of {ATOM_ROWS} of tile_n and of stage_k, "
                f"got {self.tile_n} and {self.stage_k}"
            )

    def _asdict(self) -> dict[str, object]:
        """As tuning saves it. Without the open fields, it matches what was saved before they existed."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


class Problem(NamedTuple):
    """All that the choice of a config depends on."""

    batch: int
    m: int
    n: int
    k: int
    a: str  # an MX format, "bf16" or "f16"
    b: str
    exact: bool = False
    out: str = "16-bit"  # or "f32"; or "narrow", if it cannot be stored 16 bytes at a time

    @property
    def terms(self) -> int:
        """The bf16 values that add up to one of A."""
        return 2 if self.a == "f16" else 1

    @property
    def may_fold(self) -> bool:
        """Whether tensor cores of 8 bits or fewer may be used."""
        return not self.exact and self.a not in ("bf16", "f16")

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batch * -(-self.m // tile_m) * -(-self.n // tile_n)
