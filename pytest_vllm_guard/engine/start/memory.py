"""Finds out whether the weights and one request's KV cache could fit on a GPU."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.engine.judgements import GIB, Judgement, MemoryEstimate

SUBJECT = "memory"


@dataclass(frozen=True)
class Share:
    """Describes the part of the model that one GPU holds."""

    weight_bytes: int
    kv_bytes: Callable[[int], int]
    """This gives the KV cache that one request of a given length needs."""


def judge_memory(
    gpu_bytes: int, shares: list[Share], settings: dict[str, Any]
) -> tuple[MemoryEstimate, Judgement]:
    """Fails if the model cannot fit even with no overhead, which only a start can measure."""
    found = min(
        (_estimate(gpu_bytes, share, settings) for share in shares),
        key=lambda estimate: (estimate.longest_length, estimate.kv_available),
    )
    length = 1 if settings["fits_its_length"] else settings["max_model_len"]
    if found.longest_length >= length:
        return found, Judgement(SUBJECT, "passed")
    if not found.longest_length:
        text = (
            f"the weights take about {found.weights:.1f} GiB a GPU, and leave no KV cache in the "
            f"{found.usable:.1f} GiB that vLLM may use (an estimate); "
            "use more GPUs, or a quantised model"
        )
    else:
        text = (
            f"a request of {length:,} tokens needs about {found.kv_needed:.1f} GiB of KV cache a "
            f"GPU, and at most {found.kv_available:.1f} GiB are left (an estimate); set "
            f"--max-model-len to {found.longest_length} or less, or use more GPUs"
        )
    return found, Judgement(SUBJECT, "failed", text)


def _estimate(gpu_bytes: int, share: Share, settings: dict[str, Any]) -> MemoryEstimate:
    fixed, length = settings["fixed_kv_bytes"], settings["max_model_len"]
    usable = gpu_bytes * (1 if fixed else settings["gpu_memory_utilization"])
    weights = max(share.weight_bytes - settings["offloaded_gib"] * GIB, 0)
    left = usable - weights
    available = left if not fixed else fixed if fixed <= left else 0
    longest = bisect.bisect_right(
        range(1, max(length, settings["model_limit"]) + 1), available, key=share.kv_bytes
    )
    return MemoryEstimate(
        _gib(usable),
        _gib(weights),
        0.0,
        _gib(max(available, 0)),
        _gib(share.kv_bytes(length)),
        longest,
    )


def _gib(size: float) -> float:
    return round(size / GIB, 2)
