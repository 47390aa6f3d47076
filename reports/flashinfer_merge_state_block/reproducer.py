"""Merges two states of 72 heads of size 128, in each of FlashInfer's three ways."""

import sys

import flashinfer
import torch

torch.manual_seed(0)
values = torch.randn(2, 3, 72, 128, dtype=torch.float16, device="cuda")
sums = torch.zeros(2, 3, 72, device="cuda")  # so both states have the same weight


def merge_state():
    return flashinfer.merge_state(values[0], sums[0], values[1], sums[1])[0]


def merge_state_in_place():
    merged = values[0].clone()
    flashinfer.merge_state_in_place(merged, sums[0].clone(), values[1], sums[1])
    return merged


def merge_states():
    return flashinfer.merge_states(*(each.transpose(0, 1).contiguous() for each in (values, sums)))[
        0
    ]


for merge in (merge_state_in_place, merge_state, merge_states):
    try:
        merged = merge()
    except RuntimeError as error:
        if "launch failed" not in str(error):
            raise
        sys.exit(f"BUG: {merge.__name__} raises {error}")
    torch.testing.assert_close(merged.float(), values.float().mean(0), atol=0.01, rtol=0)
