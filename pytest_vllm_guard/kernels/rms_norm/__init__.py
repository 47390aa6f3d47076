"""RMSNorm, through vLLM's CUDA kernels and its batch-invariant Triton kernel."""

from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily
from pytest_vllm_guard.kernels.rms_norm.case import RmsNormCase

_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily("rms_norm", RmsNormCase, adapter=lambda _case: _VLLM)
