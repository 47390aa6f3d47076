"""Verifies drafts with vLLM's rejection sampler.

All requests have the same logits and differ in their drafts. Whatever was drafted, each token that
comes out must be distributed as the model's own.
"""

from __future__ import annotations

import itertools
from types import SimpleNamespace
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.sampling import SamplingCase, oracles
from pytest_vllm_guard.kernels.seeds import seed_for
from pytest_vllm_guard.kernels.tensors import generator_for
from pytest_vllm_guard.seams.signatures import call_with_known
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_SMALLEST_BLOCK, _COST_OF_A_LOGIT = 8192, 30
_NO_TOKEN = -1


class RejectionCall(KernelCall[list[list[int]]]):
    """Its output is each request's tokens."""

    def __init__(self, case: SamplingCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        rows = case.requests * (1 + case.drafts)
        self.emulation_cost = _COST_OF_A_LOGIT * rows * max(case.vocabulary, _SMALLEST_BLOCK)
        self._logits = oracles.logits_of(case, 1 + case.drafts)
        # Most drafts are the likeliest token, and some requests have fewer than the others.
        ranks = torch.randint(8, (case.requests, case.drafts), generator=generator_for(case.id))
        likeliest = self._logits.topk(3).indices
        drafts = likeliest[torch.arange(case.drafts), (ranks - 5).clamp(0)].tolist()
        self._drafts = [
            own[: len(own) - (n % 4 == 3) * (n % len(own))] for n, own in enumerate(drafts)
        ]

    def run(self) -> list[list[int]]:
        if sample := seams.find("kernels.first_rejection_sampler"):
            rows = self._on_the_first_runner(sample).tolist()
            return [list(itertools.takewhile(_NO_TOKEN.__ne__, row)) for row in rows]
        tokens, counts = self._on_the_second_runner(seams.get("kernels.second_rejection_sampler"))
        return [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]

    def _on_gpu(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self._gpu.device)

    def _rows(self, places: list[int]) -> torch.Tensor:
        if self._gpu.runs_kernels:
            return self._logits[places].to(self._gpu.device)
        return torch.zeros(len(places), self._case.vocabulary, device=self._gpu.device)

    def _on_the_first_runner(self, sample: Any) -> Any:
        """Its caller samples the token that follows the last draft."""
        case, counts = self._case, list(map(len, self._drafts))
        torch.cuda.manual_seed(seed_for(case.id))
        logits = self._rows([place for count in counts for place in range(count)])
        last, chance = self._logits[counts].softmax(-1), generator_for(f"{case.id} bonus")
        bonus = last.argmax(-1, True) if case.greedy else last.multinomial(1, generator=chance)
        temperature = self._on_gpu([not case.greedy] * case.requests, torch.float32)
        return call_with_known(
            sample,
            *("target_logits", "target_probs"),
            draft_token_ids=self._on_gpu(list(itertools.chain(*self._drafts))),
            num_draft_tokens=counts,
            max_spec_len=case.drafts,
            cu_num_draft_tokens=self._on_gpu(list(itertools.accumulate(counts))),
            draft_probs=None,
            target_logits=logits,
            target_probs=logits.softmax(-1),
            bonus_token_ids=self._on_gpu(bonus),
            sampling_metadata=SimpleNamespace(
                all_greedy=case.greedy,
                all_random=not case.greedy,
                temperature=temperature,
                generators={},
            ),
        )

    def _on_the_second_runner(self, sample: Any) -> Any:
        """A request's settings are in a table, at a place of its own."""
        case, counts = self._case, [1 + len(own) for own in self._drafts]
        places = [place for count in counts for place in range(count)]
        in_table = torch.arange(case.requests).flip(0)
        seeds = torch.randint(1 << 62, (case.requests,), generator=generator_for(case.id))
        return call_with_known(
            sample,
            *("draft_logits", "draft_logits_cache"),
            target_logits=self._rows(places),
            draft_logits=None,
            draft_logits_cache=None,
            draft_sampled=self._on_gpu([token for own in self._drafts for token in (0, *own)]),
            cu_num_logits=self._on_gpu([0, *itertools.accumulate(counts)]),
            pos=self._on_gpu([100 + place for place in places], torch.int64),
            idx_mapping=self._on_gpu(in_table),
            expanded_idx_mapping=self._on_gpu(in_table.repeat_interleave(torch.tensor(counts))),
            expanded_local_pos=self._on_gpu(places),
            temperature=self._on_gpu([not case.greedy] * case.requests, torch.float32),
            seed=self._on_gpu(seeds, torch.int64),
            num_speculative_steps=case.drafts,
        )

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, "rejection", 1, "the verification of drafts")

    def compare(self, output: list[list[int]]) -> float:
        best = self._logits.argmax(-1).tolist()
        for request, (drafts, tokens) in enumerate(zip(self._drafts, output, strict=True)):
            accepted = len(tokens) - 1
            follows = 0 <= accepted <= len(drafts) and tokens[:accepted] == drafts[:accepted]
            stops_early = accepted < len(drafts) and tokens == drafts[: len(tokens)]
            if not follows or stops_early or (self._case.greedy and tokens != best[: len(tokens)]):
                wanted = f", and the model's own are {best}" if self._case.greedy else ""
                message = f"request {request} got {tokens} for the drafts {drafts}{wanted}"
                raise CheckFailed("output", message, "drafts")
        if self._case.greedy:
            return 0.0
        return max(
            oracles.compare_frequencies(
                f"the sample at place {place}",
                torch.tensor([tokens[place] for tokens in output if len(tokens) > place]),
                chances,
            )
            for place, chances in enumerate(self._logits.softmax(-1))
        )


prepare = RejectionCall
