"""Runs a case through the Triton kernel that all of vLLM's sparse MLA backends call."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.attention.inputs import PageTable
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.sparse_index import SparseIndexCase
from pytest_vllm_guard.kernels.tensors import generator_for
from pytest_vllm_guard.seams.signatures import accepts
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_NOTHING = -1
_COST_OF_AN_INDEX = 200


def prepare(case: SparseIndexCase, gpu: Gpu) -> SparseIndexCall:
    if not (convert := seams.find("kernels.sparse_index")):
        raise NotChecked("this vLLM has no sparse MLA")
    needs = {"HAS_PREFILL_WORKSPACE": case.in_workspace, "return_valid_counts": case.counted}
    if lacking := [name for name, wanted in needs.items() if wanted and not accepts(convert, name)]:
        raise NotChecked(f"this vLLM's sparse MLA has no {lacking[0]}")
    return SparseIndexCall(case, gpu, convert)


class SparseIndexCall(KernelCall[Any]):
    def __init__(self, case: SparseIndexCase, gpu: Gpu, convert: Any) -> None:
        self._case, self._gpu, self._convert = case, gpu, convert
        self.emulation_cost = _COST_OF_AN_INDEX * case.size
        self._table = PageTable(case.paging, case.page_size)
        self._requests = torch.repeat_interleave(torch.tensor(case.query_lens))
        # With a workspace, the prefills' keys lie in it end to end. Decodes read the cache.
        gathered = [n for n, new in enumerate(case.query_lens) if new > 1 and case.in_workspace]
        ends = itertools.accumulate((case.kv_lens[n] for n in gathered), initial=0)
        self._starts = dict(zip(gathered, ends, strict=False))

    def _positions(self) -> torch.Tensor:
        """A query chooses among the keys that it sees, and always its own."""
        case, chance = self._case, generator_for(self._case.id)
        chosen = torch.full((len(self._requests), case.top_k), _NOTHING, dtype=torch.int32)
        lengths = zip(case.query_lens, case.kv_lens, strict=True)
        owns = (own for new, keys in lengths for own in range(keys - new, keys))
        for row, own in zip(chosen, owns, strict=True):
            others = torch.randperm(own, generator=chance)[: case.top_k - 1]
            row[0], row[1 : 1 + len(others)] = own, others
        return chosen

    def run(self) -> Any:
        case, device = self._case, self._gpu.device
        options: dict[str, Any] = {"return_valid_counts": True} if case.counted else {}
        if case.in_workspace:
            places = {request: place for place, request in enumerate(self._starts)}
            of_tokens = [places.get(request, _NOTHING) for request in self._requests.tolist()]
            options |= {
                "HAS_PREFILL_WORKSPACE": True,
                "prefill_workspace_request_ids": torch.tensor(of_tokens).int().to(device),
                "prefill_workspace_starts": torch.tensor([*self._starts.values()]).int().to(device),
            }
        room = torch.empty(len(self._requests), case.top_k, dtype=torch.int32)
        positions = self._positions() if self._gpu.runs_kernels else room
        tensors = (self._requests.int(), self._table.block_table(), positions)
        return self._convert(
            *(each.to(device) for each in tensors),
            BLOCK_SIZE=case.page_size,
            NUM_TOPK_TOKENS=case.top_k,
            **options,
        )

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, "index", 1, "the conversion")

    def compare(self, output: Any) -> float:
        """Attention takes the rows in any order, but reads only as many as a count says."""
        case, positions = self._case, self._positions().long()
        pages = self._table.block_table()[self._requests].gather(
            1, positions.clamp(0) // case.page_size
        )
        expected = pages * case.page_size + positions % case.page_size
        for request, start in self._starts.items():
            expected[self._requests == request] = start + positions[self._requests == request]
        expected[positions < 0] = _NOTHING
        rows, counts = (each.cpu() for each in output) if case.counted else (output.cpu(), None)
        if counts is not None:
            rows = rows.masked_fill(torch.arange(case.top_k) >= counts[:, None], _NOTHING)
            _require_equal(
                "row_count", "the count of rows", counts[:, None], (positions >= 0).sum(1, True)
            )
        _require_equal("row", "a row of the cache", rows.sort().values, expected.sort().values)
        return 0.0


def _require_equal(code: str, what: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    for token, place in (got != expected).nonzero()[:1].tolist():
        wrong, right = int(got[token, place]), int(expected[token, place])
        raise CheckFailed("output", f"for token {token}, {what} is {wrong}, not {right}", code)
