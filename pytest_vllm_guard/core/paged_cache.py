"""Writes tokens into a paged KV cache with torch."""

from __future__ import annotations

import torch


def write_rows(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """`cache` is [page, token, head, element]. A row whose slot is negative is padding."""
    stored = rows[: len(slots)].view(torch.uint8)  # as bytes: torch cannot index every fp8 type
    if (is_padding := slots < 0).any():
        slots, stored = slots[~is_padding], stored[~is_padding]
    page_size = cache.shape[1]
    cache.view(torch.uint8)[slots // page_size, slots % page_size] = stored
