"""``launch_gemm`` beside cuBLAS bf16 on the dequantised operands, and beside Triton's kernels where installed."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from flydsl.runtime.device import device_properties
from prebuilt_kernels import MXTensor, launch_gemm, preshuffle, quantize_mx
from prebuilt_kernels.gemm._task import GemmTask

from . import gemm_peers
from .timing import compare, copies_for

Shape = tuple[int, int, int]
FORMATS = ("fp4", "fp6", "fp8", "bf16")
SUITES: dict[str, list[Shape]] = {
    "batch": [(m, 8192, 8192) for m in (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)],
    "models": [
        (1, 14336, 4096), (24, 4096, 14336), (200, 14336, 4096), (777, 14336, 4096), (4096, 14336, 4096),
        (8, 5760, 2880), (100, 5760, 2880), (3000, 2880, 2880), (5133, 8192, 8192),
    ],
    "stores": [(5888, 1920, 3328), (7424, 3200, 4608), (4864, 4608, 2560), (3584, 2944, 512)],
    "extreme": [
        (315904, 384, 1792), (4736, 2432, 321280), (512, 3072, 428288), (256, 6784, 394496), (3584, 6912, 548608),
        (14848, 12672, 10496),
    ],
}  # fmt: skip
_SLAB_VALUES = 1 << 27  # dequantising takes several times the memory of its result, so it goes in slabs


def dequantized(x: Any) -> torch.Tensor:
    if not isinstance(x, MXTensor):
        return x
    rows = max(1, _SLAB_VALUES // x.shape[1])
    slabs = zip(x.data.split(rows), x.scales.split(rows), strict=True)
    return torch.cat([MXTensor(data, scales, x.dtype).dequantize(torch.bfloat16) for data, scales in slabs])


def _copies(x: Any, count: int) -> list[Any]:
    def clone() -> Any:
        return MXTensor(x.data.clone(), x.scales.clone(), x.dtype) if isinstance(x, MXTensor) else x.clone()

    return [x, *(clone() for _ in range(count - 1))]


def check(name: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Sampled rows and columns against f64, to within bf16's rounding."""
    rows, columns = (torch.linspace(0, size - 1, min(size, 128), device="cuda").long() for size in out.shape)
    reference = a[rows].double() @ b[columns].double().T
    error = ((out[rows][:, columns] - reference).norm(dim=1) / reference.norm(dim=1)).max().item()
    if not error < 4e-3:
        raise RuntimeError(f"{name} is wrong at {(*out.shape, a.shape[1])}: a row's error is {error:.1e}")


def measure(shape: Shape, format: str, b: MXTensor, wide_b: torch.Tensor, suite: str, options: Any) -> dict[str, float]:
    """Microseconds per call, by contender."""
    m, n, k = shape
    a: Any = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    a = a if format == "bf16" else quantize_mx(a, format)
    wide_a, out = dequantized(a), torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    few, many = copies_for(2 * (m + n) * k), copies_for((m + n) * k // 2)
    wide_as, wide_bs = _copies(wide_a, few), _copies(wide_b, few)
    activations, weights = _copies(a, many), [preshuffle(b) for _ in range(many)]
    contenders: dict[str, Any] = {
        "cuBLAS": (lambda i: torch.mm(wide_as[i], wide_bs[i].T, out=out), few),
        "ours": (lambda i: launch_gemm(activations[i], weights[i], out=out), many),
    }
    if suite == "stores":
        config = GemmTask(1, *shape, format, "fp4").default(device_properties("cuda"))
        narrow = dataclasses.replace(config, wide_stores=False)
        contenders["narrow stores"] = (lambda i: launch_gemm(activations[i], weights[i], out=out, config=narrow), many)
    if suite == "batch" and options.peers:
        peers = gemm_peers.for_format(format, activations, _copies(b, many), out)
        contenders |= {name: (call, many) for name, call in peers.items()}
    for name, (call, _) in contenders.items():
        out.fill_(torch.nan)
        check(name, call(0), wide_a, wide_b)
    return compare(contenders, options.bursts)


def table(rows: list[dict[str, Any]]) -> str:
    """For each shape and contender, its time, and cuBLAS's on the same values over it."""
    cells: dict[Shape, dict[str, str]] = {}
    for row in rows:
        line, base = cells.setdefault(tuple(row["shape"]), {}), row["times"]["cuBLAS"]
        line.setdefault(f"cuBLAS ({rows[0]['format']} values)", f"{base:.1f}")
        for name, time in row["times"].items():
            if name != "cuBLAS":
                line[f"{row['format']}, {name}".removesuffix(", ours")] = f"{time:.1f} ({base / time:.2f}x)"
    columns = list(dict.fromkeys(name for line in cells.values() for name in line))
    lines = [["M, N, K", *columns], ["---"] * (len(columns) + 1)]
    lines += [[", ".join(map(str, shape)), *(line.get(name, "") for name in columns)] for shape, line in cells.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gemm", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["batch"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="of A; B is preshuffled fp4")
    parser.add_argument("--bursts", type=int, default=7, help="replays of each graph, of which the median counts")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True, help="time Triton's kernels")
    parser.add_argument("--output", type=Path, default=Path("build/gemm"), help="writes OUTPUT.md and OUTPUT.json")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    card, results = torch.cuda.get_device_name(), {}
    report = [f"{card}, torch {torch.__version__}. Microseconds per call, and the speed over cuBLAS bf16."]
    print(report[0])
    for suite in options.suites:
        rows = results[suite] = []
        for shape in SUITES[suite]:
            b = quantize_mx(torch.randn(shape[1:], device="cuda", dtype=torch.bfloat16), "fp4")
            wide_b = dequantized(b)
            for format in options.formats:
                times = measure(shape, format, b, wide_b, suite, options)
                rows.append({"shape": shape, "format": format, "times": times})
        report.append(f"## {suite}\n\n{table(rows)}")
        print(report[-1], flush=True)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.with_suffix(".md").write_text("\n\n".join(report) + "\n")
        options.output.with_suffix(".json").write_text(json.dumps({"card": card, "suites": results}, indent=1))
