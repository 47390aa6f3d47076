"""Checks the products of quantised matrices, for linear layers and for experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pytest_vllm_guard.core.case_fields import (
    DataType,
    abbreviate,
    id_of,
    require_choices,
    require_positive,
)
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Backend = Literal["cutlass", "deep_gemm", "triton"]
Format = Literal["fp8", "fp8_block", "nvfp4"]
Grouping = Literal["none", "contiguous", "masked"]

BLOCK = 128
_FORMATS = {"cutlass": ("fp8", "nvfp4"), "deep_gemm": ("fp8_block",), "triton": ("fp8_block",)}
_WIDTH_UNITS = {"fp8": 16, "fp8_block": BLOCK, "nvfp4": 32}


@dataclass(frozen=True)
class ProductCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    backend: Backend
    format: Format
    rows: tuple[int, ...]
    outputs: int
    inputs: int
    grouping: Grouping = "none"
    dtype: DataType = "bf16"
    tactic: int | None = None

    def __post_init__(self) -> None:
        require_choices(self, backend=Backend, format=Format, grouping=Grouping, dtype=DataType)
        require_positive(self, "outputs", "inputs")
        if self.format not in (formats := _FORMATS[self.backend]):
            raise ValueError(f"with {self.backend}, format must be one of {', '.join(formats)}")
        if self.inputs % (unit := _WIDTH_UNITS[self.format]):
            raise ValueError(f"with {self.format}, inputs must be a multiple of {unit}")
        if not any(self.rows) or min(self.rows) < 0:
            raise ValueError("rows must have a positive number, and no negative one")
        if self.grouping == "none" and len(self.rows) > 1:
            raise ValueError("rows for several experts need a grouping")
        if self.backend != "deep_gemm" and self.grouping != "none":
            raise ValueError("only deep_gemm has groupings")
        if self.backend == "deep_gemm" and self.dtype != "bf16":
            raise ValueError("with deep_gemm, dtype must be bf16")
        if self.backend != "cutlass" and self.tactic is not None:
            raise ValueError("only cutlass has tactics")

    @property
    def id(self) -> str:
        return id_of(
            self.backend,
            self.format,
            f"m{abbreviate(self.rows)}",
            f"n{self.outputs}",
            f"k{self.inputs}",
            self.grouping != "none" and self.grouping,
            self.dtype,
            self.tactic is not None and f"tactic{self.tactic}",
        )

    @property
    def size(self) -> int:
        return sum(self.rows) * self.outputs * self.inputs

    def facts(self) -> dict[str, Any]:
        return {**vars(self), "rows": list(self.rows), "experts": len(self.rows)}


_FLASHINFER = Adapter(f"{__name__}.flashinfer_calls", "flashinfer")
_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm")

FAMILY = KernelFamily(
    "product", ProductCase, adapter=lambda case: _FLASHINFER if case.backend == "cutlass" else _VLLM
)
