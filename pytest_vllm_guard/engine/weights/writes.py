"""Watches torch's operations: where they write, and what they make of a given tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These take only the shape and the type of their first argument.
_IGNORING_THE_FIRST = {
    *("copy_", "fill_", "zero_", "empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
}


def storage_of(value: object) -> StorageWeakRef | None:
    """Names a tensor's memory without keeping it alive."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return StorageWeakRef(value.untyped_storage())
    return None


def is_whole(tensor: torch.Tensor) -> bool:
    return bool(tensor.nbytes >= tensor.untyped_storage().nbytes())


class Write(NamedTuple):
    """The offset and the steps are in bytes."""

    offset: int
    sizes: tuple[int, ...]
    steps: tuple[int, ...]
    size: int
    source: str

    def places(self, step: int, count: int) -> range:
        """Returns the indices that it touches, along one dimension of a contiguous tensor."""
        first = last = self.offset
        for size, own in zip(self.sizes, self.steps, strict=True):
            if own % (step * count):  # the others step over this dimension
                last += (size - 1) * own
        if first // (step * count) != last // (step * count):
            return range(count)
        return range(first // step % count, last // step % count + 1)


class Writes(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, storages: set[StorageWeakRef]) -> None:
        super().__init__()
        self._storages = storages
        self.source = ""
        """This is the name of the checkpoint's tensor that is being loaded."""
        self.into: dict[StorageWeakRef, list[Write]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _written(op, args, kwargs or {}):
            if (storage := storage_of(tensor)) in self._storages and tensor.numel():
                unit = tensor.element_size()
                steps = tuple(step * unit for step in tensor.stride())
                offset, sizes = tensor.storage_offset() * unit, tuple(tensor.shape)
                self.into[storage].append(Write(offset, sizes, steps, tensor.nbytes, self.source))
        return op(*args, **kwargs or {})


class Descent(TorchDispatchMode):  # type: ignore[misc]
    """Passes a tensor's marks on to whatever is computed from it."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: dict[StorageWeakRef, set[str]] = {}
        self.read: set[str] = set()
        """Some operation has taken the values of a tensor with each of these marks."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        ignores_first = op.overloadpacket.__name__ in _IGNORING_THE_FIRST
        read = map(storage_of, tree_leaves((args[ignores_first:], kwargs)))
        marks = {mark for each in filter(None, read) for mark in self.marks.get(each, ())}
        if not op.is_view:
            self.read |= marks
        for tensor in (*_written(op, args, kwargs or {}), *tree_leaves(result)):
            if storage := storage_of(tensor):
                is_new = ignores_first and is_whole(tensor)
                self.marks[storage] = marks | (set() if is_new else self.marks.get(storage, set()))
        return result


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    if op._schema.is_mutable:
        for place, each in enumerate(op._schema.arguments):
            if each.alias_info and each.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(each.name)
                yield from filter(torch.is_tensor, tree_leaves(given))
