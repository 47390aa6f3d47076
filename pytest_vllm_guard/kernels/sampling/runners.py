"""Gives a step's logits to the samplers that a model runner builds, as that runner does."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams

from pytest_vllm_guard import seams
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.sampling import Runner, SamplingCase, oracles
from pytest_vllm_guard.kernels.seeds import seed_for
from pytest_vllm_guard.kernels.vllm_server import StandIn, engine_config
from pytest_vllm_guard.seams.signatures import accepts, call_with_known

_NO_TOKEN = -1
_PROMPT, _CONTEXT = [1, 2], 128
_POSITION = 100
_UNASKED = (
    *("max_num_logprobs", "prompt_token_ids", "allowed_token_ids_mask"),
    *("frequency_penalties", "presence_penalties", "repetition_penalties"),
)


@dataclass(frozen=True)
class Step:
    case: SamplingCase
    gpu: Gpu
    by_place: torch.Tensor
    """Every request has these logits, for its first token and for that after each draft."""
    drafts: list[list[int]]

    @property
    def counts(self) -> list[int]:
        return [1 + len(own) for own in self.drafts]

    @property
    def places(self) -> list[int]:
        return [place for count in self.counts for place in range(count)]

    def logits(self) -> torch.Tensor:
        if self.gpu.runs_kernels:
            return self.by_place[self.places].to(self.gpu.device)
        shape = (len(self.places), self.case.vocabulary)
        return torch.zeros(shape, dtype=self.by_place.dtype, device=self.gpu.device)

    def on_gpu(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.gpu.device)


def installed() -> list[Runner]:
    """A deployment can get any of these, by its model, its options or a variable."""
    rows: dict[Runner, str] = {"v1": "kernels.first_sampler", "v2": "kernels.second_runner"}
    return [runner for runner, row in rows.items() if seams.find(row)]


def sample(runner: Runner, step: Step) -> list[list[int]]:
    seed = seed_for(step.case.id)
    torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    return _on_the_first(step) if runner == "v1" else _on_the_second(step)


def _on_the_first(step: Step) -> list[list[int]]:
    case, sampler = step.case, seams.get("kernels.first_sampler")()
    top_k, top_p = (e if e is None else e.to(step.gpu.device) for e in oracles.limits_of(case))
    seeded = {0: torch.Generator(step.gpu.device).manual_seed(1)} if case.seeded else {}
    settings = call_with_known(
        seams.get("kernels.first_settings"),
        temperature=None
        if case.greedy
        else step.on_gpu([case.temperature] * case.requests, torch.float32),
        all_greedy=case.greedy,
        all_random=not case.greedy,
        top_k=top_k,
        top_p=top_p,
        generators=seeded,
        no_penalties=True,
        output_token_ids=[],
        bad_words_token_ids={},
        logitsprocs=seams.get("kernels.first_processors")(),
        **dict.fromkeys(_UNASKED),
    )
    if case.drafts:
        tokens = _verify_on_the_first(step, sampler, settings)
    else:
        tokens = sampler(step.logits(), settings).sampled_token_ids
    return [list(itertools.takewhile(_NO_TOKEN.__ne__, row)) for row in tokens.tolist()]


def _verify_on_the_first(step: Step, sampler: Any, settings: Any) -> Any:
    ends, logits = list(itertools.accumulate(step.counts)), step.logits()
    last = [end - 1 for end in ends]
    layout = call_with_known(
        seams.get("kernels.first_drafts"),
        "cu_num_sampled_tokens",
        draft_token_ids=step.on_gpu(list(itertools.chain(*step.drafts))),
        num_draft_tokens=list(map(len, step.drafts)),
        cu_num_draft_tokens=step.on_gpu(list(itertools.accumulate(map(len, step.drafts)))),
        cu_num_sampled_tokens=step.on_gpu(ends),
        target_logits_indices=step.on_gpu(sorted(set(range(ends[-1])) - set(last))),
        bonus_logits_indices=step.on_gpu(last),
        logits_indices=step.on_gpu(range(ends[-1])),
    )
    verifier = seams.get("kernels.first_rejection_sampler")
    if not accepts(verifier.forward, "bonus_token_ids"):
        return verifier(sampler)(layout, None, logits, settings).sampled_token_ids
    bonus = sampler(logits[layout.bonus_logits_indices], settings).sampled_token_ids
    return verifier()(layout, None, logits[layout.target_logits_indices], bonus, settings)


def _on_the_second(step: Step) -> list[list[int]]:
    """The runner's own method runs, since releases divide the work differently."""
    case, device = step.case, step.gpu.device
    config = _config(case.vocabulary, case.drafts, step.by_place.dtype)
    sizes = {"max_num_reqs": case.requests, "vocab_size": case.vocabulary, "device": device}
    requests = seams.get("kernels.second_requests")(
        max_model_len=_CONTEXT,
        max_num_batched_tokens=sum(step.counts),
        num_speculative_steps=case.drafts,
        **sizes,
    )
    sampler = call_with_known(
        seams.get("kernels.second_sampler"),
        "vllm_config",
        vllm_config=config,
        req_states=requests,
        num_speculative_tokens=1 + case.drafts,
        **sizes,
    )
    verifier = None
    if case.drafts and (kind := seams.find("kernels.second_rejection_sampler")):
        given = {"sampler": sampler, "spec_config": config.speculative_config, "device": device}
        verifier = call_with_known(kind, "device", **given)
    batch = _batch(step, _admit(case, requests, sampler))
    model = StandIn(compute_logits=lambda _: step.logits())
    runner = StandIn(
        model=model,
        model_state=StandIn(compute_sample_logits=model.compute_logits),
        speculator=StandIn(draft_logits=None),
        sampler=sampler,
        rejection_sampler=verifier,
        req_states=requests,
        num_speculative_steps=case.drafts,
        device=device,
        batch_sharder=None,
        masked_token_ids=None,
    )
    hidden = torch.zeros(sum(step.counts), 1, device=device)
    output, counts, _ = seams.get("kernels.second_runner").sample(runner, hidden, batch, None)
    rows = zip(output.sampled_token_ids.tolist(), counts.tolist(), strict=True)
    return [row[:count] for row, count in rows]


