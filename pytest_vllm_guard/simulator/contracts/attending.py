"""Computes softmax attention for the contracts, and checks where each sequence lies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import require
from pytest_vllm_guard.simulator.torch.shadows import widened

_ALIGNMENT = 16


@dataclass(frozen=True)
class Scoring:
    scale: float
    left: int | None = None
    """A query sees this many keys before its own. The last query's own key is the last one."""
    right: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    """Each head has one more score, which has no value."""
    descales: Sequence[Tensor | None] = (None, None, None)
    """Those of queries, keys and values, which broadcast to [sequences, KV heads]."""
    share: tuple[int, int, Tensor] | None = None
    """Of so many ranks, this one has every nth key of causal contexts of these whole lengths."""


@dataclass(frozen=True)
class Keys:
    """Paged keys are [pages, page, heads, size], and ragged ones [tokens, heads, size]."""

    keys: Tensor
    values: Tensor
    lengths: Tensor | None
    starts: Tensor | None = None
    table: Tensor | None = None
    value_table: Tensor | None = None
    """The values have this table, if their pages are not those of the keys."""

    def spans(self) -> list[range]:
        """Returns the tokens of each sequence, in its own pages or among all the ragged ones."""
        if self.lengths is None:
            if self.starts is None:
                raise NotImplementedError("keys that have no lengths")
            return spans_of(self.starts)
        lengths = self.lengths.tolist()
        starts = [0] * len(lengths) if self.starts is None else self.starts[:-1].tolist()
        return [range(start, start + n) for start, n in zip(starts, lengths, strict=True)]

    def read(self, sequence: int, span: range) -> tuple[Tensor, Tensor]:
        """Returns keys and values as [heads, tokens, size]."""
        keys, values, first = self.keys, self.values, span.start
        if self.table is not None:
            size = keys.shape[1]
            pages = _pages_of(self.table, sequence, span, size, len(keys))
            keys = keys.index_select(0, pages).flatten(0, 1)
            if self.value_table is not None:
                pages = _pages_of(self.value_table, sequence, span, size, len(values))
            values = values.index_select(0, pages).flatten(0, 1)
            first %= size
        elif self.starts is None:
            keys, values = keys[sequence], values[sequence]
        require(
            first >= 0 and first + len(span) <= len(keys),
            f"sequence {sequence} would read keys {span.start} to {span.stop} of {len(keys)}",
        )
        rows = slice(first, first + len(span))
        return widened(keys[rows]).transpose(0, 1), widened(values[rows]).transpose(0, 1)


def spans_of(starts: Tensor) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(starts.tolist())))


def query_spans(starts: Tensor | None, longest: int | None) -> list[range]:
    if starts is None:
        raise NotImplementedError("queries that are not ragged")
    spans = spans_of(starts)
    most = max(map(len, spans), default=0)
    require(
        longest is None or most <= longest,
        f"a sequence has {most} queries, and the launch was made for at most {longest}",
    )
    return spans


def require_within(sequence: int, span: range, tokens: int) -> None:
    require(
        span.start >= 0 and span.stop <= tokens,
        f"sequence {sequence} would have tokens {span.start} to {span.stop} of {tokens}",
    )


def require_aligned(**tensors: Tensor | None) -> None:
    """These kernels move 16 bytes at a time."""
    for name, each in tensors.items():
        if each is not None:
            steps = (n for n, size in zip(each.stride()[:-1], each.shape, strict=False) if size > 1)
            offsets = math.gcd(each.storage_offset(), *steps) * each.itemsize
            require(offsets % _ALIGNMENT == 0, f"rows of {name} are not aligned to 16 bytes")


