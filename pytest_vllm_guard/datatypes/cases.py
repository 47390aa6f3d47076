"""Describes one attention call without reference to any library's API."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pytest_vllm_guard.core.case_fields import abbreviate, id_of

Api = Literal["paged_prefill", "ragged_prefill", "cascade", "batch_decode", "single_decode", "vllm"]
DataType = Literal["bf16", "fp16", "fp8"]
Layout = Literal["HND", "NHD"]
PageOrder = Literal["ordered", "shuffled", "high"]
Logits = Literal["normal", "huge", "very_negative", "page_edge"]

# This is the default of VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE.
DEFAULT_WORKSPACE_MIB = 394
UNPAGED_APIS = ("ragged_prefill", "single_decode")
VLLM_BACKENDS = {
    "default": "FLASHINFER",
    "native": "FLASHINFER",
    "triton": "TRITON_ATTN",
    "flash_attn": "FLASH_ATTN",
}
"""With `default`, FlashInfer picks its kernels; `native` turns trtllm-gen and XQA off."""

# Drawing, paging and loading a key costs as much as this many queries attending to it.
_ROWS_TO_FILL_A_KEY = 128

_PREFILL_BACKENDS = ("fa2", "fa3", "trtllm-gen", "auto")
_DECODE_BACKENDS = ("fa2", "cuda-core", "trtllm-gen")
_BACKENDS = {
    "paged_prefill": _PREFILL_BACKENDS,
    "ragged_prefill": (*_PREFILL_BACKENDS, "cutlass"),
    "cascade": ("auto",),
    "batch_decode": _DECODE_BACKENDS,
    "single_decode": _DECODE_BACKENDS,
    "vllm": tuple(VLLM_BACKENDS),
}
_CHOICES = {
    "api": get_args(Api),
    "dtype": get_args(DataType),
    "layout": get_args(Layout),
    "page_order": get_args(PageOrder),
    "logits": get_args(Logits),
}


@dataclass(frozen=True)
class AttentionCase:
    """Describes causal attention for a batch. A request's queries are its last tokens.

    A request with no keys is padding for a CUDA graph. Its queries are rows that nobody reads.
    """

    api: Api
    backend: str
    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int = 16
    head_size: int = 128
    query_heads: int = 32
    kv_heads: int = 8
    dtype: DataType = "bf16"
    """This is the KV cache's type. With fp8, the backend decides the type of the queries."""
    layout: Layout = "HND"
    page_order: PageOrder = "ordered"
    shared_prefix: int = 0
    """All requests begin with this many tokens in common, and share their full pages."""
    window: int | None = None
    """A query sees this many keys before its own."""
    soft_cap: float | None = None
    cuda_graph: bool = False
    split_kv: bool = True
    workspace_mib: int = DEFAULT_WORKSPACE_MIB
    """Where vLLM sizes the workspace, it gets this as VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE."""
    logits: Logits = "normal"
    """Other values stress softmax. With `page_edge`, one key beside a page's edge dominates."""
    drafts: int = 0
    """vLLM is set up to verify this many draft tokens for each request."""
    token_budget: int | None = None
    """This is vLLM's max_num_batched_tokens, on which the size of its workspace can depend."""
    like_vllm: bool = False
    """FA2 is called directly, with the tensors and workspace that the installed vLLM gives it."""
    sinks: bool = False
    """Each head has a logit of its own, which takes a share of the softmax and has no value."""
    model_heads: int | None = None
    """The model's configuration names this many query heads, which this layer does not have."""

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}")
        if self.backend not in (backends := _BACKENDS[self.api]):
            raise ValueError(f"with {self.api}, backend must be one of {', '.join(backends)}")
        if not self.kv_lens or len(self.query_lens) != len(self.kv_lens):
            raise ValueError("query_lens and kv_lens need one entry for each request")
        if self.api == "single_decode" and tuple(self.query_lens) != (1,):
            raise ValueError("with single_decode, query_lens must be (1,)")
        if min(self.page_size, self.head_size, self.query_heads, self.kv_heads) < 1:
            raise ValueError("page_size, head_size, query_heads and kv_heads must be positive")
        if self.query_heads % self.kv_heads:
            raise ValueError("query_heads must be a multiple of kv_heads")
        if not 0 <= self.shared_prefix <= min(self.kv_lens):
            raise ValueError("shared_prefix must not be longer than the shortest request")
        self._check_vllms_settings()

    def _check_vllms_settings(self) -> None:
        is_paged_fa2 = self.backend == "fa2" and self.api not in UNPAGED_APIS
        if self.like_vllm and not is_paged_fa2:
            raise ValueError("like_vllm needs the fa2 backend, with paged_prefill or batch_decode")
        if self.drafts < 0 or (self.drafts and self.api != "vllm"):
            raise ValueError("drafts must not be negative, and needs the vllm api")
        if self.sinks and self.api != "vllm":
            raise ValueError("sinks needs the vllm api")
        if self.model_heads is not None and (
            self.api != "vllm" or self.model_heads < 1 or self.model_heads % self.kv_heads
        ):
            raise ValueError("model_heads needs the vllm api, and must be a multiple of kv_heads")
        if self.token_budget is not None:
            if self.api != "vllm" and not self.like_vllm:
                raise ValueError("token_budget needs the vllm api, or like_vllm")
            if self.token_budget < max(sum(self.query_lens), len(self.query_lens)):
                raise ValueError("token_budget must hold all of the batch's queries")
        if self.api == "vllm" and not any(self.kv_lens):
            raise ValueError("with vllm, kv_lens must have a request that is not padding")

    @property
    def size(self) -> int:
        """Measures the work, so that a report can pick the smallest failing case."""
        pairs = zip(self.query_lens, self.kv_lens, strict=True)
        return sum((q + 1) * (kv + 1) for q, kv in pairs) * self.query_heads * self.head_size

    @property
    def work(self) -> int:
        """Estimates the cost of emulating the case, in multiplications on padded tiles."""
        group = self.query_heads // self.kv_heads
        cells = sum(
            (_round_up(queries * group, 16) + _ROWS_TO_FILL_A_KEY) * _round_up(keys, 64)
            for queries, keys in zip(self.query_lens, self.kv_lens, strict=True)
        )
        return 2 * cells * self.kv_heads * self.head_size

    @property
    def id(self) -> str:
        return id_of(
            self.backend,
            f"q{abbreviate(self.query_lens)}",
            f"kv{abbreviate(self.kv_lens)}",
            self.api not in UNPAGED_APIS and f"page{self.page_size}",
            f"d{self.head_size}",
            f"{self.query_heads}x{self.kv_heads}",
            self.dtype,
            self.layout == "NHD" and "nhd",
            self.page_order != "ordered" and self.page_order,
            self.shared_prefix > 0 and f"shared{self.shared_prefix}",
            self.window is not None and f"window{self.window}",
            self.soft_cap is not None and f"cap{self.soft_cap:g}",
            self.sinks and "sinks",
            self.model_heads is not None and f"model{self.model_heads}",
            self.cuda_graph and "graph",
            not self.split_kv and "nosplit",
            self.workspace_mib != DEFAULT_WORKSPACE_MIB and f"workspace{self.workspace_mib}",
            self.logits != "normal" and self.logits,
            self.drafts > 0 and f"drafts{self.drafts}",
            self.token_budget is not None and f"budget{self.token_budget}",
            self.like_vllm and "like_vllm",
        )

    def facts(self) -> dict[str, Any]:
        """Returns the case as flat JSON values, for run records and for matching known bugs."""
        return {
            **vars(self),
            "query_lens": list(self.query_lens),
            "kv_lens": list(self.kv_lens),
            "requests": len(self.kv_lens),
            "group_size": self.query_heads // self.kv_heads,
            "query_width": self.query_heads * self.head_size,
            "query_tokens": sum(self.query_lens),
            "kv_tokens": sum(self.kv_lens),
            "longest_kv": max(self.kv_lens),
            "masked_rows": sum(
                max(0, q - kv) for q, kv in zip(self.query_lens, self.kv_lens, strict=True)
            ),
        }


def sink_logits(heads: int) -> list[float]:
    """Neighbouring heads differ, and the shares go from next to none to nearly all."""
    return [float(head * 5 % 11 - 2) for head in range(heads)]


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
