"""The PTX executor's instructions of one lane, against Python, NumPy and torch."""

import functools
import itertools
import operator

import numpy as np
import pytest
import torch

from tests.support.executor_driver import launch

KERNEL = """
.entry one(.param .u64 rows)
{{
  .reg .b64 %address, %offset, %d, %a, %b, %c;
  .reg .b32 %thread, %r<4>;
  .reg .pred %p, %q;
  ld.param.u64 %address, [rows];
  mad.lo.u32 %thread, %ctaid.x, 32, %tid.x;
  mul.wide.u32 %offset, %thread, 32;
  add.u64 %address, %address, %offset;
  ld.global.v4.u64 {{%d, %a, %b, %c}}, [%address];
  {};
  st.global.u64 [%address], %d;
}}
"""
EDGES = (0, 1, 2, 7, 31, 32, 33, 64, 0x7FFF, 0x8000, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)
EDGES += (0x9E3779B97F4A7C15,)
FLOATS = (0.0, -0.0, 1.0, -1.5, 0.3, 2.5, 1e-40, -77.7, 1e30, 3e38, np.inf, -np.inf, np.nan)


def compute(statement, *sources):
    """The bits of %d, for each row of sources."""
    count = len(sources[0])
    rows = np.zeros((-(-count // 32) * 32, 4), np.uint64)
    for column, source in enumerate(sources, 1):
        rows[:count, column] = source.view(f"u{source.itemsize}")
    ending = launch(KERNEL.format(statement), "one", rows, grid=(len(rows) // 32, 1, 1))
    return rows[:count, 0].copy() if ending == "finished" else ending


def apply(opcode, *sources):
    return compute(f"{opcode} %d, " + ", ".join(["%a", "%b", "%c"][: len(sources)]), *sources)


def grid_of(values, count, dtype):
    return np.array(list(itertools.product(values, repeat=count)), dtype).T.copy()


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "min": min,
    "max": max,
    "div": lambda a, b: quotient(a, b) if b else -1,
    "rem": lambda a, b: a - b * quotient(a, b) if b else -1,
}


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integers(kind):
    bits = int(kind[1:])
    dtype = f"{'i' if kind[0] == 's' else 'u'}{bits // 8}"
    raw = grid_of(EDGES, 2, np.uint64)
    a, b = (each.astype(dtype).tolist() for each in raw)
    amounts = [min(amount, 99) for amount in raw[1].astype(np.uint32).tolist()]
    expected = {name: map(function, a, b) for name, function in INTEGER.items()}
    expected["mul.hi"] = (x * y >> bits for x, y in zip(a, b, strict=True))
    expected["shr"] = map(operator.rshift, a, amounts)
    expected["shl"] = map(operator.lshift, a, amounts)
    for name, values in expected.items():
        got = apply(f"{name}.{kind}", *raw).astype(f"u{bits // 8}")
        assert got.tolist() == [value % 2**bits for value in values], name
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        got = compute(f"setp.{name}.{kind} %p, %a, %b; selp.b64 %d, 1, 0, %p", *raw)
        assert got.tolist() == list(map(getattr(operator, name), a, b)), name
    assert apply(f"cvt.s64.{kind}", raw[0]).tolist() == [value % 2**64 for value in a]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("mul.wide.s32 %d, -2, 0x7fffffff", 2**64 - 0xFFFFFFFE),
        ("mad.wide.u32 %d, 0xffffffff, 2, 3", 0x200000001),
        ("cvt.s32.s8 %d, 0x80", 2**64 - 128),
        ("prmt.b32 %d, 0x33221180, 0x77665544, 0x7184", 0x7711FF44),
        ("lop3.b32 %d, 0xf0, 0xcc, 0xaa, 0x6a", 0x6A),
        ("bfe.u32 %d, 0xabcd1234, 28, 8", 0xA),
        ("bfe.s64 %d, 0xf0, 4, 4", 2**64 - 1),
        ("bfi.b32 %d, 0xff, 0x1000, 4, 4", 0x10F0),
        ("shf.l.wrap.b32 %d, 0x80000000, 1, 33", 3),
        ("shf.r.wrap.b32 %d, 2, 1, 1", 0x80000001),
        ("max.relu.s32 %d, -3, -7", 0),
        ("max.relu.s32 %d, -3, 7", 7),
        ("min.relu.s32 %d, -3, 7", 0),
        ("min.s32.relu %d, 3, 7", 3),
        ("popc.b64 %d, 0xf0000000f", 8),
        ("clz.b32 %d, 0x100", 23),
        ("mov.b64 {%r0, %r1}, 0x100000002; mov.b64 %d, {%r1, %r0}", 0x200000001),
        ("mov.b32 {%r0, %r1}, 0x10002; mov.b32 %d, {%r1, %r0}", 0x20001),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000; cvt.u64.u32 %d, %r0", 2**31 - 1),
        ("cvt.rni.u32.f32 %d, 0f40200000", 2),
        ("cvt.rzi.u32.f32 %d, 0f7FC00000", 0),
        ("cvt.rzi.u64.f32 %d, 0f7FC00000", 2**63),
        ("cvt.rzi.u32.f64 %d, 0d7FF8000000000000", 2**31),
        ("cvt.rn.bf16x2.f32 %d, 0f3F800000, 0f40000000", 0x3F804000),
        ("fma.rn.f16x2 %d, 0x3c004000, 0x40004200, 0x3c003c00", 0x42004700),
        ("mul.ftz.f32 %d, 0f80800000, 0f3F000000", 0x80000000),
        ("setp.eq.u32 %p, 1, 1; @!%p mov.b64 %d, 5; @%p add.u64 %d, %d, 2", 2),
    ],
)
def test_single_results(statement, expected):
    assert compute(statement, np.zeros(1, np.uint64)).tolist() == [expected]


@pytest.mark.parametrize(
    "row",
    [
        "mul.ftz.f32 800000 3f7fffff 0",
        "mul.rm.ftz.f32 3f7fffff 80800000 80000000",
        "div.rn.ftz.f32 3f7fffff fe800000 80000000",
        "div.approx.ftz.f32 3f7fffff 7e800000 0",
        "div.approx.f32 33000000 1 7d800000",
        "add.rm.f32 3fc00000 bfc00000 80000000",
        "fma.rm.f32 c3000000 0 0 80000000",
        "fma.rn.f16x2 80013801 5f005bff 80000401 81c05801",
        "fma.rn.bf16x2 4700cf01 477f3fc0 7f7f3300 7f7fcf41",
        "fma.rn.bf16x2 df80 5f81 7e81 ff42",
        "rcp.approx.ftz.f64 7fefffffffffffff 0",
        "rsqrt.approx.ftz.f64 800fffffffffffff fff0000000000000",
        "cvt.rn.f16.f64 40effdffffffffff 7bff",
        "cvt.rn.bf16.f64 3ecad00000000001 3657",
        "cvt.rn.bf16.s32 8e400001 cee3",
        "cvt.rn.bf16.u64 de80000000000001 5f5f",
        "cvt.rz.ftz.bf16.f32 807fffff 8000",
        "cvt.rna.tf32.f32 ff800001 ff800000",
        "bfe.u64 ffffffff80000000 1 80000001 7fffffffc0000000",
        "bfe.s64 ffffffff80000000 101 ffffffc1 ffffffffffffffff",
        "bfi.b64 ffffffffffffffe1 8000000000000001 1 101 ffffffffffffffc3",
    ],
)
def test_what_an_h100_answered(row):
    opcode, *sources, answer = row.split()
    statement = f"{opcode} %d, " + ", ".join(f"0x{each}" for each in sources)
    assert compute(statement, np.zeros(1, np.uint64)).tolist() == [int(answer, 16)]


@pytest.mark.parametrize(("kind", "dtype"), [("u16x2", np.uint16), ("s16x2", np.int16)])
def test_pairs_of_integers(kind, dtype):
    a, b = grid_of(EDGES, 2, np.uint64).astype(dtype)
    expected = {"add": a + b, "min": np.minimum(a, b), "max": np.maximum(a, b)}
    if kind == "s16x2":
        expected |= {f"{name}.relu": expected[name].clip(0) for name in ("min", "max")}
    for name, values in expected.items():
        got = apply(f"{name}.{kind}", a.view(np.uint32), b.view(np.uint32))
        assert (got.astype(np.uint32).view(dtype) == values).all(), name


BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
COMBINING = {"add": operator.add, "min": min, "max": max, **BITWISE}


@pytest.mark.parametrize("kind", ["u32", "s32"])
def test_each_group_of_lanes_is_reduced_by_itself(kind):
    values = np.random.default_rng(0).integers(2**32, size=32).astype(np.uint32) | 0x10
    members = np.repeat(np.array([0x1F, ~0x1F]).astype(np.uint32), [5, 27])
    numbers = values.view("i4" if kind == "s32" else "u4").tolist()
    for name, function in COMBINING.items():
        got = apply(f"redux.sync.{name}.{'b32' if name in BITWISE else kind}", values, members)
        few, many = (functools.reduce(function, part) for part in (numbers[:5], numbers[5:]))
        assert got.astype(np.uint32).tolist() == [few % 2**32] * 5 + [many % 2**32] * 27, name


def test_a_reduction_of_floats_keeps_nan_only_if_asked():
    values = np.array([np.nan, *range(-15, 16)], np.float32)
    for name, expected in {"min": -15, "max": 15, "max.NaN": np.nan}.items():
        got = compute(f"redux.sync.{name}.f32 %d, %a, -1", values)
        assert same(got, np.full(32, expected, np.float32)), name


def atomically(opcode, kind, *sources):
    """What memory holds after an atomic on the first source, and what the atomic returned."""
    statement = f"atom.{opcode}.{kind} %d, [%address+8], %b" + ", %c" * (len(sources) - 2)
    after = compute(f"{statement}; ld.global.gpu.acquire.b64 %d, [%address+8]", *sources)
    return after, compute(statement, *sources)


@pytest.mark.parametrize("kind", ["u32", "s32", "u64", "s64"])
def test_atomics_on_integers(kind):
    bits = int(kind[1:])
    raw = grid_of(EDGES, 2, np.uint64).astype(f"u{bits // 8}")
    a, b = raw.view(f"{'i' if kind[0] == 's' else 'u'}{bits // 8}").tolist()
    functions = {**COMBINING, "exch": lambda _, y: y, "cas": lambda x, y: 5 if x == y else x}
    if kind[0] == "u":
        functions["inc"] = lambda x, y: 0 if x >= y else x + 1
        functions["dec"] = lambda x, y: y if x == 0 or x > y else x - 1
    for name, function in functions.items():
        sources = [*raw, np.full_like(raw[0], 5)] if name == "cas" else raw
        after, returned = atomically(f"global.gpu.acq_rel.{name}", kind, *sources)
        assert after.tolist() == [value % 2**bits for value in map(function, a, b)], name
        assert (returned.astype(raw.dtype) == raw[0]).all(), name


@np.errstate(all="ignore")
def test_atomic_sums_of_floats():
    a, b = grid_of(FLOATS, 2, np.float32)
    after, returned = atomically("relaxed.sys.add", "f32", a, b)
    flushed_a, flushed_b = (np.where(abs(each) < 1e-38, 0, each) for each in (a, b))
    assert same(after, flushed_a + flushed_b)
    assert same(returned, a)
    pairs = np.array([[1, 2], [30, 40]], np.float32).view(np.uint64)
    statement = (
        "mov.b64 {%r0, %r1}, %b; atom.global.add.v2.f32 {%r1, %r0}, [%address+8], {%r0, %r1};"
        "red.global.add.v2.f32 [%address+8], {%r0, %r1}; ld.global.b64 %d, [%address+8]"
    )
    assert compute(statement, *pairs).view(np.float32).tolist() == [1 + 30 + 2, 2 + 40 + 1]


def same(bits, expected):
    got = bits.astype(f"u{expected.itemsize}").view(expected.dtype)
    return np.array_equal(got, expected, equal_nan=True)


@np.errstate(all="ignore")
def test_floats():
    a, b = grid_of(FLOATS, 2, np.float32)
    exact = {"add": a + b, "sub": a - b, "mul": a * b, "div.rn": a / b}
    for name, expected in {**exact, "max": np.fmax(a, b), "min": np.fmin(a, b)}.items():
        assert same(apply(f"{name}.f32", a, b), expected), name
    relations = {"lt": a < b, "geu": ~(a < b), "ne": (a < b) | (a > b), "neu": a != b}
    for name, expected in relations.items():
        assert same(compute(f"setp.{name}.f32 %p, %a, %b; selp.b64 %d, 1, 0, %p", a, b), expected)


@pytest.mark.parametrize(
    ("name", "function"), [("ex2", np.exp2), ("tanh", np.tanh), ("lg2", np.log2)]
)
@np.errstate(all="ignore")
def test_approximations(name, function):
    values = np.array(
        [*FLOATS, *np.linspace(-170, 140, 9999), *np.linspace(-1, 1, 999)], np.float32
    )
    got = apply(f"{name}.approx.f32", values).astype(np.uint32).view(np.float32)
    assert np.allclose(got, function(values), rtol=2e-6, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("f16", torch.float16),
        ("bf16", torch.bfloat16),
        ("e4m3", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
    ],
)
def test_every_small_float_and_every_tie(kind, dtype):
    is_byte = dtype.itemsize == 1
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    values = torch.from_numpy(codes).view(dtype).float()
    widen = f"cvt.rn.f16x2.{kind}x2 %a, %a; cvt.f32.f16" if is_byte else f"cvt.f32.{kind}"
    assert same(apply(widen, codes), values.numpy())

    ordered = values[values.isfinite()].sort().values
    ties = ordered[:-1] / 2 + ordered[1:] / 2
    wide = torch.cat([ordered, ties, ties * (1 + 1e-6), ties * (1 - 1e-6), ordered * 1.5])
    narrow = f"cvt.rn.satfinite.{kind}x2.f32 %d, %b, %a" if is_byte else f"cvt.rn.{kind}.f32 %d, %a"
    got = torch.from_numpy(compute(narrow, wide.numpy()).astype(codes.dtype)).view(dtype)
    expected = wide.clamp(ordered[0], ordered[-1]) if is_byte else wide
    assert torch.equal(got.float(), expected.to(dtype).float())


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("add.rz.f64 %d, %a, %b", "`add.rz.f64` with .rz"),
        ("add.sat.s32 %d, %a, %b", "`add.sat.s32` with .sat"),
        ("add.f32 %d, %a, %b, %c", "`add.f32` with so many operands"),
        ("atom.global.max.noftz.f16 %d, [%address], %a", "`atom.global.max.noftz.f16`"),
        ("mov.u32 %d, %clock", "`mov.u32` with the operand %clock"),
        ("cvt.rn.e2m1x2.f32 %d, %a", "`cvt.rn.e2m1x2.f32` with no .satfinite"),
        ("mov.f32 %d, 1.5", "the number 1.5"),
    ],
)
def test_nothing_is_guessed(statement, reason):
    assert compute(statement, np.zeros(1, np.uint64)) == f"unknown: {reason}"


