"""Checks the layers that keep a state in place of a KV cache: the gated delta net, and Mamba 2."""

from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily
from pytest_vllm_guard.kernels.recurrent.case import RecurrentCase

_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily(
    "recurrent",
    RecurrentCase,
    adapter=lambda _case: _VLLM,
    build_key=lambda case: (case.layer_settings, any(case.chunks)),
)
