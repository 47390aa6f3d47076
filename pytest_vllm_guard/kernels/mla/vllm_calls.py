"""Runs a case through vLLM's MLA layer, with the metadata of its own builder."""

from __future__ import annotations

import math

import torch
from vllm import _custom_ops

from pytest_vllm_guard.kernels.attention import trtllm_kernels
from pytest_vllm_guard.kernels.attention.flashinfer_caches import FINITE_POISON
from pytest_vllm_guard.kernels.attention.vllm_step import build_step, computed_lens
from pytest_vllm_guard.kernels.comparison import tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.mla import (
    LATENT_SIZE,
    ROPE_SIZE,
    MlaCase,
    audits,
    helpers,
    reference,
)
from pytest_vllm_guard.kernels.mla.vllm_layer import layer_for
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.tensors import drawn_on
from pytest_vllm_guard.simulator.cuda.log import DeviceLog
from pytest_vllm_guard.simulator.libraries.vllm_helpers import replacing

# The projections before and after the kernel each round once more.
_ROUNDINGS = 5


def prepare(case: MlaCase, gpu: Gpu) -> VllmCall:
    if case.backend == "FLASHINFER_MLA" and gpu.target.capability[0] == 10 and not gpu.simulated:
        trtllm_kernels.require_kernels()
    return VllmCall(case, gpu)


class VllmCall(KernelCall[torch.Tensor]):
    has_plan = True

    def __init__(self, case: MlaCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        self._step = build_step(case.paging, gpu, layer_for(case, gpu))
        self.emulation_cost = case.paging.work

    def audit_plan(self) -> None:
        audits.audit_metadata(self._step)

    def run(self) -> torch.Tensor:
        step, case = self._step, self._case
        layer, inputs, paging = step.layer, step.inputs, step.table.case
        computed, tokens = computed_lens(paging), sum(paging.query_lens)
        with step.current(), replacing(helpers.SUBSTITUTES):
            cache = layer.new_cache(step.table.pool_size, self._gpu.device)
            cache = cache.view(len(cache), -1, cache.shape[-1])
            if self._gpu.runs_kernels:
                inputs.poison_cache(cache, step.table, FINITE_POISON)
                self._write_context(cache, computed)
            fresh = inputs.poisoned((tokens, 1, paging.head_size), inputs.output_dtype, math.nan)
            if self._gpu.runs_kernels:  # the rows of padding come last, and keep their poison
                rows, _ = inputs.context_rows(computed, paging.kv_lens)
                fresh[: len(rows)] = rows
            latent, rotary = fresh.split((LATENT_SIZE, ROPE_SIZE), -1)
            shape = (tokens, case.heads * case.value_size)
            output = layer.module(self._query(), latent[:, 0].contiguous(), rotary, shape)
        shaped: torch.Tensor = output.view(tokens, case.heads, case.value_size)
        return shaped

    def _write_context(self, cache: torch.Tensor, computed: list[int]) -> None:
        """Writes what earlier steps would have cached, with the kernel that they use."""
        step, starts = self._step, [0] * len(computed)
        if any(computed):
            rows, _ = step.inputs.context_rows(starts, computed)
            latent, rotary = rows[:, 0].split((LATENT_SIZE, ROPE_SIZE), -1)
            slots, module = step.table.slots(starts, computed).to(cache.device), step.layer.module
            _custom_ops.concat_and_cache_mla(
                latent, rotary, cache, slots, module.kv_cache_dtype, module._k_scale
            )

    def _query(self) -> torch.Tensor:
        case, dtype = self._case, self._step.inputs.output_dtype
        shape = (sum(case.query_lens), case.heads, case.key_size + ROPE_SIZE)
        self._drawn = drawn_on(self._gpu, f"{case.id} query", *shape, dtype=dtype)
        return self._drawn.clone() if self._gpu.runs_kernels else self._drawn

    def audit_launches(self, log: DeviceLog) -> None:
        audits.audit_launches(self._step, log)

    def merged_parts(self, request: int) -> list[int]:
        return audits.ends_of_chunks(self._step, request)

    def compare(self, output: torch.Tensor, mistake: reference.Mistake | None = None) -> float:
        case, inputs, module = self._case, self._step.inputs, self._step.layer.module
        tensors = (self._drawn, inputs.keys[:, 0], output, module.kv_b_proj.weight.data)
        query, cached, got, weight = map(self._gpu.direct, tensors)
        by_head = weight.view(case.heads, -1, LATENT_SIZE)
        projections = reference.Projections(*by_head.split((case.key_size, case.value_size), 1))
        allowed = tolerance(output.dtype, case.dtype == "fp8", _ROUNDINGS)
        return reference.compare(
            inputs.case, query, cached, got, module.scale, allowed, projections, mistake
        )
