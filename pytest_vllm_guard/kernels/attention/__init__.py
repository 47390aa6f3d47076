"""Checks causal attention, through FlashInfer's API and through vLLM's backends."""

from collections.abc import Hashable

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.kernels.attention.flashinfer_support import explaining_refusals
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

_FLASHINFER = Adapter(f"{__name__}.flashinfer_calls", "flashinfer")
_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm", ("attention",))
_LIKE_VLLM = Adapter(f"{__name__}.like_vllm", "vllm")


def _adapter(case: AttentionCase) -> Adapter:
    if case.api == "vllm":
        return _VLLM
    return _LIKE_VLLM if case.like_vllm else _FLASHINFER


def _build_key(case: AttentionCase) -> Hashable:
    if case.backend in ("trtllm-gen", "default", "flash_attn"):  # their kernels may come ready-made
        return None
    module = (case.dtype, case.head_size, case.window is None, case.soft_cap is None)
    part = (case.api, case.backend, max(case.query_lens) > 1, case.shared_prefix > 0)
    if case.backend == "fa2" and case.api != "single_decode":  # one file has all those parts
        return module
    constants = (case.page_size, case.query_heads, case.kv_heads, case.window, case.sinks)
    return module, part, case.backend == "triton" and constants


FAMILY = KernelFamily(
    "attention",
    AttentionCase,
    adapter=_adapter,
    requires=("flashinfer",),
    explaining_refusals=explaining_refusals,
    build_key=_build_key,
)
