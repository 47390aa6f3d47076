"""Checks top-k and top-p, and the rejection sampler that verifies drafts."""

from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily
from pytest_vllm_guard.kernels.sampling.case import SamplingCase

_FILTERS = Adapter(f"{__name__}.filter_calls", "vllm")
_REJECTION = Adapter(f"{__name__}.rejection_calls", "vllm")

FAMILY = KernelFamily(
    "sampling",
    SamplingCase,
    adapter=lambda case: _REJECTION if case.sampler == "rejection" else _FILTERS,
    build_key=lambda case: (case.sampler, case.vocabulary, bool(case.top_k), bool(case.top_p)),
)
