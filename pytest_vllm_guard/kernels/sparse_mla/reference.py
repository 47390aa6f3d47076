"""Computes one request's sparse attention from its hidden states, in plain fp32 torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad, rms_norm

from pytest_vllm_guard.kernels.sparse_mla import (
    HEAD_SIZE,
    INDEX_SIZE,
    INDEXED_COMPRESSION,
    LATENT_SIZE,
    ROPE_SIZE,
    WINDOW,
    SparseMlaCase,
)

EPSILON, THETA, RANK = 1e-6, 10000.0, 256


class Weights(dict[str, Tensor]):
    """The keys are vLLM's names below the block. Releases fuse the indexer's projections or not."""

    def of_the_indexer(self) -> tuple[Tensor, Tensor]:
        if (fused := self.get("indexer.wk_weights_proj.weight")) is None:
            return self["indexer.wk.weight"], self["indexer.weights_proj.weight"]
        return fused[:INDEX_SIZE], fused[INDEX_SIZE:]


@dataclass(frozen=True)
class Row:
    """Holds what one query sees."""

    query: Tensor
    candidates: Tensor
    """An indexer chooses among these keys, if there is one."""
    scores: Tensor | None
    recent: Tensor


class Request:
    def __init__(self, case: SparseMlaCase, weights: Weights, hidden: Tensor) -> None:
        self._case, self._weights, self._hidden = case, weights, hidden.float()
        self._is_v4 = case.design == "v4"
        fused = weights["fused_wqa_wkv.weight" if self._is_v4 else "fused_qkv_a_proj.weight"]
        self._to_query, keys = fused[:RANK], self._hidden @ fused[RANK:].T
        places = torch.arange(len(hidden))
        if self._is_v4:
            self._recent = _rotated_end(self._normed(keys, "kv_norm"), places)
            self._keys = self._compressed("compressor", LATENT_SIZE)
        else:
            latent = self._normed(keys[:, :LATENT_SIZE], "kv_a_layernorm")
            self._keys = _rotated_end(torch.cat([latent, keys[:, LATENT_SIZE:]], 1), places)
            self._recent = self._keys[:0]
        if case.has_indexer:
            self._index_keys = self._keys_of_the_indexer(places)

    def _normed(self, rows: Tensor, name: str) -> Tensor:
        return rms_norm(rows, rows.shape[-1:], self._weights[f"{name}.weight"], EPSILON)

    def _compressed(self, name: str, size: int) -> Tensor:
        """A key is a weighted mean of a group of tokens, and for small groups of the one before."""
        ratio = self._case.compression
        groups = len(self._hidden) // ratio
        if ratio == 1 or not groups:
            return torch.zeros(0, size)
        both = self._hidden[: groups * ratio] @ self._weights[f"{name}.fused_wkv_wgate.weight"].T
        values, gates = both.view(groups, ratio, -1).chunk(2, -1)
        gates = gates + self._weights[f"{name}.ape"]
        if ratio == INDEXED_COMPRESSION:
            values, gates = (
                torch.cat([pad(x[:-1, :, :size], (0, 0, 0, 0, 1, 0), value=none), x[..., size:]], 1)
                for x, none in ((values, 0), (gates, -torch.inf))
            )
        means = self._normed((values * gates.softmax(1)).sum(1), f"{name}.norm")
        return _rotated_end(means, torch.arange(groups) * ratio)

    def _keys_of_the_indexer(self, places: Tensor) -> Tensor:
        if self._is_v4:
            return self._compressed("indexer.compressor", INDEX_SIZE)
        norm = (self._weights[f"indexer.k_norm.{each}"] for each in ("weight", "bias"))
        keys = self._hidden @ self._weights.of_the_indexer()[0].T
        return _rotated_start(layer_norm(keys, (INDEX_SIZE,), *norm, EPSILON), places)

    def row(self, place: int) -> Row:
        case, weights, at = self._case, self._weights, torch.tensor([place])
        norm, up = ("q_norm", "wq_b") if self._is_v4 else ("q_a_layernorm", "q_b_proj")
        latent = self._normed(self._to_query @ self._hidden[place], norm)
        query = (weights[f"{up}.weight"] @ latent).view(case.heads, -1)
        if self._is_v4:
            query = rms_norm(query, (LATENT_SIZE,), eps=EPSILON)
        seen, scores = (place + 1) // case.compression, None
        if case.has_indexer:
            asking = (weights["indexer.wq_b.weight"] @ latent).view(-1, INDEX_SIZE)
            asking = (_rotated_end if self._is_v4 else _rotated_start)(asking, at)
            mixer = weights.get("indexer.weights_proj.weight")
            shares = (weights.of_the_indexer()[1] if mixer is None else mixer) @ self._hidden[place]
            scores = shares @ (asking @ self._index_keys[:seen].T).relu()
        recent = self._recent[max(0, place + 1 - WINDOW) : place + 1]
        return Row(_rotated_end(query, at), self._keys[:seen], scores, recent)

    def attend(self, row: Row, chosen: Tensor) -> Tensor:
        """Returns a row for each head, before the output's projection."""
        keys = torch.cat([row.recent, row.candidates[chosen]])
        if self._is_v4:
            sinks = self._weights["attn_sink"][: self._case.heads, None]
            logits = torch.cat([row.query @ keys.T * LATENT_SIZE**-0.5, sinks], 1)
            return logits.softmax(1)[:, :-1] @ keys
        by_head = self._weights["kv_b_proj.weight"].view(self._case.heads, -1, LATENT_SIZE)
        plain, rotary = row.query.split((HEAD_SIZE, ROPE_SIZE), 1)
        query = torch.cat([(plain[:, None] @ by_head[:, :HEAD_SIZE])[:, 0], rotary], 1)
        shares = (query @ keys.T * (HEAD_SIZE + ROPE_SIZE) ** -0.5).softmax(1)
        return (by_head[:, HEAD_SIZE:] @ (shares @ keys[:, :LATENT_SIZE])[..., None])[..., 0]


def _turns(places: Tensor) -> Tensor:
    angles = places.float()[:, None] * THETA ** -(torch.arange(0, ROPE_SIZE, 2) / ROPE_SIZE)
    return torch.polar(torch.ones_like(angles), angles)


def _rotated_end(rows: Tensor, places: Tensor) -> Tensor:
    """Neighbours make a pair."""
    end = rows[:, -ROPE_SIZE:]
    turned = torch.complex(end[:, 0::2], end[:, 1::2]) * _turns(places)
    return torch.cat([rows[:, :-ROPE_SIZE], torch.view_as_real(turned).flatten(1)], 1)


def _rotated_start(rows: Tensor, places: Tensor) -> Tensor:
    """The two halves of the rotary part make the pairs."""
    turned = torch.complex(*rows[:, :ROPE_SIZE].chunk(2, 1)) * _turns(places)
    return torch.cat([turned.real, turned.imag, rows[:, ROPE_SIZE:]], 1)
