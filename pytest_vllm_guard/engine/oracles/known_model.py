"""Says what a scenario's oracle knows of the model that its engine serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_vllm_guard.engine.oracles import reference_model, tiny_models
from pytest_vllm_guard.engine.oracles.reference_model import Array


class Context(Protocol):
    def extend(self, tokens: Sequence[int]) -> Array:
        """Adds these tokens, and returns the logits of the next one."""


@dataclass(frozen=True)
class KnownModel:
    vocabulary: int
    tolerance: float
    """A right engine's log-probabilities are at most this far from the reference's."""
    new_context: Callable[[], Context]
    ends: tuple[int, ...] = (tiny_models.END_OF_TEXT,)
    """These end a text. The first is the tokenizer's own, which it does not show."""
    reports_processed: bool = False
    """The engine's log-probabilities are those from which it samples."""
    adapters: tuple[tuple[Path, KnownModel], ...] = ()
    """Each has its folder, and what is known of the model with it."""

    def __deepcopy__(self, _: object) -> KnownModel:
        return self

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        context, tokens = self.new_context(), list[int]()
        for _ in range(count):
            tokens.append(int(context.extend(tokens[-1:] or prompt).argmax()))
        return tokens


# In float32, two right implementations differ by about 1e-5. A wrong key moves logits by about 1.
TINY = KnownModel(tiny_models.VOCABULARY, 1e-3, reference_model.Context)
