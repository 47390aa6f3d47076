"""A `vllm serve` command line, and what the installed vLLM makes of it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_vllm_guard.core.secrets import hide_secrets

GIB = 1 << 30


@dataclass
class ServeCommand:
    arguments: list[str]
    """What follows `vllm serve`."""
    folder: str
    """Where it is run, for relative paths."""
    variables: dict[str, str] = field(default_factory=dict)
    own_variables: list[str] = field(default_factory=list)
    """Those that the script reads itself, and so need not be vLLM's."""
    assumptions: list[str] = field(default_factory=list)
    """What had to be assumed in reading the script."""
    model: str | None = None
    """A folder to use in place of the model that the arguments name."""

    def __str__(self) -> str:
        ours = [f"{name}={value}" for name, value in self.variables.items() if name[:5] == "VLLM_"]
        return shlex.join(hide_secrets([*ours, "vllm", "serve", *self.arguments]))


@dataclass(frozen=True)
class Judgement:
    """Of one flag, variable or stage of a start."""

    subject: str
    outcome: Literal["passed", "failed", "not_checked"]
    text: str = ""


@dataclass(frozen=True)
class LayerKind:
    """Layers whose attention is alike. The heads are one rank's."""

    name: str
    backend: str
    is_plain: bool = False
    """Causal attention over keys and values, with at most a window and a soft cap."""
    query_heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    window: int | None = None
    """How many keys before its own a query sees."""
    soft_cap: float | None = None


@dataclass(frozen=True)
class MemoryEstimate:
    """In GiB, for the fullest GPU."""

    usable: float
    weights: float
    overhead: float
    kv_available: float
    kv_needed: float
    """For one request of `max_model_len`."""
    longest_length: int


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

    def those(self, outcome: str) -> list[Judgement]:
        return [each for each in self.judgements if each.outcome == outcome]
