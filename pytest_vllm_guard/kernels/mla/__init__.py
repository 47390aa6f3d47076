"""Checks multi-head latent attention, through vLLM's MLA backends and through FlashInfer's API."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pytest_vllm_guard.core.case_fields import abbreviate, id_of, require_choices, require_positive
from pytest_vllm_guard.datatypes.cases import AttentionCase, DataType, PageOrder
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

FlashInferBackend = Literal["fa2", "fa3", "cutlass"]
VllmBackend = Literal["TRITON_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "CUTLASS_MLA", "FLASHINFER_MLA"]
Backend = Literal[FlashInferBackend, VllmBackend]

FLASHINFER_BACKENDS = get_args(FlashInferBackend)
MLA_BACKENDS = get_args(VllmBackend)
LATENT_SIZE, ROPE_SIZE = 512, 64
USUAL_HEAD_SIZE = 128
CUTLASS_HEADS, CUTLASS_TILE = 128, 128


@dataclass(frozen=True)
class MlaCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    backend: Backend
    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int = 64
    heads: int = 16
    key_size: int = USUAL_HEAD_SIZE
    value_size: int = USUAL_HEAD_SIZE
    dtype: DataType = "bf16"
    page_order: PageOrder = "shuffled"
    cuda_graph: bool = False
    drafts: int = 0
    max_model_len: int | None = None

    def __post_init__(self) -> None:
        require_choices(self, backend=Backend)
        require_positive(self, "heads", "key_size", "value_size")
        _ = self.paging  # it checks the lengths
        if any(0 < keys < new for new, keys in zip(self.query_lens, self.kv_lens, strict=True)):
            raise ValueError("a request must not have more queries than keys")
        if self.max_model_len is not None and self.max_model_len < max(self.kv_lens):
            raise ValueError("max_model_len must hold the longest request")
        is_plain = self.dtype != "fp8" and not (self.cuda_graph or self.drafts or 0 in self.kv_lens)
        if self.backend in FLASHINFER_BACKENDS and not is_plain:
            raise ValueError("fp8, cuda_graph, drafts and padding need one of vLLM's backends")
        only_decodes = set(self.query_lens) == {1} and self.heads == CUTLASS_HEADS
        if self.backend == "cutlass" and not (only_decodes and CUTLASS_TILE % self.page_size == 0):
            raise ValueError("cutlass needs decodes, 128 heads, and pages that divide 128 tokens")

    @property
    def paging(self) -> AttentionCase:
        """Its cache is paged and its step is scheduled as those of this case of one KV head."""
        return AttentionCase(
            "vllm",
            "default",
            self.query_lens,
            self.kv_lens,
            self.page_size,
            head_size=LATENT_SIZE + ROPE_SIZE,
            query_heads=self.heads,
            kv_heads=1,
            dtype=self.dtype,
            page_order=self.page_order,
            cuda_graph=self.cuda_graph,
            drafts=self.drafts,
        )

    @property
    def id(self) -> str:
        is_usual = self.key_size == self.value_size == USUAL_HEAD_SIZE
        return id_of(
            self.backend.lower(),
            f"q{abbreviate(self.query_lens)}",
            f"kv{abbreviate(self.kv_lens)}",
            f"page{self.page_size}",
            f"heads{self.heads}",
            not is_usual and f"d{self.key_size}v{self.value_size}",
            self.dtype,
            self.page_order != "shuffled" and self.page_order,
            self.cuda_graph and "graph",
            self.drafts > 0 and f"drafts{self.drafts}",
            self.max_model_len is not None and f"longest{self.max_model_len}",
        )

    @property
    def size(self) -> int:
        return self.paging.size

    def facts(self) -> dict[str, Any]:
        return {
            **vars(self),
            "query_lens": list(self.query_lens),
            "kv_lens": list(self.kv_lens),
            "requests": len(self.kv_lens),
            "longest_kv": max(self.kv_lens),
        }


_FLASHINFER = Adapter(f"{__name__}.flashinfer_calls", "flashinfer")
_VLLM = Adapter(f"{__name__}.vllm_calls", "vllm", ("attention",))


def _build_key(case: MlaCase) -> Hashable:
    if case.backend in FLASHINFER_BACKENDS:
        return case.backend, case.dtype
    return (case.dtype, case.page_size, case.heads) if case.backend == "TRITON_MLA" else None


FAMILY = KernelFamily(
    "mla",
    MlaCase,
    adapter=lambda case: _FLASHINFER if case.backend in FLASHINFER_BACKENDS else _VLLM,
    build_key=_build_key,
)
