"""The kernels' words in OpenCL C 1.2, and a device's limits."""

from __future__ import annotations

from typing import Any

from ferrule_simt import LARGEST_GROUP, SimtTarget

_DOUBLES = """\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define AS_DOUBLE(x) as_double(x)
#define DOUBLE_BITS(x) as_ulong(x)
"""

_PRELUDE = """\
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
#define KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define FUNCTION
#define GLOBAL __global
#define SHARED __local
#define LANE get_local_id(0)
#define GROUP get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define PARAMETER(type, name) __global type* name##_memory, i64 name##_offset
#define TENSOR(type, name) __global type* name = name##_memory + name##_offset / (i64)sizeof(type)
#define ZERO4(type) ((type##4)(0))
#define LOAD4(type, address) (*(__local const type##4*)(address))
#define MAD(a, b, c) ((a) * (b) + (c))
#define MAD4 MAD
#define SCALE4(a, b) ((a) * (b))
#define AS_FLOAT(x) as_float(x)
#define FLOAT_BITS(x) as_uint(x)
#define TO_I32(x) convert_int_sat(x)
#define TO_I64(x) convert_long_sat(x)
#define TO_U64(x) convert_ulong_sat(x)
#define CLAIM(flag) (atomic_xchg(flag, 1) == 0)
float from_half(u16 bits) { return vload_half(0, (const half*)&bits); }
u16 to_half(float x) { u16 bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
"""


def target_of(device: Any, most_work_items: int = LARGEST_GROUP) -> SimtTarget:
    has_doubles = "cl_khr_fp64" in device.extensions.split()
    work_items = min(device.max_work_group_size, device.max_work_item_sizes[0], most_work_items, LARGEST_GROUP)
    return SimtTarget(
        prelude=_DOUBLES + _PRELUDE if has_doubles else _PRELUDE,
        group_size=1 << (work_items.bit_length() - 1),
        shared_bytes=device.local_mem_size,
        most_parameters=device.max_parameter_size // 8,
        has_doubles=has_doubles,
    )
