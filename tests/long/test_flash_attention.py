"""FlashAttention's cases on simulated GPUs, where version 2 runs from the wheel's PTX."""

import pytest

from tests.support.helpers import MIDDLE, NEWEST, OLD

PAST_THE_TABLE = """
    import pytest

    @pytest.mark.guard(mode="reuse")
    @pytest.mark.parametrize(("keys", "entries"), [(297, 19), (300, 19), (300, 20)])
    def test_decode(gpu, keys, entries):
        import torch
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        def integers(values):
            return torch.tensor(values, dtype=torch.int32).cuda()

        cache = torch.ones(1, 16, 1, 128, dtype=torch.bfloat16).cuda()
        with gpu.emulating():
            output = flash_attn_varlen_func(
                q=cache[0, :1], k=cache, v=cache, max_seqlen_q=1, cu_seqlens_q=integers([0, 1]),
                max_seqlen_k=keys, seqused_k=integers([keys]),
                block_table=integers([[0] * entries]), causal=True, fa_version=2,
            )
        assert (output.cpu() == 1).all()
"""


@pytest.mark.parametrize("stack", [OLD, MIDDLE, NEWEST])
@pytest.mark.parametrize(("gpu_class", "evidence"), [("a100", "emulated"), ("h100", "contract")])
def test_version_2_is_emulated_and_version_3_has_a_contract(run_suite, stack, gpu_class, evidence):
    run = run_suite(stack, "-m", gpu_class, "-k", "flash_attn and d128 and kv161+40")
    assert {r["evidence"] for r in run.results.values()} == {evidence}
    failures = [r["known_bug"] for r in run.results.values() if r["outcome"] != "passed"]
    assert failures == ["vllm_fa3_model_heads"] * (gpu_class == "h100" and stack != NEWEST)


def test_version_2_loads_the_entry_after_a_requests_last_page(run_suite, write):
    run = run_suite(NEWEST, "-m", "a100", suite=str(write(PAST_THE_TABLE)))
    failed = {name: r["finding"]["summary"] for name, r in run.results.items() if r["finding"]}
    ((name, summary),) = failed.items()
    assert (len(run.results), name.endswith("300-19]")) == (3, True)
    assert "4 bytes at offset 76 of an allocation of 76 bytes" in summary
