"""Code for another machine, to be linked into a library. This is the provider's only public module."""

from ferrule_ep_cpu.ahead.provider import AheadProvider
from ferrule_ep_cpu.ahead.units import KernelText, driver_object, kernels_object, layout_header
from ferrule_ep_cpu.runtime.emitter import InstructionTable, emit
from ferrule_ep_cpu.target import Target, targets

__all__ = [
    "AheadProvider",
    "InstructionTable",
    "KernelText",
    "Target",
    "driver_object",
    "emit",
    "kernels_object",
    "layout_header",
    "targets",
]
