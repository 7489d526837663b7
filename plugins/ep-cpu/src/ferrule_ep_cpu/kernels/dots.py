"""Dot products of narrow numbers. Each adds the products of those in a 32-bit lane to that lane's sum."""

from __future__ import annotations

from ferrule.graph import DType
from ferrule_ep_cpu.llvm.ir import IrFunction, Val
from ferrule_ep_cpu.target import Target


def _has_vnni(target: Target, lanes: int) -> bool:
    return (lanes in (8, 16) and "avx512vnni" in target.features) or (lanes == 8 and "avxvnni" in target.features)


def _has_madd(target: Target, lanes: int) -> bool:
    return (lanes == 16 and "avx512bw" in target.features) or (lanes == 8 and "avx2" in target.features)


def byte_operand(target: Target) -> DType | None:
    """The bytes that one instruction multiplies by int8s without saturating, if there is one."""
    if "dotprod" in target.features:
        return DType.INT8
    return DType.UINT8 if _has_vnni(target, target.lanes) or target.is_emulated else None


def _sum_neighbours(products: Val, total: Val) -> Val:
    count = products.lanes // total.lanes
    return sum((products.shuffle(range(n, products.lanes, count)) for n in range(count)), total)


def dot_pairs(f: IrFunction, target: Target, a: Val, b: Val, total: Val) -> Val:
    """Of int16s."""
    lanes = total.lanes
    a, b = (x.convert("bitcast", "i16", 2 * lanes) for x in (a, b))
    if _has_vnni(target, lanes):
        return f.intrinsic(f"x86.avx512.vpdpwssd.{32 * lanes}", total, a, b)
    if "simd128" in target.features and lanes == 4:
        return total + f.intrinsic("wasm.dot", a, b, element="i32", lanes=lanes)
    if not _has_madd(target, lanes):
        return _sum_neighbours(a.convert("sext", "i32") * b.convert("sext", "i32"), total)
    name = "x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd"
    total = total + f.intrinsic(name, a, b, element="i32", lanes=lanes)
    # An empty barrier. Without it LLVM regroups the integer sums, and runs out of registers.
    return f.effect(f'call {total.type} asm sideeffect "", "=v,0"({total})', "i32", lanes)


def dot_quads(f: IrFunction, target: Target, a: Val, b: Val, total: Val) -> Val:
    """Of `byte_operand`s, or else uint8s, and int8s."""
    lanes = total.lanes
    a, b = (x.convert("bitcast", "i8", 4 * lanes) for x in (a, b))
    if _has_vnni(target, lanes):
        return f.intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", total, a, b)
    if "dotprod" in target.features:
        return f.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, a, b)
    return _sum_neighbours(a.convert("zext", "i32") * b.convert("sext", "i32"), total)


def has_nibble_dot(target: Target) -> bool:
    return _has_madd(target, target.lanes) or byte_operand(target) is not None or "relaxed-simd" in target.features


def dot_nibbles(f: IrFunction, target: Target, pairs: list[tuple[Val, Val]], total: Val) -> Val:
    """`dot_quads` of up to eight pairs whose first bytes are under 16, so that their sums fit 16 bits."""
    lanes = total.lanes
    if "relaxed-simd" in target.features:
        name = "wasm.relaxed.dot.i8x16.i7x16.signed"
        pairs = [(b, a) for a, b in pairs]  # It is exact where the second bytes have seven bits.
    elif _has_madd(target, lanes) and not _has_vnni(target, lanes):
        name = "x86.avx512.pmaddubs.w.512" if lanes == 16 else "x86.avx2.pmadd.ub.sw"
    else:
        for a, b in pairs:
            total = dot_quads(f, target, a, b, total)
        return total
    halves = [
        f.intrinsic(name, *(x.convert("bitcast", "i8", 4 * lanes) for x in pair), element="i16", lanes=2 * lanes)
        for pair in pairs
    ]
    return dot_pairs(f, target, sum(halves[1:], halves[0]), f.const(1, "i16", 2 * lanes), total)


def dot_bfloat16(f: IrFunction, target: Target, a: Val, b: Val, total: Val) -> Val:
    if "avx512bf16" in target.features:
        a, b = (x.convert("bitcast", "bfloat", 32) for x in (a, b))
        return f.intrinsic("x86.avx512bf16.dpbf16ps.512", total, a, b)
    if "bf16" in target.features and total.lanes == 4:
        a, b = (x.convert("bitcast", "bfloat", 8) for x in (a, b))
        return f.intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", total, a, b)
    a, b = (x.convert("bitcast", "i32") for x in (a, b))
    for halves in ((a & -(2**16), b & -(2**16)), (a << 16, b << 16)):
        total = f.fma(*(x.convert("bitcast", "float") for x in halves), total)
    return total