@np.errstate(all="ignore")
def test_choices_of_three_and_with_nan():
    a, b, c = grid_of(FLOATS, 3, np.float32)
    assert same(apply("max.f32", a, b, c), np.fmax(np.fmax(a, b), c))
    assert same(apply("min.NaN.f32", a, b), np.minimum(a, b))
    a, b = a.astype(np.float16), b.astype(np.float16)
    assert same(apply("max.NaN.f16", a, b), np.maximum(a, b))
    values, bounds = (np.array(each, np.float32) for each in ([-9, -2, 2, 9, 9], [3, 3, 3, 3, -3]))
    assert same(apply("min.xorsign.abs.f32", values, bounds), np.float32([-3, -2, 2, 3, -3]))


@np.errstate(all="ignore")
def test_pairs_of_floats_and_mixed_widths():
    a, b = grid_of(FLOATS[:12], 2, np.float32)
    for name, expected in {"add": a + b, "sub": a - b, "mul": a * b}.items():
        pairs = apply(f"{name}.f32x2", a.view(np.uint64), b.view(np.uint64))
        assert same(pairs.view(np.uint32).astype(np.uint64), expected), name
    narrow = a.astype(np.float16)
    assert same(apply("sub.rn.f32.f16", narrow, b), narrow - b)


@pytest.mark.parametrize(
    ("mode", "steps"), [("rz", [0, -1, 0]), ("rm", [0, -1, 1]), ("rp", [1, 0, 0])]
)
def test_directed_rounding_sees_what_a_double_would_lose(mode, steps):
    a, tiny = np.array([1, 1, -1], np.float32), np.array([1e-30, -1e-30, -1e-30], np.float32)
    assert apply(f"add.{mode}.f32", a, tiny).astype(np.uint32).tolist() == [*a.view("u4") + steps]


