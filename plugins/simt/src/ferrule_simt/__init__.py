"""What GPU providers share: kernels as C or WGSL, pooled memory, and the running of a module's launches."""

from ferrule_simt.calls import Algorithm, DeviceCall, DeviceKernel
from ferrule_simt.compiler import SimtCompiler
from ferrule_simt.device import BoundLaunch, SimtDevice, program_text
from ferrule_simt.executable import SimtExecutable
from ferrule_simt.expressions import load
from ferrule_simt.halves import before_rounding, before_widening
from ferrule_simt.kernels.nests import nest_kernel
from ferrule_simt.kernels.products import FEW_ROWS, by_row_number, product_algorithms, row_by_row, row_number
from ferrule_simt.memory import MemoryBlock, MemoryPool, SimtBuffer
from ferrule_simt.operators import refusal
from ferrule_simt.provider import SimtProvider
from ferrule_simt.target import LARGEST_GROUP, SMALLEST_GROUP, SimtTarget
from ferrule_simt.wgsl.shaders import WgslKernel, wgsl_target

__all__ = [
    "FEW_ROWS",
    "LARGEST_GROUP",
    "SMALLEST_GROUP",
    "Algorithm",
    "BoundLaunch",
    "DeviceCall",
    "DeviceKernel",
    "MemoryBlock",
    "MemoryPool",
    "SimtBuffer",
    "SimtCompiler",
    "SimtDevice",
    "SimtExecutable",
    "SimtProvider",
    "SimtTarget",
    "WgslKernel",
    "before_rounding",
    "before_widening",
    "by_row_number",
    "load",
    "nest_kernel",
    "product_algorithms",
    "program_text",
    "refusal",
    "row_by_row",
    "row_number",
    "wgsl_target",
]
