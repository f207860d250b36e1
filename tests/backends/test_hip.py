"""Code objects, and the way to an AMD GPU as far as it can be followed without one."""

import ctypes
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backends import hip
from flydsl.backends.hip import assembler, driver, linker, maths, rocm
from flydsl.isa.crosslane import PermlaneSwap
from flydsl.runtime.device import get_rocm_arch, gpu_count
from tests.expr.one_kernel import launch

ELF_MACHINES = {"gfx942": 0x4C, "gfx950": 0x4F}


@pytest.fixture
def code_objects(linker, monkeypatch):
    """The code objects that are compiled from now on."""
    made, compile = [], hip.compile
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    monkeypatch.setattr(hip, "compile", lambda *given: made.append(compile(*given)) or made[-1])
    return made


def test_a_code_object_is_a_shared_library_for_that_gpu(amd, code_objects):
    with flyc.compile_only(amd):
        assert flyc.get_backend().target == flyc.GPUTarget("rocm", amd, 64) and get_rocm_arch() == amd

        @launch(torch.zeros(64), block=64)
        def halve(x):
            x[fx.thread_idx.x] /= 2

    ((_, image, kernels),) = (vars(binary).values() for binary in code_objects)
    system, version, kind, machine, flags = struct.unpack_from("<7xBB7xHH28xI", image)
    assert image.startswith(b"\x7fELF") and kernels == ("halve",) and b"halve.kd\0" in image
    assert (system, version, kind, machine, flags & 0xFF) == (
        64,
        3,
        3,
        224,
        ELF_MACHINES[amd],
    )  # HSA v5, ET_DYN, AMDGPU


def test_the_rest_of_maths_comes_from_ocml(amd, code_objects):
    if maths.ocml() is None:
        pytest.skip("needs ROCm's ocml.bc")
    with flyc.compile_only(amd):

        @launch(torch.zeros(8), torch.zeros(8, dtype=torch.float64))
        def kernel(single, double):
            for x in (single, double):
                for i, function in enumerate((fx.erf, fx.tanh, fx.sin, fx.atan, fx.exp, fx.log1p)):
                    x[i] = function(x[i]) ** x[7]

    assert code_objects  # which the linker refuses if anything is undefined


def test_no_linker(monkeypatch):
    monkeypatch.setattr(linker, "find", lambda: None)
    with (
        flyc.compile_only("gfx950"),
        pytest.raises(flydsl.CompileError, match=r"ld\.lld 15 or later, which was not found"),
    ):

        @launch(torch.zeros(1))
        def kernel(x):
            x[0] = 1


@pytest.mark.parametrize(
    ("find", "name", "banner"),
    [(linker.find, "ld.lld", "Debian LLD {}.0.6"), (assembler.find, "llvm-mc", "Debian LLVM version {}.0.6")],
)
def test_a_tool_that_is_too_old_is_passed_over(find, name, banner, tmp_path, monkeypatch):
    def install(path, version):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho {banner.format(version)}\n")
        path.chmod(0o755)
        return str(path)

    monkeypatch.setattr(rocm, "roots", lambda: [tmp_path / "rocm"])
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "local"), str(tmp_path)]))
    for path in (f"rocm/llvm/bin/{name}", name, f"{name}-14"):
        install(tmp_path / path, 14)
    assert find() is None
    for path, version in ((f"local/{name}", 22), (f"{name}-20", 20), (f"{name}-21", 21)):
        assert install(tmp_path / path, version) == find()


def test_the_process_outlives_an_error_in_code_generation(monkeypatch):
    monkeypatch.setattr(PermlaneSwap, "needs", None)  # LLVM aborts on it for gfx942
    with flyc.compile_only("gfx942"), pytest.raises(flydsl.CompileError, match="LLVM cannot compile swap for gfx942"):

        @launch(torch.zeros(2))
        def swap(x):
            x[0], x[1] = fx.rocdl.permlane16_swap(x[0], x[1])


def test_a_back_end_has_its_vendor_s_architectures():
    with pytest.raises(ValueError, match="the cuda back end cannot compile for gfx950"):
        flyc.GPUTarget("cuda", "gfx950")
    with pytest.raises(ValueError, match="or gfx942 or gfx950; got 'gfx90a'"):
        flyc.GPUTarget("rocm", "gfx90a")


PROGRAM = """
import flydsl, flydsl.compiler as flyc, flydsl.expr as fx, numpy as np
from flydsl.autotune.devices import open_device
from flydsl.runtime.device import default_gpu, device_properties, gpu_count

@flyc.kernel
def put(pointer, value):
    pointer[0] = value

@flyc.jit
def host(pointer, value: fx.Int32, together: fx.Constexpr[bool], stream: fx.Stream):
    put(pointer, value).launch(grid=(2, 3, 4), block=(64, 2, 1), smem=512, stream=stream, cooperative=together)

pointer = flyc.from_c_void_p(fx.Int32, 2**40)
host(pointer, 7, False, fx.Stream(0x300))
host(pointer, 8, True, fx.Stream(0x300))
try:
    host(pointer, -1, False, fx.Stream(0x300))
except flydsl.LaunchError as error:
    print(str(error).partition(": ")[2])
target, multiprocessors = device_properties("cuda:1")
print(gpu_count(), default_gpu(), target.backend, target.arch, multiprocessors)

stream = open_device(1, 0x300)
print(stream.name(), *(open_device(1, handle).is_capturing() for handle in (0x300, 0x400, 0)))
stream.read(0x600, np.zeros(1))
stream.write(0x700, np.zeros(2))
stream.zero(0x800, 12, 3, 16)
print(stream.time(lambda: print("run"), 1, int, int))
"""


def test_launching_through_a_runtime_built_on_hip_s_header(linker, tmp_path):
    roots = [os.environ.get("HIP_PATH"), "/opt/rocm", "/usr"]
    include = next(
        (f"{root}/include" for root in roots if Path(f"{root}/include/hip/hip_runtime_api.h").exists()), None
    )
    if not (include and shutil.which("cc")) or gpu_count():
        pytest.skip("needs HIP's headers, a C compiler and no real GPU")
    (tmp_path / "lib").mkdir()
    source, library = Path(__file__).with_name("fake_hip.c"), tmp_path / "lib/libamdhip64.so.7"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-I", include, source, "-o", library], check=True
    )
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-u", "program.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    loading = ["load ELF on 1, relaxed 1", "find put in 0x100"]
    where = "0x200 on 1: grid 2 3 4, block 64 2 1, 512 bytes, stream 0x300, arguments 0x10000000000"
    assert done.stdout.splitlines() == [
        f"properties take {ctypes.sizeof(driver._Properties)} bytes",
        *loading,
        f"launch {where} 7",
        *loading,
        "occupancy of 0x200 with 128 threads and 512 bytes",
        f"cooperative {where} 8",
        "the launch of put failed: hipErrorInvalidValue (invalid argument)",
        "2 0 rocm gfx950 256",
        "AMD Instinct MI355X False True True",
        *("wait for 1", "read 8 at 0x600", "wait for 1", "write 16 at 0x700", "wait for 1"),
        "fill 3 x 12, 16 apart, at 0x800 with 0 on 0x300",
        *(f"fill {2**30} at 0x500 with 0 on 0x300", "record on 0x300", "run", "record on 0x300"),
        *("wait for 1", "wait for 1", "free 0x500", "[1.0]"),
    ], done.stderr
