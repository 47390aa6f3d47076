"""Checks top-k and top-p, and the samplers of the model runners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pytest_vllm_guard.core.case_fields import id_of, require_choices, require_positive
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Sampler = Literal["mask", "flashinfer", "rejection", "runner"]
Runner = Literal["v1", "v2"]
Logits = Literal["peaked", "flat", "constrained"]

LIKELY_TOKENS = 6


@dataclass(frozen=True)
class SamplingCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    sampler: Sampler
    requests: int
    vocabulary: int
    top_k: int | None = None
    top_p: float | None = None
    logits: Logits = "peaked"
    drafts: int = 0
    greedy: bool = False
    temperature: float = 1.0
    seeded: bool = False
    runner: Runner | None = None

    def __post_init__(self) -> None:
        require_choices(self, sampler=Sampler, logits=Logits)
        require_positive(self, "requests")
        if self.runner not in (None, *get_args(Runner)) or not self.temperature > 0:
            raise ValueError("runner must be v1, v2 or None, and temperature positive")
        if self.vocabulary < 2 * LIKELY_TOKENS:
            raise ValueError(f"vocabulary must be at least {2 * LIKELY_TOKENS}")
        if not (self.top_k is None or 0 < self.top_k <= self.vocabulary):
            raise ValueError("top_k must be from 1 to the vocabulary's size")
        if not (self.top_p is None or 0 < self.top_p <= 1):
            raise ValueError("top_p must be over 0, and at most 1")
        if (self.sampler == "rejection") != (self.drafts > 0) or self.drafts < 0:
            raise ValueError("the rejection sampler needs drafts, and no other takes them")
        if self.greedy and (self.has_limits or self.temperature != 1):
            raise ValueError("a greedy case takes no top_k, top_p or temperature")
        of_a_runner = self.runner or self.seeded or self.temperature != 1
        if not self.is_of_a_runner and (of_a_runner or not self.has_limits):
            raise ValueError(f"{self.sampler} needs top_k or top_p, and takes no other setting")

    @property
    def has_limits(self) -> bool:
        return bool(self.top_k or self.top_p)

    @property
    def is_of_a_runner(self) -> bool:
        return self.sampler in ("rejection", "runner")

    @property
    def id(self) -> str:
        return id_of(
            self.sampler,
            f"r{self.requests}",
            f"v{self.vocabulary}",
            self.top_k and f"k{self.top_k}",
            self.top_p and f"p{self.top_p:g}",
            self.logits,
            self.drafts > 0 and f"drafts{self.drafts}",
            self.greedy and "greedy",
            self.temperature != 1 and f"t{self.temperature:g}",
            self.seeded and "seeded",
            self.runner,
        )

    @property
    def size(self) -> int:
        return self.requests * (1 + self.drafts) * self.vocabulary

    def facts(self) -> dict[str, Any]:
        return dict(vars(self))


_FILTERS = Adapter(f"{__name__}.filter_calls", "vllm")
_RUNNERS = Adapter(f"{__name__}.runner_calls", "vllm")

FAMILY = KernelFamily(
    "sampling",
    SamplingCase,
    adapter=lambda case: _RUNNERS if case.is_of_a_runner else _FILTERS,
    build_key=lambda case: (case.sampler, case.vocabulary, bool(case.top_k), bool(case.top_p)),
)
