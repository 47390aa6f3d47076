"""Checks a mixture of experts: the layer that vLLM builds, with its routing and its backend."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_vllm_guard.core.case_fields import DataType, id_of, require_choices, require_positive
from pytest_vllm_guard.kernels.moe.description import ExpertLayer, Router
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Routing = Literal["given", "softmax", "grouped", "grouped_in_torch", "model"]

GROUPS, CHOSEN_GROUPS = 4, 2
DISTINCT_EXPERTS = 7
"""The experts take turns in having so many sets of weights. No count of experts is a multiple."""


@dataclass(frozen=True)
class MoeCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    routing: Routing
    tokens: int
    experts: int = 16
    top_k: int = 2
    hidden_size: int = 256
    expert_size: int = 96
    dtype: DataType = "bf16"
    ranks: int = 1
    crowded: bool = False
    layer: ExpertLayer | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_choices(self, routing=Routing, dtype=DataType)
        require_positive(self, "tokens", "experts", "top_k", "hidden_size", "expert_size", "ranks")
        if self.experts % self.ranks or self.top_k > self.experts:
            raise ValueError("experts must be a multiple of ranks, and at least top_k")
        if (self.routing == "model") != bool(self.layer):
            raise ValueError("the model's routing needs its layer, and no other takes one")
        in_group = self.experts / GROUPS
        if self.is_grouped and (in_group % 1 or in_group < max(2, self.top_k / CHOSEN_GROUPS)):
            raise ValueError(f"experts must make {GROUPS} equal groups, two of which hold top_k")

    @property
    def is_grouped(self) -> bool:
        return self.routing.startswith("grouped")

    @property
    def recipe(self) -> ExpertLayer:
        """The case's own sizes count, and not those of this."""
        in_groups = Router("sigmoid", True, GROUPS, CHOSEN_GROUPS, has_bias=True)
        return self.layer or ExpertLayer(router=in_groups if self.is_grouped else Router())

    @property
    def own_experts(self) -> range:
        """These are the last rank's, so that their local numbers are not their global ones."""
        return range(self.experts - self.experts // self.ranks, self.experts)

    @property
    def id(self) -> str:
        return id_of(
            self.routing,
            f"t{self.tokens}",
            f"top{self.top_k}of{self.experts}",
            f"h{self.hidden_size}x{self.expert_size}",
            self.dtype,
            self.ranks > 1 and f"ranks{self.ranks}",
            self.crowded and "crowded",
        )

    @property
    def size(self) -> int:
        return 3 * self.tokens * self.top_k * self.hidden_size * self.expert_size

    def facts(self) -> dict[str, Any]:
        return vars(self) | {"layer": self.layer and self.layer.backend}


FAMILY = KernelFamily(
    "moe",
    MoeCase,
    adapter=lambda _case: Adapter(f"{__name__}.vllm_calls", "vllm", ("MoE", "GEMM", "other")),
    needs_source=lambda case: bool(case.layer),
    build_key=lambda case: case.id if not case.layer else None,
)
