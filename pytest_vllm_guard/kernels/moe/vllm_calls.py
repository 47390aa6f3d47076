"""Runs a case through the layer of experts that vLLM builds for a server."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.installed import is_installed
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.moe import (
    DISTINCT_EXPERTS,
    MoeCase,
    helpers,
    reference,
    vllm_layer,
    weights,
)
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.tensors import draw, drawn_on, generator_for, torch_type
from pytest_vllm_guard.simulator.cuda.log import DeviceLog
from pytest_vllm_guard.simulator.libraries.vllm_helpers import replacing

# Both products, the activation and the sum each round once.
_ROUNDINGS = 4
_SMALLEST_BLOCK, _COST_OF_DRAWING = 16, 50
_WEIGHT_ERROR, _FP4_EPSILON = 1e-4, 0.5
# A router may rank scores that are this close either way.
_NEAR_TIE = 2e-3
_TOKEN_IDS, _USUAL_TOKENS = 61, 8192


class Mixed(NamedTuple):
    routed: tuple[torch.Tensor, torch.Tensor] | None
    """These are the weights and the experts, unless one kernel both routes and multiplies."""
    output: torch.Tensor
    inputs: str
    """The backend rounds the experts' inputs to this type, if to any."""
    experts: dict[int, reference.Expert]


class MoeCall(KernelCall[Mixed]):
    def __init__(self, case: MoeCase, gpu: Gpu) -> None:
        self._case, self._gpu, self._dtype = case, gpu, torch_type(case.dtype, gpu)
        touched = min(len(case.own_experts), case.tokens * case.top_k)
        rows = _SMALLEST_BLOCK * touched + _COST_OF_DRAWING * DISTINCT_EXPERTS
        padding = 3 * rows * case.hidden_size * case.expert_size
        # The wheel has the other routers as machine code only.
        can_run = case.routing not in ("softmax", "grouped")
        self.emulation_cost = case.size + padding if can_run else math.inf
        self._logits_dtype = torch.float32 if case.recipe.router.has_wide_logits else self._dtype
        self._ids = torch.arange(case.tokens) * 7 % _TOKEN_IDS

    @functools.cached_property
    def _logits(self) -> torch.Tensor:
        """No token's choice is a near tie, and a rank's own experts get their share of a few."""
        case = self._case
        logits, is_open = torch.zeros(case.tokens, case.experts), torch.ones(case.tokens).bool()
        generator = generator_for(f"{case.id} logits")
        while is_open.any():
            drawn = torch.randn(int(is_open.sum()), case.experts, generator=generator)
            drawn[:, -case.top_k :] += 6 * case.crowded
            drawn[:, case.own_experts.start :] += 0.5 * bool(case.layer and case.ranks > 1)
            logits[is_open] = drawn.to(self._logits_dtype).float()
            _, margins = reference.choose(case.recipe.router, case.top_k, logits, _bias(case))
            is_open = margins < _NEAR_TIE
        return logits

    def _expected_weights(self) -> torch.Tensor:
        case, router = self._case, self._case.recipe.router
        chosen, _ = reference.choose(router, case.top_k, self._logits, _bias(case))
        return reference.weigh(
            router, self._logits, _table(case)[self._ids] if router.is_hashed else chosen
        )

    def run(self) -> Mixed:
        case, gpu = self._case, self._gpu
        in_torch = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}
        shape = (case.tokens, case.hidden_size)
        logits = self._logits if gpu.runs_kernels else torch.zeros(case.tokens, case.experts)
        given = {
            "hidden_states": drawn_on(gpu, f"{case.id} hidden", *shape, dtype=self._dtype),
            "router_logits": logits.to(gpu.device, self._logits_dtype),
        }
        # Cases that differ only in their tokens share a layer.
        alike = dataclasses.replace(case, tokens=max(case.tokens, _USUAL_TOKENS), crowded=False)
        if case.recipe.router.is_hashed:
            given["input_ids"] = self._ids.int().to(gpu.device)
        with (
            changed_variables(in_torch if case.routing == "grouped_in_torch" else {}),
            replacing(helpers.SUBSTITUTES),
            gpu.sparing(),
            _building_nothing() if gpu.simulated and case.layer else contextlib.nullcontext(),
        ):
            layer, experts = _loaded(alike, self._dtype, gpu.device, gpu.runs_kernels)
            method, routed = layer.holder.quant_method, None
            with layer.current(case.tokens):
                if hasattr(layer.module, "router") and not method.is_monolithic:
                    routed = layer.module.router.select_experts(**given)
                output = layer.module(**given)
        inputs = getattr(getattr(method, "moe_quant_config", None), "quant_dtype", None)
        return Mixed(routed, output[:, : case.hidden_size], str(inputs or ""), experts)

    def audit_launches(self, log: DeviceLog) -> None:
        kernels = "(?i)moe|gemm|matmul|marlin|humming" if self._case.layer else "fused_moe_kernel"
        require_launches(log, kernels, 2, "the experts' two products")

    def compare(self, got: Mixed) -> float:
        case, expected, worst = self._case, self._expected_weights(), 0.0
        if got.routed:
            found, numbers = (each.cpu() for each in got.routed)
            chosen = numbers.long()[..., None] == torch.arange(case.experts)
            errors = row_errors((found.float()[..., None] * chosen).sum(1), expected)
            limit = max(_WEIGHT_ERROR, tolerance(self._logits_dtype))
            worst = largest_share("routing", errors, limit, "a weight of token {}".format)
        hidden = draw(f"{case.id} hidden", case.tokens, case.hidden_size, dtype=self._dtype)
        errors = row_errors(got.output.cpu(), reference.mix(case, hidden, expected, got.experts))
        limit = tolerance(self._dtype, bool(got.inputs), _ROUNDINGS)
        limit = _FP4_EPSILON if "fp4" in got.inputs else limit
        return max(worst, largest_share("output", errors, limit, "token {}".format))


