"""Checks the metadata that vLLM's MLA builder made of a step, and what the step launched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.attention.vllm_step import Step, computed_lens
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_DECODE_KERNELS = {
    "TRITON_MLA": "_fwd_(grouped_)?kernel_stage1",
    "FLASH_ATTN_MLA": "FlashAttnFwdSm",
    "FLASHMLA": "flash_fwd_splitkv_mla",
    "CUTLASS_MLA": "Sm100FmhaMla",
    "FLASHINFER_MLA": "fmhaSm|kernel_mha",
}
_PREFILL_KERNEL = "flash_fwd_(splitkv_)?kernel|FlashAttnFwdSm|[fF]mha|PrefillWithRagged"


def audit_metadata(step: Step) -> None:
    metadata, case, read = step.metadata, step.table.case, step.inputs.gpu.read
    decodes = metadata.num_decodes
    _expect(
        "decode_tokens",
        "the tokens of decodes",
        metadata.num_decode_tokens,
        sum(case.query_lens[:decodes]),
    )
    if decodes:
        lengths = read(metadata.decode.seq_lens).tolist()
        _expect("decode_lengths", "the decodes' lengths", lengths, list(case.kv_lens[:decodes]))
        _audit_pages(step, read(metadata.decode.block_table), 0, decodes)
    if decodes == step.requests:
        return
    prefill = metadata.prefill
    queries = np.diff(read(prefill.query_start_loc)).tolist()
    _expect(
        "prefill_queries",
        "the prefills' queries",
        queries,
        list(case.query_lens[decodes : step.requests]),
    )
    _audit_pages(step, read(prefill.block_table), decodes, step.requests)
    covered = [0] * (step.requests - decodes)
    for chunk in _context_chunks(step):
        room = len(prefill.chunked_context.workspace)
        if (tokens := sum(length for _, _, length in chunk)) > room:
            raise CheckFailed(
                "plan audit", f"a chunk of {tokens} tokens has a workspace of {room}", "workspace"
            )
        for request, start, length in chunk:
            if length:
                _expect(
                    "chunk_start",
                    f"the start of a chunk of prefill {request}",
                    start,
                    covered[request],
                )
            covered[request] += length
    _expect(
        "contexts", "the prefills' contexts", covered, computed_lens(case)[decodes : step.requests]
    )


def audit_launches(step: Step, log: DeviceLog) -> None:
    decodes, backend = step.metadata.num_decodes, step.layer.settings.backend
    require_launches(log, "concat_and_cache_mla", 1, "the cache write")
    require_launches(log, _DECODE_KERNELS[backend], min(decodes, 1), "the decodes")
    if decodes < step.requests:
        chunks = len(list(_context_chunks(step)))
        require_launches(log, _PREFILL_KERNEL, 1 + chunks, "the prefills and their context")
        require_launches(log, "gather", chunks, "the reading of the context")
        require_launches(log, "merge_attn_states", min(chunks, 1), "the merge with the context")


def ends_of_chunks(step: Step, request: int) -> list[int]:
    """A prefill attends to each chunk of its context alone, and the results are merged."""
    prefill = request - step.metadata.num_decodes
    chunks = _context_chunks(step) if prefill >= 0 else ()
    return [start + n for chunk in chunks for own, start, n in chunk if own == prefill and n]


def _context_chunks(step: Step) -> Iterator[list[tuple[int, int, int]]]:
    """Yields each chunk of context as its prefills, with where their parts start and how long."""
    context, read = step.metadata.prefill.chunked_context, step.inputs.gpu.read
    if context is None:
        return
    if seams.find("kernels.mla_chunks"):
        chunks = [(c.request_slice.start, c.starts, c.cu_seq_lens) for c in context.chunks]
    else:
        chunks = [(0, *each) for each in zip(context.starts, context.cu_seq_lens, strict=True)]
    for first, starts, ends in chunks:
        parts = zip(read(starts).tolist(), np.diff(read(ends)).tolist(), strict=True)
        yield [(request, *part) for request, part in enumerate(parts, first)]


def _audit_pages(step: Step, block_table: Any, first: int, end: int) -> None:
    for request, pages in enumerate(step.table.pages[first:end], first):
        given = block_table[request - first, : len(pages)]
        if not np.array_equal(given, pages):
            raise CheckFailed(
                "plan audit", f"request {request} is given pages that are not its own", "pages"
            )


def _expect(code: str, what: str, given: object, wanted: object) -> None:
    if given != wanted:
        raise CheckFailed(
            "plan audit", f"{what}: the builder says {given}, not {wanted}"[:300], code
        )
