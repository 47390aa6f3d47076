"""Says whether trtllm-gen's kernels can be had, and whether this release built any for a case."""

from __future__ import annotations

import functools
import re

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.hardware import kernel_downloads
from pytest_vllm_guard.kernels.attention.flashinfer_support import (
    HEAD_SIZE_ALWAYS_SUPPORTED,
    TRTLLM_SMALL_PAGES,
)


@functools.cache
def require_kernels() -> None:
    """Has FlashInfer get its list of kernels. It gets each kernel only when it first needs it."""
    with kernel_downloads.explaining_shortages():
        seams.get("kernels.trtllm_launcher")()


def require_kernels_for(case: AttentionCase) -> None:
    require_kernels()
    # The launcher crashes if it has no kernel at all for the head size.
    if case.head_size > HEAD_SIZE_ALWAYS_SUPPORTED and not _is_listed(rf"H{case.head_size}\D"):
        raise NotChecked(f"this FlashInfer has no head size {case.head_size}")
    if case.page_size not in TRTLLM_SMALL_PAGES and not _takes_large_pages(case.page_size):
        raise NotChecked(f"this FlashInfer's trtllm-gen has no pages of {case.page_size} tokens")


@functools.cache
def _takes_large_pages(size: int) -> bool:
    """A release has kernels for that size, or its launcher knows of kernels that take any."""
    headers = seams.get("kernels.headers") / "flashinfer/trtllm/fmha"
    takes_any = any("DynamicNumTokensPerPage" in each.read_text() for each in headers.glob("*.*h"))
    return takes_any or _is_listed(rf"PagedKv\w*P{size}\D")


@functools.cache
def _is_listed(pattern: str) -> bool:
    folder = seams.get("kernels.cubins") / seams.get("kernels.trtllm_folder")
    return bool(re.search(pattern, (folder / "include" / "flashInferMetaInfo.h").read_text()))
