"""Samples, and verifies drafts, as each of vLLM's model runners does.

All requests have the same logits and differ in their drafts. Whatever was drafted, each token that
comes out must be distributed as the model's own.
"""

from __future__ import annotations

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.sampling import Runner, SamplingCase, oracles, runners
from pytest_vllm_guard.kernels.sampling.filter_calls import COST_OF_FILTERING
from pytest_vllm_guard.kernels.tensors import generator_for
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_SMALLEST_BLOCK, _COST_OF_A_LOGIT = 8192, 30

Tokens = dict[Runner, list[list[int]]]


class RunnerCall(KernelCall[Tokens]):
    """Its output is each request's tokens, from each runner."""

    def __init__(self, case: SamplingCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        self._runners = [each for each in runners.installed() if case.runner in (None, each)]
        if not self._runners:
            raise NotChecked(f"this vLLM has no {case.runner} model runner")
        rows = case.requests * (1 + case.drafts)
        self.emulation_cost = _COST_OF_A_LOGIT * rows * max(case.vocabulary, _SMALLEST_BLOCK)
        self.emulation_cost += COST_OF_FILTERING * case.size * case.has_limits
        # A model's logits have its own type.
        dtype = torch.bfloat16 if gpu.target.has_bf16 else torch.float16
        self._logits = oracles.logits_of(case, 1 + case.drafts).to(dtype)
        # Most drafts are the likeliest token, and some requests have fewer than the others.
        ranks = torch.randint(8, (case.requests, case.drafts), generator=generator_for(case.id))
        likeliest = self._logits.topk(3).indices
        drafts = likeliest[torch.arange(case.drafts), (ranks - 5).clamp(0)].tolist()
        self._drafts = [
            own[: len(own) - (n % 4 == 3) * (n % max(len(own), 1))] for n, own in enumerate(drafts)
        ]

    def run(self) -> Tokens:
        step = runners.Step(self._case, self._gpu, self._logits, self._drafts)
        tokens: Tokens = {}
        for runner in self._runners:
            if tokens and self._gpu.runs_kernels:  # or a known bug of the next would hide a fault
                self._gpu.synchronize()
                self.compare(tokens)
            with self._gpu.sparing():
                tokens[runner] = runners.sample(runner, step)
        return tokens

    def audit_launches(self, log: DeviceLog) -> None:
        """Without drafts, the first runner may use torch's operations alone."""
        if self._case.drafts:
            require_launches(log, "rejection", len(self._runners), "the verification of drafts")

    def compare(self, output: Tokens) -> float:
        return max(self._compare(f"on the {name} runner,", own) for name, own in output.items())

    def _compare(self, where: str, output: list[list[int]]) -> float:
        case, worst = self._case, 0.0
        for request, (drafts, tokens) in enumerate(zip(self._drafts, output, strict=True)):
            accepted = len(tokens) - 1
            follows = 0 <= accepted <= len(drafts) and tokens[:accepted] == drafts[:accepted]
            stops_early = accepted < len(drafts) and tokens == drafts[: len(tokens)]
            if not follows or stops_early or not all(0 <= t < case.vocabulary for t in tokens):
                message = f"{where} request {request} got {tokens} for the drafts {drafts}"
                raise CheckFailed("output", message, "drafts")
        for place, logits in enumerate(self._logits.float() / case.temperature):
            for requests, allowed in oracles.allowed_tokens(case, logits):
                reached = [each for each in requests if len(output[each]) > place]
                drawn = torch.tensor([output[each][place] for each in reached], dtype=torch.long)
                if len(banned := (~allowed[drawn]).nonzero()):
                    request = reached[int(banned[0])]
                    raise self._banned(f"{where} request {request} got {output[request]}", request)
                if not case.greedy:
                    chances = logits.masked_fill(~allowed, -torch.inf).softmax(0)
                    what = f"{where} the sample at place {place}"
                    worst = max(worst, oracles.compare_frequencies(what, drawn, chances))
        return worst

    def _banned(self, what: str, request: int) -> CheckFailed:
        if not self._case.greedy:
            return CheckFailed("output", f"{what}, past its limits", "banned_token")
        drafts, best = self._drafts[request], self._logits.argmax(-1).tolist()
        message = f"{what} for the drafts {drafts}, and the model's own are {best}"
        return CheckFailed("output", message, "drafts")


prepare = RunnerCall
