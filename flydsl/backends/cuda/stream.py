"""Work on a CUDA stream other than launches: copies, fills and timing."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import LaunchError
from . import driver

Step = Callable[[], object]

_NAME_BYTES = 256
_FLUSHED_CACHES = 4  # so much is written before a timed run, in sizes of the L2


class CudaStream:
    def __init__(self, device: int, handle: int) -> None:
        self._device, self._handle = device, handle

    def _call(self, name: str, *arguments: Any) -> Any:
        with driver._on(self._device):
            return driver._call(name, *arguments)

    def name(self) -> str:
        name = driver._call("cuDeviceGetName", _NAME_BYTES, driver._call("cuDeviceGet", self._device))
        return name.partition(b"\0")[0].decode().strip()

    def is_capturing(self) -> bool:
        cuda = driver._cuda()
        with driver._on(self._device):
            status, capture = cuda.cuStreamIsCapturing(self._handle)
        if status:  # the null stream cannot be asked while a stream that it waits for is captured
            return status == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        return capture != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def read(self, address: int, into: np.ndarray) -> None:
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyDtoH", into.ctypes.data, address, into.nbytes)

    def write(self, address: int, data: np.ndarray) -> None:
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyHtoD", address, data.ctypes.data, data.nbytes)
        self._call("cuCtxSynchronize")  # a copy from pageable memory may return before it has arrived

    def zero(self, address: int, width: int, rows: int, pitch: int) -> None:
        if rows == 1:
            self._call("cuMemsetD8Async", address, 0, width, self._handle)
        else:
            self._call("cuMemsetD2D8Async", address, pitch, 0, width, rows, self._handle)

    def time(self, run: Step, count: int, before: Step, after: Step) -> list[float]:
        """The fill before each run empties the L2, and keeps the GPU busy while the host gets the launch ready."""
        with contextlib.ExitStack() as undo:
            size, scratch = _FLUSHED_CACHES * driver.attribute(self._device, "L2_CACHE_SIZE"), 0
            with contextlib.suppress(LaunchError):  # a full GPU is timed with a warm cache
                scratch = int(self._call("cuMemAlloc", size))
                undo.callback(self._call, "cuMemFree", scratch)
            undo.callback(self._call, "cuCtxSynchronize")
            events = [self._call("cuEventCreate", 0) for _ in range(2 * count)]
            for event in events:
                undo.callback(self._call, "cuEventDestroy", event)
            pairs = list(zip(events[::2], events[1::2], strict=True))
            for start, end in pairs:
                before()
                if scratch:
                    self.zero(scratch, size, 1, size)
                self._call("cuEventRecord", start, self._handle)
                run()
                self._call("cuEventRecord", end, self._handle)
                after()
            self._call("cuCtxSynchronize")
            return [self._call("cuEventElapsedTime", start, end) for start, end in pairs]
