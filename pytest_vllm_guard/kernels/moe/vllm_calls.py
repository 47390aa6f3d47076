"""Runs a case through vLLM's routing functions, and then through its Triton experts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.moe import CHOSEN_GROUPS, GROUPS, MoeCase, helpers, reference
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.tensors import draw, drawn_on, torch_type
from pytest_vllm_guard.simulator.cuda.log import DeviceLog
from pytest_vllm_guard.simulator.libraries.vllm_helpers import replacing

# Both products, the activation and the sum each round once.
_ROUNDINGS = 4
_SMALLEST_BLOCK = 16
_WEIGHT_ERROR = 1e-4


class Mixed(NamedTuple):
    weights: torch.Tensor
    experts: torch.Tensor
    output: torch.Tensor


class MoeCall(KernelCall[Mixed]):
    def __init__(self, case: MoeCase, gpu: Gpu) -> None:
        self._case, self._gpu, self._dtype = case, gpu, torch_type(case.dtype, gpu)
        padding = 3 * _SMALLEST_BLOCK * len(case.own_experts) * case.hidden_size * case.expert_size
        # The wheel has the other routers as machine code only.
        can_run = case.routing in ("given", "grouped_in_torch")
        self.emulation_cost = case.size + padding if can_run else math.inf
        self._logits = draw(f"{case.id} logits", case.tokens, case.experts, dtype=torch.float32)
        self._bias = draw(f"{case.id} bias", case.experts, dtype=torch.float32, scale=0.1)
        if case.crowded:
            self._logits[:, -case.top_k :] += 6

    def _inputs(self, make: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        case, own = self._case, len(self._case.own_experts)
        shapes = {
            "hidden": ((case.tokens, case.hidden_size), 1),
            "up": ((own, 2 * case.expert_size, case.hidden_size), case.hidden_size),
            "down": ((own, case.hidden_size, case.expert_size), case.expert_size),
        }
        return [
            make(f"{case.id} {name}", *shape, dtype=self._dtype, scale=terms**-0.5)
            for name, (shape, terms) in shapes.items()
        ]

    def run(self) -> Mixed:
        case = self._case
        hidden, up, down = self._inputs(functools.partial(drawn_on, self._gpu))
        weights, experts = self._route(hidden)
        local = (torch.arange(case.experts) - case.own_experts.start).clamp(-1).int()
        mapping = local.to(self._gpu.device) if case.ranks > 1 else None
        with replacing(helpers.SUBSTITUTES):
            output = seams.get("kernels.experts")(
                hidden,
                up,
                down,
                weights,
                experts,
                global_num_experts=case.experts,
                expert_map=mapping,
            )
        return Mixed(weights, experts, output)

    def _route(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        case, device = self._case, self._gpu.device
        if case.routing == "given":
            weights, experts = reference.route(case, self._logits, self._bias).topk(case.top_k)
            return weights.to(device), experts.int().to(device)
        given = (hidden, self._logits.to(device), case.top_k, True)
        if not case.is_grouped:
            weights, experts, *_ = seams.get("kernels.router")(*given)
            return weights, experts
        in_torch = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"} if case.routing != "grouped" else {}
        with changed_variables(in_torch):
            weights, experts = seams.get("kernels.grouped_router")(
                *given,
                GROUPS,
                CHOSEN_GROUPS,
                "sigmoid",
                e_score_correction_bias=self._bias.to(device),
            )
        return weights, experts

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, "fused_moe_kernel", 2, "the experts' two products")

    def compare(self, got: Mixed) -> float:
        case = self._case
        expected = reference.route(case, self._logits, self._bias)
        chosen = got.experts.cpu().long()[..., None] == torch.arange(case.experts)
        errors = row_errors((got.weights.cpu()[..., None] * chosen).sum(1), expected)
        worst = largest_share("routing", errors, _WEIGHT_ERROR, "a weight of token {}".format)
        hidden, up, down = self._inputs(draw)
        errors = row_errors(got.output.cpu(), reference.mix(case, hidden, expected, up, down))
        limit = tolerance(self._dtype, roundings=_ROUNDINGS)
        return max(worst, largest_share("output", errors, limit, "token {}".format))


prepare = MoeCall
