"""Checks multi-head latent attention, through vLLM's MLA backends and through FlashInfer's API."""

from collections.abc import Hashable

from pytest_vllm_guard.kernels.mla.case import FLASHINFER_BACKENDS, MlaCase
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

_FLASHINFER = Adapter(f"{__name__}.flashinfer_calls", "flashinfer")
_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")


def _build_key(case: MlaCase) -> Hashable:
    if case.backend in FLASHINFER_BACKENDS:
        return case.backend, case.dtype
    return (case.dtype, case.page_size, case.heads) if case.backend == "TRITON_MLA" else None


FAMILY = KernelFamily(
    "mla",
    MlaCase,
    adapter=lambda case: _FLASHINFER if case.backend in FLASHINFER_BACKENDS else _VLLM,
    build_key=_build_key,
)
