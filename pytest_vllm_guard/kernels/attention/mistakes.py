"""Says which mistake would give a wrong plan or output, which tells one bug from another.

Each clue is given only if its mistake accounts for all that is wrong with the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.attention import reference
from pytest_vllm_guard.kernels.attention.call import Attended, PlannedCall
from pytest_vllm_guard.kernels.attention.plans import Plan, TiledSchedule
from pytest_vllm_guard.kernels.comparison import tolerance


def in_plan(call: PlannedCall) -> Iterator[tuple[str, str]]:
    for code, words, mend in (
        ("padding", "the others are padding, and the rest of the plan is right", _without_padding),
        ("last_tiles", "only a last tile for each empty request is missing", _with_the_last_tiles),
        ("one_query", "it is the right plan for one query a request", _for_one_query_each),
    ):
        mended = replace(call, plans=[mend(call.inputs.case, plan) for plan in call.plans])
        if _passes(mended.audit_plan):
            yield code, words


def _without_padding(case: AttentionCase, plan: Plan) -> Plan:
    schedule = plan.schedule
    if not isinstance(schedule, TiledSchedule) or not schedule.query_tile or schedule.scratch:
        return plan
    rows = np.array(plan.wanted.query_lens) * (case.query_heads // case.kv_heads)
    needed = (-(-rows // schedule.query_tile)).sum()
    return replace(plan, schedule=replace(schedule, tiles=schedule.tiles[:needed]))


def _with_the_last_tiles(case: AttentionCase, plan: Plan) -> Plan:
    schedule = plan.schedule
    if not isinstance(schedule, TiledSchedule) or not schedule.scratch:
        return plan
    ends = schedule.scratch.output_indptr
    if not 0 < ends[-1] - len(schedule.tiles) <= plan.wanted.kv_lens.count(0):
        return plan
    places = np.arange(len(schedule.tiles), ends[-1])
    requests = np.searchsorted(ends[1:], places, side="right")
    missing = np.stack([requests, np.zeros_like(places), places - ends[requests]], 1)
    return replace(plan, schedule=replace(schedule, tiles=np.vstack([schedule.tiles, missing])))


def _for_one_query_each(case: AttentionCase, plan: Plan) -> Plan:
    schedule, ones = plan.schedule, (1,) * len(plan.wanted.query_lens)
    if case.api != "batch_decode" or not isinstance(schedule, TiledSchedule):
        return plan
    if (scratch := schedule.scratch) and scratch.merge_indptr is not None:
        scratch = replace(scratch, merge_indptr=scratch.merge_indptr[: len(ones) + 1])
    wanted = replace(plan.wanted, query_lens=ones)
    given = plan.given and replace(plan.given, query_lens=ones)
    return replace(plan, wanted=wanted, given=given, schedule=replace(schedule, scratch=scratch))


@dataclass(frozen=True)
class _Result:
    case: AttentionCase
    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    output: torch.Tensor
    allowed: float
    log2_sums: torch.Tensor | None = None

    def is_right(self) -> bool:
        return _passes(lambda: reference.compare(*vars(self).values()))


def in_output(call: PlannedCall, attended: Attended) -> Iterator[tuple[str, str]]:
    inputs, case = call.inputs, call.inputs.case
    if attended.output.shape != inputs.query.shape:
        return
    allowed = tolerance(inputs.output_dtype, call.multiplies_in_fp8)
    given = [tensor for tensor in attended if tensor is not None]
    tensors = (inputs.query, inputs.keys, inputs.values, *given)
    query, keys, values, output, *sums = map(inputs.gpu.direct, tensors)
    result = _Result(case, query, keys, values, output, allowed, *sums)
    requests = zip(output.split(case.query_lens), case.kv_lens, strict=True)
    read = torch.cat([own[: len(own) if length else 0] for own, length in requests])
    if _is_right_with_sizes_swapped(result):
        yield "swapped_sizes", "it is right if the counts of keys and of KV heads change places"
    elif not read.any():
        yield "all_requests", "so is every request's"
    elif not read.isfinite().all():
        written, unwritten = output.tensor_split([len(case.query_lens)])
        if written.isfinite().all() and unwritten.isnan().all():
            yield "one_query", "only as many queries were answered as there are requests"
    elif _is_right_where_keys_are_seen(result):
        yield "blind_rows", "only the rows that see no key are wrong"
    elif _is_right_without_scales(result):
        yield "no_scales", "it is right if the cache's scales are left out"
    elif case.soft_cap and replace(result, case=replace(case, soft_cap=None)).is_right():
        yield "no_cap", "it is right if the soft cap is left out"


def _is_right_where_keys_are_seen(result: _Result) -> bool:
    case, sums = result.case, result.log2_sums
    if sums is None:
        return False
    mended = sums.clone()
    for own, length in zip(mended.split(case.query_lens), case.kv_lens, strict=True):
        blind = own[: max(0, len(own) - length)]
        blind.masked_fill_(blind.isfinite(), -torch.inf)
    return replace(result, log2_sums=mended).is_right()


def _is_right_with_sizes_swapped(result: _Result) -> bool:
    """A kernel that makes this mistake reads zeros beyond the sizes that it believes in."""
    case, tokens = result.case, len(result.keys)
    if case.api != "ragged_prefill" or case.layout != "HND" or tokens > case.query_heads:
        return False
    sources = torch.arange(case.query_heads, device=result.keys.device) // (
        case.query_heads // tokens
    )
    if tokens > case.kv_heads:  # the later heads read whatever follows the tensor
        sources = sources[sources < case.kv_heads]

    def misread(side: torch.Tensor) -> torch.Tensor:
        seen = side.float()[:, sources.clamp(max=case.kv_heads - 1)]
        seen[case.kv_heads :] = seen[:, sources >= tokens] = 0
        return seen

    heads, sums = len(sources), result.log2_sums
    return _Result(
        replace(case, query_heads=heads, kv_heads=heads),
        result.query[:, :heads].float(),
        misread(result.keys),
        misread(result.values),
        result.output[:, :heads],
        result.allowed,
        None if sums is None else sums[:, :heads],
    ).is_right()


def _is_right_without_scales(result: _Result) -> bool:
    if result.case.api != "vllm" or result.case.dtype != "fp8":
        return False
    from pytest_vllm_guard.kernels.attention.vllm_layer import KEY_FACTOR, VALUE_FACTOR

    keys, values = result.keys.float() / KEY_FACTOR, result.values.float() / VALUE_FACTOR
    return replace(result, keys=keys, values=values).is_right()


def _passes(check: Callable[[], object]) -> bool:
    try:
        check()
    except CheckFailed:
        return False
    return True