def _building_nothing() -> contextlib.AbstractContextManager[Any]:
    """FlashInfer's modules for experts take far longer to compile than a whole run."""

    def refuse(spec: Any, *_: Any, **__: Any) -> None:
        raise NotChecked(f"FlashInfer's {spec.name} has no contract, and needs a real GPU")

    if not is_installed("flashinfer"):
        return contextlib.nullcontext()
    return seams.replace("simulator.flashinfer_builds", refuse)


def _bias(case: MoeCase) -> torch.Tensor:
    return draw("bias of a router", case.experts, dtype=torch.bfloat16, scale=0.1).float()


def _table(case: MoeCase) -> torch.Tensor:
    return draw("table", _TOKEN_IDS, case.experts, dtype=torch.float32).topk(case.top_k).indices


@functools.lru_cache(maxsize=1)
def _loaded(
    case: MoeCase, dtype: torch.dtype, device: torch.device, fills: bool
) -> tuple[vllm_layer.Layer, dict[int, reference.Expert]]:
    router, routing = case.recipe.router, dict[str, Any]()
    if router.has_bias:
        routing["e_score_correction_bias"] = _bias(case).to(device)
    if router.is_hashed:
        routing["hash_indices_table"] = _table(case).int().to(device)
    if case.routing == "given":
        routing["custom_routing_function"] = functools.partial(_route_plainly, case)
    layer, experts = vllm_layer.build(case, dtype, device, **routing), {}
    if fills:
        made = weights.make(case, dtype)
        weights.load(case, made, layer.holder)
        experts = made.experts
    layer.finish_loading(dtype)
    return layer, experts


def _route_plainly(case: MoeCase, gating_output: torch.Tensor, **_: Any) -> tuple[Any, Any]:
    logits = gating_output.cpu()
    chosen, _margins = reference.choose(case.recipe.router, case.top_k, logits, _bias(case))
    found = reference.weigh(case.recipe.router, logits, chosen).gather(1, chosen)
    return found.to(gating_output.device), chosen.int().to(gating_output.device)


prepare = MoeCall
