"""Plays a rehearsal's workload on a started engine, until the first failure."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import fail_with
from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.drivers.engines import SteppedDriver
from pytest_vllm_guard.engine.drivers.front_end import Call, PoolingCall, is_refusal
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.start import workers
from pytest_vllm_guard.engine.workloads import workload
from pytest_vllm_guard.engine.workloads.player import Player
from pytest_vllm_guard.engine.workloads.requests import Request
from pytest_vllm_guard.simulator.policy import policy

_MOST_IDLE_STEPS = 50
_MOST_CHUNKS_IN_FULL = 16
# A plugin's requests have a form of its own.
_POOLING_TASKS = ("embed", "classify", "score", "token_embed", "token_classify")


class RehearsalPlayer(Player[Request]):
    driver: SteppedDriver

    def __init__(self, driver: SteppedDriver, journal: Journal) -> None:
        super().__init__(driver, _MOST_IDLE_STEPS)
        self._journal, self._limits = journal, driver.recorder.limits
        self._tasks = _pooling_tasks(driver)
        self._encoder_prompt = _encoder_prompt(self.llm)
        self._counts_launches = False

    def parts(self, seed: int) -> Iterable[workload.Part]:
        return workload.draw(self._limits, seed, self._tasks)

    def serve(self, seed: int) -> None:
        journal, executor = self._journal, self.driver.executor
        if why := self.driver.recorder.why_no_rows:
            journal.leave_out(f"The worker's positions, tokens and blocks were not checked: {why}.")
        if journal.is_simulated:
            workers.take_compiled(executor)
        for part in self.parts(seed):
            journal.begin(f"serve: {part.name}")
            self.history.totals.clear()
            self._counts_launches = part.aim == "decode step" and journal.is_simulated
            for wave in part.waves:
                sizes = [len(each.arguments[1]) for each in wave if each.verb == "add"]
                # Steps may be of any size, and a preempted request may begin again.
                self._requests, self._patience = [], 4 * sum(sizes)
                with self._sparing_the_middle_chunks(sizes[0] // self._limits.chunk):
                    self.play(wave)
            if part.aim in workload.MISSED and not self.history.totals[part.aim]:
                journal.leave_out(workload.MISSED[part.aim])
            if journal.is_simulated:
                compiled = journal.found.compiled_while_serving
                compiled[:] = dict.fromkeys([*compiled, *workers.take_compiled(executor)])
        if self.llm.vllm_config.parallel_config.data_parallel_size > 1:
            journal.begin("serve: an idle replica")
            self.driver.core.execute_dummy_batch()

    def add(self, name: str, prompt: Any, **options: Any) -> None:
        action, owed = Action("add", (name, prompt), options), options.get("max_tokens", 1)
        if self._encoder_prompt:
            # vLLM would put this token in front of any other, and leave less room for the answer.
            tokens = [self.llm.renderer.get_dec_start_token_id(), *prompt[1:]]
            prompt = {
                "encoder_prompt": dict(self._encoder_prompt),
                "decoder_prompt": {"prompt_token_ids": tokens},
            }
        kind, task = (PoolingCall, {"task": self._tasks[0]}) if self._tasks else (Call, {})
        call = kind(self.llm, self.driver.loop, name, prompt, task | options)
        self.driver.settle()
        if call.error and is_refusal(call.error):
            self._note_refusal(call.error, [each for each in options if each != "max_tokens"])
        else:
            answers = [Request(name, call, owed, index) for index in range(len(call.replies))]
            self._act(action, lambda: self._requests.extend(answers))

    def _note_refusal(self, error: BaseException, options: list[str]) -> None:
        """A server answers 400 to an option that its settings rule out, and lives on."""
        reason = str(error).partition("\n")[0].removesuffix(".")
        if not options:
            raise NotChecked(f"this model takes no request of the kind that we send: {reason}")
        self._journal.leave_out(f"vLLM declined a request with {', '.join(options)}: {reason}.")

    def _move(self) -> bool:
        executor = self.driver.executor
        counts = self._counts_launches and all(each.reply.received for each in self._requests)
        before = workers.count_launches(executor) if counts else 0
        moved = super()._move()
        if self.driver.error:
            raise self.driver.error
        if counts and self.driver.recorder.has_ordered:
            self._journal.found.launches_per_decode_step = workers.count_launches(executor) - before
            self._counts_launches = False
        self._journal.show_life()
        return moved

    def _judge_news(self) -> None:
        if not self._broken:
            super()._judge_news()
        if self._broken:
            raise fail_with(self._broken.values())

    def _stall(self, words: str, code: str) -> CheckFailed:
        message = f"no token in {self._steps_without_news} steps, with {len(self._awaited())}"
        return CheckFailed("progress", f"{message} waiting", "idle")

    @contextlib.contextmanager
    def _sparing_the_middle_chunks(self, chunks: int) -> Iterator[None]:
        """Every chunk is scheduled and planned. The layers run for the ends and powers of two."""
        may_spare = policy().compute == "steering" and len(self._journal.found.ranks) == 1
        if chunks <= _MOST_CHUNKS_IN_FULL or not may_spare:
            yield
            return
        numbers, results = itertools.count(1), dict[Any, Any]()

        def sparing(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            number, shape = next(numbers), getattr(named.get("positions"), "shape", None)
            if shape not in results or number.bit_count() == 1 or number >= chunks - 1:
                results.clear()
                results[shape] = forward(*arguments, **named)
            return results[shape]

        self._journal.leave_out(
            f"Of the longest context's {chunks} chunks, the model's layers ran only for the last "
            "ones and at each power of two. All were scheduled and planned."
        )
        model = workers.runner_in_this_process(self.driver.executor).get_model()
        with seams.around("engine.middle_chunks", sparing, on=model):
            yield


def _pooling_tasks(driver: SteppedDriver) -> tuple[str, ...]:
    """A model that generates has none, and a server that is set to one task takes no other."""
    config = driver.llm.model_config
    if config.runner_type != "pooling":
        return ()
    offered = driver.core.get_supported_tasks()
    if chosen := getattr(config.pooler_config, "task", None):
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
