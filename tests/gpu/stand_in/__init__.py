"""A stand-in for a GPU, behind the part of CuPy, cuBLAS and NCCL that the CUDA provider calls.

It is strict where a lucky run on hardware would hide a fault. A stream's work happens only when something waits for
it, fresh and freed memory is NaN, addresses are checked, and a capture refuses allocation and synchronisation.
"""

import contextlib
from types import SimpleNamespace

import pytest

from ferrule.providers.discovery import find_provider
from ferrule.session.values import find_device
from gpu.stand_in import arrays
from gpu.stand_in.blas import Cublas
from gpu.stand_in.collectives import Nccl
from gpu.stand_in.dry import DryDriver, DryNvrtc, DryRuntime
from gpu.stand_in.kernels import Driver, Nvrtc
from gpu.stand_in.runtime import Runtime
from gpu.stand_in.system import DriverLibrary, Nvml


def forget_probe(name):
    plugin = find_provider(name)
    plugin.problem = None
    vars(plugin).pop("devices", None)
    find_device.cache_clear()


@contextlib.contextmanager
def installed(folder):
    """Kernels are built in `folder`. With none, nothing is built or computed."""
    from ferrule_ep_cuda.libraries import cuda

    runtime, driver, nvrtc = (Runtime(), Driver, Nvrtc) if folder else (DryRuntime(), DryDriver, DryNvrtc)
    parts = SimpleNamespace(
        has_driver=True, has_cupy=True, driver_library=DriverLibrary(runtime), nvml=Nvml(), contexts={}, verdicts={},
        runtime=runtime, driver=driver(runtime, folder), nvrtc=nvrtc(folder), cublas=Cublas(runtime),
        nccl=Nccl(runtime), cupy=arrays.namespace(runtime),
    )  # fmt: skip
    with pytest.MonkeyPatch.context() as patch:
        for name, part in vars(parts).items():
            patch.setitem(vars(cuda), name, part)
        forget_probe("cuda")
        try:
            yield parts
        finally:
            forget_probe("cuda")
