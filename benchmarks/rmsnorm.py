"""RMSNorm in bf16, forward and backward, beside a device copy and torch; on request, torch.compile and Liger too."""

from __future__ import annotations

import argparse
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prebuilt_kernels import rmsnorm_bwd, rmsnorm_fwd

from .timing import Call, compare, copies_for

SHAPES = [
    (32768, 1024), (32768, 3584), (32768, 4096), (32768, 5120), (16384, 8192), (8192, 16384), (4096, 32768), (256, 4096)
]  # fmt: skip
EPS = 1e-5
PASSES = {"forward": 2, "backward": 3}  # matrices that must be read or written; a copy's are 2


class Inputs(NamedTuple):
    """Sets of inputs to rotate over."""

    xs: list[torch.Tensor]
    dys: list[torch.Tensor]
    weight: torch.Tensor


def _rstd(x: torch.Tensor) -> torch.Tensor:
    return (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()


def _forward(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.float() * _rstd(x) * weight.float()).to(x.dtype)


def _backward(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, rstd: torch.Tensor) -> Any:
    h, g = x.float() * rstd, dy.float() * weight.float()
    dx = (g - h * (h * g).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (dy.float() * h).sum(0).to(weight.dtype)


def _calls(inputs: Inputs, forward: Callable[..., Any], backward: Callable[..., Any]) -> tuple[Call, Call]:
    (xs, dys, weight), rstds = inputs, list(map(_rstd, inputs.xs))
    return lambda i: [forward(xs[i], weight)], lambda i: backward(xs[i], weight, dys[i], rstds[i])


def _ours(inputs: Inputs) -> tuple[Call, Call]:
    return _calls(inputs, lambda x, w: rmsnorm_fwd(x, w)[0], lambda x, w, dy, rstd: rmsnorm_bwd(x, w, dy, rstd[:, 0]))


def _eager(inputs: Inputs) -> tuple[Call, Call]:
    return _calls(
        inputs,
        lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, EPS),
        lambda x, w, dy, rstd: torch.ops.aten._fused_rms_norm_backward(dy, x, w.shape, rstd, w, [True, True]),
    )


def _compiled(inputs: Inputs) -> tuple[Call, Call]:
    torch.compiler.reset()  # each shape gets its own code, however many came before
    options = {"mode": "max-autotune-no-cudagraphs", "dynamic": False, "fullgraph": True}
    return _calls(inputs, torch.compile(_forward, **options), torch.compile(_backward, **options))


def _liger(inputs: Inputs) -> tuple[Call, Call]:
    """Its backward is called directly, as autograd would run it on a stream that is not being captured."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    def forward(x: torch.Tensor, weight: torch.Tensor) -> Any:
        return LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", False)

    with torch.enable_grad():
        ys = [forward(x, inputs.weight.detach().requires_grad_()) for x in inputs.xs]
    return lambda i: [forward(inputs.xs[i], inputs.weight)], lambda i: ys[i].grad_fn.apply(inputs.dys[i])[:2]


def _check(name: str, results: Any, references: Any) -> None:
    for result, reference in zip(results, references, strict=True):
        error = ((result - reference).float().norm(dim=-1) / reference.float().norm(dim=-1)).max().item()
        if not error < 1e-2:
            raise RuntimeError(f"{name} is wrong at {tuple(references[0].shape)}: a row's error is {error:.1e}")


@torch.no_grad()
def measure(shape: tuple[int, int], contenders: dict[str, Any], bursts: int) -> dict[str, dict[str, float]]:
    """Microseconds per call, by direction and contender."""
    copies = copies_for(2 * shape[0] * shape[1])
    xs, dys = ([torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(copies)] for _ in range(2))
    inputs, times = Inputs(xs, dys, torch.randn_like(xs[0][0])), {}
    calls, references = {name: make(inputs) for name, make in contenders.items()}, _calls(inputs, _forward, _backward)
    for index, direction in enumerate(PASSES):
        timed, expected = {"copy": (lambda i: xs[i].clone(), copies)}, references[index](0)
        for name, pair in calls.items():
            _check(f"{name}, {direction},", pair[index](0), expected)
            timed[name] = pair[index], copies
        times[direction] = compare(timed, bursts)
    return times


def table(rows: list[dict[str, Any]], direction: str) -> str:
    """Each contender's time, and its bandwidth on the minimal bytes over the copy's."""
    names = list(rows[0][direction])
    lines = [["M, N", *names], ["---"] * (len(names) + 1)]
    for row in rows:
        copy, *times = row[direction].values()
        cells = (f"{time:.1f} ({copy * PASSES[direction] / 2 / time:.2f})" for time in times)
        lines.append([", ".join(map(str, row["shape"])), f"{copy:.1f}", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks rmsnorm", description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("M", "N"), help="may be repeated")
    parser.add_argument("--bursts", type=int, default=7, help="replays of each graph, of which the median counts")
    parser.add_argument("--peers", action="store_true", help="add torch.compile, and Liger if installed: takes minutes")
    parser.add_argument("--output", type=Path, default=Path("build/rmsnorm"), help="writes OUTPUT.md and OUTPUT.json")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    contenders = {"ours": _ours, "torch": _eager}
    if options.peers:
        contenders["torch.compile"] = _compiled
        if importlib.util.find_spec("liger_kernel"):
            contenders["Liger"] = _liger
    card, rows = torch.cuda.get_device_name(), []
    title = f"{card}, torch {torch.__version__}. Microseconds per call, and the bandwidth over a copy's."
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for shape in options.shape or SHAPES:
        rows.append({"shape": shape, **measure(shape, contenders, options.bursts)})
        report = "\n\n".join([title, *(f"## {direction}\n\n{table(rows, direction)}" for direction in PASSES)])
        options.output.with_suffix(".md").write_text(report + "\n")
        options.output.with_suffix(".json").write_text(json.dumps({"card": card, "rows": rows}, indent=1))
    print(report)
