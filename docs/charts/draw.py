"""Draws gemm.svg from the GEMM's table in benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent

table = re.search(r"^\| M \|.*\n(\|.*\n)+", (HERE.parent / "benchmarks.md").read_text(), re.MULTILINE)[0]
header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
batches, _, *columns = zip(*rows, strict=True)

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gemm", "axes.spines.top": 0, "axes.spines.right": 0})
figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
for name, cells in zip(header[2:], columns, strict=True):
    speeds = [float(re.search(r"\((.*)x\)", cell)[1]) for cell in cells]
    axes.plot(batches, speeds, marker="o", markersize=4, label=name.replace("`", "") if "`" in name else f"{name} a")
axes.axhline(1, color="grey", linestyle="--", label="cuBLAS bf16")
axes.set(xlabel="M", ylabel="Speed over cuBLAS bf16", ylim=(0, None), title="MXFP4 weights, N = K = 8192, on an H100")
axes.legend(frameon=False, ncols=2)
figure.savefig(HERE / "gemm.svg", metadata={"Date": None, "Creator": None})
