"""Says which of FlashInfer's backends a GPU uses, and what each declares unsupported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.seams import pattern

TRTLLM_KERNEL = "fmha"

# CUDA-core decode is instantiated for a few group sizes: these, and more in some releases.
_USUAL_GROUP_SIZES = (1, 2, 4, 8)
HEAD_SIZE_ALWAYS_SUPPORTED = 256
TRTLLM_SMALL_PAGES = (16, 32, 64)
_TRTLLM_LARGE_PAGES = (128, 256, 512, 1024)


def prefill_backends(gpu: GpuTarget) -> tuple[str, ...]:
    return ("fa2", *{9: ("fa3",), 10: ("trtllm-gen",)}.get(gpu.capability[0], ()))


def decode_backends(gpu: GpuTarget) -> tuple[str, ...]:
    return ("fa2", "cuda-core", *(("trtllm-gen",) if gpu.capability[0] == 10 else ()))


def takes_fp8_queries(case: AttentionCase) -> bool:
    return case.dtype == "fp8" and case.backend in ("fa3", "trtllm-gen")


def is_supported(case: AttentionCase, gpu: GpuTarget) -> bool:
    """Returns False for a case that FlashInfer's API or documentation rules out in all releases."""
    if case.dtype == "bf16" and not gpu.has_bf16:
        return False
    if takes_fp8_queries(case) and case.logits in ("huge", "very_negative"):
        return False  # tensor cores sum fp8 products too coarsely
    if case.backend == "trtllm-gen":
        return (
            case.api in ("paged_prefill", "batch_decode")
            and case.page_size in _trtllm_page_sizes(case)
            and case.layout == "HND"
            and case.soft_cap is None
            and not case.cuda_graph  # it has no plan
        )
    if case.backend == "fa3" and case.dtype == "fp8":
        return case.soft_cap is None
    # Each level of a cascade would count its window from its own last key.
    return case.api != "cascade" or case.window is None


def cutlass_takes(case: AttentionCase, gpu: GpuTarget) -> bool:
    is_plain = case.window is None and case.soft_cap is None and not case.cuda_graph
    is_known = case.head_size in (64, 128) and case.layout == "NHD" and case.dtype != "fp8"
    return gpu.capability[0] == 10 and is_plain and is_known


def _trtllm_page_sizes(case: AttentionCase) -> tuple[int, ...]:
    """vLLM offers the large pages only for grouped heads, and only for these head sizes."""
    takes_large = case.query_heads > case.kv_heads and case.head_size in (64, 128, 256)
    return TRTLLM_SMALL_PAGES + (_TRTLLM_LARGE_PAGES if takes_large else ())


@contextlib.contextmanager
def explaining_refusals(case: AttentionCase) -> Iterator[None]:
    """Raises NotChecked in place of a backend's error that says it cannot run the case."""
    try:
        yield
    except (AssertionError, RuntimeError, ValueError) as error:
        group, text = case.query_heads // case.kv_heads, str(error)
        if pattern("kernels.no_such_group").search(text) and group not in _USUAL_GROUP_SIZES:
            reason = f"FlashInfer's CUDA-core decode does not support groups of {group} heads"
            raise NotChecked(reason) from error
        if (
            pattern("kernels.no_such_tile").search(text)
            and case.head_size > HEAD_SIZE_ALWAYS_SUPPORTED
        ):
            raise NotChecked(f"this FlashInfer has no head size {case.head_size}") from error
        if pattern("kernels.small_fp8_pages").search(text) and case.page_size < 32:
            raise NotChecked("this vLLM's Triton backend needs pages of 32 for fp8") from error
        raise
