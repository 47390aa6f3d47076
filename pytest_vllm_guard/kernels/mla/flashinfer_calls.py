"""Runs a case through FlashInfer's MLA wrapper, whose query and output are in the latent space."""

from __future__ import annotations

import flashinfer
import numpy as np
import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PageTable, int32, offsets
from pytest_vllm_guard.kernels.comparison import tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.mla import LATENT_SIZE, ROPE_SIZE, MlaCase, reference
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_WIDTH = LATENT_SIZE + ROPE_SIZE
_SCALE = _WIDTH**-0.5
_WORKSPACE_MIB = 128
# This is the first element of a page's latent part that an unsigned 32-bit offset cannot reach.
_HIGH_OFFSET = 1 << 32


def prepare(case: MlaCase, gpu: Gpu) -> FlashInferCall:
    if gpu.target.capability < (8, 0) or (case.backend == "fa3" and gpu.target.capability[0] != 9):
        raise NotChecked(f"FlashInfer's {case.backend} MLA does not support this GPU")
    return FlashInferCall(case, gpu)


class FlashInferCall(KernelCall[torch.Tensor]):
    """Its kernel's blocks read their work from a plan whose format we do not follow."""

    def __init__(self, case: MlaCase, gpu: Gpu) -> None:
        self._inputs = Inputs(case.paging, gpu)
        high_page = _HIGH_OFFSET // (case.page_size * LATENT_SIZE)
        self._table = PageTable(case.paging, case.page_size, high_page)
        self.emulation_cost = case.paging.work
        self._wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(
            gpu.workspace(_WORKSPACE_MIB), backend=case.backend
        )
        pages, dtype = self._table.pages, self._inputs.output_dtype
        indices = (
            offsets(case.query_lens),
            offsets([len(each) for each in pages]),
            int32(np.concatenate(pages)),
            int32(case.kv_lens),
        )
        sizes = (case.heads, LATENT_SIZE, ROPE_SIZE, case.page_size)
        on_gpu = (each.to(gpu.device) for each in indices)
        self._wrapper.plan(*on_gpu, *sizes, True, _SCALE, dtype, dtype)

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
        require_launches(log, "BatchMLAPage", 1, "the attention")

    def compare(self, output: torch.Tensor) -> float:
        inputs = self._inputs
        tensors = map(inputs.gpu.direct, (inputs.query, inputs.keys[:, 0], output))
        query, cached, got = tensors
        return reference.compare(inputs.case, query, cached, got, _SCALE, tolerance(output.dtype))
