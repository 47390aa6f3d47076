"""Leaves the large results of torch's operations uncomputed, for a run that compares no numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_vllm_guard.simulator.torch.aten import operation_with_a_kernel
from pytest_vllm_guard.simulator.torch.effort import holds_indices

_LARGE, _PACKED_WEIGHTS = 1 << 18, 1 << 25


class Sparing(TorchDispatchMode):  # type: ignore[misc]
    """Shapes are still checked, and indices are computed unless they are as large as weights."""

    def __torch_dispatch__(
        self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (args, kwargs or {})
        tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
        large = [each for each in tensors if each.numel() > _ceiling(each)]
        if any(each.is_cuda for each in large) and _stays_on_the_gpu(operation, given[1]):
            shapes = tree_map_only(torch.Tensor, _shape_of, given)
            if "device" in shapes[1]:
                shapes[1]["device"] = "meta"
            try:
                result = operation(*shapes[0], **shapes[1])
            except (NotImplementedError, RuntimeError):  # its shape depends on the values
                return operation(*args, **given[1])
            places = {id(shape): each for shape, each in zip(*map(tree_leaves, (shapes, given)))}  # noqa: B905
            return tree_map_only(torch.Tensor, lambda new: _room_for(new, places), result)
        return operation(*args, **given[1])


def _ceiling(tensor: torch.Tensor) -> int:
    return _PACKED_WEIGHTS if holds_indices(tensor) else _LARGE


def _stays_on_the_gpu(operation: Any, options: dict[str, Any]) -> bool:
    device = torch.device(options.get("device") or "cuda")
    return device.type == "cuda" and operation_with_a_kernel(operation.name()) is not None


def _shape_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _room_for(result: torch.Tensor, given: dict[int, Any]) -> Any:
    if id(result) in given:  # it was written in place
        return given[id(result)]
    room = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda")
    return room.zero_() if holds_indices(room) or room.numel() <= _LARGE else room
