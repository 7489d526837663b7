"""`cupy.cuda.runtime`: memory, streams, events and graphs."""

import collections
import ctypes
import itertools
import threading
import time
from dataclasses import dataclass, field

import numpy as np

NO_MEMORY, NOT_READY, CAPTURE_UNSUPPORTED = 2, 600, 900


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


@dataclass(eq=False)
class Queue:
    device: int
    pending: collections.deque = field(default_factory=collections.deque)
    queued: int = 0
    done: int = 0
    captured: list | None = None
    is_stuck: bool = False

    def run_to(self, count):
        assert not self.is_stuck, "this wait would never end"
        while self.done < count:
            self.done += 1
            self.pending.popleft()()


class _Thread(threading.local):
    context, is_capturing = 0, False  # A context is its device's number, plus 1.

    @property
    def device(self):
        return max(self.context - 1, 0)


def memory_at(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


class Runtime:
    CUDARuntimeError = CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3
    streamDefault, streamNonBlocking, streamCaptureModeThreadLocal = 0, 1, 1
    eventDefault, eventDisableTiming, hostAllocPortable = 0, 2, 1

    def __init__(self):
        self.thread, self.lock, self.calls = _Thread(), threading.RLock(), collections.Counter()
        self.allocations, self.pinned, self.objects = {}, {}, {}
        self.architecture, self.capacity = 80, 4 << 30
        self.contexts, self.is_started = set(), False  # The devices that have a context.
        self._numbers = itertools.count(16)

    def new(self, item):
        self.objects[number := next(self._numbers)] = item
        return number

    def outside_capture(self, name):
        self.calls[name] += 1
        if not self.thread.context:  # The runtime makes one without being asked.
            self.setDevice(0)
        if self.thread.is_capturing:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED)

    def enqueue(self, stream, work):
        with self.lock:
            queue = self.objects[stream]
            assert self.thread.context and queue.device == self.thread.device, "another device is current"
            self._append(queue, work)

    def _append(self, queue, work):
        if queue.captured is not None:
            queue.captured.append(work)
        else:
            queue.pending.append(work)
            queue.queued += 1

    def view(self, address, nbytes, table=None):
        """The bytes, which must lie within one live allocation."""
        for start, memory in list((self.allocations if table is None else table).items()):
            if start <= address and address + nbytes <= start + memory.size:
                return memory_at(address, nbytes)
        raise AssertionError(f"{nbytes} bytes at {address:#x} are not in an allocation of that kind")

    def finish(self):
        with self.lock:
            for queue in [item for item in list(self.objects.values()) if isinstance(item, Queue)]:
                queue.run_to(queue.queued)

    def driverGetVersion(self):
        return 12090

    def getDeviceCount(self):
        self.is_started = True
        return 2

    def getDeviceProperties(self, device):
        major, minor = divmod(self.architecture, 10)
        return {"name": b"Stand-in", "major": major, "minor": minor, "totalGlobalMem": 4 << 30}

    def getDevice(self):
        return self.thread.device

    def setDevice(self, device):
        self.contexts.add(device)
        self.thread.context = device + 1

    def _allocate(self, table, size):
        memory = np.full(size, 0xFF, np.uint8)
        table[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _release(self, table, ptr):
        # The real call waits for the device. Here that work stays queued, and so the memory outlives it.
        with self.lock:
            queues = [item for item in list(self.objects.values()) if isinstance(item, Queue) and item.pending]
            countdown = itertools.count(len(queues), -1)
            for queue in queues:
                queue.pending.append(lambda: next(countdown) or table.pop(ptr).fill(0xFF))
                queue.queued += 1
            if not next(countdown):
                table.pop(ptr).fill(0xFF)

    def malloc(self, size):
        self.outside_capture("malloc")
        if sum(memory.size for memory in list(self.allocations.values())) + size > self.capacity:
            raise CUDARuntimeError(NO_MEMORY)
        return self._allocate(self.allocations, size)

    def free(self, ptr):
        self.outside_capture("free")
        self._release(self.allocations, ptr)

    def hostAlloc(self, size, flags):
        self.outside_capture("hostAlloc")
        return self._allocate(self.pinned, size)

    def freeHost(self, ptr):
        self.outside_capture("freeHost")
        self._release(self.pinned, ptr)

    def memcpyAsync(self, dst, src, size, kind, stream):
        def copy():
            target = self.view(dst, size, self.pinned if kind == self.memcpyDeviceToHost else None)
            target[:] = self.view(src, size, self.pinned if kind == self.memcpyHostToDevice else None)

        assert abs(dst - src) >= size, "the two ranges overlap"
        self.calls["memcpyAsync"] += 1
        self.enqueue(stream, copy)

    def streamCreateWithFlags(self, flags):
        return self.new(Queue(self.thread.device))

    def default_stream(self):
        self.objects.setdefault(key := ("default stream", self.thread.device), Queue(self.thread.device))
        return key

    def streamDestroy(self, stream):
        assert self.objects[stream].captured is None
        if not self.objects[stream].pending:
            del self.objects[stream]

    def streamSynchronize(self, stream):
        self.outside_capture("streamSynchronize")
        with self.lock:
            self.objects[stream].run_to(self.objects[stream].queued)

    def streamQuery(self, stream):
        """Work goes on while the host asks, unless it waits for a peer that never comes."""
        with self.lock:
            queue = self.objects[stream]
            if not queue.is_stuck:
                queue.run_to(queue.queued)
            return NOT_READY if queue.is_stuck else 0

    def deviceSynchronize(self):
        self.outside_capture("deviceSynchronize")
        assert all(item.captured is None for item in list(self.objects.values()) if isinstance(item, Queue))
        self.finish()

    def streamWaitEvent(self, stream, event, flags=0):
        with self.lock:
            other, count = self.objects[event]["place"]
            self._append(self.objects[stream], lambda: other.run_to(count))

    def eventCreateWithFlags(self, flags):
        return self.new({"is_timed": not flags & self.eventDisableTiming})

    def eventRecord(self, event, stream):
        with self.lock:
            found = self.objects[event]
            stream = stream or self.default_stream()
            self.enqueue(stream, lambda: found.update(time=time.perf_counter()))
            found["place"] = self.objects[stream], self.objects[stream].queued

    def eventElapsedTime(self, start, end):
        first, second = self.objects[start], self.objects[end]
        assert first["is_timed"] and second["is_timed"]
        return 1e3 * (second["time"] - first["time"])

    def eventDestroy(self, event):
        del self.objects[event]

    def streamBeginCapture(self, stream, mode):
        assert mode == self.streamCaptureModeThreadLocal
        self.objects[stream].captured, self.thread.is_capturing = [], True

    def streamEndCapture(self, stream):
        queue, self.thread.is_capturing = self.objects[stream], False
        graph, queue.captured = queue.captured, None
        return self.new(graph)

    def graphInstantiate(self, graph):
        return self.new(tuple(self.objects[graph]))

    def graphLaunch(self, graphExec, stream):
        self.calls["graphLaunch"] += 1
        for work in self.objects[graphExec]:
            self.enqueue(stream, work)

    def graphDestroy(self, graph):
        del self.objects[graph]

    def graphExecDestroy(self, graphExec):
        self.calls["graphExecDestroy"] += 1
        del self.objects[graphExec]