def test_conversions_of_triton_and_its_library():
    values = np.array([1 + 2**-11, -1 - 2**-12, 1.999, 0.25], np.float32)
    assert same(apply("cvt.rna.tf32.f32", values[:2]), np.array([1 + 2**-10, -1], np.float32))
    assert same(apply("cvt.sat.f32.f32", values), values.clip(0, 1))
    assert apply("cvt.rz.bf16.f32", values)[2] & 0xFFFF == 0x3FFF


def test_conversions_that_saturate_or_stay_narrow():
    values = np.array([-300, -128.5, 2.5, 200], np.float32)
    assert apply("cvt.rni.sat.s8.f32", values).astype(np.int8).tolist() == [-128, -128, 2, 127]
    whole = values.astype(np.int32)
    assert apply("cvt.sat.u8.s32", whole).astype(np.uint8).tolist() == [0, 0, 2, 200]
    assert same(apply("cvt.rpi.f16.f16", values.astype(np.float16)), np.ceil(values).astype("f2"))


def test_finding_and_reversing_bits():
    words = np.array([0, 1, 6, 2**31], np.uint32)
    assert apply("bfind.u32", words).astype(np.int32).tolist() == [-1, 0, 2, 31]
    assert apply("bfind.shiftamt.u32", words).astype(np.int32).tolist() == [-1, 31, 29, 0]
    assert apply("brev.b32", words).astype(np.uint32).tolist() == [0, 2**31, 3 << 29, 1]


