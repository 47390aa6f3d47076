"""Triton's products on a B200, against torch. Triton's compiler knows the layouts on its own."""

from ci.maintain.suite_runs import python_of
from tests.support.helpers import NEWEST

PRODUCTS = """
    import pytest, torch, triton, triton.language as tl
    E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
    E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def small(*shape, dtype):
        '''Every type holds these exactly, and so does a float hold the sums.'''
        return torch.randint(-4, 5, shape, generator=torch.manual_seed(sum(shape))).to(dtype)

    @triton.jit
    def tile(start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TURNED: tl.constexpr = False):
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        return start + (rows + columns * ROWS if TURNED else rows * COLUMNS + columns)

    @triton.jit
    def plain(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
              TURNS_A: tl.constexpr, TURNS_B: tl.constexpr):
        left, right = tl.load(tile(a, M, K, TURNS_A)), tl.load(tile(b, K, N, TURNS_B))
        sums = tl.load(tile(out, M, N))
        tl.store(tile(out, M, N), tl.dot(left, right, sums, out_dtype=sums.dtype))

    @pytest.mark.parametrize(("left", "right", "sums", "m", "n", "k", "turns_a", "turns_b"), [
        (torch.bfloat16, torch.bfloat16, torch.float32, 128, 64, 64, False, True),
        (torch.float16, torch.float16, torch.float32, 64, 32, 32, True, False),
        (torch.float16, torch.float16, torch.float16, 128, 16, 16, False, False),
        (torch.float32, torch.float32, torch.float32, 64, 16, 32, False, True),
        (E4M3, E5M2, torch.float32, 128, 32, 64, True, False),
        (torch.int8, torch.int8, torch.int32, 128, 16, 32, False, True),
    ], ids=str)
    def test_plain(gpu, left, right, sums, m, n, k, turns_a, turns_b):
        a, b, c = small(m, k, dtype=left), small(k, n, dtype=right), small(m, n, dtype=sums)
        stored = [x.contiguous().cuda() for x in (a.T if turns_a else a, b.T if turns_b else b)]
        kernel = plain[(1,)](*stored, out := c.cuda(), m, n, k, turns_a, turns_b)
        assert "tcgen05.mma" in kernel.asm["ptx"]
        assert out.cpu().double().equal(a.double() @ b.double() + c)

    @triton.jit
    def chained(a, b, c, out, M: tl.constexpr):
        first = tl.dot(tl.load(tile(a, M, 16)), tl.load(tile(b, 16, 32))).to(tl.float16)
        tl.store(tile(out, M, 16), tl.dot(first, tl.load(tile(c, 32, 16))))

    @pytest.mark.parametrize("m", [64, 128])
    def test_a_factor_in_tensor_memory(gpu, m):
        a, b, c = (small(*shape, dtype=torch.float16) for shape in [(m, 16), (16, 32), (32, 16)])
        kernel = chained[(1,)](a.cuda(), b.cuda(), c.cuda(), out := torch.empty(m, 16).cuda(), m)
        assert "], [" in kernel.asm["ptx"].rpartition("tcgen05.mma")[2].partition(";")[0]
        assert out.cpu().equal(a.float() @ b.float() @ c.float())

    @triton.jit
    def scaled(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr,
               A_BYTES: tl.constexpr, B_BYTES: tl.constexpr, SCALES: tl.constexpr):
        left, right = tl.load(tile(a, 128, A_BYTES)), tl.load(tile(b, B_BYTES, 64, True))
        of_left = tl.load(tile(a_scales, 128, SCALES))
        of_right = tl.load(tile(b_scales, 64, SCALES))
        tl.store(tile(out, 128, 64), tl.dot_scaled(left, of_left, A, right, of_right, B))

    def factor(rows, name, group):
        steps = small(rows, 128 // group, dtype=torch.float32)
        scales = (steps.abs() / 2).to(E4M3) if group == 16 else (steps // 2 + 127).byte()
        weights = scales.float() if group == 16 else 2 ** (steps // 2)
        codes = torch.randint(16, (rows, 128))
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
        packed = pairs if name == "e2m1" else E2M1[codes].to(E4M3)
        return packed.cuda(), scales.cuda(), E2M1[codes] * weights.repeat_interleave(group, 1)

    @pytest.mark.parametrize(("left", "right", "group", "kind"), [
        ("e4m3", "e4m3", 32, "mxf8f6f4"), ("e4m3", "e2m1", 32, "mxf8f6f4"),
        ("e2m1", "e2m1", 32, "mxf4"), ("e2m1", "e2m1", 16, "mxf4nvf4"),
    ])
    def test_block_scales(gpu, left, right, group, kind):
        (*a, exact_a), (*b, exact_b) = factor(128, left, group), factor(64, right, group)
        out = torch.empty(128, 64).cuda()
        kernel = scaled[(1,)](*a, *b, out, left, right, a[0].size(1), b[0].size(1), 128 // group)
        assert f"kind::{kind}." in kernel.asm["ptx"]
        assert out.cpu().equal(exact_a @ exact_b.T)

    @triton.jit
    def by_special_warps(left, right, out, depth):
        sums = tl.zeros((128, 128), tl.float32)
        for at in tl.range(0, depth, 64, warp_specialize=True):
            sums = tl.dot(left.load([0, at]), right.load([0, at]).T, sums)
        out.store([0, 0], sums)

    def test_warps_with_roles(gpu):
        from triton.tools.tensor_descriptor import TensorDescriptor
        both, out = small(256, 512, dtype=torch.bfloat16), torch.empty(128, 128).cuda()
        maps = [TensorDescriptor.from_tensor(each.cuda(), [128, 64]) for each in both.split(128)]
        with gpu.emulating():
            by_special_warps[(1,)](*maps, TensorDescriptor.from_tensor(out, [128, 128]), 512)
        assert out.cpu().equal(both[:128].float() @ both[128:].float().T)

    @triton.jit
    def by_maps(values, rows, out):
        source = tl.make_tensor_descriptor(values, [20, 64], [64, 1], [1, 64])
        sums = tl.make_tensor_descriptor(out, [7, 64], [64, 1], [8, 64])
        sums.atomic_add([0, 0], source.gather(tl.load(rows + tl.arange(0, 8)), 0))

    def test_a_kernel_makes_maps_then_gathers_and_adds(gpu):
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        values, rows = small(20, 64, dtype=torch.bfloat16), [3, 19, 0, 3, 7, 11, 20, 2]
        out = torch.ones(8, 64).bfloat16().cuda()
        by_maps[(3,)](values.cuda(), torch.tensor(rows).int().cuda(), out)
        assert out[:6].cpu().equal(1 + 3 * values[rows[:6]]) and out[6:].unique().item() == 1
"""


def test_tritons_products_match_torch(run_pytest, write):
    write(PRODUCTS)
    run = run_pytest(
        "--guard-gpu=sim", "-m", "b200", "--guard-mode=reuse", python=python_of(NEWEST)
    )
    assert list(run.outcomes.values()) == ["passed"] * 14


def test_hopper_multiplies_integers(run_pytest, write):
    write(PRODUCTS.replace('"tcgen05.mma" in', '"wgmma" in'))
    run = run_pytest("--guard-gpu=sim", "-m", "h100", "-k", "int8", python=python_of(NEWEST))
    assert list(run.outcomes.values()) == ["passed"]
