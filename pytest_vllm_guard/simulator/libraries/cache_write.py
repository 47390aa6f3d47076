"""Writes vLLM's KV cache with torch, for when we have neither that kernel's PTX nor its source."""

from __future__ import annotations

from types import ModuleType

import torch

from pytest_vllm_guard.core.paged_cache import write_rows
from pytest_vllm_guard.simulator.libraries import vllm_helpers
from pytest_vllm_guard.simulator.torch.shadows import shadow, to_fp8

_PLAIN_TYPES = ("auto", "bfloat16", "float16")


def install(_torch: ModuleType) -> None:
    vllm_helpers.replace({"_C_cache_ops::reshape_and_cache_flash": _write_cache})


def _write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        write_rows(shadow(cache), shadow(slot_mapping), as_cached(rows, kv_cache_dtype, scale))


def quantise_query(
    result: torch.Tensor, input: torch.Tensor, scale: torch.Tensor, group_shape: object = None
) -> None:
    """vLLM gives the queries of an fp8 cache that type too, where its kernel takes them."""
    shadow(result).copy_(as_cached(input, "fp8", scale))


def as_cached(rows: torch.Tensor, cache_type: str, scale: torch.Tensor) -> torch.Tensor:
    """Returns a CPU tensor of what the cache will hold."""
    if cache_type in _PLAIN_TYPES:
        return shadow(rows)
    if cache_type != "fp8" or scale.numel() != 1:
        raise NotImplementedError(f"a cache of {cache_type} with {scale.numel()} scales")
    return to_fp8(shadow(rows).float() / shadow(scale))
