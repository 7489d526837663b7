"""`cupy.cuda.nccl`, between threads."""

import os
import threading

import numpy as np


class Nccl:
    NCCL_SUM, NCCL_FLOAT32 = 0, 7

    class NcclError(RuntimeError):
        pass

    def __init__(self, runtime):
        self.lost_peer = None  # "silently", or "with an error".
        self.runtime, self.meetings = runtime, {}

    def get_unique_id(self):
        identity = os.urandom(128)
        self.meetings[identity] = {}
        return identity

    def NcclCommunicator(self, ndev, commId, rank):
        return Communicator(self, self.meetings[commId], ndev, rank)


class Communicator:
    def __init__(self, nccl, meeting, size, rank):
        self._runtime, self._meeting, self._size, self._rank = nccl.runtime, meeting, size, rank
        self._nccl, self._queues = nccl, []
        self._barrier = meeting.setdefault("barrier", threading.Barrier(size, timeout=60))
        assert len(set(self._swap(self._runtime.getDevice()))) == size, "two ranks share a GPU"

    def _swap(self, item):
        self._meeting[self._rank] = item
        self._barrier.wait()
        items = [self._meeting[rank] for rank in range(self._size)]
        self._barrier.wait()
        return items

    def _collect(self, whole, part, count, sent, received, stream, combine):
        """What is sent is read in the stream's order, and what is received is written in it."""
        runtime = self._runtime
        assert part == whole + 4 * count * self._rank, "the buffers overlap, but not as NCCL's in-place form has it"
        runtime.calls["collective"] += 1
        with runtime.lock:
            queue = runtime.objects[stream]
            queue.run_to(queue.queued)
        if self._nccl.lost_peer:
            queue.is_stuck = True
            self._queues.append(queue)
            return
        data = combine(self._swap(runtime.view(*sent).view(np.float32).copy()))
        runtime.enqueue(stream, lambda: np.copyto(runtime.view(*received).view(np.float32), data))

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        assert (datatype, op) == (Nccl.NCCL_FLOAT32, Nccl.NCCL_SUM)
        sent, received = (sendbuf, 4 * recvcount * self._size), (recvbuf, 4 * recvcount)
        self._collect(
            sendbuf, recvbuf, recvcount, sent, received, stream, lambda x: sum(x).reshape(self._size, -1)[self._rank]
        )

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        assert datatype == Nccl.NCCL_FLOAT32
        sent, received = (sendbuf, 4 * count), (recvbuf, 4 * count * self._size)
        self._collect(recvbuf, sendbuf, count, sent, received, stream, np.concatenate)

    def check_async_error(self):
        if self._nccl.lost_peer == "with an error":
            raise Nccl.NcclError("NCCL_ERROR_REMOTE_ERROR")

    def abort(self):
        self._runtime.calls["communicator aborted"] += 1
        for queue in self._queues:
            queue.is_stuck = False

    def destroy(self):
        """It returns only once every rank has called it."""
        self._barrier.wait()
