"""RMSNorm, as an eager, a compiled and a batch-invariant server run it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pytest_vllm_guard.core.case_fields import DataType, require_choices
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Backend = Literal["cuda", "torch", "triton", "beam"]

EPSILON = 1e-6
_LARGEST_FP16_SCALE = 5000


@dataclass(frozen=True)
class RmsNormCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    backend: Backend
    tokens: int
    hidden_size: int
    dtype: DataType = "bf16"
    scale: float = 1.0
    residual: bool = False

    def __post_init__(self) -> None:
        require_choices(self, backend=Backend, dtype=DataType)
        if min(self.tokens, self.hidden_size) < 1 or not self.scale > 0:
            raise ValueError("tokens, hidden_size and scale must be positive")
        if self.dtype == "fp16" and self.scale > _LARGEST_FP16_SCALE:
            raise ValueError(f"with fp16, a scale over {_LARGEST_FP16_SCALE} overflows the input")
        if self.residual and self.backend == "triton":
            raise ValueError("the triton backend adds no residual")
        if not self.residual and self.backend == "beam":
            raise ValueError("the beam backend always adds a residual")

    @property
    def id(self) -> str:
        parts = [self.backend, f"t{self.tokens}", f"h{self.hidden_size}", self.dtype]
        parts += [f"scale{self.scale:g}"] if self.scale != 1 else []
        parts += ["residual"] if self.residual else []
        return "-".join(parts)

    @property
    def size(self) -> int:
        return self.tokens * self.hidden_size

    def facts(self) -> dict[str, Any]:
        return dict(vars(self))


FAMILY = KernelFamily(
    "rms_norm", RmsNormCase, adapter=lambda _case: Adapter(f"{__name__}.vllm_calls", "vllm")
)
