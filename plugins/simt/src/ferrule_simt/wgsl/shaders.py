"""A kernel as a WGSL shader, for each way in which its tensors share buffers.

WebGPU forbids binding a buffer twice if either binding writes, and offsets must be far more aligned than a view's. So
each buffer is bound once and whole. Binding 0 is a uniform of `i32`s: the number of groups, each tensor's offset in
bytes, and the kernel's numbers. The buffers follow.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule_simt.calls import DeviceKernel
from ferrule_simt.target import LARGEST_GROUP, SimtTarget
from ferrule_simt.wgsl.functions import OWN_FUNCTIONS, definitions_for
from ferrule_simt.wgsl.translator import Translator
from ferrule_simt.wgsl.values import SIZE, WGSL_TYPES, WIDES, Typed

_ITEM_BYTES = {"i8": 1, "u8": 1, "i16": 2, "u16": 2, "i32": 4, "u32": 4, "float": 4, "wide": 8, "uwide": 8}
_LAST_OF_OPENING = "= GROUP;\n"

# More groups than one axis of a dispatch takes go in several rows, and the last of those may be too long.
_MAIN = """\
@compute @workgroup_size({size})
fn main(@builtin(local_invocation_index) item: u32, @builtin(workgroup_id) place: vec3u,
        @builtin(num_workgroups) grid: vec3u) {{
  let lane = i32(item);
  let group = i32(place.y * grid.x + place.x);
  if group >= given.groups {{ return; }}"""

# Once a work-item has used up its turns, llvmpipe ends each of its loops after the first.
_END_WITH_ALARM = """\
  let wanted = 2 + (given.groups & 1);
  var turns = 0;
  while turns < wanted {{ turns += 1; }}
  if turns < wanted {{ alarm = 1u; }}
}}
@group(0) @binding({binding}) var<storage, read_write> alarm: u32;"""

_REPORT = """\
fn report(number: vec2u, check: vec2u, found: vec2u, limit: vec2u) {{
  if atomicExchange(&{buffer}[given.status >> 2u], 1u) == 0u {{
    write_status(1, number); write_status(2, check); write_status(3, found); write_status(4, limit);
  }}
}}"""


def wgsl_target(group_size: int, shared_bytes: int, most_tensors: int) -> SimtTarget:
    largest = 1 << (min(group_size, LARGEST_GROUP).bit_length() - 1)
    return SimtTarget("", largest, shared_bytes, 2 * most_tensors, has_doubles=False, functions=OWN_FUNCTIONS)


@dataclass(frozen=True)
class Shader:
    text: str
    writes: tuple[bool, ...]  # For each buffer.


class WgslKernel:
    def __init__(self, kernel: DeviceKernel) -> None:
        self.name = kernel.name
        opening, _, body = kernel.text.partition(_LAST_OF_OPENING)
        self._tensors = {
            name: "wide" if ctype == "i64" else ctype for ctype, name in re.findall(r"TENSOR\((\w+), (\w+)\)", opening)
        }
        numbers = re.findall(r"\bi64 (\w+)(?=[,)])", opening)
        arrays = re.findall(r"SHARED (\w+) (\w+)\[(\d+)\]", opening)
        variables = {"lane": Typed("lane", "i32"), "group": Typed("group", SIZE)}
        variables |= {name: Typed(f"given.{name}", SIZE) for name in numbers}
        shared = {name: ctype for ctype, name, _ in arrays}
        translated = Translator(body.rstrip().removesuffix("}"), variables, shared, self._tensors)
        self._written = translated.written
        self._lines = [
            f"struct Given {{ {', '.join(f'{name}: i32' for name in ('groups', *self._tensors, *numbers))} }}",
            "@group(0) @binding(0) var<uniform> given: Given;",
            *(f"var<workgroup> {name}: array<{WGSL_TYPES[ctype]}, {count}>;" for ctype, name, count in arrays),
            _MAIN.format(size=kernel.group_size),
            *translated.lines,
        ]

    def shader(self, buffers: Sequence[int], *, has_alarm: bool = False) -> Shader:
        """For each tensor, `buffers` has the number of the one that it lies in. They count from 0.

        With `has_alarm`, one more buffer follows, whose first word is set if the driver has cut a loop short.
        """
        count = max(buffers, default=-1) + 1
        lines = [*self._lines, _END_WITH_ALARM.format(binding=count + 1) if has_alarm else "}"]
        writes = []
        for number in range(count):
            buffer = f"memory{number}"
            names = [name for name, own in zip(self._tensors, buffers, strict=True) if own == number]
            written = self._written.intersection(names)
            # Neighbouring work-items write parts of one word.
            is_atomic = any(name == "status" or _ITEM_BYTES[self._tensors[name]] < 4 for name in written)
            access = "read_write" if written else "read"
            word = "atomic<u32>" if is_atomic else "u32"
            lines.append(f"@group(0) @binding({number + 1}) var<storage, {access}> {buffer}: array<{word}>;")
            for name in names:
                lines.append(_reader(name, self._tensors[name], buffer, is_atomic))
                if name in written:
                    lines.append(_writer(name, self._tensors[name], buffer, is_atomic))
            if "status" in written:
                lines.append(_REPORT.format(buffer=buffer))
            writes.append(bool(written))
        if has_alarm:
            writes.append(True)
        text = "\n".join(lines)
        return Shader("\n".join([text, *definitions_for(text), ""]), tuple(writes))


def _place(name: str, ctype: str) -> str:
    """Defines `at`, the element's first word, and for a narrow one `shift`, its first bit in that."""
    size = _ITEM_BYTES[ctype]
    if size >= 4:
        return f"let at = (given.{name} >> 2u) + index{' * 2' if size == 8 else ''};"
    return f"let byte = u32(given.{name} + index * {size}); let at = byte >> 2u; let shift = (byte & 3u) * 8u;"


def _reader(name: str, ctype: str, buffer: str, is_atomic: bool) -> str:
    low, high = (f"atomicLoad(&{buffer}[{at}])" if is_atomic else f"{buffer}[{at}]" for at in ("at", "at + 1"))
    bits = 8 * _ITEM_BYTES[ctype]
    if ctype in WIDES:
        element = f"vec2u({low}, {high})"
    elif bits == 32:
        element = f"bitcast<{WGSL_TYPES[ctype]}>({low})"
    elif ctype.startswith("u"):
        element = f"i32(({low} >> shift) & {2**bits - 1}u)"
    else:
        element = f"i32({low} << ({32 - bits}u - shift)) >> {32 - bits}u"
    return f"fn read_{name}(index: i32) -> {WGSL_TYPES[ctype]} {{ {_place(name, ctype)} return {element}; }}"


def _writer(name: str, ctype: str, buffer: str, is_atomic: bool) -> str:
    mask = 2 ** (8 * _ITEM_BYTES[ctype]) - 1
    if _ITEM_BYTES[ctype] < 4:
        body = f"atomicAnd(&{buffer}[at], ~({mask}u << shift)); atomicOr(&{buffer}[at], (u32(x) & {mask}u) << shift);"
    else:
        words = {"at": "x.x", "at + 1": "x.y"} if ctype in WIDES else {"at": "bitcast<u32>(x)"}
        store = "atomicStore(&{}[{}], {});" if is_atomic else "{}[{}] = {};"
        body = " ".join(store.format(buffer, at, word) for at, word in words.items())
    return f"fn write_{name}(index: i32, x: {WGSL_TYPES[ctype]}) {{ {_place(name, ctype)} {body} }}"
