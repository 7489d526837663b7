"""The gradient exchange between GPUs, through NCCL, in place and on the session's stream."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from ferrule.errors import EPFail, InvalidArgument
from ferrule.providers import Exchange
from ferrule_ep_cuda.buffers import CudaBuffer
from ferrule_ep_cuda.libraries import cuda
from ferrule_ep_cuda.stream_device import StreamDevice

_POLL_SECONDS = 1e-4


class NcclExchange(Exchange):
    def __init__(
        self, device: StreamDevice, rank: int, workers: int, share: Callable[[bytes], bytes], seconds: int
    ) -> None:
        self._seconds = seconds
        self._is_open = True
        self._device = device
        self._stream = device.stream
        self._rank = rank
        self._workers = workers
        identity = share(cuda.nccl.get_unique_id() if rank == 0 else b"")
        with self._stream.held():
            self._communicator = cuda.nccl.NcclCommunicator(workers, identity, rank)

    def _part(self, whole: CudaBuffer) -> tuple[int, int]:
        """The address and length of this worker's part. NCCL works in place exactly when it is given this one."""
        count, rest = divmod(whole.nbytes, 4 * self._workers)
        if rest or whole.dtype != np.float32:
            raise InvalidArgument(f"{whole.dtype.name}{list(whole.shape)} is not {self._workers} equal float32 parts")
        self._device.wait_for([whole])
        return whole.data_ptr() + 4 * count * self._rank, count

    def reduce_scatter(self, whole: CudaBuffer) -> None:
        part, count = self._part(whole)
        nccl = cuda.nccl
        with self._stream.held():
            self._communicator.reduceScatter(
                whole.data_ptr(), part, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.address
            )
        self._wait()

    def all_gather(self, whole: CudaBuffer) -> None:
        part, count = self._part(whole)
        with self._stream.held():
            self._communicator.allGather(part, whole.data_ptr(), count, cuda.nccl.NCCL_FLOAT32, self._stream.address)
        self._wait()

    def _wait(self) -> None:
        """A collective whose peer has died never ends, and a plain wait for the stream would hang with it."""
        deadline = time.monotonic() + self._seconds
        try:
            while not self._stream.is_idle():
                self._communicator.check_async_error()
                if time.monotonic() > deadline:
                    raise EPFail(
                        f"worker {self._rank} waited {self._seconds} s for the others' gradients. See their logs; if "
                        "they are only slow, raise the provider's option exchange_timeout."
                    )
                time.sleep(_POLL_SECONDS)
        except cuda.nccl.NcclError as error:
            self.close()
            raise EPFail(
                f"the exchange between the workers failed: {error}. Set NCCL_DEBUG=WARN to see why."
            ) from error
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Aborts, since destroying waits for the other workers, which after a failure never come."""
        if self._is_open:
            self._is_open = False
            with self._stream.held():
                self._communicator.abort()
