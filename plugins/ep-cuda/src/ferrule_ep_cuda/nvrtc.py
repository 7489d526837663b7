"""Compiles kernels for one architecture. It needs no driver."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ferrule.errors import EPFail
from ferrule.toolkit import cache
from ferrule_ep_cuda.libraries import cuda

# Kernels say where a product and a sum are to be rounded once.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")
_LONGEST_LOG = 2000  # Characters of the compiler's log that an error shows.


def target_option(architecture: int) -> str:
    """A GPU that is newer than NVRTC gets PTX, which its driver compiles."""
    known = [number for number in cuda.nvrtc.getSupportedArchs() if number <= architecture]
    if not known:
        raise EPFail(
            f"this NVRTC cannot compile for the GPU, whose architecture is sm_{architecture}. "
            "Install ferrule-ep-cuda[cuda12], which reaches older ones."
        )
    return f"--gpu-architecture={'sm' if architecture in known else 'compute'}_{max(known)}"


def compile_text(text: str, target: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """What the driver loads, and the compiler's log."""
    nvrtc = cuda.nvrtc
    program = nvrtc.createProgram(text, "ferrule.cu", (), ())
    try:
        nvrtc.compileProgram(program, [target, *_OPTIONS, *options])
        return (nvrtc.getCUBIN if "=sm_" in target else nvrtc.getPTX)(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise EPFail(
            f"NVRTC failed to compile kernels ({error}). Use the CPU provider for this model, and report this: "
            + nvrtc.getProgramLog(program)[:_LONGEST_LOG]
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cached_image(text: str, target: str, folder: Path | None) -> bytes:
    key = hashlib.sha256(repr((cuda.nvrtc.getVersion(), target, _OPTIONS, text)).encode()).hexdigest()
    if folder is not None and (image := cache.read(folder, key)) is not None:
        return image
    image, _ = compile_text(text, target)
    if folder is not None:
        cache.write(folder, key, image)
    return image
