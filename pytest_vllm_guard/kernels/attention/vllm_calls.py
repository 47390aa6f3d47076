"""Runs a case through vLLM's attention layer, with the metadata of its own builder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from vllm import _custom_ops

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention import trtllm_kernels
from pytest_vllm_guard.kernels.attention.call import Attended, PlannedCall
from pytest_vllm_guard.kernels.attention.flashinfer_caches import FINITE_POISON
from pytest_vllm_guard.kernels.attention.flashinfer_support import TRTLLM_KERNEL
from pytest_vllm_guard.kernels.attention.inputs import FP8, Inputs, PageTable
from pytest_vllm_guard.kernels.attention.vllm_layer import KEY_FACTOR, VALUE_FACTOR
from pytest_vllm_guard.kernels.attention.vllm_plans import ONE_KERNEL, XQA_KERNEL, read_plans
from pytest_vllm_guard.kernels.attention.vllm_step import Step, build_step, computed_lens
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.simulator.libraries.cache_write import quantise_query
from pytest_vllm_guard.simulator.libraries.vllm_helpers import replacing

_TRITONS_SLOWNESS = 4


def prepare(case: AttentionCase, gpu: Gpu) -> PlannedCall:
    step = build_step(case, gpu)
    parts = ("", "_prefill", "_decode")
    dtypes = [getattr(step.metadata, f"q_data_type{part}", None) for part in parts]
    plans = read_plans(step, getattr(step.layer.module.impl, "vllm_flash_attn_version", None))
    kernels = {each.schedule.kernel for each in plans}
    if TRTLLM_KERNEL in kernels and not gpu.simulated:
        trtllm_kernels.require_kernels()
    if XQA_KERNEL in kernels and gpu.simulated:
        raise NotChecked("vLLM chose XQA, whose launches the kernel suite cannot audit")
    loads_whole_pages = any(each.is_prebuilt for each in plans) or (
        case.backend == "triton" and _tritons_tiles_are_pages()
    )
    poison = FINITE_POISON if loads_whole_pages else float("nan")
    return PlannedCall(
        step.inputs,
        plans,
        lambda: Attended(_forward(step, poison)),
        multiplies_in_fp8=FP8 in dtypes
        or (case.backend in ONE_KERNEL and step.layer.quantises_queries),
        has_contracts=True,
        slowness=_TRITONS_SLOWNESS if case.backend == "triton" else 1,
    )


def _tritons_tiles_are_pages() -> bool:
    """Whether the kernel reads whole pages, as it did before it had tiles of its own.

    That was safe because vLLM zeroes its cache.
    """
    kernel = seams.find("kernels.paged_triton")
    return kernel is not None and "TILE_SIZE" not in kernel.arg_names


def _forward(step: Step, poison: float) -> torch.Tensor:
    inputs, layer, table = step.inputs, step.layer, step.table
    case, module = inputs.case, layer.module
    computed = computed_lens(case)
    with step.current(), replacing({"_C::static_scaled_fp8_quant": quantise_query}):
        cache = layer.new_cache(table.pool_size, inputs.gpu.device)
        if inputs.gpu.runs_kernels:
            inputs.poison_cache(cache, table, poison)
        if any(computed):
            starts = [0] * len(computed)
            keys, values = _scaled_rows(inputs, starts, computed)
            _write_cache(
                module, cache, table, keys, values, table.slots(starts, computed).to(cache.device)
            )
        _, keys, values = inputs.projection
        if inputs.gpu.runs_kernels:  # the rows of padding come last, and keep their poison
            fresh = _scaled_rows(inputs, computed, case.kv_lens)
            for side, rows in zip((keys, values), fresh, strict=True):
                side[: len(rows)] = rows
        output = module(inputs.query.flatten(1), keys.flatten(1), values.flatten(1))
    if inputs.gpu.runs_kernels:
        output /= VALUE_FACTOR
    return output.view(-1, case.query_heads, case.head_size)


def _scaled_rows(inputs: Inputs, starts: Sequence[int], ends: Sequence[int]) -> list[torch.Tensor]:
    keys, values = inputs.context_rows(starts, ends)
    return [keys * KEY_FACTOR, values * VALUE_FACTOR] if inputs.gpu.runs_kernels else [keys, values]


def _write_cache(
    module: Any,
    cache: torch.Tensor,
    table: PageTable,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    """Writes what earlier steps would have cached, with the kernel that they would have used."""
    if hasattr(module.impl, "do_kv_cache_update"):
        module.impl.do_kv_cache_update(module, keys, values, cache, slots)
    else:
        scales = (module._k_scale, module._v_scale)
        _custom_ops.reshape_and_cache_flash(
            keys, values, *table.by_page(cache).unbind(1), slots, module.kv_cache_dtype, *scales
        )
