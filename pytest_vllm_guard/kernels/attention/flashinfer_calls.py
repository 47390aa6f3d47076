"""Plans a case through FlashInfer's public API."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import flashinfer
import numpy as np
import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention import trtllm_kernels
from pytest_vllm_guard.kernels.attention.call import Attended, PlannedCall
from pytest_vllm_guard.kernels.attention.flashinfer_caches import (
    FINITE_POISON,
    PagedCache,
    paged_cache,
    unpaged_cache,
)
from pytest_vllm_guard.kernels.attention.flashinfer_plans import read_plan
from pytest_vllm_guard.kernels.attention.flashinfer_support import (
    TRTLLM_KERNEL,
    cutlass_takes,
    takes_fp8_queries,
)
from pytest_vllm_guard.kernels.attention.inputs import (
    FP8,
    Inputs,
    PagedRequests,
    PageTable,
    int32,
    offsets,
)
from pytest_vllm_guard.kernels.attention.plans import NoSchedule, Plan, Requests
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.seams.signatures import accepts


def prepare(case: AttentionCase, gpu: Gpu, packs_cache: bool = False) -> PlannedCall:
    fp8_queries = takes_fp8_queries(case)
    inputs = Inputs(case, gpu, fp8_queries, packs_cache)
    planner = {"trtllm-gen": _trtllm, "cutlass": _cutlass}.get(case.backend, _PLANNERS[case.api])
    plans, run = planner(case, inputs)
    return PlannedCall(inputs, plans, run, multiplies_in_fp8=fp8_queries, slowness=_slowness(case))


def _slowness(case: AttentionCase) -> float:
    """CUTLASS's blocks work on 256 queries of one head, however few there are."""
    if case.backend != "cutlass" or not case.work:
        return 1
    padded = tuple(queries + -queries % 256 for queries in case.query_lens)
    return dataclasses.replace(case, query_lens=padded).work / case.work


_METADATA = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
_Planned = tuple[list[Plan], Callable[[], Attended]]


def _paged_prefill(case: AttentionCase, inputs: Inputs) -> _Planned:
    table = PageTable(case, case.page_size)
    wanted = table.requests()
    metadata = (offsets(case.query_lens), *_page_metadata(wanted, inputs))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        inputs.gpu.workspace(case.workspace_mib),
        case.layout,
        backend=case.backend,
        **_graph_buffers(inputs, [f"{name}_buf" for name in _METADATA], metadata),
    )
    options = _plan_options(wrapper, inputs)
    wrapper.plan(*metadata, *_geometry(case), case.page_size, causal=True, **options)
    return [read_plan(wrapper, wanted, inputs, case.page_size)], lambda: _run(
        wrapper, inputs, paged_cache(inputs, table)
    )


def _ragged_prefill(case: AttentionCase, inputs: Inputs) -> _Planned:
    metadata = (offsets(case.query_lens), offsets(case.kv_lens))
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
        inputs.gpu.workspace(case.workspace_mib),
        case.layout,
        backend=case.backend,
        **_graph_buffers(inputs, ["qo_indptr_buf", "kv_indptr_buf"], metadata),
    )
    wrapper.plan(*metadata, *_geometry(case), causal=True, **_plan_options(wrapper, inputs))
    wanted = Requests(case.query_lens, case.kv_lens)
    # In fp8 this wrapper needs each head's scale for the queries, the keys and the values.
    scaled = (case.query_heads, case.kv_heads, case.kv_heads) if inputs.query_dtype == FP8 else ()
    scales = [torch.ones(heads, device=inputs.gpu.device) for heads in scaled]
    return [read_plan(wrapper, wanted, inputs, page_size=1)], lambda: _run(
        wrapper, inputs, *unpaged_cache(inputs), *scales
    )


