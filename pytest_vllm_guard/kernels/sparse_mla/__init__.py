"""Checks sparse MLA: the indexer that chooses a query's keys, and the attention over them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pytest_vllm_guard.core.case_fields import id_of, require_choices, require_positive
from pytest_vllm_guard.kernels.protocol import Adapter, KernelFamily

Design = Literal["v32", "v4"]
CacheType = Literal["bf16", "fp8"]

_ARCHITECTURES: dict[str, Design] = {"DeepseekV32ForCausalLM": "v32", "DeepseekV4ForCausalLM": "v4"}
LATENT_SIZE, ROPE_SIZE, INDEX_SIZE, HEAD_SIZE, WINDOW = 512, 64, 128, 128, 128
INDEXED_COMPRESSION = 4


@dataclass(frozen=True)
class SparseMlaCase:
    """Implements KernelCase, for a deployment's sweep."""

    design: Design
    backend: str
    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    heads: int = 16
    index_heads: int = 64
    top_k: int = 2048
    compression: int = 1
    page_size: int = 64
    dtype: CacheType = "fp8"
    drafts: int = 0
    max_model_len: int = 4096
    token_budget: int = 2048

    def __post_init__(self) -> None:
        require_choices(self, design=Design, dtype=CacheType)
        require_positive(self, "heads", "index_heads", "top_k", "page_size", "token_budget")
        pairs = list(zip(self.query_lens, self.kv_lens, strict=True))
        if not pairs or not all(0 < new <= keys <= self.max_model_len for new, keys in pairs):
            raise ValueError("a request needs a query, as many keys, and at most max_model_len")
        if sum(self.query_lens) > self.token_budget:
            raise ValueError("the queries must fit token_budget")
        if self.compression not in ((1, INDEXED_COMPRESSION, 128) if self.design == "v4" else (1,)):
            raise ValueError("only v4 takes a compression, of 4 or 128")

    @property
    def has_indexer(self) -> bool:
        return self.design == "v32" or self.compression == INDEXED_COMPRESSION

    @property
    def id(self) -> str:
        return id_of(
            self.design,
            self.backend.lower(),
            "q" + "+".join(map(str, self.query_lens)),
            "kv" + "+".join(map(str, self.kv_lens)),
            f"h{self.heads}x{self.index_heads}",
            f"top{self.top_k}",
            self.compression > 1 and f"c{self.compression}",
            f"page{self.page_size}",
            self.dtype,
            self.drafts > 0 and f"drafts{self.drafts}",
            f"max{self.max_model_len}x{self.token_budget}",
        )

    @property
    def size(self) -> int:
        return sum(self.kv_lens) * self.heads

    def facts(self) -> dict[str, Any]:
        lens = {"requests": len(self.kv_lens), "kv_tokens": sum(self.kv_lens)}
        return {k: v for k, v in vars(self).items() if not k.endswith("_lens")} | lens


def design_of(model: Any) -> Design | None:
    """Returns the design of a model's configuration, if its heads have the usual sizes."""
    design = _ARCHITECTURES.get(next(iter(getattr(model, "architectures", None) or ()), ""))
    usual = {"qk_rope_head_dim": ROPE_SIZE, "index_head_dim": INDEX_SIZE}
    if design == "v4":
        usual |= {"head_dim": LATENT_SIZE, "sliding_window": WINDOW}
    else:
        usual |= {"kv_lora_rank": LATENT_SIZE, "qk_nope_head_dim": HEAD_SIZE}
        usual |= {"v_head_dim": HEAD_SIZE}
    return design if all(getattr(model, k, None) == size for k, size in usual.items()) else None


FAMILY = KernelFamily(
    "sparse_mla",
    SparseMlaCase,
    adapter=lambda _case: Adapter(f"{__name__}.vllm_calls", "vllm", ("attention", "GEMM", "other")),
    needs_source=lambda _case: True,
)
