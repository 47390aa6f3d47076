"""Describes what the installed vLLM makes of a command line."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.kernels.moe.description import ExpertLayer

GIB = 1 << 30
MISSING = "missing "
"""The subject of a judgement begins so if it is of a file that this machine lacks."""
NO_PLAIN_DEFAULT = "..."
"""This stands for a default that is an object, or that differs from one start to the next."""
ENDED, REHEARSED = "process_ended", "rehearsed"
"""These are the codes of a stage that was cut short, and of one that the real engine passed."""


@dataclass(frozen=True)
class Judgement:
    """Holds the result of checking one flag, one variable or one stage of a start."""

    subject: str
    outcome: Literal["passed", "failed", "not_checked"]
    text: str = ""
    code: str = ""
    """This names the reason, where something depends on it."""


@dataclass(frozen=True)
class LayerKind:
    """Describes layers whose attention is alike. The head counts are for one rank."""

    name: str
    backend: str
    is_plain: bool = False
    """Plain attention is causal, over keys and values, with at most a window and a soft cap."""
    query_heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    window: int | None = None
    """A query sees this many keys before its own."""
    soft_cap: float | None = None
    has_only_sinks: bool = False
    """It would be plain, but for its sinks."""
    form: str = ""
    """This is `mla`, a RecurrentCase's layer or a SparseMlaCase's design, if those families know
    such a layer. A `part` is swept with the sparse attention that keeps something in it."""
    key_size: int = 0
    value_size: int = 0
    """A layer that has a `form` has heads of these sizes."""
    top_k: int = 0
    index_heads: int = 0
    compression: int = 1

    @property
    def can_be_swept(self) -> bool:
        return self.is_plain or self.has_only_sinks or bool(self.form)


@dataclass(frozen=True)
class Sampling:
    vocabulary: int
    runner: Literal["v1", "v2"]
    unusual: str = ""
    """No sweep has these settings of it."""


@dataclass(frozen=True)
class Drafting:
    """Describes the layers of a model that drafts."""

    layers: list[LayerKind] = field(default_factory=list)
    experts: list[ExpertLayer] = field(default_factory=list)
    kv_cache_dtype: str | None = None
    """This is None if it has the target's."""
    gap: str = ""
    """This says why it could not be built."""


@dataclass(frozen=True)
class MemoryEstimate:
    """Sizes are in GiB, for the fullest GPU."""

    usable: float
    weights: float
    overhead: float
    kv_available: float
    kv_needed: float
    """One request of `max_model_len` tokens needs this much."""
    longest_length: int
    unknowns: list[str] = field(default_factory=list)
    """These also take memory, and only a start can tell how much."""


@dataclass
class Deployment:
    """docs/run-record.md describes the fields."""

    command: str
    gpu_class: str = ""
    judgements: list[Judgement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    layers: list[LayerKind] = field(default_factory=list)
    memory: MemoryEstimate | None = None
    flag_defaults: dict[str, str] = field(default_factory=dict)
    known_variables: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rehearsal: Rehearsal | None = None
    unexercised: list[str] = field(default_factory=list)
    """vLLM parsed these flags, and nothing that ran acted on them."""
    miniature: Miniature | None = None
    model_key: str = ""
    """Our cache has under this what the engine suite needs for a miniature of the model."""
    sampling: Sampling | None = None
    experts: list[ExpertLayer] = field(default_factory=list)
    drafting: Drafting | None = None

    @property
    def flags(self) -> list[str]:
        """These are all the flags that vLLM's parser took."""
        passed = [each.subject for each in self.those("passed") if each.subject.startswith("-")]
        return passed + self.unexercised

    @property
    def is_rehearsed(self) -> bool:
        return bool(self.rehearsal or self.miniature)

    @property
    def is_configured(self) -> bool:
        return any(each.subject == "configuration" for each in self.those("passed"))

    def those(self, outcome: str) -> list[Judgement]:
        return [each for each in self.judgements if each.outcome == outcome]