def _cutlass(case: AttentionCase, inputs: Inputs) -> _Planned:
    """A kernel makes its plan, so planning is a part of the run."""
    if not cutlass_takes(case, inputs.gpu.target):
        raise NotChecked("FlashInfer's CUTLASS prefill does not support this case on this GPU")

    def run() -> Attended:
        gpu = inputs.gpu
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
            gpu.workspace(case.workspace_mib), case.layout, backend=case.backend
        )
        metadata = (offsets(each).to(gpu.device) for each in (case.query_lens, case.kv_lens))
        wrapper.plan(*metadata, *_geometry(case), causal=True, **_plan_options(wrapper, inputs))
        return _run(wrapper, inputs, *unpaged_cache(inputs))

    return [Plan(Requests(case.query_lens, case.kv_lens), NoSchedule("Sm100FmhaFwd"))], run


def _cascade(case: AttentionCase, inputs: Inputs) -> _Planned:
    table = PageTable(case, case.page_size)
    levels = table.cascade_levels()
    metadata = [(offsets(level.query_lens), *_page_metadata(level, inputs)) for level in levels]
    by_argument = [list(tensors) for tensors in zip(*metadata, strict=True)]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        len(levels),
        inputs.gpu.workspace(case.workspace_mib),
        case.layout,
        **_graph_buffers(inputs, [f"{name}_buf_arr" for name in _METADATA], by_argument),
    )
    options = _plan_options(wrapper, inputs)
    wrapper.plan(*by_argument, *_geometry(case), case.page_size, causal=True, **options)
    return read_cascade(wrapper, table, inputs), lambda: Attended(
        wrapper.run(inputs.query, paged_cache(inputs, table))
    )


def read_cascade(wrapper: Any, table: PagedRequests, inputs: Inputs) -> list[Plan]:
    """Returns the plans in launch order. The level of the requests' own pages runs first."""
    levels = zip(wrapper._batch_prefill_wrappers, table.cascade_levels(), strict=True)
    return [read_plan(level, wanted, inputs, table.page_size) for level, wanted in levels][::-1]


def _batch_decode(case: AttentionCase, inputs: Inputs) -> _Planned:
    table = PageTable(case, case.page_size)
    wanted = table.requests()
    metadata = _page_metadata(wanted, inputs)
    names = [f"paged_kv_{name}_buffer" for name in ("indptr", "indices", "last_page_len")]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        inputs.gpu.workspace(case.workspace_mib),
        case.layout,
        use_tensor_cores=case.backend == "fa2",
        backend="fa2",
        **_graph_buffers(inputs, names, metadata),
    )
    # Some releases take the number of queries a request in run(), and not in plan().
    for_plan, for_run = _several_queries(case), {}
    if for_plan and not accepts(seams.find("kernels.decode_planner") or wrapper.plan, *for_plan):
        for_plan, for_run = {}, _several_queries(case, wrapper.run)
    options = {**_plan_options(wrapper, inputs), **for_plan}
    wrapper.plan(*metadata, *_geometry(case), case.page_size, **options)
    return [read_plan(wrapper, wanted, inputs, case.page_size)], lambda: _run(
        wrapper, inputs, paged_cache(inputs, table), **for_run
    )


def _several_queries(case: AttentionCase, taker: Any = None) -> dict[str, int]:
    if (queries := max(case.query_lens)) <= 1:
        return {}
    if min(case.query_lens) != queries:
        raise ValueError("batch_decode needs as many queries for each request")
    if taker and not accepts(taker, "q_len_per_req"):
        raise NotChecked("this FlashInfer decodes only one query a request")
    return {"q_len_per_req": queries}


def _single_decode(case: AttentionCase, inputs: Inputs) -> _Planned:
    tensor_cores = case.backend == "fa2"
    schedule = (
        NoSchedule("SinglePrefillWithKVCacheKernel", heads_axis=2)
        if tensor_cores
        else NoSchedule("SingleDecodeWithKVCacheKernel", heads_axis=1)
    )

    def run() -> Attended:
        output = flashinfer.single_decode_with_kv_cache(
            inputs.query[0],
            *unpaged_cache(inputs),
            case.layout,
            use_tensor_cores=tensor_cores,
            window_left=window_left(case),
            logits_soft_cap=case.soft_cap,
        )
        return Attended(output.unsqueeze(0))

    return [Plan(Requests(case.query_lens, case.kv_lens), schedule)], run


