"""Makes the tensors of a case. They are seeded if kernels run, and uninitialised otherwise."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.kernels.attention.plans import Requests
from pytest_vllm_guard.kernels.attention.stress import Side, stress
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.seeds import seed_for

FP8 = torch.float8_e4m3fn

# This is the first element that a signed 32-bit offset cannot reach.
_HIGH_OFFSET = 1 << 31
_DRAW_ROWS = 1 << 14


def int32(values: Sequence[int] | np.ndarray) -> torch.Tensor:
    """Returns a CPU tensor."""
    return torch.from_numpy(np.array(values, dtype=np.int32))


def offsets(lengths: Sequence[int]) -> torch.Tensor:
    return int32([0, *itertools.accumulate(lengths)])


class Inputs:
    def __init__(
        self, case: AttentionCase, gpu: Gpu, fp8_queries: bool = False, packs_cache: bool = False
    ) -> None:
        self.case = case
        self.gpu = gpu
        self.packs_cache = packs_cache
        """Each token's key and value lie side by side in a page, and not in its two halves."""
        wide = case.dtype == "bf16" or (case.dtype == "fp8" and gpu.target.has_bf16)
        self.output_dtype = torch.bfloat16 if wide else torch.float16
        self.kv_dtype = FP8 if case.dtype == "fp8" else self.output_dtype
        self.query_dtype = FP8 if fp8_queries else self.output_dtype

    @functools.cached_property
    def projection(self) -> tuple[torch.Tensor, ...]:
        """Holds the step's queries, keys and values as a model does, in slices of one tensor."""
        case = self.case
        heads = (case.query_heads, case.kv_heads, case.kv_heads)
        shape = (sum(case.query_lens), sum(heads), case.head_size)
        return tuple(self.poisoned(shape, self.query_dtype, float("nan")).split(heads, dim=1))

    @functools.cached_property
    def query(self) -> torch.Tensor:
        case = self.case
        if case.api == "vllm" or case.like_vllm:
            return self._draw("query", self.projection[0])
        return self._draw("query", self._new(case.query_lens, case.query_heads, self.query_dtype))

    @functools.cached_property
    def keys(self) -> torch.Tensor:
        """Holds the keys of all requests end to end, as [token, head, element]."""
        return self._draw("keys", self._new(self.case.kv_lens, self.case.kv_heads, self.kv_dtype))

    @functools.cached_property
    def values(self) -> torch.Tensor:
        return self._draw("values", self._new(self.case.kv_lens, self.case.kv_heads, self.kv_dtype))

    def context_rows(self, starts: Sequence[int], ends: Sequence[int]) -> list[torch.Tensor]:
        """Returns each request's keys and values in its range, as a model would produce them."""
        case = self.case
        if not self.gpu.runs_kernels:
            shape = (sum(ends) - sum(starts), case.kv_heads, case.head_size)
            return [self.query.new_empty(shape, dtype=self.output_dtype) for _ in range(2)]
        return [
            torch.cat(
                [
                    request[start:end].to(self.output_dtype)
                    for request, start, end in zip(
                        side.split(case.kv_lens), starts, ends, strict=True
                    )
                ]
            )
            for side in (self.keys, self.values)
        ]

    def new_output(self) -> torch.Tensor:
        case = self.case
        shape = (sum(case.query_lens), case.query_heads, case.head_size)
        return self.poisoned(shape, self.output_dtype, float("nan"))

    def poisoned(self, shape: Sequence[int], dtype: torch.dtype, poison: float) -> torch.Tensor:
        """Returns memory that spoils the result if a kernel reads it, or fails to write it."""
        tensor = torch.empty(shape, dtype=dtype, device=self.gpu.device)
        if self.gpu.runs_kernels:
            self.gpu.direct(tensor).fill_(poison)
        return tensor

    def poison_cache(self, cache: torch.Tensor, table: PageTable, poison: float) -> None:
        """Fills the cache with poison.

        A simulated GPU skips most pages below the first one in use. With `high` pages, filling them
        would take gigabytes of RAM.
        """
        pages = table.by_page(self.gpu.direct(cache)).view(self.kv_dtype)
        for part in (pages[:1], pages[table.first_page - 1 if self.gpu.simulated else 1 :]):
            part.fill_(poison)

    def _new(self, lengths: Sequence[int], heads: int, dtype: torch.dtype) -> torch.Tensor:
        shape = (sum(lengths), heads, self.case.head_size)
        return torch.empty(shape, dtype=dtype, device=self.gpu.device)

    def _draw(self, side: Side, tensor: torch.Tensor) -> torch.Tensor:
        """Draws values that the cache's type holds exactly, so quantising a query loses nothing."""
        case = self.case
        if not self.gpu.runs_kernels:
            return tensor
        own = self.gpu.direct(tensor)
        generator = torch.Generator(own.device).manual_seed(seed_for(f"{case.id} {side}"))
        for start in range(0, len(own), _DRAW_ROWS):
            rows = own[start : start + _DRAW_ROWS]
            drawn = torch.randn(rows.shape, generator=generator, device=own.device)
            drawn = stress(case, side, drawn, start)
            rows.copy_(drawn if own.dtype == self.kv_dtype else drawn.to(self.kv_dtype).float())
        if side != "query" and case.shared_prefix:
            for request in own.split(case.kv_lens)[1:]:
                request[: case.shared_prefix] = own[: case.shared_prefix]
        return tensor


