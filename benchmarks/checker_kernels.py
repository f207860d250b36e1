"""The kernels of the ``checker`` benchmark. They run without torch, which is slow to start under NVIDIA's tools."""

from __future__ import annotations

from typing import Any

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

THREADS, SIDE, TILE = 64, 256, 32

BUGS = {  # with the tool of compute-sanitizer that is meant for each
    "no block barrier": "racecheck",
    "no warp barrier": "racecheck",
    "no wait for cp.async": "racecheck",
    "blocks write one place": "racecheck",
    "narrow scope": "racecheck",
    "barrier in half a warp": "synccheck",
    "write past the end": "memcheck",
    "unwritten shared memory": "initcheck",
    "unwritten global memory": "initcheck",
}
TRANSPOSES = {  # the floats that a lane moves into shared memory at a time, and the swizzle
    "plain": (4, (0, 0, 0)),
    "swizzle 3,2,3": (4, (3, 2, 3)),
    "swizzle 5,0,5": (1, (5, 0, 5)),
}


@flyc.kernel
def planted_kernel(x: Any, out: Any, counter: Any, bug: fx.Constexpr[str]) -> None:
    """Each of two blocks takes its part of ``x`` through shared memory twice. With the bug "none", it is right."""
    me, one = fx.thread_idx.x, fx.make_layout(1, 1)
    mine = fx.block_idx.x * THREADS + me
    first, second = (fx.get_iter(fx.make_smem_tensor(THREADS, fx.Float32)) for _ in range(2))
    fx.copy(fx.make_copy_atom(nvvm.CpAsync(32), 32), (x + mine).view(one), (first + me).view(one))
    nvvm.cp_async_commit()
    if bug != "no wait for cp.async":
        nvvm.cp_async_wait()
    if bug != "no block barrier":
        fx.barrier()
    value = first[THREADS - 1 - me]
    nvvm.cp_async_wait()
    if bug != "unwritten shared memory" or me != 5:
        second[me] = value
    if bug != "no warp barrier":
        fx.warp_barrier()
    value = second[me ^ 1]
    if bug == "barrier in half a warp" and me < 16:
        fx.barrier()
    if bug == "unwritten global memory":
        value += out[mine]
    out[{"blocks write one place": me, "write past the end": mine + 1}.get(bug, mine)] = value
    fx.atomic_add(counter, 1.0, syncscope=fx.SyncScope.Workgroup if bug == "narrow scope" else fx.SyncScope.Agent)


@flyc.kernel
def transpose_kernel(x: Any, y: Any, name: fx.Constexpr[str]) -> None:
    """Rows go into shared memory, and columns come out."""
    (run, swizzle), me = TRANSPOSES[name], fx.thread_idx.x
    x, y = x.view(fx.make_layout((SIDE, SIDE), (SIDE, 1))), y.view(fx.make_layout((SIDE, SIDE), (1, SIDE)))
    gX, gY = (fx.flat_divide(each, (TILE, TILE))[None, None, fx.block_idx.x, fx.block_idx.y] for each in (x, y))
    layout = fx.make_composed_layout(fx.Swizzle(*swizzle), fx.make_layout((TILE, TILE), (TILE, 1)))
    shared, across = fx.make_smem_tensor(layout, fx.Float32), TILE // run
    threads, values = fx.make_layout((THREADS // across, across), (across, 1)), fx.make_layout((1, run), (run, 1))
    atom = fx.make_copy_atom(fx.UniversalCopy(32 * run), fx.Float32)
    rows = fx.make_tiled_copy_tv(atom, threads, values).get_slice(me)
    fx.copy(rows, rows.partition_S(gX), rows.partition_D(shared))
    fx.barrier()
    for column in range(me // TILE, TILE, THREADS // TILE):
        gY[me % TILE, column] = shared[me % TILE, column]


def _pointers(*arguments: Any) -> list[Any]:
    return [(x if isinstance(x, fx.Pointer) else fx.get_iter(x)).aligned(16) for x in arguments]


@flyc.jit
def _planted(x: Any, out: Any, counter: Any, bug: fx.Constexpr[str]) -> None:
    planted_kernel(*_pointers(x, out, counter), bug).launch(grid=2, block=THREADS)


@flyc.jit
def _transpose(x: Any, y: Any, name: fx.Constexpr[str]) -> None:
    transpose_kernel(*_pointers(x, y), name).launch(grid=(SIDE // TILE, SIDE // TILE), block=THREADS)


class Cpu:
    """Arrays of floats, aligned as a GPU's are."""

    def empty(self, count: int) -> Any:
        room = np.empty(count + 64, np.float32)
        return room[-room.ctypes.data % 256 // 4 :][:count]

    def upload(self, values: np.ndarray) -> Any:
        array = self.empty(values.size)
        array[:] = values
        return array

    def download(self, array: Any, count: int) -> np.ndarray:
        return array

    def argument(self, array: Any) -> Any:
        return array


class Gpu:
    """The same on the first GPU. Each is an allocation of its own, so that the tools know where it ends."""

    def __init__(self) -> None:
        self._call("cuInit", 0)
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", 0)))

    def _call(self, name: str, *arguments: Any) -> Any:
        from cuda.bindings import driver

        status, *results = getattr(driver, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed: {status!r}")
        return results[0] if results else None

    def empty(self, count: int) -> int:
        return int(self._call("cuMemAlloc", 4 * count))

    def upload(self, values: np.ndarray) -> int:
        address = self.empty(values.size)
        self._call("cuMemcpyHtoD", address, values.ctypes.data, values.nbytes)
        return address

    def download(self, address: int, count: int) -> np.ndarray:
        values = np.empty(count, np.float32)
        self._call("cuMemcpyDtoH", values.ctypes.data, address, values.nbytes)
        return values

    def argument(self, address: int) -> Any:
        return flyc.from_c_void_p(fx.Float32, address)


def run_planted(bug: str, device: Cpu | Gpu) -> None:
    x, counter = device.upload(np.arange(2 * THREADS, dtype=np.float32)), device.upload(np.zeros(1, np.float32))
    _planted(*map(device.argument, (x, device.empty(2 * THREADS), counter)), bug)
    if device.download(counter, 1) != 2 * THREADS and bug == "none":
        raise AssertionError("the kernel has not run")


def run_transpose(name: str, device: Cpu | Gpu) -> None:
    x, y = np.arange(SIDE * SIDE, dtype=np.float32), device.empty(SIDE * SIDE)
    _transpose(device.argument(device.upload(x)), device.argument(y), name)
    if not np.array_equal(device.download(y, x.size), x.reshape(SIDE, SIDE).T.ravel()):
        raise AssertionError(f"the transpose {name!r} is wrong")
