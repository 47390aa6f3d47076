"""Estimates whether the weights and one request's KV cache fit on a GPU."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_vllm_guard.engine.judgements import GIB, Judgement, MemoryEstimate

SUBJECT = "memory"

# The overhead is a guess, which only a profiling run on the GPU can settle.
_RUNTIME_BYTES = GIB
_COLLECTIVES_BYTES = GIB
_ACTIVATION_BYTES_AN_ELEMENT = 24
_SAMPLER_BYTES_A_LOGIT = 12
# Real starts of gpt-oss-120b held 6% to 9% more than the weights that its layers declare.
_UNKNOWN_SHARE = 0.15


@dataclass(frozen=True)
class Share:
    """Describes the part of the model that one GPU holds."""

    weight_bytes: int
    kv_bytes: Callable[[int], int]
    """This gives the KV cache that one request of a given length needs."""
    has_fp4: bool = False


def judge_memory(
    gpu_bytes: int, shares: list[Share], settings: dict[str, Any], unknowns: Sequence[str] = ()
) -> tuple[MemoryEstimate, Judgement]:
    """Fails only if the model cannot fit with no overhead. Passes only if it fits with double."""
    overhead = _overhead(settings)
    unknown = int(_UNKNOWN_SHARE * max(each.weight_bytes for each in shares)) if unknowns else 0
    hopeful, likely, wary = (
        min(
            (_estimate(gpu_bytes, share, settings, assumed) for share in shares),
            key=lambda estimate: (estimate.longest_length, estimate.kv_available),
        )
        for assumed in (0, overhead, 2 * overhead + unknown)
    )
    likely = replace(likely, unknowns=list(unknowns))
    length = 1 if settings["fits_its_length"] else settings["max_model_len"]
    if wary.longest_length >= length:
        return likely, Judgement(SUBJECT, "passed")
    if hopeful.longest_length >= length:
        text = "the fit is too close for an estimate; `vllm-guard rehearse` runs vLLM's profiling"
        return likely, Judgement(SUBJECT, "not_checked", text)
    if not likely.longest_length:
        text = (
            f"the weights take about {likely.weights:.1f} GiB a GPU, and leave no KV cache in the "
            f"{likely.usable:.1f} GiB that vLLM may use (an estimate); "
            "use more GPUs, or a quantised model"
        )
    else:
        text = (
            f"a request of {length:,} tokens needs about {likely.kv_needed:.1f} GiB of KV cache a "
            f"GPU, and {likely.kv_available:.1f} GiB are left (an estimate); set --max-model-len "
            f"to {likely.longest_length} or less, or use more GPUs"
        )
    return likely, Judgement(SUBJECT, "failed", text, "does_not_fit")


def _overhead(settings: dict[str, Any]) -> int:
    activations: int = settings["max_num_batched_tokens"] * settings["hidden_size"]
    logits: int = settings["max_num_seqs"] * settings["vocabulary"]
    return (
        _RUNTIME_BYTES
        + (_COLLECTIVES_BYTES if settings["gpus"] > 1 else 0)
        + activations * _ACTIVATION_BYTES_AN_ELEMENT
        + logits * _SAMPLER_BYTES_A_LOGIT
    )


def _estimate(
    gpu_bytes: int, share: Share, settings: dict[str, Any], overhead: int
) -> MemoryEstimate:
    fixed, length = settings["fixed_kv_bytes"], settings["max_model_len"]
    usable = gpu_bytes * (1 if fixed else settings["gpu_memory_utilization"])
    weights = max(share.weight_bytes - settings["offloaded_gib"] * GIB, 0)
    left = usable - weights - overhead
    available = left if not fixed else fixed if fixed <= left else 0
    longest = bisect.bisect_right(
        range(1, max(length, settings["model_limit"]) + 1), available, key=share.kv_bytes
    )
    return MemoryEstimate(
        _gib(usable),
        _gib(weights),
        _gib(overhead),
        _gib(max(available, 0)),
        _gib(share.kv_bytes(length)),
        longest,
    )


def _gib(size: float) -> float:
    return round(size / GIB, 2)
