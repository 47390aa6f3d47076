"""Checks how sparse MLA turns each query's chosen positions into rows of the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard.core.case_fields import abbreviate, id_of
from pytest_vllm_guard.datatypes.cases import AttentionCase, PageOrder
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

TILE = 128


@dataclass(frozen=True)
class SparseIndexCase:
    """Implements KernelCase. docs/writing-tests.md describes the fields."""

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int = 64
    top_k: int = 2048
    page_order: PageOrder = "shuffled"
    in_workspace: bool = False
    counted: bool = False

    def __post_init__(self) -> None:
        _ = self.paging  # it checks the lengths
        if not all(
            0 < new <= keys for new, keys in zip(self.query_lens, self.kv_lens, strict=True)
        ):
            raise ValueError("each request needs a query, and as many keys as queries")
        if self.top_k < 1 or self.top_k % TILE:
            raise ValueError(f"top_k must be a multiple of {TILE}")

    @property
    def paging(self) -> AttentionCase:
        lengths = (self.query_lens, self.kv_lens, self.page_size)
        return AttentionCase("vllm", "default", *lengths, kv_heads=1, page_order=self.page_order)

    @property
    def id(self) -> str:
        return id_of(
            f"q{abbreviate(self.query_lens)}",
            f"kv{abbreviate(self.kv_lens)}",
            f"page{self.page_size}",
            f"top{self.top_k}",
            self.page_order != "shuffled" and self.page_order,
            self.in_workspace and "workspace",
            self.counted and "counted",
        )

    @property
    def size(self) -> int:
        return sum(self.query_lens) * self.top_k

    def facts(self) -> dict[str, Any]:
        return {**vars(self), "query_lens": list(self.query_lens), "kv_lens": list(self.kv_lens)}


FAMILY = KernelFamily(
    "sparse_index", SparseIndexCase, adapter=lambda _case: Adapter(f"{__name__}.vllm_calls", "vllm")
)
