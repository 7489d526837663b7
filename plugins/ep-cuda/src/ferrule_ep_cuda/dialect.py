"""The kernels' words in CUDA C. It includes no header, so NVRTC alone compiles it."""

from ferrule_simt import LARGEST_GROUP, SimtTarget

_PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
#define KERNEL(size) extern "C" __global__ void __launch_bounds__(size)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define LANE threadIdx.x
#define GROUP blockIdx.x
#define BARRIER() __syncthreads()
#define PARAMETER(type, name) type* name
#define TENSOR(type, name)
#define ZERO4(type) make_##type##4(0, 0, 0, 0)
#define LOAD4(type, address) (*(const type##4*)(address))
#define MAD(a, b, c) fmaf(a, b, c)
#define AS_FLOAT(x) __uint_as_float(x)
#define AS_DOUBLE(x) __longlong_as_double((i64)(x))
#define FLOAT_BITS(x) __float_as_uint(x)
#define DOUBLE_BITS(x) __double_as_longlong(x)
#define TO_I32(x) ((i32)(x))
#define TO_I64(x) ((i64)(x))
#define TO_U64(x) ((u64)(x))
#define CLAIM(flag) (atomicExch(flag, 1) == 0)
#define SHUFFLE_XOR(x, mask) __shfl_xor_sync(0xffffffffu, +(x), mask)
FUNCTION float4 MAD4(float a, float4 b, float4 c) {
  return make_float4(fmaf(a, b.x, c.x), fmaf(a, b.y, c.y), fmaf(a, b.z, c.z), fmaf(a, b.w, c.w));
}
FUNCTION int4 MAD4(int a, int4 b, int4 c) {
  return make_int4((u32)(a * b.x) + c.x, (u32)(a * b.y) + c.y, (u32)(a * b.z) + c.z, (u32)(a * b.w) + c.w);
}
FUNCTION float4 SCALE4(float a, float4 b) { return make_float4(a * b.x, a * b.y, a * b.z, a * b.w); }
FUNCTION float from_half(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
FUNCTION u16 to_half(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
FUNCTION float TO_TF32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return x != x ? AS_FLOAT(0x7fc00000u) : AS_FLOAT(bits);
}
FUNCTION void MMA(float4& sums, float a0, float a1, float a2, float a3, float b0, float b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(FLOAT_BITS(a0)), "r"(FLOAT_BITS(a1)), "r"(FLOAT_BITS(a2)), "r"(FLOAT_BITS(a3)), "r"(FLOAT_BITS(b0)),
        "r"(FLOAT_BITS(b1)));
}
"""

# Every CUDA device has these: 48 kB of static shared memory, and 4 kB of parameters.
TARGET = SimtTarget(_PRELUDE, LARGEST_GROUP, shared_bytes=48 << 10, most_parameters=512, has_doubles=True, warp=32)