class PagedRequests:
    """Says which pages hold each request's keys."""

    def __init__(self, case: AttentionCase, page_size: int, pages: tuple[np.ndarray, ...]) -> None:
        self.case = case
        self.page_size = page_size
        self.pages = pages
        self.shared_pages = case.shared_prefix // page_size

    def requests(self, chosen: slice = slice(None)) -> Requests:
        return Requests(self.case.query_lens[chosen], self.case.kv_lens[chosen], self.pages[chosen])

    def cascade_levels(self) -> tuple[Requests, Requests]:
        """In the first level all queries see the shared pages. In the second, each sees its own."""
        case, shared = self.case, self.shared_pages
        prefix = shared * self.page_size
        return (
            Requests((sum(case.query_lens),), (prefix,), (self.pages[0][:shared],)),
            Requests(
                case.query_lens,
                tuple(length - prefix for length in case.kv_lens),
                tuple(pages[shared:] for pages in self.pages),
            ),
        )


class PageTable(PagedRequests):
    """Places each request's tokens in a paged cache. Page 0 is left unused, as in vLLM."""

    def __init__(self, case: AttentionCase, page_size: int, high_page: int | None = None) -> None:
        shared = case.shared_prefix // page_size
        own = [-(-length // page_size) - shared for length in case.kv_lens]
        first = 1
        if case.page_order == "high":
            first += high_page or _HIGH_OFFSET // (2 * page_size * case.kv_heads * case.head_size)
        numbers = np.arange(first, first + shared + sum(own))
        if case.page_order != "ordered":
            np.random.default_rng(seed_for(case.id)).shuffle(numbers)
        self.first_page, self.pool_size = first, first + len(numbers)
        pages = tuple(
            np.concatenate([numbers[:shared], numbers[start:end]])
            for start, end in itertools.pairwise(itertools.accumulate(own, initial=shared))
        )
        super().__init__(case, page_size, pages)

    def by_page(self, cache: torch.Tensor) -> torch.Tensor:
        """Views the cache with pages on the first axis, where some backends have K and V."""
        return cache if len(cache) == self.pool_size else cache.transpose(0, 1)

    def block_table(self, least_width: int = 1) -> torch.Tensor:
        width = max(least_width, *map(len, self.pages))
        table = np.zeros((len(self.pages), width), dtype=np.int32)
        for row, pages in zip(table, self.pages, strict=True):
            row[: len(pages)] = pages
        return torch.from_numpy(table)

    def slots(self, starts: Sequence[int], ends: Sequence[int]) -> torch.Tensor:
        """Returns the cache rows of each request's tokens, from its start to its end."""
        rows = []
        for pages, start, end in zip(self.pages, starts, ends, strict=True):
            page, within = np.divmod(np.arange(start, end), self.page_size)
            rows.append(pages[page] * self.page_size + within)
        return torch.from_numpy(np.concatenate(rows))
