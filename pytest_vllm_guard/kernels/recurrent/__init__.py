"""Checks the layers that keep a state in place of a KV cache: the gated delta net, and Mamba 2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pytest_vllm_guard.core.case_fields import (
    DataType,
    abbreviate,
    id_of,
    require_choices,
    require_positive,
)
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Recurrence = Literal["gdn", "gdn_interleaved", "mamba2"]
Backend = Literal["default", "triton"]

CONVOLUTION_WIDTH = 4
EPSILON = 1e-6
EARLIER_TOKENS = 100
"""A request with no chunks has so many tokens behind it, which have left a state of zeros."""


class Turn(NamedTuple):
    """One request's part in a step."""

    request: int
    computed: int
    tokens: int
    kept: int
    """The others are rejected drafts, which must leave no trace in the state."""
    is_prefill: bool


@dataclass(frozen=True)
class RecurrentCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    layer: Recurrence
    chunks: tuple[tuple[int, ...], ...]
    decodes: int = 2
    drafts: int = 0
    key_heads: int = 2
    value_heads: int = 4
    key_size: int = 128
    value_size: int = 128
    dtype: DataType = "bf16"
    backend: Backend = "default"
    padding: int = 0

    def __post_init__(self) -> None:
        require_choices(self, layer=Recurrence, dtype=DataType, backend=Backend)
        require_positive(self, "key_heads", "value_heads", "key_size", "value_size")
        if self.value_heads % self.key_heads:
            raise ValueError("value_heads must be a multiple of key_heads")
        if min(self.decodes, self.drafts, self.padding) < 0:
            raise ValueError("decodes, drafts and padding must not be negative")
        if not self.chunks or not (any(self.chunks) or self.decodes):
            raise ValueError("chunks needs an entry for each request, and there must be a step")
        if any(tokens < 1 for own in self.chunks for tokens in own):
            raise ValueError("a chunk must have a token")

    def steps(self) -> Iterator[list[Turn]]:
        """A request decodes once its prompt is done. Decodes come first, as the runner has it."""
        computed = [0 if own else EARLIER_TOKENS for own in self.chunks]
        for step in range(max(map(len, self.chunks)) + self.decodes):
            turns = []
            for request, own in enumerate(self.chunks):
                is_prefill = step < len(own)
                tokens = own[step] if is_prefill else 1 + self.drafts
                kept = tokens if is_prefill else 1 + (step + request) % tokens
                turns.append(Turn(request, computed[request], tokens, kept, is_prefill))
                computed[request] += kept
            yield sorted(turns, key=lambda t: (t.is_prefill, not t.computed, t.tokens > 1))

    @property
    def layer_settings(self) -> RecurrentCase:
        """Cases that run on one layer have the same value here."""
        return replace(self, chunks=((),), decodes=1, padding=min(self.padding, 1))

    @property
    def id(self) -> str:
        return id_of(
            self.layer,
            self.backend != "default" and self.backend,
            "p" + abbreviate(tuple(map(sum, self.chunks))),
            f"chunks{sum(map(len, self.chunks))}",
            f"decodes{self.decodes}",
            f"{self.value_heads}x{self.key_heads}",
            f"d{self.key_size}v{self.value_size}",
            self.dtype,
            self.drafts > 0 and f"drafts{self.drafts}",
            self.padding > 0 and f"padded{self.padding}",
        )

    @property
    def size(self) -> int:
        tokens = sum(turn.tokens for step in self.steps() for turn in step)
        return tokens * self.value_heads * self.key_size * self.value_size

    def facts(self) -> dict[str, Any]:
        return {
            **vars(self),
            "chunks": " ".join(abbreviate(own) or "0" for own in self.chunks),
            "requests": len(self.chunks),
            "prompt_tokens": sum(map(sum, self.chunks)),
        }


FAMILY = KernelFamily(
    "recurrent",
    RecurrentCase,
    adapter=lambda _case: Adapter(f"{__name__}.vllm_calls", "vllm", ("attention",)),
    needs_source=lambda case: case.layer != "mamba2",
    build_key=lambda case: (case.layer_settings, any(case.chunks)),
)
