"""Runs a case's steps through vLLM's recurrent layer, with the metadata of its own builder.

Only outputs are compared. A wrong state shows in those of the steps that follow.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.recurrent import RecurrentCase, Turn, reference
from pytest_vllm_guard.kernels.recurrent.vllm_layer import HIDDEN_SIZE, LAYER_NAME, layer_for
from pytest_vllm_guard.kernels.tensors import draw, drawn_on, generator_for, torch_type
from pytest_vllm_guard.kernels.vllm_server import describe_step
from pytest_vllm_guard.seams.signatures import accepts
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

# A value is rounded after the convolution, in three products of a chunk or in the stored state, as
# the output, and twice in the gated norm. The query and the key are rounded once more.
_ROUNDINGS = 8
# An earlier request has left this in every slot.
_STALE = 64.0
_COST_OF_AN_ELEMENT = 32
_RECURRENCE = "(?i)delta_?rule|gdn_decode|selective_s(can|tate)_update|state_passing"


class RecurrentCall(KernelCall[list[torch.Tensor]]):
    """The builder's work is checked by the numbers that follow from it."""

    def __init__(self, case: RecurrentCase, gpu: Gpu) -> None:
        self._case, self._gpu, self._dtype = case, gpu, torch_type(case.dtype, gpu)
        self._layer = layer_for(case.layer_settings, self._dtype, gpu.device)
        self.emulation_cost = _COST_OF_AN_ELEMENT * case.size
        # Each request has a slot for its state after each draft. Slot 0 is nobody's.
        order = torch.randperm(
            len(case.chunks) * (1 + case.drafts), generator=generator_for(case.id)
        )
        self._slots = (1 + order).int().view(len(case.chunks), -1)

    def run(self) -> list[torch.Tensor]:
        case, layer, device = self._case, self._layer, self._gpu.device
        accepted, outputs = [1] * len(case.chunks), []
        with set_current_vllm_config(layer.config), torch.inference_mode():
            builder = layer.new_builder(device)
            states = layer.new_states(1 + self._slots.numel(), device)
            for state in states if self._gpu.runs_kernels else ():
                state.fill_(_STALE)
                state[self._slots[[not own for own in case.chunks], 0].long().to(device)] = 0
            for number, turns in enumerate(case.steps()):
                metadata, rows = self._build(builder, turns, accepted)
                hidden = drawn_on(
                    self._gpu, f"{case.id} {number}", rows, HIDDEN_SIZE, dtype=self._dtype
                )
                outputs.append(self._forward(hidden, metadata))
                for turn in turns:
                    accepted[turn.request] = 1 if turn.is_prefill else turn.kept
        return outputs

    def _padding(self, turns: list[Turn]) -> int:
        """Only a step of decodes alone runs in a CUDA graph."""
        return 0 if any(turn.is_prefill for turn in turns) else self._case.padding

    def _build(self, builder: Any, turns: list[Turn], accepted: list[int]) -> tuple[Any, int]:
        drafts, device, padding = self._case.drafts, self._gpu.device, self._padding(turns)
        queries = [turn.tokens for turn in turns] + [1 + drafts] * padding
        lengths = [turn.computed + turn.tokens for turn in turns] + [0] * padding
        nobody = seams.find("kernels.null_block")
        table = torch.full((len(queries), 1 + drafts), -1 if nobody is None else nobody).int()
        table[: len(turns)] = self._slots[[turn.request for turn in turns]]
        no_slots = torch.full((sum(queries),), -1, device=device)
        prefilling = [turn.is_prefill for turn in turns] + [False] * padding
        batch = describe_step(queries, lengths, table, no_slots, prefilling)
        speculation = {}
        if drafts and not all(turn.is_prefill for turn in turns):
            counts = [accepted[turn.request] for turn in turns] + [1] * padding
            drafted = [-1 if turn.is_prefill else drafts for turn in turns] + [-1] * padding
            speculation = {
                "num_accepted_tokens": torch.tensor(counts, dtype=torch.int32).to(device),
                "num_decode_draft_tokens_cpu": torch.tensor(drafted, dtype=torch.int32),
            }
        return builder.build(0, batch, **speculation), sum(queries)

    def _forward(self, hidden: torch.Tensor, metadata: Any) -> torch.Tensor:
        """Returns what the layer gives its last projection, where heads are still apart."""
        module, seen = self._layer.module, []
        with (
            set_forward_context({LAYER_NAME: metadata}, self._layer.config),
            module.out_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
        ):
            module(
                hidden, *([torch.empty_like(hidden)] if accepts(module.forward, "output") else [])
            )
        output: torch.Tensor = seen[0]
        return output

    def audit_launches(self, log: DeviceLog) -> None:
        steps = list(self._case.steps())
        require_launches(log, "conv", len(steps), "the convolutions")
        require_launches(log, _RECURRENCE, len(steps), "the updates of the state")

    def compare(self, outputs: list[torch.Tensor]) -> float:
        case, worst = self._case, 0.0
        requests = [reference.Request(case, self._layer.weights) for _ in case.chunks]
        for number, (turns, output) in enumerate(zip(case.steps(), outputs, strict=True)):
            hidden = draw(f"{case.id} {number}", len(output), HIDDEN_SIZE, dtype=self._dtype)
            sizes = [turn.tokens for turn in turns]
            parts = (each[: sum(sizes)].split(sizes) for each in (hidden, output.cpu()))
            for turn, given, got in zip(turns, *parts, strict=True):
                where = f"step {number}, request {turn.request}"
                if not got.isfinite().all():
                    raise CheckFailed(
                        "output", f"{where} has values that are not finite", "not_finite"
                    )
                expected = requests[turn.request].advance(given, turn.kept)
                errors = row_errors(got, expected.flatten(1))
                limit = tolerance(self._dtype, roundings=_ROUNDINGS)
                place = functools.partial("{}, token {}".format, where)
                worst = max(worst, largest_share("output", errors, limit, place))
        return worst


prepare = RecurrentCall