@pytest.mark.parametrize("bits", [32, 64])
def test_a_carry_passes_from_word_to_word(bits):
    a, b, c = (each.astype(f"u{bits // 8}") for each in grid_of(EDGES, 3, np.uint64))
    word = 2**bits
    expected = {
        "add.cc.u# %d, %a, %b; addc.u# %d, %c, 0": lambda a, b, c: c + (a + b) // word,
        "sub.cc.u# %d, %a, %b; subc.u# %d, %c, 0": lambda a, b, c: c - (a < b),
        "mad.lo.cc.u# %d, %a, %b, %c; madc.hi.u# %d, %a, %b, 0": lambda a, b, c: (a * b + c)
        // word,
        "mad.hi.u# %d, %a, %b, %c": lambda a, b, c: a * b // word + c,
    }
    for statement, rule in expected.items():
        rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
        found = compute(statement.replace("#", str(bits)), a, b, c).tolist()
        assert found == [rule(*row) % word for row in rows], statement


def test_masks_and_clamped_funnel_shifts():
    a, b, c = (each.astype(np.uint32) for each in grid_of(EDGES, 3, np.uint64))
    rows = list(zip(a.tolist(), b.tolist(), np.minimum(c, 32).tolist(), strict=True))
    assert apply("shf.l.clamp.b32", a, b, c).tolist() == [
        (high << 32 | low) << by >> 32 & 0xFFFFFFFF for low, high, by in rows
    ]
    assert apply("shf.r.clamp.b32", a, b, c).tolist() == [
        (high << 32 | low) >> by & 0xFFFFFFFF for low, high, by in rows
    ]
    assert apply("bmsk.clamp.b32", a, c).tolist() == [
        sum(1 << bit for bit in range(32) if start <= bit < start + n) for start, _, n in rows
    ]


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_halves_in_atomics_comparisons_and_approximations(name, dtype):
    a, b = torch.linspace(-3, 3, 128).to(dtype), torch.linspace(2, -1, 128).to(dtype)
    words = [each.view(torch.int32).numpy() for each in (a, b)]

    def halves(statement):
        return torch.from_numpy(compute(statement, *words).astype(np.int32)).view(dtype)

    add = "st.global.b32 [%address], %a; red.global.add.noftz.{} [%address], %b; "
    add += "ld.global.b32 %d, [%address]"
    assert torch.equal(halves(add.format(f"{name}x2")), a + b)
    only_low = torch.where(torch.arange(128) % 2 == 0, a + b, a)
    assert torch.equal(halves(add.format(name)), only_low)
    assert torch.equal(halves(f"set.lt.{name}x2.{name}x2 %d, %a, %b"), (a < b).to(dtype))
    both = f"setp.lt.{name}x2 %p|%q, %a, %b; selp.b32 %r0, 1, 0, %p; selp.b32 %r1, 1, 0, %q;"
    assert compute(both + "mov.b64 %d, {%r0, %r1}", *words).view("u4").tolist() == (a < b).tolist()
    torch.testing.assert_close(halves(f"tanh.approx.{name}x2 %d, %a"), a.tanh())


