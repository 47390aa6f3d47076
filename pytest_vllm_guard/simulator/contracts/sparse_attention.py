"""Has the contracts of attention over a window and compressed keys, as DeepSeek V4 has it.

A key is its own value. Its first channels are cached in fp8, and its rotary ones in bf16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.norms import rms_normed
from pytest_vllm_guard.simulator.torch.shadows import FP8_LARGEST, to_fp8, widened

_PLAIN, _ROTARY, _GROUP = 448, 64, 64
_KEY_BYTES, _SCALE_BYTES = _PLAIN + 2 * _ROTARY, 8
_PARTS_IN_V32 = (512, 16, 2 * _ROTARY)
_LEAST_MAGNITUDE = 1e-4
_QUERIES_AT_ONCE = 32


def _parts(cache: Tensor, *sizes: int) -> list[Tensor]:
    """A block has one part of all its keys, and then the next. Each is [blocks, keys, bytes]."""
    blocks, keys = cache.shape[:2]
    if cache.shape[-1] != sum(sizes):
        raise NotImplementedError(f"its cache has {cache.shape[-1]} bytes for a key")
    rows = cache.view(torch.uint8).as_strided((blocks, keys * sum(sizes)), (cache.stride(0), 1))
    return [each.unflatten(1, (keys, -1)) for each in rows.split([keys * n for n in sizes], 1)]


def _places(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    held = cache.shape[0] * cache.shape[1]
    require(((slots >= 0) & (slots < held)).all(), f"it would use a slot outside its {held}")
    return slots.long() // cache.shape[1], slots.long() % cache.shape[1]


def _slots(table: Tensor, positions: Tensor, block: int) -> Tensor:
    require((positions < len(table) * block).all(), "it would read past its block table")
    return table[positions // block].long() * block + positions % block


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    if cache.shape[-1] == sum(_PARTS_IN_V32):  # each key's parts lie together
        rows = cache.view(torch.uint8)[_places(cache, slots)].flatten(1)
        codes, scales, rotary = (each.contiguous() for each in rows.split(_PARTS_IN_V32, 1))
        groups = codes.view(torch.float8_e4m3fn).float().unflatten(1, (_PARTS_IN_V32[1] // 4, -1))
        plain = (groups * scales.view(torch.float32)[..., None]).flatten(1)
        return torch.cat([plain, rotary.view(torch.bfloat16).float()], 1)
    keys, scales = (each[_places(cache, slots)] for each in _parts(cache, _KEY_BYTES, _SCALE_BYTES))
    factors = torch.exp2(scales[:, : _PLAIN // _GROUP].float() - 127).repeat_interleave(_GROUP, 1)
    plain = keys[:, :_PLAIN].view(torch.float8_e4m3fn).float() * factors
    return torch.cat([plain, keys[:, _PLAIN:].view(torch.bfloat16).float()], 1)


def exponents_of(groups: Tensor) -> Tensor:
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=_LEAST_MAGNITUDE)
    return (largest / FP8_LARGEST).log2().ceil()


def rotated(rows: Tensor, table: Tensor) -> Tensor:
    """The last channels turn in pairs of neighbours, by the table's cosines and then its sines."""
    (cos, sin), size = widened(table).chunk(2, -1), table.shape[-1]
    even, odd = rows[..., -size::2], rows[..., 1 - size :: 2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([rows[..., :-size], turned], -1).bfloat16()


def _pooled(states: Tensor, table: Tensor, position: int, ratio: int, size: int) -> Tensor:
    """A state has values, and then their scores. With two heads, the first is of the last group."""
    heads = states.shape[-1] // (2 * size)
    positions = torch.arange(max(0, position + 1 - heads * ratio), position + 1, device="cpu")
    rows = states[_places(states, _slots(table, positions, states.shape[1]))]
    head = (positions > position - ratio).long() * (heads - 1)
    own = rows.unflatten(1, (2, heads, size))[torch.arange(len(rows), device="cpu"), :, head]
    return (own[:, 0] * own[:, 1].softmax(0)).sum(0)


def _ending_groups(positions: Tensor, slot_mapping: Tensor, ratio: int) -> list[int]:
    ends = (slot_mapping >= 0) & ((positions[: len(slot_mapping)] + 1) % ratio == 0)
    return [int(each) for each in ends.nonzero()]


def _pool_long(
    compressed: Tensor,
    state_cache: Tensor,
    token_to_req_indices: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    ratio: int = 128,
) -> None:
    for token in _ending_groups(positions, slot_mapping, ratio):
        table, position = block_table[token_to_req_indices[token]], int(positions[token])
        compressed[token] = _pooled(state_cache, table, position, ratio, _PLAIN + _ROTARY)


def _store(
    _: object,
    compressed_kv: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    rms_norm_weight: Tensor,
    rms_norm_eps: float,
    cos_sin_cache: Tensor,
    kv_cache: Tensor,
    kv_slot_mapping: Tensor,
    compress_ratio: int,
) -> None:
    ending = _ending_groups(positions, slot_mapping, compress_ratio)
    if not (tokens := [each for each in ending if kv_slot_mapping[each] >= 0]):
        return
    normed = rms_normed(compressed_kv[tokens], rms_norm_weight, rms_norm_eps)
    rows = rotated(normed, cos_sin_cache[positions[tokens] + 1 - compress_ratio])
    groups = rows[:, :_PLAIN].float().unflatten(1, (-1, _GROUP))
    exponents, places = exponents_of(groups), _places(kv_cache, kv_slot_mapping[tokens])
    codes = to_fp8(groups / exponents.exp2()).flatten(1)
    keys, scales = _parts(kv_cache, _KEY_BYTES, _SCALE_BYTES)
    keys[places] = torch.cat([codes.view(torch.uint8), rows[:, _PLAIN:].view(torch.uint8)], 1)
    scales[places] = torch.nn.functional.pad(exponents[..., 0] + 127, (0, 1)).to(torch.uint8)


def _pool_and_store(
    _: object,
    state_cache: Tensor,
    token_to_req_indices: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    rms_norm_weight: Tensor,
    rms_norm_eps: float,
    cos_sin_cache: Tensor,
    kv_cache: Tensor,
    kv_slot_mapping: Tensor,
    compress_ratio: int,
) -> None:
    pooled, tokens = (
        state_cache.new_empty(len(slot_mapping), _PLAIN + _ROTARY),
        (positions, slot_mapping),
    )
    _pool_long(pooled, state_cache, token_to_req_indices, *tokens, block_table, compress_ratio)
    norm, cache = (rms_norm_weight, rms_norm_eps), (kv_cache, kv_slot_mapping)
    _store(None, pooled, *tokens, *norm, cos_sin_cache, *cache, compress_ratio)


def _gather(
    _: object,
    out: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor | None,
    block_table: Tensor,
    block_size: int,
    offset: int,
) -> None:
    counts = seq_lens if gather_lens is None else gather_lens
    for row, (length, count) in enumerate(zip(seq_lens.tolist(), counts.tolist(), strict=True)):
        require(offset + count <= out.shape[1], f"it would write past {out.shape[1]} keys")
        slots = _slots(
            block_table[row], torch.arange(length - count, length, device="cpu"), block_size
        )
        out[row, offset : offset + count] = _read(k_cache, slots)


def _within(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns a row for each query, with -1 wherever it has no key."""
    if lengths is not None:
        places = torch.arange(indices.shape[-1], device="cpu")
        indices = indices.where(places < lengths[:, None, None], -1)
    return indices.flatten(0, 1).long()


def _attend(
    queries: Tensor, keys: Tensor, chosen: Tensor, scale: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the results, the largest scores, and the logarithms of their sums, with no sink."""
    found = []
    for rows, own in zip(
        *(each.split(_QUERIES_AT_ONCE) for each in (queries, chosen)), strict=True
    ):
        used, places = own.unique(return_inverse=True)
        counts = torch.zeros(len(own), len(used), device="cpu").scatter_add_(
            1, places, (own >= 0).float()
        )
        seen = widened(keys[used.clamp(min=0)]).masked_fill((used < 0)[:, None], 0)
        is_lost = seen.isnan().any(1)  # it spoils only the queries that chose it
        seen = seen.nan_to_num()
        scores = (widened(rows) @ seen.T * scale).masked_fill_(is_lost, math.nan)
        scores = scores.masked_fill_(counts[:, None] == 0, -math.inf) + counts.log()[:, None]
        total = scores.logsumexp(-1)
        whole = total if sinks is None else total.logaddexp(sinks)
        weights = (scores - whole.clamp(min=-1e30)[..., None]).exp()
        found.append((weights @ seen, scores.amax(-1), total))
    results, largest, totals = map(torch.cat, zip(*found, strict=True))
    return results, largest, totals.masked_fill(totals == -math.inf, math.inf)


def attend_to_lists(
    results: Sequence[Tensor],
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
) -> None:
    chosen = _within(indices, topk_length)
    found = _attend(
        q, kv[:, 0], chosen.where(chosen < len(kv), -1).clamp(min=-1), sm_scale, attn_sink
    )
    for target, value in zip(results, (found[0][..., :d_v], *found[1:]), strict=False):
        target.copy_(value)


def _decode(
    results: Sequence[Tensor],
    q: Tensor,
    kv: Tensor,
    sm_scale: float,
    indices: Tensor,
    attn_sink: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    topk_length: Tensor | None,
    extra_topk_length: Tensor | None,
) -> None:
    sources = [(kv, _within(indices, topk_length))]
    if extra_kv is not None and extra_indices is not None:
        sources.append((extra_kv, _within(extra_indices, extra_topk_length)))
    keys, chosen = [torch.zeros(1, q.shape[-1], device="cpu")], []
    for cache, slots in sources:
        used = slots[slots != -1].unique()
        chosen.append(
            (torch.searchsorted(used, slots) + sum(map(len, keys))).where(slots != -1, -1)
        )
        keys.append(_read(cache, used))
    found, _, totals = _attend(
        q.flatten(0, 1), torch.cat(keys), torch.cat(chosen, 1), sm_scale, attn_sink
    )
    results[0].copy_(found.view(q.shape)[..., : results[0].shape[-1]])
    results[1].copy_(totals.view(q.shape[:3]).mT)


def _index_queries(
    _: object,
    positions: Tensor,
    q: Tensor,
    cos_sin_cache: Tensor,
    weights: Tensor,
    weights_softmax_scale: float,
    weights_head_scale: float,
    q_fp8: Tensor,
    weights_out: Tensor,
) -> None:
    rows = rotated(widened(q), cos_sin_cache[positions, None]).float()
    scales = exponents_of(rows).exp2()
    q_fp8.copy_(to_fp8(rows / scales).view(torch.uint8))
    weights_out.copy_(weights * scales[..., 0] * weights_softmax_scale * weights_head_scale)


def scaled(codes: Tensor, scales: Tensor | None) -> Tensor:
    """A row has one scale. If that is an integer, its bytes are exponents for the row's parts."""
    if scales is None:
        return widened(codes)
    factors = scales.reshape(*codes.shape[:-1], 1).contiguous()
    if factors.dtype == torch.int32:
        factors = torch.exp2(factors.view(torch.uint8).float() - 127)
    return (widened(codes).unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)


def _index_scores(
    logits: Tensor,
    q: Sequence[Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
) -> None:
    queries, query_scales = q
    if queries is None or queries.dtype != torch.float8_e4m3fn or context_lens.dim() != 2:
        raise NotImplementedError("its queries are in fp4, or have one length for several")
    parts, each = _parts(kv_cache, queries.shape[-1], 4), queries.shape[1]
    scale_type = torch.float32 if query_scales is None else torch.int32
    queries = scaled(queries, query_scales)
    for row, length in enumerate(context_lens.flatten().tolist()):
        require(length <= logits.shape[1], f"it would write {length} of {logits.shape[1]} scores")
        positions = torch.arange(max(length, 0), device="cpu")
        places = _places(kv_cache, _slots(block_tables[row // each], positions, kv_cache.shape[1]))
        keys, scales = (part[places] for part in parts)
        keys = scaled(keys.view(torch.float8_e4m3fn), scales.view(scale_type)[:, 0])
        scores = (queries[row // each, row % each] @ keys.T).relu()
        logits[row, : len(positions)] = weights[row].float() @ scores


def _best(_: None, logits: Tensor, lengths: Tensor, output: Tensor, k: int) -> None:
    """A row that is no longer than `k` keeps all of its keys, in their order."""
    for row, length in enumerate(lengths.flatten()[: len(logits)].clamp(min=0).tolist()):
        require(length <= logits.shape[1], f"it would read {length} of {logits.shape[1]} scores")
        chosen = logits[row, :length].float().topk(min(k, length)).indices.sort().values
        output[row, :k] = torch.nn.functional.pad(chosen, (0, k - len(chosen)), value=-1)


def _index_schedule(schedule: Tensor) -> None:
    """Only the kernel reads it."""
    schedule.zero_()


_SIZES = ("self", "head_dim", "rope_head_dim", "block_size", "num_actual")
CONTRACTS = (
    *(
        Contract(f"vLLM's {name}", "attention", seam, work, "", tuning=_SIZES)
        for name, seam, work in (
            ("compressor of 4 keys", "contracts_sparse.short_compressor", _pool_and_store),
            ("compressor of 128 keys", "contracts_sparse.long_compressor", _pool_long),
            ("store of compressed keys", "contracts_sparse.store", _store),
            ("gather of fp8 keys", "contracts_sparse.gather", _gather),
            ("indexer's queries", "contracts_sparse.index_queries", _index_queries),
        )
    ),
    Contract(
        "FlashMLA's sparse prefill",
        "attention",
        "contracts_sparse.prefill",
        attend_to_lists,
        "",
        tuning=("out",),
    ),
    Contract(
        "FlashMLA's sparse decode",
        "attention",
        "contracts_sparse.decode",
        _decode,
        "",
        operation="_flashmla_C::sparse_decode_fwd",
        tuning=("out_", "d_v", "tile_scheduler_metadata", "num_splits", "enable_batch_invariant"),
    ),
    Contract(
        "vLLM's top-k of an indexer",
        "attention",
        "contracts_sparse.best",
        _best,
        "",
        operation="_C::cooperative_topk",
        tuning=("workspace", "max_seq_len"),
    ),
    Contract(
        "DeepGEMM's indexer",
        "attention",
        "contracts_sparse.index_scores",
        _index_scores,
        "",
        tuning=("schedule_metadata", "max_model_len", "logits_dtype", "indices"),
    ),
    Contract(
        "DeepGEMM's scheduler of the indexer",
        "attention",
        "contracts_sparse.index_schedule",
        _index_schedule,
        "",
        tuning=("context_lens", "block_size", "num_sms", "indices"),
    ),
)