def attend(
    queries: Tensor,
    spans: Sequence[range],
    keys: Keys,
    scoring: Scoring,
    out: Tensor,
    log_sums: Tensor | None,
    value_queries: Tensor | None = None,
) -> None:
    """Queries and `out` are [tokens, heads, size], and `log_sums` is [heads, tokens].

    MLA's `value_queries` score the values too. A query that sees no key gets zeros.
    """
    kv_heads = keys.values.shape[-2]
    of_queries, of_keys, of_values = (
        None if each is None else each.expand(len(spans), kv_heads)[..., None, None]
        for each in scoring.descales
    )
    for sequence, (own, seen) in enumerate(zip(spans, keys.spans(), strict=True)):
        if not own:
            continue
        require_within(sequence, own, len(queries))
        rows = slice(own.start, own.stop)
        if scoring.left is not None:  # the pages before the window may have been given away
            seen = seen[-(len(own) + scoring.left) :]
        if not seen:
            out[rows] = 0
            if log_sums is not None:
                log_sums[:, rows] = -math.inf
            continue
        k, v = keys.read(sequence, seen)
        scores = _by_kv_head(queries[rows], kv_heads) @ k.mT
        if value_queries is not None:
            scores.baddbmm_(_by_kv_head(value_queries[rows], kv_heads), v.mT)
        for descale in (of_queries, of_keys):
            if descale is not None:
                scores *= descale[sequence]
        by_query = scores.view(-1, len(own), len(seen))
        if scoring.share:
            ranks, rank, lengths = scoring.share
            lasts = torch.arange(-len(own), 0, device="cpu") + int(lengths[sequence])
            places = torch.arange(len(seen), device="cpu") * ranks + rank
            by_query.masked_fill_(places > lasts[:, None], -math.inf)
        weights, sums = _weigh(by_query, scoring)
        mixed = weights.view_as(scores) @ v
        if of_values is not None:
            mixed *= of_values[sequence]
        out[rows] = mixed.view(len(weights), len(own), -1).transpose(0, 1)
        if log_sums is not None:
            log_sums[:, rows] = sums


def attend_evenly(
    queries: Tensor, keys: Keys, scoring: Scoring, out: Tensor, log_sums: Tensor | None
) -> None:
    """Queries are [sequences, tokens, heads, size], and `log_sums` [sequences, heads, tokens]."""
    sequences, tokens, heads, _ = queries.shape
    spans = [range(each * tokens, (each + 1) * tokens) for each in range(sequences)]
    ragged = out.new_empty(sequences * tokens, *out.shape[2:])
    sums = out.new_empty(heads, len(ragged), dtype=torch.float32)
    attend(queries.flatten(0, 1), spans, keys, scoring, ragged, sums)
    out.copy_(ragged.view(out.shape))
    if log_sums is not None:
        log_sums.copy_(sums.view(heads, sequences, tokens).transpose(0, 1))


def _by_kv_head(queries: Tensor, kv_heads: int) -> Tensor:
    return widened(queries).transpose(0, 1).reshape(kv_heads, -1, queries.shape[-1])


def _weigh(scores: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Turns [heads, queries, keys] into weights in place, and gives each row's log-sum-exp."""
    _, queries, keys = scores.shape
    scores *= scoring.scale
    if scoring.cap:
        scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
    if queries > 1:  # a lone query was given only the keys that it sees
        seen = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
        if scoring.right is not None:
            seen.tril_(keys - queries + scoring.right)
        if scoring.left is not None:
            seen.triu_(keys - queries - scoring.left)
        scores.masked_fill_(~seen, -math.inf)
    sums = scores.logsumexp(-1)
    if scoring.sinks is not None:
        sums = torch.logaddexp(sums, widened(scoring.sinks)[:, None])
    return scores.sub_(sums.nan_to_num(math.nan, neginf=0)[..., None]).exp_(), sums


def _pages_of(table: Tensor, sequence: int, span: range, size: int, count: int) -> Tensor:
    end = -(-span.stop // size)
    require(
        end <= table.shape[1],
        f"sequence {sequence} has {span.stop} keys, "
        f"and its row of the table has only {table.shape[1]} pages of {size}",
    )
    pages = table[sequence, span.start // size : end]
    stray = next((each for each in pages.tolist() if not 0 <= each < count), None)
    require(stray is None, f"sequence {sequence} would read page {stray} of a cache of {count}")
    return pages