@pytest.mark.parametrize("value", [1.0, 1.0003, -0.3, 3e-6, 2047.75])
def test_stochastic_rounding_has_no_bias(value):
    random = np.arange(1 << 13, dtype=np.uint32) * 0x10001
    values = np.full(len(random), value, np.float32)
    pairs = apply("cvt.rs.f16x2.f32", values, -values, random).astype(np.uint32).view(np.float16)
    high, low = pairs[1::2].astype(float), pairs[::2].astype(float)
    step = abs(float(np.spacing(np.float16(value))))
    assert (high == -low).all()
    assert np.abs(high - value).max() < step
    assert high.mean() == pytest.approx(float(values[0]), abs=step / 2**13)


@pytest.mark.parametrize(("exponent", "mantissa"), [(2, 1), (2, 3), (3, 2)])
def test_floats_of_fewer_than_eight_bits(exponent, mantissa):
    name, slot = f"e{exponent}m{mantissa}x2", 4 if mantissa == 1 else 8
    codes = np.arange(1 << exponent + mantissa)
    power, fraction = codes >> mantissa, codes % (1 << mantissa) / (1 << mantissa)
    sizes = ((power > 0) + fraction) * 2.0 ** (np.maximum(power, 1) + 1 - (1 << exponent - 1))
    pairs = codes << slot | codes + len(codes)
    halves = apply(f"cvt.rn.f16x2.{name}", pairs).astype(np.uint32).view(np.float16)
    assert (halves.reshape(-1, 2) == np.stack([-sizes, sizes], 1)).all()
    ties = (sizes[1:] + sizes[:-1]) / 2
    values = np.concatenate([sizes, ties, ties * 1.01, [1e9, np.inf]]).astype(np.float32)
    nearest = np.concatenate([codes, codes[1:] & ~1, codes[1:], [codes[-1]] * 2])
    got = apply(f"cvt.rn.satfinite.{name}.f32", values, -values)
    assert got.tolist() == (nearest << slot | nearest + len(codes)).tolist()


