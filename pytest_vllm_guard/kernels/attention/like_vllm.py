"""Calls FA2 directly, on a cache and a workspace like those of vLLM's FlashInfer backend."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.kernels.attention import flashinfer_calls
from pytest_vllm_guard.kernels.attention.call import PlannedCall
from pytest_vllm_guard.kernels.attention.inputs import Inputs
from pytest_vllm_guard.kernels.attention.vllm_config import LayerSettings, settings_for
from pytest_vllm_guard.kernels.attention.vllm_layer import layer_for
from pytest_vllm_guard.kernels.gpu import Gpu


class _Memory(NamedTuple):
    page_size: int
    packs_cache: bool
    workspace_mib: int


def prepare(case: AttentionCase, gpu: Gpu) -> PlannedCall:
    on_vllm = dataclasses.replace(
        case, api="vllm", backend="native", like_vllm=False, cuda_graph=False
    )
    memory = _ask_vllm(settings_for(Inputs(on_vllm, gpu)), gpu.device)
    case = dataclasses.replace(case, page_size=memory.page_size, workspace_mib=memory.workspace_mib)
    return flashinfer_calls.prepare(case, gpu, memory.packs_cache)


@functools.cache
def _ask_vllm(settings: LayerSettings, device: torch.device) -> _Memory:
    layer = layer_for(settings, device)
    with layer.current():
        workspace = layer.new_builder(device)._get_workspace_buffer()
        packs_cache = layer.new_cache(1, device).shape[-1] == 2 * settings.head_size
    return _Memory(layer.spec.block_size, packs_cache, -(-workspace.nbytes >> 20))
