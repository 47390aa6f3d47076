"""Holds a miniature's answers against its reference, and keeps the record's account of that."""

from __future__ import annotations

import functools
from typing import Any

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import Miniature, add_new
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer, Comparison, Logprobs
from pytest_vllm_guard.engine.miniature.itself import Itself
from pytest_vllm_guard.engine.miniature.plan import Plan
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.start.missing_files import Lacks

INFINITE = 1e9  # JSON has no infinity


class Judge:
    def __init__(
        self,
        plan: Plan,
        lacks: Lacks,
        capability: tuple[int, int],
        journal: Journal,
        found: Miniature,
    ) -> None:
        """Make it before the server, as it may fork."""
        self._plan, self._capability, self._journal, self._found = plan, capability, journal, found
        self._nearest = 0.0
        self.of_the_traffic: Comparison | None = None
        if not plan.is_known:
            layers = plan.config.model_config.hf_text_config.num_hidden_layers
            self.reference = Itself(lacks, journal, layers)

    @functools.cached_property
    def reference(self) -> Reference | Itself:
        return self._reference_of(self._plan.checkpoint)

    def _reference_of(self, checkpoint: Checkpoint) -> Reference:
        return Reference.for_engine(checkpoint, self._plan.config, self._capability)

    def silence(self, layers: set[int]) -> None:
        if isinstance(self.reference, Itself):
            self.reference.silence(layers)
            return
        self.reference = fresh = self._reference_of(self._plan.checkpoint)
        for layer in layers:
            fresh.mute(layer)

    def compared(
        self,
        answers: list[Answer],
        expected: Logprobs | None = None,
        company: Comparison | None = None,
    ) -> Comparison:
        def logprobs(tokens: list[int], first: int, **inputs: Any) -> tuple[Any, Any]:
            self._journal.show_life()
            return (expected or self.reference.logprobs)(tokens, first, **inputs)

        try:
            return Comparison(answers, logprobs, company)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise NotChecked(f"transformers could not compute the reference: {error}") from error

    def count(self, compared: Comparison, answers: list[Answer]) -> None:
        """The record has the errors of the comparison that comes nearest to a limit."""
        found = self._found
        self._journal.note_check("numbers")
        found.ranks = len(self._journal.found.ranks)
        found.compared += sum(len(table) for each in answers for table in each.tables)
        for each in answers:
            add_new(found.requests, each.part)
        if compared.share_of_a_limit >= self._nearest:
            self._nearest = compared.share_of_a_limit
            for name in ("largest_error", "limit", "mean_error", "mean_limit"):
                vars(found)[name] = round(min(getattr(compared, name), INFINITE), 5)

    def require_right(
        self, answers: list[Answer], expected: Logprobs, company: Comparison | None = None
    ) -> None:
        self._journal.raise_refusal()
        if self._journal.found.is_in_doubt:
            return
        compared = self.compared(answers, expected, company)
        self.count(compared, answers)
        if failure := compared.failure():
            raise failure

    def require_right_text(self, answers: list[Answer], adapted: Checkpoint | None = None) -> None:
        reference = self._reference_of(adapted) if adapted else self.reference
        self.require_right(answers, reference.logprobs, self.of_the_traffic)
