"""A stand-in that counts launches and copies, and neither compiles nor computes. Every result is 0."""

import numpy as np

from gpu.stand_in.kernels import Driver, Nvrtc
from gpu.stand_in.runtime import Runtime


class DryRuntime(Runtime):
    def _allocate(self, table, size):
        memory = np.zeros(size, np.uint8)  # Its pages are never touched.
        table[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _release(self, table, ptr):
        del table[ptr]

    def enqueue(self, stream, work):
        pass

    def graphLaunch(self, graphExec, stream):
        self.calls["graphLaunch"] += 1

    def memcpyAsync(self, dst, src, size, kind, stream):
        self.calls["bytes copied"] += size
        if kind == self.memcpyDeviceToHost:
            self.view(dst, size, self.pinned)[:] = 0


class DryNvrtc(Nvrtc):
    def compileProgram(self, prog, options):
        self._programs[prog]["image"] = b""


class DryDriver(Driver):
    def moduleLoadData(self, image):
        return self._runtime.new(None)

    def moduleGetFunction(self, module, funcname):
        return module

    def launchKernel(self, *_):
        self._runtime.calls["launchKernel"] += 1
