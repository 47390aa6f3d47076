"""Spells out instructions. The driver refuses many of them, and our executor lacks many others."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

_WORDS = "{u32,s32,u64,s64}"
_INTEGERS = "{u16,s16,u32,s32,u64,s64}"
_BITS = "{b16,b32,b64}"
_HALVES = "{f16,bf16,f16x2,bf16x2}"
_SCALARS = "{u8,s8,u16,s16,u32,s32,u64,s64,f16,bf16,f32,f64}"
_ROUNDING = "{,.rn,.rz,.rm,.rp}"
_RELATIONS = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"

# Braces list alternatives. `<type>` is a source and `<=type>` a result, where T is the first
# opcode's last type, S the one before, and W twice as wide as T. `[cell]` holds the first source.
_FORMS = (
    f"{{add,sub,mul.lo,mul.hi,div,rem,min,max}}.{_INTEGERS} <=T>, <T>, <T>",
    "{add,min,max,min.relu,max.relu}.{u16x2,s16x2} <=T>, <T>, <T>",
    "{min,max}.relu.s32 <=T>, <T>, <T>",
    f"{{neg,abs}}.{_INTEGERS} <=T>, <T>",
    f"mad.{{lo,hi}}.{_INTEGERS} <=T>, <T>, <T>, <T>",
    "mul.wide.{u16,s16,u32,s32} <=W>, <T>, <T>",
    "mad.wide.{u16,s16,u32,s32} <=W>, <T>, <T>, <W>",
    "{and,or,xor}.{pred,b16,b32,b64} <=T>, <T>, <T>",
    "not.{pred,b16,b32,b64} <=T>, <T>",
    f"{{shl,shr}}.{_BITS} <=T>, <T>, <u32>",
    f"shr.{_INTEGERS} <=T>, <T>, <u32>",
    "{popc,clz}.{b32,b64} <=u32>, <T>",
    "brev.{b32,b64} <=T>, <T>",
    f"bfind{{,.shiftamt}}.{_WORDS} <=u32>, <T>",
    f"bfe.{_WORDS} <=T>, <T>, <u32>, <u32>",
    "bfi.{b32,b64} <=T>, <T>, <T>, <u32>, <u32>",
    "{shf.l.wrap,shf.r.wrap,shf.l.clamp,shf.r.clamp,prmt}.b32 <=T>, <T>, <T>, <T>",
    "bmsk.clamp.b32 <=T>, <T>, <T>",
    "lop3.b32 <=T>, <T>, <T>, <T>, {0x1b,0x6a,0xe8}",
    f"selp.{_BITS} <=T>, <T>, <T>, <pred>",
    "add.cc.u32 <=T>, <T>, <T>; addc.cc.u32 <=T>, <T>, <T>; addc.u32 <=T>, 0, 0",
    "sub.cc.u32 <=T>, <T>, <T>; subc.cc.u32 <=T>, <T>, <T>; subc.u32 <=T>, 0, 0",
    "add.cc.u64 <=T>, <T>, <T>; addc.u64 <=T>, <T>, <T>",
    "sub.cc.s64 <=T>, <T>, <T>; subc.s64 <=T>, <T>, <T>",
    "mad.{lo,hi}.cc.{u32,s32} <=T>, <T>, <T>, <T>; madc.{lo,hi}.u32 <=T>, <T>, <T>, 0",
    "mad.{lo,hi}.cc.{u64,s64} <=T>, <T>, <T>, <T>; madc.{lo,hi}.u64 <=T>, <T>, <T>, 0",
    f"{{add,sub,mul,div}}{_ROUNDING}{{,.ftz}}{{,.sat}}.{{f32,f64}} <=T>, <T>, <T>",
    f"fma{_ROUNDING}{{,.ftz}}{{,.sat}}.{{f32,f64}} <=T>, <T>, <T>, <T>",
    f"{{rcp,sqrt}}{_ROUNDING}{{,.ftz}}.{{f32,f64}} <=T>, <T>",
    "{min,max,copysign}{,.ftz}{,.NaN}.{f32,f64} <=T>, <T>, <T>",
    f"{{min,max}}{{,.ftz}}{{,.NaN}}.xorsign.abs.{{f32,{_HALVES[1:]} <=T>, <T>, <T>",
    "testp.notanumber.{f32,f64} <=pred>, <T>",
    "{neg,abs}{,.ftz}.{f32,f64} <=T>, <T>",
    "{ex2,lg2,tanh,sin,cos,rsqrt,rcp,sqrt}.approx{,.ftz}.{f32,f64} <=T>, <T>",
    "div.{approx,full}{,.ftz}.f32 <=T>, <T>, <T>",
    f"{{add,sub,mul,min,max}}{{,.rn,.ftz,.sat,.NaN}}.{_HALVES} <=T>, <T>, <T>",
    f"fma.rn{{,.ftz,.sat,.relu}}.{_HALVES} <=T>, <T>, <T>, <T>",
    f"{{neg,abs,ex2.approx,tanh.approx}}{{,.ftz}}.{_HALVES} <=T>, <T>",
    f"setp.{{eq,ne,lt,le,gt,ge}}.{_INTEGERS} <=pred>, <T>, <T>",
    f"setp.{_RELATIONS}.{{f16,bf16,f32,ftz.f32,f64}} <=pred>, <T>, <T>",
    f"setp.{_RELATIONS}.{{f16x2,bf16x2}} <=pred>|<=pred>, <T>, <T>",
    f"set.{_RELATIONS}.{{f16x2.f16x2,bf16x2.bf16x2,u32.f16x2,u32.bf16x2}} <=S>, <T>, <T>",
    f"cvt{{,.rn,.rz,.rni,.rzi,.rmi,.rpi}}{{,.ftz}}{{,.sat}}.{_SCALARS}.{_SCALARS} <=S>, <T>",
    "cvt.{rn,rna,rz}.tf32.f32 <=S>, <T>",
    "cvt.{rn,rz}{,.relu}{,.satfinite}.{f16x2,bf16x2,e4m3x2,e5m2x2}.f32 <=S>, <T>, <T>",
    "cvt.rn.satfinite.{e4m3x2,e5m2x2}.f16x2 <=S>, <T>",
    "cvt.rn.f16x2.{e4m3x2,e5m2x2} <=S>, <T>",
    "cvt.pack.sat.{u8,s8,u4,s4}.s32.b32 <=T>, <S>, <S>, <T>",
    "movmatrix.sync.aligned.m8n8.trans.b16 <=b32>, <b32>",
    "shfl.sync.{up,down,bfly,idx}.b32 <=T>|<=pred>, <T>, <T>, <T>, -1",
    "vote.sync.{all.pred,any.pred,ballot.b32} <=T>, <pred>, -1",
    "match.any.sync.{b32,b64} <=b32>, <T>, -1",
    "redux.sync.{add,min,max,and,or,xor}.{u32,s32,b32} <=T>, <T>, -1",
    "atom{,.global}.{add,min,max,and,or,xor,exch,inc,dec}.{u32,s32,u64,s64,b32,b64,f32,f64} "
    "<=T>, [cell], <T>",
    f"atom.global.add.noftz.{_HALVES} <=T>, [cell], <T>",
    f"atom.global.cas.{_BITS} <=T>, [cell], <T>, <T>",
)
# Each factor's type, with what one register holds of it, and the sum's type.
FACTORS = {
    "f16": ("f16x2", "f32"),
    "bf16": ("bf16x2", "f32"),
    "tf32": ("tf32", "f32"),
    "e4m3": ("e4m3x4", "f32"),
    "e5m2": ("e5m2x4", "f32"),
    "s8": ("s8x4", "s32"),
    "u8": ("u8x4", "s32"),
}


@dataclass(frozen=True)
class Instruction:
    name: str
    text: str
    """Its operands are `%v0` and so on."""
    types: tuple[str, ...]
    results: tuple[int, ...]
    sources: tuple[int, ...]


def bits_of(kind: str) -> int:
    """The width of the register that holds this type."""
    if kind.startswith("e") or kind == "pred":
        return 32 if kind.endswith("x4") else 16
    width, _, count = kind.lstrip("bfstu").partition("x")
    return max(int(width) * int(count or 1), 16)


def instructions() -> Iterator[Instruction]:
    for form in _FORMS:
        parts = [
            part.split(",") if i % 2 else [part] for i, part in enumerate(re.split("[{}]", form))
        ]
        yield from (_parse("".join(choice)) for choice in itertools.product(*parts))
    for (kind, (word, total)), count in itertools.product(FACTORS.items(), (1, 2)):
        depth = 4 * count * int(word.partition("x")[2] or 1)
        vectors = ([f"<={total}>"] * 4, [f"<{word}>"] * 2 * count, [f"<{word}>"] * count)
        operands = ", ".join("{" + ", ".join(each) + "}" for each in (*vectors, [f"<{total}>"] * 4))
        for limit in ("", ".satfinite"):
            types = f"{limit}.{total}.{kind}.{kind}.{total}"
            yield _parse(f"mma.sync.aligned.m16n8k{depth}.row.col{types} {operands}")


def _parse(statement: str) -> Instruction:
    *_, before, last = statement.split()[0].split(".")
    types: list[str] = []
    results: list[int] = []
    sources: list[int] = []
    if "[cell]" in statement:
        types, results, sources = [last], [0], [0]

    def number(operand: re.Match[str]) -> str:
        kind = {"T": last, "S": before}.get(operand[2], operand[2])
        (results if operand[1] else sources).append(len(types))
        types.append(f"{last[0]}{2 * bits_of(last)}" if kind == "W" else kind)
        return f"%v{len(types) - 1}"

    text = re.sub(r"<(=?)(\w+)>", number, statement)
    name = "+".join(each.split()[0] for each in statement.split(";"))
    return Instruction(name, text, tuple(types), tuple(results), tuple(sources))


def kernel_for(instruction: Instruction) -> str:
    """Each thread has a row, with eight bytes for each operand."""
    lines = []
    for index, kind in enumerate(instruction.types):
        lines.append(f".reg .{kind if kind == 'pred' else f'b{bits_of(kind)}'} %v{index};")
    for index in instruction.sources:
        kind, place = instruction.types[index], f"[%row+{8 * index}]"
        if kind == "pred":
            lines.append(f"ld.global.b32 %word, {place}; setp.ne.b32 %v{index}, %word, 0;")
        else:
            lines.append(f"ld.global.b{bits_of(kind)} %v{index}, {place};")
    lines.append(instruction.text.replace("[cell]", "[%row]") + ";")
    for index in sorted({*instruction.results} - {*instruction.sources}):
        kind, place = instruction.types[index], f"[%row+{8 * index}]"
        if kind == "pred":
            lines.append(f"selp.b32 %word, 1, 0, %v{index}; st.global.b32 {place}, %word;")
        else:
            lines.append(f"st.global.b{bits_of(kind)} {place}, %v{index};")
    body = "\n".join(lines)
    return f"""
.version 8.7
.target sm_90a
.address_size 64
.visible .entry one(.param .u64 rows)
{{
.reg .b64 %row;
.reg .b32 %word, %block;
ld.param.u64 %row, [rows];
mov.u32 %word, %tid.x;
mov.u32 %block, %ctaid.x;
mad.lo.u32 %word, %block, 32, %word;
mad.wide.u32 %row, %word, {8 * len(instruction.types)}, %row;
{body}
ret;
}}
"""
