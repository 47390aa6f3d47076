"""Checks that a plan gives every piece of the work to exactly one block, and has room for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.attention.plans import (
    PersistentSchedule,
    Plan,
    Requests,
    Scratch,
    TiledSchedule,
)

if TYPE_CHECKING:
    from pytest_vllm_guard.kernels.attention.plans import Integers

_PARTIAL_VALUE_BYTES = 2
_PARTIAL_SUM_BYTES = 4


def audit_plan(case: AttentionCase, plan: Plan) -> None:
    if plan.given is not None:
        _audit_requests(plan.wanted, plan.given)
    if isinstance(plan.schedule, TiledSchedule):
        _audit_tiled(case, plan.wanted, plan.schedule)
    elif isinstance(plan.schedule, PersistentSchedule):
        _audit_persistent(case, plan.wanted, plan.schedule)


def _fault(message: str, code: str, **values: object) -> CheckFailed:
    return CheckFailed("plan audit", message, code, **values)


def _ceil_div(numerator: Integers, denominator: int) -> Integers:
    return -(-numerator // denominator)


def _audit_requests(wanted: Requests, given: Requests) -> None:
    if len(given.kv_lens) != len(wanted.kv_lens):
        raise _fault(
            f"the kernel is given {len(given.kv_lens)} of {len(wanted.kv_lens)} requests",
            "request_count",
        )
    for index in range(len(wanted.kv_lens)):
        for what, right, actual in (
            ("queries", wanted.query_lens[index], given.query_lens[index]),
            ("keys", wanted.kv_lens[index], given.kv_lens[index]),
        ):
            if right != actual:
                raise _fault(
                    f"request {index} has {right} {what}; the kernel is given {actual}",
                    "length",
                    of=what,
                )
        if (
            wanted.pages
            and given.pages
            and not np.array_equal(wanted.pages[index], given.pages[index])
        ):
            raise _fault(f"the kernel is given the wrong pages for request {index}", "pages")


def _audit_tiled(case: AttentionCase, wanted: Requests, schedule: TiledSchedule) -> None:
    queries = np.array(wanted.query_lens, dtype=np.int64)
    query_tiles = chunks = np.ones_like(queries)
    if schedule.query_tile is not None:
        if schedule.query_tile < 1:
            raise _fault(f"the query tile has {schedule.query_tile} rows", "query_tile")
        group = case.query_heads // case.kv_heads
        query_tiles = _ceil_div(queries * group, schedule.query_tile)
    if schedule.scratch is not None:
        chunks = _chunks_for(case, wanted, schedule, schedule.scratch)
    _audit_coverage(schedule.tiles, query_tiles, chunks, "KV chunk")
    if schedule.scratch is not None:
        _audit_scratch(case, queries, chunks, schedule.scratch)


def _chunks_for(
    case: AttentionCase, wanted: Requests, schedule: TiledSchedule, scratch: Scratch
) -> Integers:
    if scratch.chunk_size < 1:
        raise _fault(f"a KV chunk has {scratch.chunk_size} keys", "chunk_size")
    keys = np.maximum(np.array(wanted.kv_lens, dtype=np.int64), 1)
    whole = _ceil_div(keys, scratch.chunk_size)
    # With a window a planner may divide all keys, or only those that a query tile can see.
    partial_rows = int((whole * wanted.query_lens).sum())
    if (
        case.window is None
        or schedule.query_tile is None
        or scratch.output_indptr[-1] == partial_rows
    ):
        return whole
    return _ceil_div(np.minimum(keys, case.window + schedule.query_tile), scratch.chunk_size)


def _audit_coverage(tiles: Integers, across: Integers, down: Integers, third: str) -> None:
    """Checks that each tile of the work runs exactly once.

    Request r needs `across[r]` query tiles times `down[r]` KV chunks or heads. `third` says which
    of the two.
    """
    needed = across * down
    if len(tiles) != needed.sum():
        raise _fault(
            f"{len(tiles)} blocks will run, for {needed.sum()} tiles of work", "tile_count"
        )
    request, query_tile, other = tiles.T
    known = np.clip(request, 0, len(needed) - 1)
    outside = (tiles < 0).any(1) | (request != known)
    outside |= (query_tile >= across[known]) | (other >= down[known])
    if outside.any():
        tile = tuple(tiles[outside][0].tolist())
        raise _fault(
            f"(request, query tile, {third}) = {tile} lies outside the batch", "stray_tile"
        )
    first = np.cumsum(needed) - needed
    runs = np.bincount(first[request] + query_tile * down[request] + other, minlength=len(tiles))
    if (runs != 1).any():
        raise _fault(
            f"{(runs == 0).sum()} tiles never run, and others run more than once", "tiles_repeat"
        )


def _audit_scratch(
    case: AttentionCase, queries: Integers, chunks: Integers, scratch: Scratch
) -> None:
    if not np.array_equal(scratch.output_indptr, np.cumsum([0, *(queries * chunks)])):
        raise _fault("o_indptr does not give each request room for its partial results", "o_indptr")
    if scratch.merge_indptr is not None:
        rows = np.concatenate([[0], np.cumsum(np.repeat(chunks, queries))])
        if not np.array_equal(scratch.merge_indptr, rows):
            raise _fault(
                "merge_indptr does not gather each query's partial results", "merge_indptr"
            )
    partials = int((queries * chunks).sum()) * case.query_heads
    values_end = scratch.values_offset + partials * case.head_size * _PARTIAL_VALUE_BYTES
    if values_end > scratch.sums_offset:
        raise _fault(
            f"partial outputs run {values_end - scratch.sums_offset} bytes into the sums", "overlap"
        )
    excess = scratch.sums_offset + partials * _PARTIAL_SUM_BYTES - scratch.workspace_bytes
    if excess > 0:
        raise _fault(f"partial results run {excess} bytes past the workspace", "overrun")


def _audit_persistent(case: AttentionCase, wanted: Requests, schedule: PersistentSchedule) -> None:
    if schedule.work_indptr[0] != 0 or (np.diff(schedule.work_indptr) < 0).any():
        raise _fault(
            "work_indptr does not divide the tiles among the multiprocessors", "work_indptr"
        )
    queries = np.array(wanted.query_lens, dtype=np.int64)
    heads = np.full_like(queries, 1 if schedule.same_for_all_heads else case.query_heads)
    _audit_coverage(schedule.tiles, _ceil_div(queries, schedule.query_tile), heads, "head")
    request = schedule.tiles[:, 0]
    if (schedule.query_lens != queries[request]).any():
        raise _fault("a tile has another request's number of queries", "tile_queries")
    if (schedule.kv_lens != np.array(wanted.kv_lens)[request]).any():
        raise _fault("a tile has another request's number of keys", "tile_keys")
