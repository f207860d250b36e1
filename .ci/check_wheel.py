"""Checks that a wheel holds every file of the packages, and that the demo runs from it outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("flydsl", "prebuilt_kernels")


def check_files(wheel: Path) -> None:
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.*") if path.suffix != ".pyc")
    expected = {path.relative_to(ROOT).as_posix() for path in paths}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if packed != expected:
        sys.exit(f"{wheel.name} lacks {sorted(expected - packed)}, and should not hold {sorted(packed - expected)}")


def check_demo(wheel: Path, folder: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["FLYDSL_RUNTIME_CACHE_DIR"] = str(folder / "cache")

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=environment, check=True)

    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-index", "--no-deps", wheel)
    # The dependencies are borrowed. Python does not read that folder's own .pth files, so the checkout stays unseen.
    [site] = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "examples", folder / "examples")
    run(python, "examples/demo.py")
    run(folder / "bin/flydsl", "show", "(2,3):(3,1)")


if __name__ == "__main__":
    wheel = Path(sys.argv[1]).resolve()
    check_files(wheel)
    with tempfile.TemporaryDirectory() as folder:
        check_demo(wheel, Path(folder))
