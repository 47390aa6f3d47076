"""Plays a miniature's traffic, and keeps each answer for the comparison."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.traffic import CROWDED, Traffic
from pytest_vllm_guard.engine.workloads.rehearsal import RehearsalPlayer
from pytest_vllm_guard.engine.workloads.workload import Part


class MiniaturePlayer(RehearsalPlayer):
    answers: list[Answer]
    """These are of the latest traffic."""
    last_part: str | None = None
    window: int | None = None

    def parts(self, seed: int) -> Iterator[Part]:
        self.answers, self._texts = [], list[list[int]]()
        self._asked: dict[str, tuple[list[int], dict[str, Any]]] = {}
        for part in Traffic(self._limits, seed, self._texts, self.window).parts():
            self._part = part.name
            yield part
            self._journal.raise_refusal()
            if self._journal.found.is_in_doubt:  # the numbers can no longer mean anything
                return
            if part.name == self.last_part:
                return

    def add(self, name: str, prompt: Any, **options: Any) -> None:
        self._asked[name] = prompt, options
        super().add(name, prompt, **options)

    def finish(self) -> None:
        super().finish()
        for request in self._requests:
            (prompt, options), call = self._asked[request.name], request.call
            chosen = [token for token, _ in call.received]
            _check_choices(request.name, chosen, call.tables, options)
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
            tables = zip(first.tables, self.answers[-1].tables, strict=False)
            if differing := [index for index, (a, b) in enumerate(tables) if a != b]:
                message = (
                    f"request {first.request} of {first.part!r} has other log-probabilities alone, "
                    f"from position {len(prompt) + differing[0]} on, though batch invariance is on"
                )
                raise CheckFailed("answers", message, "not_invariant")

    def forget_prefixes(self) -> None:
        self.driver.loop.run_until_complete(self.llm.reset_prefix_cache())
        self._advance()


def _check_choices(
    name: str, chosen: list[int], tables: list[dict[int, float]], options: dict[str, Any]
) -> None:
    """Right log-probabilities say nothing of the sampler, or of a draft that was wrongly kept."""
    if len(tables) != len(chosen) or any(t not in e for t, e in zip(chosen, tables, strict=True)):
        message = f"request {name} lacks the log-probability of a token that it got"
        raise CheckFailed("answers", message, "no_logprob")
    for index, (token, table) in enumerate(zip(chosen, tables, strict=True)):
        if token not in options.get("allowed_token_ids", [token]):
            message = f"token {index} of request {name} is {token}, which it did not allow"
            raise CheckFailed("answers", message, "not_allowed")
        choices = options.get("top_k") if options.get("temperature") else 1
        if choices and sum(each > table[token] for each in table.values()) >= choices:
            message = f"token {index} of request {name} is not among its {choices} likeliest"
            raise CheckFailed("answers", message, "not_likeliest")