def _trtllm(case: AttentionCase, inputs: Inputs) -> _Planned:
    if case.soft_cap is not None or case.layout != "HND":
        raise NotChecked("trtllm-gen takes no soft cap, and only an HND cache")
    trtllm_kernels.require_kernels_for(case)
    table = PageTable(case, case.page_size)
    device = inputs.gpu.device

    def run() -> torch.Tensor:
        arguments = {
            "query": inputs.query,
            "kv_cache": paged_cache(inputs, table, FINITE_POISON),
            "workspace_buffer": inputs.gpu.workspace(case.workspace_mib),
            "block_tables": table.block_table().to(device),
            "seq_lens": int32(case.kv_lens).to(device),
            "bmm1_scale": case.head_size**-0.5,
            "bmm2_scale": 1.0,
            "window_left": window_left(case),
            "out": inputs.new_output(),
            "out_dtype": inputs.output_dtype,
        }
        if case.api == "batch_decode":
            decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache
            arguments |= _several_queries(case, decode)
            return decode(max_seq_len=max(case.kv_lens), **arguments)
        return flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            max_q_len=max(case.query_lens),
            max_kv_len=max(case.kv_lens),
            batch_size=len(case.kv_lens),
            cum_seq_lens_q=offsets(case.query_lens).to(device),
            cum_seq_lens_kv=offsets([len(pages) for pages in table.pages]).to(device),
            **arguments,
        )

    return [Plan(table.requests(), NoSchedule(TRTLLM_KERNEL, is_prebuilt=True))], lambda: Attended(
        run()
    )


_PLANNERS: dict[str, Callable[[AttentionCase, Inputs], _Planned]] = {
    "paged_prefill": _paged_prefill,
    "ragged_prefill": _ragged_prefill,
    "cascade": _cascade,
    "batch_decode": _batch_decode,
    "single_decode": _single_decode,
}


def _run(wrapper: Any, inputs: Inputs, *arguments: PagedCache, **options: Any) -> Attended:
    output = inputs.new_output()
    if not inputs.gpu.runs_kernels:
        return Attended(wrapper.run(inputs.query, *arguments, out=output, **options))
    sums = inputs.poisoned(output.shape[:2], torch.float32, float("nan"))
    options |= {"lse": sums, "return_lse": True}
    return Attended(*wrapper.run(inputs.query, *arguments, out=output, **options))


def window_left(case: AttentionCase) -> int:
    return -1 if case.window is None else case.window


def _geometry(case: AttentionCase) -> tuple[int, int, int]:
    return case.query_heads, case.kv_heads, case.head_size


def _plan_options(wrapper: Any, inputs: Inputs) -> dict[str, Any]:
    case = inputs.case
    options = {
        "window_left": window_left(case),
        "logits_soft_cap": case.soft_cap,
        "q_data_type": inputs.query_dtype,
        "kv_data_type": inputs.kv_dtype,
    }
    newer: dict[str, Any] = {}
    if inputs.query_dtype == FP8:
        newer["o_data_type"] = inputs.output_dtype
    if not case.split_kv:
        newer["disable_split_kv"] = True
    for name in newer:
        if not accepts(wrapper.plan, name):
            raise NotChecked(f"this FlashInfer's plan() has no {name}")
    return {**options, **newer}


def _graph_buffers(inputs: Inputs, names: list[str], metadata: Any) -> dict[str, Any]:
    """Allocates the buffers into which a CUDA graph's wrapper copies each plan's metadata."""

    def buffer_for(value: Any) -> Any:
        if isinstance(value, list):
            return [buffer_for(tensor) for tensor in value]
        return torch.zeros_like(value, device=inputs.gpu.device)

    if not inputs.case.cuda_graph:
        return {}
    buffers = {name: buffer_for(value) for name, value in zip(names, metadata, strict=True)}
    return {"use_cuda_graph": True, **buffers}


def _page_metadata(requests: Requests, inputs: Inputs) -> tuple[torch.Tensor, ...]:
    assert requests.pages is not None
    page_size = inputs.case.page_size
    return (
        offsets([len(pages) for pages in requests.pages]),
        int32(np.concatenate(requests.pages)).to(inputs.gpu.device),
        int32([(length - 1) % page_size + 1 if length else 0 for length in requests.kv_lens]),
    )
