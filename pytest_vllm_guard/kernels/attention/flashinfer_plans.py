"""Reads a plan out of a FlashInfer wrapper's private fields."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention.inputs import Inputs
from pytest_vllm_guard.kernels.attention.plans import (
    NoSchedule,
    PersistentSchedule,
    Plan,
    Requests,
    Schedule,
    Scratch,
    TiledSchedule,
)
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.seams.signatures import unrecognised

# These list the members of PrefillPlanInfo, PrefillPlanSM90Info and DecodePlanInfo (scheduler.cuh).
_FA2_FIELDS = (
    *("blocks", "rows", "rows_offset", "query_tile", "requests", "query_tiles", "chunks"),
    *("merge_indptr", "output_indptr", "chunk_size", "values", "sums", "mask", "graph", "split"),
)
_FA3_FIELDS = (
    *("query_tiles", "query_indptr", "kv_indptr", "query_lens", "kv_lens", "heads"),
    *("work_indptr", "requests", "same_for_all_heads"),
)
_DECODE_FIELDS = (
    *("blocks", "values", "sums", "requests", "chunks", "output_indptr", "mask", "chunk_size"),
    *("graph", "split"),
)
_FA2_KERNEL = "BatchPrefillWith(Paged|Ragged)KVCacheKernel"
_DECODE_KERNEL = "BatchDecodeWithPagedKVCacheKernel"


def read_plan(wrapper: Any, wanted: Requests, inputs: Inputs, page_size: int) -> Plan:
    if wrapper._backend == "cudnn":
        if inputs.gpu.simulated:
            raise NotChecked("FlashInfer chose cuDNN, which cannot run on a simulated GPU")
        return Plan(wanted, NoSchedule("cudnn"))
    given = _read_page_table(wrapper, wanted, inputs.gpu, page_size) if wanted.pages else None
    return Plan(wanted, _read_schedule(wrapper, wanted, inputs), given)


def _read_schedule(wrapper: Any, wanted: Requests, inputs: Inputs) -> Schedule:
    if not getattr(wrapper, "use_tensor_cores", True):
        return _Workspace(wrapper, inputs.gpu, _DECODE_FIELDS).tiled(wanted, _DECODE_KERNEL, 1)
    if wrapper._backend == "fa3":
        return _read_fa3(wrapper, inputs)
    # Some releases leave a decode wrapper's backend at "auto", and mean FA2.
    if wrapper._backend in ("fa2", "auto"):
        return _Workspace(wrapper, inputs.gpu, _FA2_FIELDS).tiled(wanted, _FA2_KERNEL, 2)
    raise unrecognised(f"FlashInfer chose a backend named {wrapper._backend!r}")


class _Workspace:
    """Reads a plan's fields. Most are offsets into the wrapper's integer workspace."""

    def __init__(self, wrapper: Any, gpu: Gpu, names: tuple[str, ...]) -> None:
        values = [int(value) for value in wrapper._plan_info]
        if len(values) != len(names):
            raise unrecognised(f"a FlashInfer plan of {len(values)} fields, not {len(names)}")
        self.fields = dict(zip(names, values, strict=True))
        self._bytes = gpu.read(wrapper._int_workspace_buffer)
        self._scratch_bytes = wrapper._float_workspace_buffer.nbytes

    def integers(self, name: str, count: int) -> np.ndarray:
        start = self.fields[name]
        return self._bytes[start : start + 4 * count].view(np.int32).astype(np.int64)

    def tiled(self, wanted: Requests, kernel: str, heads_axis: int) -> TiledSchedule:
        blocks, mask = self.fields["blocks"], self.fields["mask"]
        query_tile = self.fields.get("query_tile")  # CUDA-core decode has one tile a request
        query_tiles = np.zeros(blocks, dtype=np.int64)
        if query_tile is not None:
            query_tiles = self.integers("query_tiles", blocks)
        tiles = np.stack(
            [self.integers("requests", blocks), query_tiles, self.integers("chunks", blocks)], 1
        )
        # The launcher passes the mask only for a CUDA graph; an offset of 0 means there is none.
        if self.fields["graph"] and mask:
            tiles = tiles[self._bytes[mask : mask + blocks] != 0]
        return TiledSchedule(kernel, heads_axis, blocks, query_tile, tiles, self.scratch(wanted))

    def scratch(self, wanted: Requests) -> Scratch | None:
        if not self.fields["split"]:
            return None
        merge_indptr = None
        if "merge_indptr" in self.fields:
            merge_indptr = self.integers("merge_indptr", sum(wanted.query_lens) + 1)
        return Scratch(
            chunk_size=int(self.integers("chunk_size", 1)[0]),
            output_indptr=self.integers("output_indptr", len(wanted.kv_lens) + 1),
            merge_indptr=merge_indptr,
            values_offset=self.fields["values"],
            sums_offset=self.fields["sums"],
            workspace_bytes=self._scratch_bytes,
        )


def _read_fa3(wrapper: Any, inputs: Inputs) -> PersistentSchedule:
    plan = _Workspace(wrapper, inputs.gpu, _FA3_FIELDS)
    multiprocessors = torch.cuda.get_device_properties(inputs.gpu.device).multi_processor_count
    work_indptr = plan.integers("work_indptr", multiprocessors + 1)
    count = int(work_indptr[-1])
    return PersistentSchedule(
        kernel="PrefillWithKVCacheKernel",
        query_tile=192 if inputs.case.head_size == 64 else 128,  # the kernels fix this size
        same_for_all_heads=bool(plan.fields["same_for_all_heads"]),
        work_indptr=work_indptr,
        tiles=np.stack([plan.integers(n, count) for n in ("requests", "query_tiles", "heads")], 1),
        query_lens=plan.integers("query_lens", count),
        kv_lens=plan.integers("kv_lens", count),
    )


def _read_page_table(wrapper: Any, wanted: Requests, gpu: Gpu, page_size: int) -> Requests:
    indptr = gpu.read(wrapper._paged_kv_indptr_buf)
    indices = gpu.read(wrapper._paged_kv_indices_buf)
    last_page = gpu.read(wrapper._paged_kv_last_page_len_buf)
    counts = np.diff(indptr)
    kv_lens = np.where(counts > 0, (counts - 1) * page_size + last_page, 0)
    query_lens = wanted.query_lens  # a decode wrapper takes none
    if not hasattr(wrapper, "use_tensor_cores"):
        query_lens = tuple(np.diff(gpu.read(wrapper._qo_indptr_buf)).tolist())
    pages = tuple(indices[start:end].copy() for start, end in itertools.pairwise(indptr))
    return Requests(query_lens, tuple(kv_lens.tolist()), pages)
