"""Fixtures for all tests. A test that takes `device` runs on the CPU back end, and again on a GPU if there is one."""

import os
import shutil
import sys
import tempfile

import pytest

from flydsl.backends.cuda.ptxas import find as find_ptxas
from flydsl.backends.hip.linker import find as find_linker
from flydsl.runtime.device import device_properties, gpu_count


def pytest_configure(config):
    """One fresh disk cache for the whole run, which its workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        folder = os.environ["FLYDSL_RUNTIME_CACHE_DIR"] = tempfile.mkdtemp(prefix="flydsl-cache-")
        os.environ["FLYDSL_AUTOTUNE_CACHE_DIR"] = os.path.join(folder, "tuning")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no NVIDIA GPU")


def pytest_runtest_teardown(item):
    """Workers share the GPU's memory, and torch would keep all that each has ever used."""
    if item.get_closest_marker("gpu") and "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def hopper(device):
    """`device`, where it has Hopper's own instructions."""
    if device_properties(device).target.arch != "sm_90a":
        pytest.skip("needs sm_90a")
    return device


@pytest.fixture
def sm120(device, monkeypatch):
    """`device`, where it has the block-scaled mma.sync."""
    if device == "cpu":
        monkeypatch.setenv("ARCH", "sm_120a")
    if not device_properties(device).target.has("scaled_mma"):
        pytest.skip("needs sm_120a")
    return device


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    """Turns dumping on. `dumped(kernel, suffix)` is the text of the last stage of that kernel whose name ends so."""
    monkeypatch.setenv("FLYDSL_DUMP_IR", "1")
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path))
    return lambda kernel, suffix="final_isa.s": max((tmp_path / kernel).glob(f"*{suffix}")).read_text()


@pytest.fixture(params=["gfx942", "gfx950"])
def amd(request, monkeypatch):
    """Makes the CPU imitate each AMD architecture in turn, and is its name."""
    monkeypatch.setenv("ARCH", request.param)
    return request.param


@pytest.fixture
def gfx950(monkeypatch):
    monkeypatch.setenv("ARCH", "gfx950")


@pytest.fixture
def linker():
    if not find_linker():
        pytest.skip("needs ld.lld")


@pytest.fixture
def ptxas():
    if not find_ptxas():
        pytest.skip("needs ptxas")
