"""Instructions that work on shared memory, in each layout: wgmma, TMA, and stores to a cluster."""

from __future__ import annotations

import itertools
import math

import numpy as np
import pytest

from ci.maintain.executor_on_card import operands
from ci.maintain.executor_on_card.both import on_both  # noqa: F401
from ci.maintain.executor_on_card.instructions import FACTORS
from tests.support.executor_driver import Array, launch, tensor_map

BYTES = 1 << 15
SUMMED = ("u32", "s32", "f16", "bf16", "f32")
# Each of two blocks copies its half of `staged` to %shared, does the work, and copies it back.
# A thread's %v0 to %v3 start as its first 16 bytes. %peer and %told are the other block's.
_KERNEL = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry one(.param .u64 staged, .param .u64 far, .param .u64 map)
{
.shared .align 1024 .b8 room[32768];
.shared .align 8 .b64 barrier;
.reg .b64 %staged, %far, %map, %left, %right, %wide<2>;
.reg .b32 %thread, %block, %shared, %own, %at, %full, %peer, %told, %v<4>, %d<64>;
.reg .pred %first, %leader, %p;
ld.param.u64 %staged, [staged]; ld.param.u64 %far, [far]; ld.param.u64 %map, [map];
mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %shared, room; mov.u32 %full, barrier;
setp.eq.u32 %first, %thread, 0;
or.b32 %at, %thread, %block; setp.eq.u32 %leader, %at, 0;
xor.b32 %at, %block, 1;
mapa.shared::cluster.u32 %peer, %shared, %at; mapa.shared::cluster.u32 %told, %full, %at;
mad.wide.u32 %staged, %block, 32768, %staged; mad.wide.u32 %staged, %thread, 16, %staged;
mad.lo.u32 %own, %thread, 16, %shared;
COPY_IN
@%first mbarrier.init.shared.b64 [%full], 1;
@%first mbarrier.arrive.expect_tx.shared.b64 _, [%full], AWAITED;
fence.proxy.async;
barrier.cluster.arrive; barrier.cluster.wait;
WORK;
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p, [%full], 0;
@!%p bra AGAIN;
barrier.cluster.arrive; barrier.cluster.wait;
COPY_OUT
ret;
}
"""
_V = "{%v0, %v1, %v2, %v3}"
_COMPLETES = "mbarrier::complete_tx::bytes"


def run(
    work: str, staged: Array, far: Array | int = 0, mapped: Array | int = 0, awaited: int = 0
) -> None:
    places = [(f"[%staged+{at}]", f"[%own+{at}]") for at in reversed(range(0, BYTES, 2048))]
    load = "".join(f"ld.global.v4.b32 {_V}, {a}; st.shared.v4.b32 {b}, {_V};\n" for a, b in places)
    save = "".join(f"ld.shared.v4.b32 {_V}, {b}; st.global.v4.b32 {a}, {_V};\n" for a, b in places)
    ptx = _KERNEL.replace("COPY_IN", load).replace("COPY_OUT", save)
    ptx = ptx.replace("AWAITED", str(awaited)).replace("WORK", work)
    before = [np.copy(each) for each in (staged, far)]
    shape = {"grid": (2, 1, 1), "cluster": (2, 1, 1), "block": (128, 1, 1)}
    assert launch(ptx, "one", staged, far, mapped, **shape) == "finished"  # type: ignore[arg-type]
    assert not all(map(np.array_equal, before, (staged, far)))


def words(kind: str, position: int) -> Array:
    """These are edge values and others, for both blocks. All are finite."""
    packed = f"{kind}x2" if kind.endswith("f16") else kind
    bits = operands.source(packed, position)[:: operands.ROWS * 2 // BYTES].astype(np.uint32)
    if operands.float_type(kind):
        bits[~np.isfinite(operands.numbers_in(bits, packed)).all(axis=1)] = 0
    return bits


def listed(name: str, count: int) -> str:
    return "{" + ", ".join(f"%{name}{index}" for index in range(count)) + "}"


@pytest.mark.parametrize("columns", [8, 128])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(
    ("kind", "left", "right"),
    [
        (kind, left, right)
        for kind in FACTORS
        for left, right in itertools.product(("registers", "rows", "columns"), ("rows", "columns"))
        if kind.endswith("f16") or "columns" not in (left, right)
    ],
)
def test_wgmma(kind: str, left: str, right: str, swizzle: int, columns: int) -> None:
    word, total = FACTORS[kind]
    depth, sums = 8 * int(word.partition("x")[2] or 1), listed("d", columns // 2)
    layout = {128: 1, 64: 2, 32: 3}[swizzle] << 62 | swizzle // 2 << 32 | swizzle << 16
    flags = ["1", "1"] if total == "f32" else []
    if kind.endswith("f16"):
        flags += [str(int(each == "columns")) for each in (left, right) if each != "registers"]

    def product(accumulates: int) -> str:
        factor = _V if left == "registers" else "%left"
        rest = ", ".join([sums, factor, "%right", str(accumulates), *flags])
        return f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{total}.{kind}.{kind} {rest};"

    work = f"""
        and.b32 %at, %shared, 0x3ffff; shr.u32 %at, %at, 4; cvt.u64.u32 %left, %at;
        or.b64 %left, %left, {layout:#x}; add.u64 %right, %left, {BYTES // 2 >> 4};
        wgmma.fence.sync.aligned; {product(0)} {product(1)}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 0;
        mad.lo.u32 %at, %thread, 256, %shared
    """
    work += "".join(f"; st.shared.b32 [%at+{4 * i}], %d{i}" for i in range(columns // 2))
    run(work, operands.exact_factor(word, 0)[-BYTES // 2 :].astype(np.uint32))


@pytest.mark.parametrize("start", [0, 16, -16], ids="from {}".format)
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("axes", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("how", ["load", "multicast", "store"])
def test_tma(how: str, axes: int, swizzle: int, start: int) -> None:
    """The box overhangs the tensor wherever it does not start at 0."""
    if how == "store" and start < 0:
        pytest.skip("a store may not start before its tensor")
    box = ((swizzle or 48) // 2, 9, 2, 3, 2)[:axes]
    mapped = tensor_map(1, "u16", (box[0] + 8, *box[1:]), box, swizzle)
    tensor = "[%map, {" + ", ".join(map(str, [start, *[start // 16] * (axes - 1)])) + "}]"
    copy = f"cp.async.bulk.tensor.{axes}d"
    loads = f"{copy}.shared::cluster.global.{_COMPLETES}"
    work = {
        "load": f"@%first {loads} [%shared], {tensor}, [%full]",
        "multicast": f"@%leader {loads}.multicast::cluster [%shared], {tensor}, [%full], 3",
        "store": f"@%leader {copy}.global.shared::cta.bulk_group {tensor}, [%shared]",
    }[how]
    run(work, words("u32", 0), words("u32", 1), mapped, 0 if how == "store" else 2 * math.prod(box))


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("kind", SUMMED)
def test_bulk_sums(kind: str, is_mapped: bool) -> None:
    is_half = kind.endswith("f16")
    shape = (128 if is_half else 64, 128)
    where = "global.shared::cta.add.bulk_group"
    if is_mapped:
        work = f"tensor.2d.{where} [%map, {{0, 0}}], [%shared]"
    else:
        work = f"{where}{'.noftz' * is_half}.{kind} [%far], [%shared], {BYTES}"
    mapped = tensor_map(1, kind, shape, shape, 0)
    run(f"@%leader cp.reduce.async.bulk.{work}", words(kind, 0), words(kind, 1), mapped)


@pytest.mark.parametrize("form", ["v2.f32", "v4.f32", "noftz.v2.f16x2", "noftz.v4.bf16x2"])
def test_atomic_sums_of_vectors(form: str) -> None:
    *_, width, kind = form.split(".")
    values, kind = listed("v", int(width[1])), kind.removesuffix("x2")
    work = f"""
        mad.lo.u32 %at, %block, 128, %thread; mad.wide.u32 %far, %at, 16, %far;
        atom.global.add.{form} {values}, [%far], {values}; st.shared.v4.b32 [%own], {_V}
    """
    run(work, words(kind, 0), words(kind, 1))


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_fragments(count: int, transposed: str) -> None:
    form, values = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16", listed("v", count)
    work = f"""
        stmatrix.{form} [%own+2048], {values}; ldmatrix.{form} {values}, [%own+4096];
        st.shared.v4.b32 [%own], {_V}
    """
    run(work, words("u32", 0))


@pytest.mark.parametrize(
    ("work", "awaited"),
    [
        (f"st.async.shared::cluster.{_COMPLETES}.b32 [%at], %v0, [%told]", 4),
        (f"st.async.shared::cluster.{_COMPLETES}.b64 [%at], %wide0, [%told]", 8),
        (f"st.async.shared::cluster.{_COMPLETES}.v4.b32 [%at], {_V}, [%told]", 16),
        (f"st.async.shared::cluster.{_COMPLETES}.v2.b64 [%at], {{%wide0, %wide1}}, [%told]", 16),
        (
            f"cp.async.bulk.shared::cluster.shared::cta.{_COMPLETES} "
            "[%at], [%own+4096], 16, [%told]",
            16,
        ),
        (f"st.shared::cluster.v4.b32 [%at], {_V}", 0),
        (f"ld.shared::cluster.v4.b32 {_V}, [%at]; st.shared.v4.b32 [%own+2048], {_V}", 0),
        ("red.shared::cluster.add.u32 [%peer], %v0", 0),
        ("atom.shared::cluster.max.s32 %v0, [%at], %v1; st.shared.b32 [%own+2048], %v0", 0),
    ],
)
def test_the_other_blocks_memory(work: str, awaited: int) -> None:
    before = (
        "mad.lo.u32 %at, %thread, 16, %peer; mov.b64 %wide0, {%v0, %v1}; mov.b64 %wide1, {%v2, %v3}"
    )
    staged = np.random.default_rng(0).integers(2**32, size=BYTES // 2, dtype=np.uint32)
    run(f"{before}; {work}", staged, awaited=128 * awaited)