def test_scales_that_are_powers_of_two():
    values = np.array([0, 2.0**-127, 1, 1.01, 0.75, 3e38, np.inf, np.nan], np.float32)
    up, down = (apply(f"cvt.{way}.satfinite.ue8m0x2.f32", values, values) for way in ("rp", "rz"))
    assert (up / 257).tolist() == [0, 0, 127, 128, 127, 254, 254, 255]
    assert (down / 257).tolist() == [0, 0, 127, 127, 126, 254, 254, 255]
    widened = apply("cvt.rn.bf16x2.ue8m0x2", np.array([127 << 8, 255 << 8 | 128]))
    assert widened.tolist() == [0x3F800040, 0x7FFF4000]


def test_integers_are_saturated_and_packed():
    sources = (np.array([each]) for each in (-300, 200, 0xABCD))
    assert apply("cvt.pack.sat.s8.s32.b32", *sources)[0] % 2**32 == 0xABCD807F
    sources = (np.array([each]) for each in (-1, 20, 0xABCDEF))
    assert apply("cvt.pack.sat.u4.s32.b32", *sources).tolist() == [0xABCDEF0F]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("cvt.rn.relu.bf16x2.f32 %d, 0f3F800000, 0fBF800000", 0x3F800000),
        ("cvt.rn.tf32.f32 %d, 0f3F801000", 0x3F800000),
        ("cvt.rn.tf32.f32 %d, 0f3F803000", 0x3F804000),
        ("cvt.rzi.sat.u16.f32 %d, 0f47C35000", 0xFFFF),
        ("min.xorsign.abs.bf16x2 %d, 0xC0004000, 0x3F80C040", 0xBF80C000),
        ("testp.notanumber.f32 %p, 0f7FC00000; selp.b64 %d, 5, 6, %p", 5),
        ("testp.notanumber.f32 %p, 0f7F800000; selp.b64 %d, 5, 6, %p", 6),
    ],
)
def test_what_quantising_kernels_use(statement, expected):
    assert compute(statement, np.zeros(1, np.uint64))[0] == expected


def test_a_fragment_is_transposed_in_registers():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    got = apply("movmatrix.sync.aligned.m8n8.trans.b16", matrix.view(np.uint32).flatten())
    assert (got.astype(np.uint32).view(np.uint16).reshape(8, 8) == matrix.T).all()
