"""Checks causal attention, through FlashInfer's API and through vLLM's backends."""

from pytest_vllm_guard.kernels.attention.case import AttentionCase
from pytest_vllm_guard.kernels.attention.flashinfer_support import explaining_refusals
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

_FLASHINFER = Adapter(f"{__name__}.flashinfer_calls", "flashinfer")
_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily(
    "attention",
    AttentionCase,
    adapter=lambda case: _VLLM if case.api == "vllm" else _FLASHINFER,
    requires=("flashinfer",),
    explaining_refusals=explaining_refusals,
)
