"""Lists the pages for vLLM's FlashInfer backend where no PTX may be executed.

vLLM does that in a Triton kernel, and without its result there would be no plan to audit.
"""

from __future__ import annotations

import itertools
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.policy import policy


def stands_in_for(function: Any, *arguments: Any) -> bool:
    """Does the work of a Triton kernel if it is that one, and must not be executed."""
    may_be = execution.is_forbidden() and function.fn.__module__.startswith("vllm.")
    if not may_be or policy().foreign or function is not seams.find("triton.page_indices"):
        return False
    seams.note_use("triton.page_indices")
    pages, table, _stride, starts = arguments[:4]
    for row, (start, end) in zip(table, itertools.pairwise(starts.tolist()), strict=False):
        pages[start:end] = row[: end - start]
    return True
