"""Sends a started engine its workload one step at a time, and sees that every request ends."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers.engines import ThreadlessLoop
from pytest_vllm_guard.engine.drivers.front_end import Call, PoolingCall
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.oracles.scheduler_invariants import Invariants
from pytest_vllm_guard.engine.start import workers
from pytest_vllm_guard.engine.workloads import workload
from pytest_vllm_guard.engine.workloads.workload import Limits, Part, Request

_MOST_IDLE_STEPS = 50
_MOST_CHUNKS_IN_FULL = 16
# A plugin's requests have a form of its own.
_POOLING_TASKS = ("embed", "classify", "score", "token_embed", "token_classify")
_MISSED = {
    "prefix hit": "No request hit the prefix cache.",
    "drafts": "No draft was proposed, so none was verified.",
    "preemption": "No request could be made to be preempted.",
    "full batch": "The engine never ran max_num_seqs requests at once.",
}


class Server:
    def __init__(self, llm: Any, journal: Journal) -> None:
        self._llm, self._journal, self._core = llm, journal, llm.engine_core.core
        self._executor = self._core.model_executor
        self._limits = _limits_of(self._core)
        self._invariants = Invariants(llm, self._limits)
        self._loop = ThreadlessLoop()
        self._names = map(str, itertools.count())
        self._held: list[Any] = []
        self._encoder_prompt = _encoder_prompt(llm)

    def serve(self, seed: int) -> None:
        journal, seen = self._journal, self._invariants.seen
        if journal.is_simulated:
            workers.take_compiled(self._executor)
        for part in workload.draw(self._limits, seed):
            journal.begin(f"serve: {part.name}")
            seen.clear()
            for wave in part.waves:
                with self._sparing_the_middle_chunks(wave):
                    self._run(wave, part)
            self._invariants.check_when_idle()
            if part.aim in _MISSED and not seen[part.aim]:
                journal.leave_out(_MISSED[part.aim])
            if journal.is_simulated:
                compiled = journal.found.compiled_while_serving
                compiled[:] = dict.fromkeys([*compiled, *workers.take_compiled(self._executor)])
        if self._core.vllm_config.parallel_config.data_parallel_size > 1:
            journal.begin("serve: an idle replica")
            self._core.execute_dummy_batch()

    def _run(self, wave: list[Request], part: Part) -> None:
        live = {self._send(each): each for each in wave}
        self._loop.run_until_idle()
        for call in [call for call in live if call.error]:
            self._note_refusal(call, live.pop(call))
        calls, idle, progress = list(live), 0, (0, 0)
        seen = self._invariants.seen
        # Steps may be of any size, and a preempted request may begin again.
        patience = 4 * sum(len(each.prompt) for each in wave)
        tokens = tokens_at_progress = seen["tokens"]
        while self._step(part, calls) or live:
            for call, request in list(live.items()):
                if call.has_ended:
                    _judge_end(call, live.pop(call))
                elif (
                    request.aborted_after is not None
                    and len(call.received) >= request.aborted_after
                ):
                    call.abort()
                    del live[call]
            self._loop.run_until_idle()
            now = (len(live), sum(len(call.received) for call in calls))
            if now != progress:
                idle, progress, tokens_at_progress = 0, now, seen["tokens"]
            elif not tokens < seen["tokens"] <= tokens_at_progress + patience:
                idle += 1
            tokens = seen["tokens"]
            if idle > _MOST_IDLE_STEPS:
                raise CheckFailed(
                    "progress", f"no token in {idle} steps, with {len(live)} waiting", "idle"
                )
        self._release_blocks()

    def _send(self, request: Request) -> Call:
        prompt: Any = request.prompt
        if self._encoder_prompt:
            # vLLM would put this token in front of any other, and leave less room for the answer.
            tokens = [self._llm.renderer.get_dec_start_token_id(), *prompt[1:]]
            prompt = {
                "encoder_prompt": dict(self._encoder_prompt),
                "decoder_prompt": {"prompt_token_ids": tokens},
            }
        tasks = self._limits.pooling_tasks
        kind = PoolingCall if tasks else Call
        options = {"task": tasks[0]} if tasks else {"max_tokens": request.answer}
        return kind(self._llm, self._loop, next(self._names), prompt, options | request.options)

    def _step(self, part: Part, calls: list[Call]) -> bool:
        found, seen = self._journal.found, self._invariants.seen
        is_decoding = all(call.received for call in calls)
        counts = part.aim == "decode step" and is_decoding and self._journal.is_simulated
        tokens, launches = seen["tokens"], workers.count_launches(self._executor) if counts else 0
        if part.aim == "preemption":
            if seen["preemption"]:
                self._release_blocks()
            elif is_decoding and not all(call.has_ended for call in calls):
                self._hold_free_blocks()
        has_moved: bool = self._llm.engine_core.step()
        self._loop.run_until_idle()
        if counts and seen["tokens"] > tokens and found.launches_per_decode_step is None:
            found.launches_per_decode_step = workers.count_launches(self._executor) - launches
        self._journal.show_life()
        return has_moved

    def _hold_free_blocks(self) -> None:
        """Takes them as other requests would. To fill the cache with real ones takes too long."""
        pool = self._core.scheduler.kv_cache_manager.block_pool
        self._held += pool.get_new_blocks(pool.get_num_free_blocks())

    def _release_blocks(self) -> None:
        if self._held:
            self._core.scheduler.kv_cache_manager.block_pool.free_blocks(self._held)
            self._held = []

    def _note_refusal(self, call: Call, request: Request) -> None:
        """A server answers 400 to an option that its settings rule out, and lives on."""
        assert call.error
        if not (isinstance(call.error, ValueError) or "Validation" in type(call.error).__name__):
            raise call.error
        reason = str(call.error).partition("\n")[0].removesuffix(".")
        if not request.options:
            raise NotChecked(f"this model takes no request of the kind that we send: {reason}")
        self._journal.leave_out(
            f"vLLM declined a request with {', '.join(request.options)}: {reason}."
        )

    @contextlib.contextmanager
    def _sparing_the_middle_chunks(self, wave: list[Request]) -> Iterator[None]:
        """Every chunk is scheduled and planned. The layers run for the ends and powers of two."""
        chunks = len(wave[0].prompt) // self._limits.chunk
        is_alone = self._journal.is_simulated and len(self._journal.found.ranks) == 1
        if chunks <= _MOST_CHUNKS_IN_FULL or not is_alone:
            yield
            return
        model = workers.runner_in_this_process(self._executor).get_model()
        forward, numbers = model.forward, itertools.count(1)
        results: dict[Any, Any] = {}

        def sparing(*arguments: Any, **named: Any) -> Any:
            number, shape = next(numbers), getattr(named.get("positions"), "shape", None)
            if shape not in results or number.bit_count() == 1 or number >= chunks - 1:
                results.clear()
                results[shape] = forward(*arguments, **named)
            return results[shape]

        self._journal.leave_out(
            f"Of the longest context's {chunks} chunks, the model's layers ran only for the last "
            "ones and at each power of two. All were scheduled and planned."
        )
        model.forward = sparing
        yield
        model.forward = forward


def _limits_of(core: Any) -> Limits:
    config = core.vllm_config
    groups = core.scheduler.kv_cache_config.kv_cache_groups
    length = config.model_config.max_model_len
    # A layer with a state may have one block for the whole context.
    sizes = (getattr(each, "kv_cache_spec", each).block_size for each in groups)
    speculation = config.speculative_config
    return Limits(
        length=length,
        chunk=config.scheduler_config.max_num_batched_tokens,
        requests=config.scheduler_config.max_num_seqs,
        block=math.lcm(*(size for size in sizes if size < length)),
        vocabulary=config.model_config.get_vocab_size(),
        caches_prefixes=bool(config.cache_config.enable_prefix_caching),
        drafts=speculation.num_speculative_tokens if speculation else 0,
        pooling_tasks=_pooling_tasks(core) if config.model_config.runner_type == "pooling" else (),
    )


def _pooling_tasks(core: Any) -> tuple[str, ...]:
    """A server that is set to one task takes no other."""
    offered = core.get_supported_tasks()
    if chosen := getattr(core.vllm_config.model_config.pooler_config, "task", None):
        offered = [each for each in offered if each == chosen]
    if tasks := tuple(each for each in _POOLING_TASKS if each in offered):
        return tasks
    raise NotChecked(f"the engine started, and we have no requests for its tasks {list(offered)}")


def _encoder_prompt(llm: Any) -> dict[str, Any] | None:
    """Each request to an encoder-decoder model brings one of vLLM's own dummy inputs."""
    config = llm.model_config
    if not config.is_encoder_decoder:
        return None
    processor = llm.renderer.get_mm_processor()
    modality = next(iter(processor.info.allowed_mm_limits))
    media = processor.dummy_inputs.get_dummy_mm_data(
        seq_len=config.max_model_len,
        mm_counts={modality: 1},
        mm_options=config.get_multimodal_config().limit_per_prompt,
    )
    return {"prompt": "", "multi_modal_data": media}


def _judge_end(call: Call, request: Request) -> None:
    if call.error:
        raise call.error
    owed = request.answer * request.options.get("n", 1)
    if len(call.received) != owed:
        raise CheckFailed(
            "tokens", f"a request for {owed} tokens ended with {len(call.received)}", "count"
        )
