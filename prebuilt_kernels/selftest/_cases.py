"""The calls that the self-test makes, by family: operands, the check of the result, and torch's nearest equivalent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._reference.attention import attention_error, reference_attention, reference_rotary
from .._reference.bounds import worst
from .._reference.gemm import exactly, layer_reference, product_error
from .._reference.mx import reference_quantize
from .._reference.norm import reference_rmsnorm, rmsnorm_error
from .._reference.prefill import reference_request
from ..attention import append_kv, decode_attention, mla_decode, prefill_attention
from ..gemm import GemmConfig, SwiGLU, launch_gemm, preshuffle
from ..moe import fused_moe, topk_softmax
from ..mx import quantize_mx
from ..norm import rmsnorm_bwd, rmsnorm_fwd

_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16}
_PAGE = 16


class Case(NamedTuple):
    """``error`` takes the results of ``run``, and gives their worst error as a fraction of its bound."""

    sizes: tuple[int, ...]
    run: Callable[[], Sequence[torch.Tensor]]
    error: Callable[..., float]
    peer_name: str
    peer: Callable[[], object]


class Maker(NamedTuple):
    """The source of a case's operands."""

    device: torch.device
    is_small: bool

    def sizes(self, full: tuple[int, ...], small: tuple[int, ...]) -> tuple[int, ...]:
        return small if self.is_small else full

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def pages(self, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Lengths that end within a page, and a shuffled table."""
        table = torch.randperm(batch * length // _PAGE, dtype=torch.int32, device=self.device).view(batch, -1)
        return length - torch.arange(batch, dtype=torch.int32, device=self.device), table


Family = dict[str, Callable[[Maker], Case]]


def _quantize(dtype: str, make: Maker) -> Case:
    """The reference is slow, so the rows repeat, after a prime number of them."""
    rows, columns, period = make.sizes((4096, 4096, 127), (36, 96, 13))
    distinct, index = make.normal(period, columns), torch.arange(rows) % period
    x = distinct[index]

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        return quantize_mx(x, dtype)._tensors

    def error(*results: torch.Tensor) -> float:
        pairs = zip(results, reference_quantize(distinct, dtype, "floor"), strict=True)
        return 0.0 if all(torch.equal(got.cpu(), torch.from_numpy(right)[index]) for got, right in pairs) else math.inf

    return Case(x.shape, run, error, "clone", x.clone)


def _gemm(m: int, a_format: str, b_format: str, make: Maker, config: GemmConfig | None = None) -> Case:
    m, n, k = make.sizes((m, 4096, 4096), (min(m, 37), 72, 160))
    x, w = make.normal(m, k), make.normal(n, k)
    a, b = x.to(_FLOATS[a_format]) if a_format in _FLOATS else quantize_mx(x, a_format), quantize_mx(w, b_format)
    run = partial(launch_gemm, a, preshuffle(b), config=config)

    def error(out: torch.Tensor) -> float:
        """The rounding of a 16-bit output would hide sums that are three times the bound off."""
        reference = exactly(a) @ exactly(b).T
        return max(product_error(each, reference) for each in (out, run(out_dtype=torch.float32)))

    return Case((m, n, k), lambda: [run()], error, "bf16 matmul", partial(F.linear, x, w))


def _gemm_backward(make: Maker) -> Case:
    m, n, k = make.sizes((2048, 4096, 4096), (37, 72, 160))
    x, w, dy = make.normal(m, k).requires_grad_(), make.normal(n, k), make.normal(m, n)
    y = launch_gemm(x, preshuffle(b := quantize_mx(w, "fp4")))
    run, peer = partial(torch.autograd.grad, y, x, dy, retain_graph=True), partial(torch.mm, dy, w)
    return Case((m, n, k), run, lambda dx: product_error(dx, dy.double() @ exactly(b)), "bf16 matmul", peer)


def _router(make: Maker) -> Case:
    logits = make.normal(*make.sizes((4096, 128), (5, 32)))

    def error(weights: torch.Tensor, ids: torch.Tensor) -> float:
        values, order = (x[:, :4] for x in logits.double().sort(dim=1, descending=True, stable=True))
        return max(worst(ids - order, 0), worst(weights - values.softmax(1), 1e-5 * values.softmax(1)))

    return Case(logits.shape, partial(topk_softmax, logits, 4), error, "topk", lambda: logits.topk(4)[0].softmax(1))


def _experts(tokens: int, make: Maker) -> Case:
    """Each token takes two experts. The peer multiplies as many rows, spread evenly, and does not sort them."""
    tokens, experts, hidden, inner = sizes = make.sizes((tokens, 8, 2048, 1024), (min(tokens, 20), 4, 96, 64))
    gate_up, down = (make.normal(experts, n, k) / k**0.5 for n, k in ((2 * inner, hidden), (hidden, inner)))
    layer = {"gate_up": quantize_mx(gate_up, "fp4"), "down": quantize_mx(down, "fp4")}
    x, (weights, ids) = make.normal(tokens, hidden), make.normal(tokens, experts).float().softmax(1).topk(2)
    run = partial(fused_moe, x, preshuffle(layer["gate_up"]), preshuffle(layer["down"]), ids, weights)
    rows = x.repeat(2, 1).view(experts, -1, hidden)

    def error(out: torch.Tensor) -> float:
        return product_error(out, layer_reference(x, layer, ids, weights, SwiGLU()), 2e-3)

    return Case(sizes, lambda: [run()], error, "two bf16 bmm", lambda: F.glu(rows @ gate_up.mT) @ down.mT)


def _rmsnorm(width: int, is_backward: bool, make: Maker) -> Case:
    rows, width = make.sizes((2**23 // width, width), (3, width))
    x, weight, dy = make.normal(rows, width), make.normal(width), make.normal(rows, width)
    rstd = (x.double().square().mean(1) + 1e-5).rsqrt().float()

    def error(*results: torch.Tensor) -> float:
        reference, names = reference_rmsnorm(x, weight, dy), ("dx", "dweight") if is_backward else ("y",)
        return max(rmsnorm_error(got, *reference[name]) for name, got in zip(names, results, strict=True))

    def run() -> list[torch.Tensor]:
        results = rmsnorm_bwd(x, weight, dy, rstd) if is_backward else rmsnorm_fwd(x, weight)
        return [each for each in results if each is not None]

    if is_backward:
        return Case(x.shape, run, error, "x + dy", partial(torch.add, x, dy))
    return Case(x.shape, run, error, "rms_norm", partial(F.rms_norm, x, (width,), weight))


def _decode(dtype: torch.dtype, make: Maker) -> Case:
    batch, heads, kv_heads, length, dim = sizes = make.sizes((8, 32, 8, 4096, 128), (2, 8, 2, 80, 128))
    q, dense = make.normal(batch, heads, dim), [make.normal(batch, kv_heads, length, dim) for _ in range(2)]
    (k, v), (lengths, table) = (x.view(-1, _PAGE, kv_heads, dim).to(dtype) for x in dense), make.pages(batch, length)
    scale = None if dtype == q.dtype else 1.0
    run = partial(decode_attention, q, k, v, lengths, block_table=table, k_scale=scale, v_scale=scale)

    def error(out: torch.Tensor) -> float:
        both = (reference_attention(q, k, values, lengths, block_table=table)[0] for values in (v, v.float().abs()))
        return attention_error(out, *both)

    peer = partial(F.scaled_dot_product_attention, q.view(batch, kv_heads, -1, dim), dense[0], dense[1])
    return Case(sizes, lambda: [run()], error, "bf16 SDPA, unpaged", peer)


def _mla(make: Maker) -> Case:
    batch, heads, length = sizes = make.sizes((16, 16, 4096), (2, 16, 48))
    q, dense = make.normal(batch, heads, 576), make.normal(batch, length, 576)
    k, (lengths, table) = dense.view(-1, _PAGE, 1, 576), make.pages(batch, length)
    run = partial(mla_decode, q, k[:, :, 0], lengths, block_table=table, scale=576**-0.5, return_lse=True)

    def error(out: torch.Tensor, lse: torch.Tensor) -> float:
        (right, right_lse), (magnitude, _) = (
            reference_attention(q, k, v[..., :512], lengths, block_table=table) for v in (k, k.abs())
        )
        return max(attention_error(out, right, magnitude), worst(lse - right_lse, 3e-5 + 1e-5 * right_lse.abs()))

    return Case(
        sizes, lambda: tuple(run()), error, "bmm, unpaged", lambda: (q @ dense.mT).softmax(2) @ dense[..., :512]
    )


def _append(make: Maker) -> Case:
    tokens, heads, dim = sizes = make.sizes((4096, 8, 128), (_PAGE, 2, 128))
    (k, v), caches = make.normal(2, tokens, heads, dim), make.normal(2, tokens // _PAGE, _PAGE, heads, dim)
    slots, angles = torch.randperm(tokens, device=make.device), 9 * make.normal(tokens, dim // 2).float()
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    (k_cache, v_cache), positions = caches, torch.randperm(tokens, device=make.device)

    def run() -> list[torch.Tensor]:
        append_kv(k, v, k_cache, v_cache, slots, cos_sin=cos_sin, positions=positions)
        return [k_cache, v_cache]

    def error(*results: torch.Tensor) -> float:
        keys, values = (cache.flatten(0, 1)[slots].double() for cache in results)
        rotated = reference_rotary(k, cos_sin[positions], interleaved=False)
        return max(worst(keys - rotated, 2**-8 * rotated.abs() + 2**-18), worst(values - v, 0))

    def peer() -> list[torch.Tensor]:
        return [cache.flatten(0, 1).index_copy_(0, slots, x) for cache, x in ((k_cache, k), (v_cache, v))]

    return Case(sizes, run, error, "index_copy_, no RoPE", peer)


def _prefill(dim: int, dtype: torch.dtype, make: Maker) -> Case:
    batch, _, heads, dim = sizes = make.sizes((4, 2000, 8, dim), (1, 70, 1, dim))
    q, k, v = make.normal(3, *sizes, dtype=dtype)

    def error(out: torch.Tensor) -> float:
        """A head at a time, since the reference holds every score."""
        parts = [(i, slice(None), slice(head, head + 1)) for i in range(batch) for head in range(heads)]
        references = (reference_request(q[part], k[part], v[part]) for part in parts)
        return max(worst(out[part] - right, bound) for part, (right, _, bound) in zip(parts, references, strict=True))

    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    peer = partial(F.scaled_dot_product_attention, query, key, value, is_causal=True)
    return Case(sizes, lambda: [prefill_attention(q, k, v)], error, "SDPA", peer)


def _products(*products: tuple[int, str, str], config: GemmConfig | None = None) -> Family:
    return {f"{a} x {b}": partial(_gemm, m, a, b, config=config) for m, a, b in products}


FAMILIES: dict[str, Family] = {
    "quantize": {dtype: partial(_quantize, dtype) for dtype in ("fp4", "fp6", "fp8")},
    "gemm": _products((1, "bf16", "fp4"), (60, "f16", "fp8"), (2000, "fp8", "fp4")) | {"backward": _gemm_backward},
    "sm120": _products(
        (2000, "fp4", "fp4"), (60, "fp6", "fp4"), (2000, "fp8", "fp4"), (4, "fp8", "fp8"),
        config=GemmConfig(kernel="sm120"),
    ),
    "moe": {"router": _router, "few tokens": partial(_experts, 4), "many tokens": partial(_experts, 1000)},
    "rmsnorm": {
        "forward": partial(_rmsnorm, 4096, False),
        "backward": partial(_rmsnorm, 4096, True),
        "wide rows": partial(_rmsnorm, 65536, False),
    },
    "decode": {
        "bf16 cache": partial(_decode, torch.bfloat16),
        "fp8 cache": partial(_decode, torch.float8_e4m3fn),
        "MLA": _mla,
        "append_kv": _append,
    },
    "prefill": {"bf16": partial(_prefill, 128, torch.bfloat16), "f16": partial(_prefill, 64, torch.float16)},
}  # fmt: skip
NEEDS = {"sm120": "scaled_mma"}  # the feature of each family that only some GPUs run
