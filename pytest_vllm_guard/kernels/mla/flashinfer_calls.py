"""Runs a case through FlashInfer's MLA wrapper, whose query and output are in the latent space."""

from __future__ import annotations

import flashinfer
import numpy as np
import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention.flashinfer_caches import FINITE_POISON
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PageTable, int32, offsets
from pytest_vllm_guard.kernels.comparison import tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.mla import (
    CUTLASS_TILE,
    LATENT_SIZE,
    ROPE_SIZE,
    USUAL_HEAD_SIZE,
    MlaCase,
    reference,
)
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_WIDTH = LATENT_SIZE + ROPE_SIZE
_WORKSPACE_MIB = 128
# This is the first element of a page's latent part that an unsigned 32-bit offset cannot reach.
_HIGH_OFFSET = 1 << 32


def prepare(case: MlaCase, gpu: Gpu) -> FlashInferCall:
    major = gpu.target.capability[0]
    if major < 8 or major != {"fa3": 9, "cutlass": 10}.get(case.backend, major):
        raise NotChecked(f"FlashInfer's {case.backend} MLA does not support this GPU")
    return CutlassCall(case, gpu) if case.backend == "cutlass" else FlashInferCall(case, gpu)


class FlashInferCall(KernelCall[torch.Tensor]):
    """Its kernel's blocks read their work from a plan whose format we do not follow."""

    _kernel, _scale = "BatchMLAPage", _WIDTH**-0.5

    def __init__(self, case: MlaCase, gpu: Gpu) -> None:
        self._inputs = Inputs(case.paging, gpu)
        high_page = _HIGH_OFFSET // (case.page_size * LATENT_SIZE)
        self._table = PageTable(case.paging, case.page_size, high_page)
        self.emulation_cost = case.paging.work
        self._wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(
            gpu.workspace(_WORKSPACE_MIB), backend=case.backend
        )
        self._plan(case, gpu)

    def _plan(self, case: MlaCase, gpu: Gpu) -> None:
        pages, dtype = self._table.pages, self._inputs.output_dtype
        indices = (
            offsets(case.query_lens),
            offsets([len(each) for each in pages]),
            int32(np.concatenate(pages)),
            int32(case.kv_lens),
        )
        sizes = (case.heads, LATENT_SIZE, ROPE_SIZE, case.page_size)
        on_gpu = (each.to(gpu.device) for each in indices)
        self._wrapper.plan(*on_gpu, *sizes, True, self._scale, dtype, dtype)

    def run(self) -> torch.Tensor:
        inputs, table = self._inputs, self._table
        case, gpu, dtype = inputs.case, inputs.gpu, inputs.output_dtype
        parts = (LATENT_SIZE, ROPE_SIZE)
        shapes = ((table.pool_size, case.page_size, size) for size in parts)
        caches = [torch.empty(shape, dtype=dtype, device=gpu.device) for shape in shapes]
        if gpu.runs_kernels:
            slots = table.slots([0] * len(case.kv_lens), case.kv_lens)
            rows = gpu.direct(inputs.keys)[:, 0].split(parts, -1)
            for cache, own in zip(caches, rows, strict=True):
                inputs.poison_cache(cache, table, torch.nan)
                if case.page_order == "high":  # an offset that wraps finds these
                    gpu.direct(cache)[: 1 + table.pool_size - table.first_page] = 0
                gpu.direct(cache).flatten(0, 1)[slots] = own
        output = inputs.poisoned((*inputs.query.shape[:2], LATENT_SIZE), dtype, torch.nan)
        self._wrapper.run(*inputs.query.split(parts, -1), *caches, out=output)
        return output

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, self._kernel, 1, "the attention")

    def compare(self, output: torch.Tensor) -> float:
        inputs = self._inputs
        tensors = map(inputs.gpu.direct, (inputs.query, inputs.keys[:, 0], output))
        query, cached, got = tensors
        return reference.compare(
            inputs.case, query, cached, got, self._scale, tolerance(output.dtype)
        )


class CutlassCall(FlashInferCall):
    """It takes a table of pages in place of a plan, and its scale is that of DeepSeek's heads."""

    _kernel, _scale = "Sm100FmhaMla", (USUAL_HEAD_SIZE + ROPE_SIZE) ** -0.5

    def _plan(self, case: MlaCase, gpu: Gpu) -> None:
        tiles = -(-max(case.kv_lens) // CUTLASS_TILE)
        self._pages = self._table.block_table(tiles * CUTLASS_TILE // case.page_size).to(gpu.device)

    def run(self) -> torch.Tensor:
        inputs, table = self._inputs, self._table
        case, gpu, dtype = inputs.case, inputs.gpu, inputs.output_dtype
        shape = (table.pool_size, case.page_size, _WIDTH)
        cache = torch.empty(shape, dtype=dtype, device=gpu.device)
        if gpu.runs_kernels:
            inputs.poison_cache(cache, table, FINITE_POISON)  # it too weighs unused rows by zero
            slots = table.slots([0] * len(case.kv_lens), case.kv_lens)
            gpu.direct(cache).flatten(0, 1)[slots] = gpu.direct(inputs.keys)[:, 0]
        output = inputs.poisoned((*inputs.query.shape[:2], LATENT_SIZE), dtype, torch.nan)
        tensors = (part for each in (inputs.query, cache) for part in each.split(LATENT_SIZE, -1))
        lengths = int32(case.kv_lens).to(gpu.device)
        self._wrapper.run(*tensors, out=output, kv_len=lengths, page_table=self._pages)
        return output
