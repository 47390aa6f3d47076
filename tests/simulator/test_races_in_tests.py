"""What a user's test is told of a race, and of memory that nothing wrote."""

import pytest

from ci.maintain.suite_runs import python_of
from tests.support.helpers import NEWEST, OLD

KERNELS = """
    import pytest, torch, triton, triton.language as tl
    from pytest_vllm_guard.datatypes.errors import CheckFailed
    from pytest_vllm_guard.kernels.second_runs import with_second_run
    pytestmark = pytest.mark.h100

    @triton.jit
    def reverse(values, scratch, racy_block):
        places, start = tl.arange(0, 128), 128 * tl.program_id(0)
        tl.store(scratch + start + places, tl.load(values + start + places))
        if tl.program_id(0) != racy_block: tl.debug_barrier()
        tl.store(values + start + places, tl.load(scratch + start + 127 - places))
    @triton.jit
    def clamp(values, out, DROPS_NAN: tl.constexpr):
        value = tl.load(values + tl.arange(0, 128))
        tl.store(out + tl.arange(0, 128), tl.where(value > 1, value, 1) if DROPS_NAN else value)

    def checked(gpu, run, expected):
        def check():
            with gpu.emulating(): found = run()
            if not found.cpu().equal(expected): raise CheckFailed("output", "it is off", "off")
        with_second_run(check, gpu)
    def reversing(gpu, blocks, racy_block, offset=0):
        values = torch.arange(128.0 * blocks).view(blocks, 128)
        def run():
            reverse[(blocks,)](own := values.cuda(), torch.zeros_like(own), racy_block)
            return own
        checked(gpu, run, values.flip(1) + offset)
    def clamped(drops_nan):
        values = torch.empty(128, device="cuda")
        values[:100] = 1
        clamp[(1,)](values, out := torch.empty_like(values), drops_nan)
        return out

    def test_sound(gpu): reversing(gpu, 40, -1)
    def test_race(gpu): reversing(gpu, 1, 0)
    def test_one_of_many(gpu): reversing(gpu, 40, 17)
    def test_another_of_many(gpu): reversing(gpu, 40, 18)
    def test_race_and_more(gpu): reversing(gpu, 1, 0, offset=1)
    def test_padding(gpu): checked(gpu, lambda: clamped(False)[:100], torch.ones(100))
    def test_nan(gpu): checked(gpu, lambda: clamped(False), torch.ones(128))
    def test_nan_dropped(gpu): checked(gpu, lambda: clamped(True), torch.ones(128))
    def test_own_assertion(gpu):
        with gpu.emulating(): assert clamped(False).isfinite().all()
"""


@pytest.mark.parametrize("stack", [NEWEST, OLD])
def test_chance_is_named_where_it_reaches_the_output(run_pytest, write, stack):
    write(KERNELS)
    run = run_pytest("--guard-gpu=sim", "--guard-mode=reuse", python=python_of(stack))
    found = {
        name.removeprefix("test_").removesuffix("[h100]"): each["finding"]
        and [(one["code"], *one["clues"]) for one in each["finding"]["symptoms"]]
        for name, each in run.results.items()
    }
    assert found.pop("own_assertion") is not None
    assert found == {
        "sound": None,
        "race": [("kernel.race",)],
        "one_of_many": [("kernel.race",)],
        "another_of_many": [("kernel.race",)],
        "race_and_more": [("kernel.race",), ("output.off",)],
        "padding": None,
        "nan": [("output.off", "unwritten")],
        "nan_dropped": [("output.off", "unwritten")],
    }
    assert "races" in run.results["test_sound[h100]"]["checks"]
    assert "This may be the cause. In clamp: what it stores depends on global" in run.output
