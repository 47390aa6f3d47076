"""Checks a mixture of experts: vLLM's routing, and its Triton kernels for the experts."""

from pytest_vllm_guard.kernels.moe.case import MoeCase
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily("moe", MoeCase, adapter=lambda _case: _VLLM, build_key=lambda case: case.id)
