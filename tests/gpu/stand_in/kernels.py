"""`cupy.cuda.nvrtc` and `cupy.cuda.driver`: the provider's own CUDA C, built by the host's C++ compiler."""

import ctypes
import hashlib
import re
import subprocess
from pathlib import Path

# The instructions that kernels write in PTX.
_ASSEMBLY = {
    'asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));': "x = bits_as<_Float16>(bits);",
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));': "bits = bits_as<u16>((_Float16)x);",
    'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));': "bits = (FLOAT_BITS(x) + 0x1000) & 0xffffe000;",
}
_KERNEL = re.compile(r"^KERNEL\((\d+)\) (\w+)\(.*?^}", re.MULTILINE | re.DOTALL)
_MMA = re.compile(r'asm volatile\("mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32 .*?\)\);', re.DOTALL)
_FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]


class Nvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self, folder):
        self._folder, self._programs, self._images = folder, {}, {}
        self.texts = []  # All that it has been given.

    def getVersion(self):
        return 0, 0

    def getSupportedArchs(self):
        return 75, 80, 90

    def createProgram(self, src, name, headers, include_names):
        self.texts.append(src)
        program = {"text": src, "log": ""}
        self._programs[id(program)] = program
        return id(program)

    def compileProgram(self, prog, options):
        program = self._programs[prog]
        text = program["text"]
        for instruction, equivalent in _ASSEMBLY.items():
            text = text.replace(instruction, equivalent)
        text = _MMA.sub("multiply_fragments(&sums.x, {a0, a1, a2, a3, b0, b1});", text)
        if re.search(r"^ +MMA\(", text, re.MULTILINE) and options[0].endswith("_75"):
            program["log"] = "mma with tf32 needs sm_80"
            raise self.NVRTCError("NVRTC_ERROR_COMPILATION")
        for kernel in _KERNEL.finditer(program["text"]):
            text += f"EXPORT({kernel[2]}, {kernel[1]}, {int('BARRIER' in kernel[0] or 'SHUFFLE' in kernel[0])})\n"
        path = self._folder / f"{hashlib.sha256(text.encode()).hexdigest()}.built"
        if not path.exists():
            command = ["g++", *_FLAGS, "-include", Path(__file__).with_name("device.h"), "-x", "c++", "-", "-o", path]
            result = subprocess.run(command, input=text, text=True, capture_output=True)
            if result.returncode:
                program["log"] = result.stderr
                raise self.NVRTCError("NVRTC_ERROR_COMPILATION")
        program["image"] = path.read_bytes()

    def getCUBIN(self, prog):
        return self._programs[prog]["image"]

    def getPTX(self, prog):
        return self._programs[prog]["image"]

    def getProgramLog(self, prog):
        return self._programs[prog]["log"]

    def destroyProgram(self, prog):
        del self._programs[prog]


class Driver:
    class CUDADriverError(RuntimeError):
        def __init__(self, status):
            self.status = status

    def __init__(self, runtime, folder):
        self._runtime, self._folder = runtime, folder

    def ctxGetCurrent(self):
        return self._runtime.thread.context

    def ctxSetCurrent(self, ctx):
        assert not ctx or ctx - 1 in self._runtime.contexts
        self._runtime.thread.context = ctx

    def moduleLoadData(self, image):
        self._runtime.outside_capture("moduleLoadData")
        path = self._folder / f"{hashlib.sha256(image).hexdigest()}.so"
        with self._runtime.lock:
            if not path.exists():
                path.write_bytes(image)
            return self._runtime.new(ctypes.CDLL(str(path)))

    def moduleUnload(self, module):
        self._runtime.outside_capture("moduleUnload")
        del self._runtime.objects[module]

    def moduleGetFunction(self, module, funcname):
        library = self._runtime.objects[module]
        layout = (ctypes.c_int * 2).in_dll(library, f"{funcname}_layout")
        return self._runtime.new((module, library[f"{funcname}_launch"], funcname, *layout))

    def launchKernel(
        self, f, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, shared_mem_bytes, stream,
        kernel_params, extra,
    ):  # fmt: skip
        runtime = self._runtime
        module, launch, name, count, bound = runtime.objects[f]
        assert (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z, shared_mem_bytes, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < grid_dim_x < 2**31 and 0 < block_dim_x <= bound
        # Arguments are copied at the launch.
        places = (ctypes.c_void_p * count).from_address(kernel_params)
        values = [ctypes.c_int64(ctypes.c_int64.from_address(place).value) for place in places]

        def run():
            assert module in runtime.objects, f"{name} was unloaded"
            table = (ctypes.c_void_p * count)(*map(ctypes.addressof, values))
            assert not launch(grid_dim_x, block_dim_x, table), f"threads of {name} diverged at a barrier or shuffle"

        runtime.calls["launchKernel"] += 1
        runtime.enqueue(stream, run)
