"""Finds the parameters that vLLM would serve with, though no tensor of the checkpoint filled them.

vLLM's own check goes by names, leaves out quantized layers, and takes one expert for all. We watch
what is written. An unfilled parameter counts only if it, or something made from it, is still in the
model after loading, because vLLM drops, derives or shares many that a checkpoint may lack.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.weights.writes import Descent, Write, Writes, is_whole, storage_of

_MOST_NAMED = 4
_ONE_OF_TWO_PROJECTIONS = re.compile(r"\.(gate_proj|up_proj|w1|w3)\.")


class _Unfilled(NamedTuple):
    part: str
    """This is empty where the whole parameter is missing."""
    module: weakref.ref[Any]


@dataclass
class _Load:
    """The loading of one model."""

    watchers: contextlib.ExitStack
    zeroed: set[Any] = field(default_factory=set)
    """The model zeroed these storages as it was built, so it has a default for them."""
    unfilled: dict[str, _Unfilled] = field(default_factory=dict)
    descent: Descent = field(default_factory=Descent)


_under_way: list[_Load] = []
_loads: weakref.WeakKeyDictionary[Any, _Load] = weakref.WeakKeyDictionary()


def building(load_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Surrounds the loader's `load_model`."""
    _under_way.append(load := _Load(contextlib.ExitStack()))
    try:
        with load.watchers:
            load.watchers.enter_context(seams.around("weights.zeroing", _zeroing))
            model = load_model(*args, **kwargs)
    finally:
        _under_way.pop()
    _loads[model] = load
    return model