def _admit(case: SamplingCase, requests: Any, sampler: Any) -> list[int]:
    """Returns where each request is in the runner's tables, which is not its place in the step."""
    top_k, top_p = (each if each is None else each.tolist() for each in oracles.limits_of(case))
    rows = []
    for number in range(case.requests):
        call_with_known(
            requests.add_request,
            "max_tokens",
            req_id=str(number),
            prompt_len=len(_PROMPT),
            all_token_ids=_PROMPT,
            num_computed_tokens=_POSITION,
            max_tokens=_CONTEXT,
        )
        rows.append(requests.req_id_to_index[str(number)])
        asked = SamplingParams(
            temperature=0 if case.greedy else case.temperature,
            top_k=top_k[number] if top_k else 0,
            top_p=top_p[number] if top_p else 1,
            seed=1 if case.seeded and not number else None,
        )
        given = {"req_idx": rows[-1], "prompt_len": len(_PROMPT), "sampling_params": asked}
        call_with_known(sampler.add_request, "prompt_len", **given)
    requests.apply_staged_writes()
    sampler.apply_staged_writes()
    return rows


def _batch(step: Step, rows: list[int]) -> StandIn:
    starts = np.array([0, *itertools.accumulate(step.counts)], np.int32)
    lengths = torch.tensor(step.counts, dtype=torch.int32) + _POSITION
    return StandIn(
        num_reqs=len(rows),
        num_draft_tokens=sum(map(len, step.drafts)),
        idx_mapping=step.on_gpu(rows),
        idx_mapping_np=np.array(rows, np.int32),
        expanded_idx_mapping=step.on_gpu(np.repeat(rows, step.counts)),
        expanded_local_pos=step.on_gpu(step.places),
        input_ids=step.on_gpu([token for own in step.drafts for token in (0, *own)]),
        positions=step.on_gpu([_POSITION + place for place in step.places], torch.int64),
        seq_lens=step.on_gpu(lengths),
        seq_lens_cpu_upper_bound=lengths,
        logits_indices=step.on_gpu(range(starts[-1]), torch.int64),
        cu_num_logits=step.on_gpu(starts),
        cu_num_logits_np=starts,
    )


@functools.cache
def _config(vocabulary: int, drafts: int, dtype: torch.dtype) -> Any:
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary}
    return engine_config(model, dtype, drafts, enforce_eager=True)
