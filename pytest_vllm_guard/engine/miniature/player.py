"""Plays a miniature's traffic, and keeps each answer for the comparison."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import choices
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.traffic import CROWDED, Traffic
from pytest_vllm_guard.engine.workloads.rehearsal import RehearsalPlayer
from pytest_vllm_guard.engine.workloads.workload import Part

# Some sound settings rule it out, such as LoRA on the head. The request then goes without it.
_MAY_BE_REFUSED = "prompt_logprobs"


class MiniaturePlayer(RehearsalPlayer):
    answers: list[Answer]
    """These are of the latest traffic."""
    last_part: str | None = None
    window: int | None = None
    sure_draft: int | None = None
    accepted_drafts = 0

    def parts(self, seed: int) -> Iterator[Part]:
        self.answers, self._texts = [], list[list[int]]()
        self._asked: dict[str, tuple[list[int], dict[str, Any]]] = {}
        for part in Traffic(self._limits, seed, self._texts, self.window, self.sure_draft).parts():
            self._part = part.name
            yield part
            self.accepted_drafts += self.history.totals["accepted"]
            self._journal.raise_refusal()
            if self._journal.found.is_in_doubt:  # the numbers can no longer mean anything
                return
            if part.name == self.last_part:
                return

    def add(self, name: str, prompt: Any, **options: Any) -> None:
        self._asked[name] = prompt, options
        count = len(self._requests)
        super().add(name, prompt, **options)
        if len(self._requests) == count:
            del options[_MAY_BE_REFUSED]
            self.add(name, prompt, **options)

    def _note_refusal(self, error: BaseException, options: list[str]) -> None:
        if _MAY_BE_REFUSED not in options:
            raise NotChecked(f"vLLM declined one of the miniature's requests: {error}")
        super()._note_refusal(error, [_MAY_BE_REFUSED])

    def finish(self) -> None:
        super().finish()
        for request in self._requests:
            (prompt, options), call = self._asked[request.name], request.call
            chosen = [token for token, _ in call.received]
            choices.check_choices(request.name, chosen, call.tables, options)
            if "prompt_logprobs" in options:
                choices.check_prompt(request.name, prompt, call.prompt_tables)
            if tables := [*call.prompt_tables, *call.tables]:
                self._texts.append(prompt + chosen)
                self.answers.append(Answer(self._part, request.name, prompt + chosen, tables))

    def repeat_alone(self) -> None:
        """Under batch invariance, neither other requests nor the cache may change one bit."""
        for first in [each for each in self.answers if each.part in CROWDED]:
            prompt, options = self._asked[first.request]
            self._requests = []
            self.forget_prefixes()
            self.play([Action("add", (first.request, prompt), options)])
            choices.check_repeat(first, self._requests[0].call.tables)

    def forget_prefixes(self) -> None:
        self.driver.loop.run_until_complete(self.llm.reset_prefix_cache())
        self._advance()
