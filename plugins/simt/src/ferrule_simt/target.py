"""What kernels are written for: a dialect of C, and a device's limits."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import DType

# Matrix tiles need this many work-items in a group, and no kernel gains from more than the second.
SMALLEST_GROUP = 16
LARGEST_GROUP = 256

# 16-bit floats are only stored, so they are their bits.
# 64-bit elements have other names than sizes, `i64` and `u64`, so that WGSL can hold those in 32 bits.
C_TYPES = {
    DType.FLOAT: "float", DType.DOUBLE: "double", DType.BOOL: "u8", DType.FLOAT16: "u16", DType.BFLOAT16: "u16",
    DType.INT4: "u8", DType.INT8: "i8", DType.INT16: "i16", DType.INT32: "i32", DType.INT64: "wide",
    DType.UINT4: "u8", DType.UINT8: "u8", DType.UINT16: "u16", DType.UINT32: "u32", DType.UINT64: "uwide",
}  # fmt: skip

_HELPERS = """
typedef i64 wide; typedef u64 uwide;
FUNCTION i64 size_min(i64 a, i64 b) { return a < b ? a : b; }
FUNCTION i64 size_max(i64 a, i64 b) { return a < b ? b : a; }
FUNCTION i64 size_floordiv(i64 a, i64 b) {
  if (b == 0) return 0;
  i64 q = a / b;
  return q * b != a && (a < 0) != (b < 0) ? q - 1 : q;
}
FUNCTION void report(GLOBAL i64* status, i64 step, i64 check, i64 found, i64 limit) {
  if (CLAIM((GLOBAL i32*)status)) { status[1] = step; status[2] = check; status[3] = found; status[4] = limit; }
}
"""
STATUS_WORDS = 5


@dataclass(frozen=True)
class SimtTarget:
    """`prelude` defines, in one dialect, the words that kernels use.

    Types: `i8` to `u64`, `float4`, `int4`. Qualifiers: `KERNEL(group size)`, `FUNCTION`, `GLOBAL`, `SHARED`.
    Position: `LANE`, `GROUP`, `BARRIER()`. A tensor: `PARAMETER(type, name)` and then `TENSOR(type, name)`.
    Vectors: `ZERO4(type)`, `LOAD4(type, shared address)`, `MAD4(number, vector, vector)`, `SCALE4(number, vector)`.
    Numbers: `MAD`, `AS_FLOAT`, `AS_DOUBLE`, `FLOAT_BITS`, `DOUBLE_BITS`, `TO_I32`, `TO_I64`, `TO_U64`, `from_half`,
    `to_half`. `CLAIM(flag)` is true for one caller. With a `warp`, there is `SHUFFLE_XOR(x, mask)`.
    With tensor cores: `TO_TF32(x)`, and `MMA(sums, four of the left factor, two of the right)` as PTX's m16n8k8.
    """

    prelude: str
    group_size: int  # A power of two from SMALLEST_GROUP to LARGEST_GROUP.
    shared_bytes: int
    most_parameters: int  # Of eight bytes each.
    has_doubles: bool
    warp: int = 0
    # The types of factors that go to tensor cores, which round them to TF32.
    tensor_core_types: frozenset[DType] = frozenset()
    functions: frozenset[str] = frozenset()  # Scalar operations that the dialect has, and that need no expansion.

    @property
    def header(self) -> str:
        return self.prelude + _HELPERS
