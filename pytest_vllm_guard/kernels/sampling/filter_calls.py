"""Runs top-k and top-p through the functions that vLLM's sampler calls."""

from __future__ import annotations

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.sampling import SamplingCase, oracles
from pytest_vllm_guard.kernels.seeds import seed_for
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

# A kernel reads each logit many times, as it searches for the threshold.
COST_OF_FILTERING = 500


def prepare(case: SamplingCase, gpu: Gpu) -> Masking:
    return Masking(case, gpu) if case.sampler == "mask" else Drawing(case, gpu)


class Masking(KernelCall[torch.Tensor]):
    """vLLM's own code masks the logits that are not kept."""

    def __init__(self, case: SamplingCase, gpu: Gpu) -> None:
        self._case, self.gpu = case, gpu
        self._limits = oracles.limits_of(case)
        self.emulation_cost = COST_OF_FILTERING * case.size

    def _logits(self) -> torch.Tensor:
        return oracles.logits_of(self._case, self._case.requests)

    def _arguments(self) -> dict[str, torch.Tensor | None]:
        case, device = self._case, self.gpu.device
        top_k, top_p = (each if each is None else each.to(device) for each in self._limits)
        if self.gpu.runs_kernels:
            return {"logits": self._logits().to(device), "k": top_k, "p": top_p}
        room = torch.zeros(case.requests, case.vocabulary, device=device)
        return {"logits": room, "k": top_k, "p": top_p}

    def run(self) -> torch.Tensor:
        masked: torch.Tensor = topk_topp_sampler.apply_top_k_top_p(**self._arguments())
        return masked

    def audit_launches(self, log: DeviceLog) -> None:
        """Some releases do this with torch's operations alone, so no launch is required."""

    def compare(self, output: torch.Tensor) -> float:
        logits, got = self._logits(), output.cpu()
        must, may = oracles.kept_tokens(logits, *self._limits)
        is_kept = got != -torch.inf
        oracles.require_none(
            must & ~is_kept, "request {} lost token {}, which is within its limits", "lost_token"
        )
        oracles.require_none(
            is_kept & ~may, "request {} kept token {}, which is past its limits", "kept_token"
        )
        oracles.require_none(
            is_kept & (got != logits), "request {} has a new logit for token {}", "new_logit"
        )
        return 0.0


class Drawing(Masking):
    """FlashInfer draws a token at once. All requests have one row, so that they show its odds."""

    def _logits(self) -> torch.Tensor:
        return oracles.logits_of(self._case, 1).repeat(self._case.requests, 1)

    def run(self) -> torch.Tensor:
        torch.cuda.manual_seed(seed_for(self._case.id))
        draw = topk_topp_sampler.flashinfer_sample
        tokens: torch.Tensor = draw(**self._arguments(), generators={})
        return tokens

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, "Sampling", 1, "the drawing of tokens")

    def compare(self, output: torch.Tensor) -> float:
        logits, tokens = self._logits(), output.cpu().long()
        _, may = oracles.kept_tokens(logits, *self._limits)
        is_token = (tokens >= 0) & (tokens < self._case.vocabulary)
        oracles.require_none(~is_token, "request {} got a number that is no token", "no_token")
        is_allowed = may.gather(1, tokens[:, None])
        oracles.require_none(
            ~is_allowed, "request {} got a token that is past its limits", "banned_token"
        )
        chances = logits[0].masked_fill(~may[0], -torch.inf).softmax(0)
        return oracles.compare_frequencies("the sample", tokens[(may == may[0]).all(1)], chances)
