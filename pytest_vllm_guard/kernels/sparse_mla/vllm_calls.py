"""Runs a step through vLLM's block, once earlier steps have filled its caches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.forward_context import set_forward_context

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.sparse_mla import SparseMlaCase, reference
from pytest_vllm_guard.kernels.sparse_mla.vllm_block import DTYPE, HIDDEN_SIZE, block_for
from pytest_vllm_guard.kernels.tensors import draw, generator_for
from pytest_vllm_guard.kernels.vllm_server import describe_step
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

# Two projections and a norm come before the attention, and one projection may follow it.
_ROUNDINGS = 7
_COST_OF_A_TOKEN = 4e5
_MOST_ROWS = 24
_ALIGNMENT = 128  # a row of the runner's table has room for a multiple of so many tokens


class Span(NamedTuple):
    request: int
    start: int
    end: int


class Attended(NamedTuple):
    output: torch.Tensor
    chosen: torch.Tensor | None


class SparseCall(KernelCall[Attended]):
    def __init__(self, case: SparseMlaCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        self._block = block_for(case, gpu.device)
        self.emulation_cost = _COST_OF_A_TOKEN * sum(case.kv_lens)
        lens = enumerate(zip(case.query_lens, case.kv_lens, strict=True))
        spans = [Span(request, keys - new, keys) for request, (new, keys) in lens]
        # The runner puts decodes first, led by those that have all their drafts.
        self._spans = sorted(spans, key=lambda e: (self._prefills(e), e.start - e.end))

    def _prefills(self, span: Span) -> bool:
        return span.end - span.start > 1 + self._case.drafts

    def _hidden(self, request: int) -> torch.Tensor:
        return draw(f"request {request}", self._case.kv_lens[request], HIDDEN_SIZE, dtype=DTYPE)

    def run(self) -> Attended:
        block, device = self._block, self._gpu.device
        with block.current(), self._gpu.sparing():
            tables = {cache.name: self._table(cache.spec.block_size) for cache in block.caches}
            builders = {}
            for cache in block.caches:
                block.bind(cache, int(tables[cache.name].max()) + 1, device)
                builders[cache.name] = block.builder(cache, tables[cache.name].shape[1], device)
            for span in self._earlier_steps() if self._gpu.runs_kernels else ():
                self._step([span], tables, builders)
            output = self._step(self._spans, tables, builders)
        return Attended(output, block.chosen_keys if self._case.has_indexer else None)

    def _earlier_steps(self) -> Iterator[Span]:
        for request, known, _ in self._spans:
            for start in range(0, known, self._case.token_budget):
                yield Span(request, start, min(known, start + self._case.token_budget))

    def _table(self, page_size: int) -> torch.Tensor:
        """The pages are shuffled, and the first is left to padding."""
        case = self._case
        counts = [-(-keys // page_size) for keys in case.kv_lens]
        pages = 1 + torch.randperm(sum(counts), generator=generator_for(f"pages of {page_size}"))
        width = -(-case.max_model_len // max(page_size, _ALIGNMENT)) * max(
            1, _ALIGNMENT // page_size
        )
        table = torch.zeros(len(counts), width, dtype=torch.int32)
        for row, own in zip(table, pages.split(counts), strict=True):
            row[: len(own)] = own
        return table

    def _step(
        self, spans: list[Span], tables: dict[str, torch.Tensor], builders: dict[str, Any]
    ) -> torch.Tensor:
        block, device = self._block, self._gpu.device
        requests, starts, ends = map(list, zip(*spans, strict=True))
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        places = torch.cat([torch.arange(span.start, span.end) for span in spans])
        owners = torch.tensor(requests).repeat_interleave(torch.tensor(counts))
        positions, metadata, slots = places.to(device), {}, {}
        for name, _, spec in block.caches:
            pages = tables[name][owners, places // spec.block_size].long()
            slots[name] = (pages * spec.block_size + places % spec.block_size).to(device)
            table, prefilling = tables[name][requests], list(map(self._prefills, spans))
            step = describe_step(counts, ends, table, slots[name], prefilling, positions)
            metadata[name] = builders[name].build(common_prefix_len=0, common_attn_metadata=step)
        if self._gpu.runs_kernels:
            hidden = torch.cat([self._hidden(number)[start:end] for number, start, end in spans])
        else:
            hidden = torch.zeros(len(places), HIDDEN_SIZE, dtype=DTYPE)
        with set_forward_context(metadata, block.config, slot_mapping=slots):
            return block(positions, hidden.to(device))

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, "(?i)sparse|fmha|flash|attn|attention", 1, "the attention")

    def compare(self, got: Attended) -> float:
        case, worst = self._case, 0.0
        output = got.output.cpu().reshape(sum(case.query_lens), case.heads, -1)
        firsts = itertools.accumulate((end - start for _, start, end in self._spans), initial=0)
        limit = tolerance(DTYPE, case.dtype == "fp8", _ROUNDINGS)
        for (number, start, end), first in zip(self._spans, firsts, strict=False):
            request = reference.Request(case, self._block.weights, self._hidden(number))
            for place in torch.linspace(start, end - 1, _MOST_ROWS).long().unique().tolist():
                row, index = request.row(place), first + place - start
                name = f"token {place} of request {number}"
                chosen = torch.arange(len(row.candidates))
                if got.chosen is not None and row.scores is not None and len(chosen) > case.top_k:
                    chosen = got.chosen[index].cpu().long()
                    worst = max(worst, _compare_choice(name, chosen, row.scores))
                errors = row_errors(output[index], request.attend(row, chosen))
                share = largest_share("output", errors, limit, f"head {{}} of {name}".format)
                worst = max(worst, share)
        return worst


def _compare_choice(name: str, chosen: torch.Tensor, scores: torch.Tensor) -> float:
    """The indexer multiplies in fp8, so it may take either of two keys that nearly tie."""
    is_chosen = torch.isin(torch.arange(len(scores)), chosen)
    if (count := int(is_chosen.sum())) != len(chosen):
        message = f"{name} got {count} different keys of its own, and not {len(chosen)}"
        raise CheckFailed("indexer", message, "count")
    excess = (scores[~is_chosen].max() - scores[is_chosen].min()) / scores.abs().max()
    limit = tolerance(DTYPE, multiplies_in_fp8=True)
    what = f"the worst key that {name} got, against the best that it did not,"
    return largest_share("indexer", excess.clamp(min=0)[None], limit, lambda _: what)


prepare = SparseCall