def _zeroing(zero: Callable[..., torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    if (storage := storage_of(tensor)) and is_whole(tensor):
        _under_way[-1].zeroed.add(storage)
    return zero(tensor)


@contextlib.contextmanager
def filling(model: Any, is_pooling: bool) -> Iterator[None]:
    """Surrounds the loader's `load_weights`."""
    if not _under_way:
        yield
        return
    load = _under_way[-1]
    load.watchers.close()
    before = set(filter(None, map(storage_of, model.parameters())))
    writes = Writes(before)
    claimed: set[str] | None = None

    def naming(weights: Any) -> Iterator[Any]:
        for writes.source, tensor in weights:
            yield writes.source, tensor

    def load_weights(fill: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal claimed
        with writes:
            names = fill(naming(weights), *args, **kwargs)
        # We copy them, since the loader adds each name that it has decided not to check.
        claimed = set(names) if isinstance(names, set | list) else None
        return names

    with seams.around("weights.filling", load_weights, on=model):
        yield
    for name, parameter in model.named_parameters():
        storage = storage_of(parameter)
        if not storage or storage not in before or storage in load.zeroed:
            continue
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        if not parameter.numel() or _is_optional(module, own_name, is_pooling):
            continue
        if storage in writes.into:
            parent = model.get_submodule(owner.rpartition(".")[0])
            is_unfilled = bool(part := _missing_part(parent, module, own_name, writes))
        else:
            is_unfilled, part = _was_skipped(name, module, parameter, claimed), ""
        if is_unfilled:
            load.unfilled[name] = _Unfilled(part, weakref.ref(module))
            load.descent.marks.setdefault(storage, set()).add(name)
            if parameter.is_meta:  # Online quantization will read whatever memory it is given.
                load.descent.read.add(name)
    if load.unfilled:
        load.watchers.enter_context(load.descent)


def _is_optional(module: Any, name: str, is_pooling: bool) -> bool:
    method = getattr(module, "quant_method", None)
    kinds = {each.__name__ for each in (*type(module).__mro__, *type(method).__mro__)}
    is_experts_bias = name in ("w13_bias", "w2_bias")
    return (
        "BaseKVCacheMethod" in kinds  # a cache's scales default to 1
        or (is_pooling and "ParallelLMHead" in kinds)
        or (is_experts_bias and not getattr(getattr(module, "moe_config", None), "has_bias", False))
        # Online quantization makes its own scales.
        or (getattr(method, "uses_meta_device", False) and not name.endswith(("weight", "bias")))
    )


def _was_skipped(name: str, module: Any, parameter: Any, claimed: Any) -> bool:
    """`claimed` has the names that the model says it has seen to, if it says so."""
    if claimed is not None and name in claimed:
        return False
    if hasattr(parameter, "weight_loader"):
        return True
    # It may be a constant. vLLM holds a model that lists its names to list those too.
    return claimed is not None and getattr(module, "quant_method", None) is None


def _missing_part(parent: Any, module: Any, name: str, writes: Writes) -> str:
    parameter = getattr(module, name)
    if not (parameter.dim() and parameter.is_contiguous() and is_whole(parameter)):
        return ""
    own = writes.into[storage_of(parameter)]
    if hasattr(module, "local_num_experts") and name.startswith(("w13_", "w2_")):
        return _listed("expert", _missing_experts(module, name, own))
    # Such a layer reads another layer's keys and values, and never uses its own.
    if any(getattr(each, "kv_sharing_target_layer_name", None) for each in parent.children()):
        return ""
    return _listed("shard", _missing_shards(module, parameter, own, writes))


def _missing_experts(module: Any, name: str, own: list[Write]) -> list[int]:
    parameter = getattr(module, name)
    count, row = len(parameter), parameter.nbytes // len(parameter)
    if count not in (module.local_num_experts, module.global_num_experts):
        return []
    of_expert = defaultdict(list)
    for write in own:
        for expert in write.places(row, count):
            of_expert[expert].append(write)
    has_halves = name.startswith("w13_") and getattr(module.moe_config, "is_act_and_mul", True)

    def lacks_a_half(found: list[Write]) -> bool:
        is_one_half = len({each.offset for each in found}) == 1 and found[0].size <= row // 2
        return has_halves and is_one_half and bool(_ONE_OF_TWO_PROJECTIONS.search(found[0].source))

    missing = {n for n in range(count) if not of_expert[n] or lacks_a_half(of_expert[n])}
    if count == module.global_num_experts or not missing:
        return sorted(missing)
    local = module._map_global_expert_id_to_local_expert_id  # The checkpoint has global numbers.
    return [n for n in range(module.global_num_experts) if local(n) in missing]


def _missing_shards(module: Any, parameter: Any, own: list[Write], writes: Writes) -> list[int]:
    """A shard is one of the projections that a layer fuses, such as the k of qkv_proj."""
    sizes = getattr(module, "output_partition_sizes", ())
    shards = len(getattr(module, "output_sizes", ())) - bool(getattr(module, "padding_size", 0))
    if shards < 2 or len(sizes) < shards:
        return []
    dimension = getattr(parameter, "output_dim", None)
    if dimension is None and parameter.shape == (len(sizes),):
        # A checkpoint that is fused itself has one scale for all its shards.
        tensors = max(
            len({write.source for write in writes.into.get(storage_of(each), ())})
            for each in module.parameters(recurse=False)
        )
        if len({write.source for write in own}) >= tensors:
            return []
        dimension, sizes = 0, [1] * len(sizes)
    if dimension is None or dimension >= parameter.dim():
        return []
    count, step = parameter.shape[dimension], parameter.stride(dimension) * parameter.element_size()
    touched = [write.places(step, count) for write in own]
    ends = [end * count / sum(sizes) for end in itertools.accumulate(sizes, initial=0)]
    return [
        shard
        for shard, (begin, end) in enumerate(itertools.pairwise(ends[: shards + 1]))
        if begin < end and not any(each.start < end and each.stop > begin for each in touched)
    ]


def _listed(word: str, numbers: list[int]) -> str:
    ending = "s" if len(numbers) > 1 else ""
    return f"{word}{ending} {_some(list(map(str, numbers)))}" if numbers else ""


def _some(words: list[str]) -> str:
    rest = len(words) - _MOST_NAMED
    return ", ".join(words[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def refuse(executor: Any) -> None:
    """Runs in the engine's process, once every worker has its model and its drafter."""
    found = list(dict.fromkeys(itertools.chain(*executor.collective_rpc(_still_in_use))))
    if found:
        raise CheckFailed(
            "checkpoint",
            f"no tensor fills {_some(found)}, and vLLM starts anyway",
            "unfilled",
            parameters=_some(found),
        )


def _still_in_use(_worker: Any) -> list[str]:
    found = []
    for model, load in list(_loads.items()):
        if not load.unfilled:
            continue
        descent, modules = load.descent, set(model.modules())
        kept = {mark for each in _live(model) for mark in descent.marks.get(storage_of(each), ())}
        for name, (part, owner) in load.unfilled.items():
            module, own_name = owner(), name.rpartition(".")[2]
            now = getattr(module, own_name, None) if module in modules else None
            # NumPy, or a kernel outside torch, may have repacked it, which leaves no mark. The
            # result is in new memory, or was copied over the old.
            is_repacked = _is_live(now) and storage_of(now) and (part or name in descent.read)
            if (name in kept or is_repacked) and not _is_idle_input_scale(module, own_name):
                found.append(f"{name} ({part})" if part else name)
    return found


def _is_idle_input_scale(module: Any, name: str) -> bool:
    """Experts that quantize no activations, as Marlin's, may keep scales for them."""
    config = getattr(getattr(module, "quant_method", None), "moe_quant_config", None)
    scales = (getattr(config, each, True) for each in ("a1_scale", "a1_gscale"))
    return "_input_" in name and all(scale is None for scale in scales)


def _live(model: Any) -> Iterator[torch.Tensor]:
    for module in model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        yield from filter(_is_live, tensors)


def _is_live(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.numel() > 0
        and not getattr(value, "retired", False)
    )
