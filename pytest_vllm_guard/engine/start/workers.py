"""Asks vLLM's workers what they have built and launched, for the manifest."""

from __future__ import annotations

import functools
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed import parallel_state

from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.judgements import GIB, Drafting, LayerKind
from pytest_vllm_guard.engine.manifest import KernelUse
from pytest_vllm_guard.engine.start import swept_parts, vllm_model
from pytest_vllm_guard.kernels.moe.description import ExpertLayer
from pytest_vllm_guard.simulator.cuda import ledger
from pytest_vllm_guard.simulator.torch import allowance

# Releases keep the object that computes a layer under these names, each within the one before.
_INNER = (
    *("scheme", "moe_kernel", "moe_mk", "kernel", "fp8_linear", "w8a8_block_fp8_linear"),
    *("impl", "fused_experts"),
)
_ALL_REDUCES = ("fi_ar_comm", "ca_comm", "symm_mem_comm", "pynccl_comm")


@dataclass
class _Facts:
    implementation: str
    backends: dict[str, set[str]]
    sizes: dict[str, int | None]
    kernels: Counter[ledger.Kernel] = field(default_factory=Counter)


@dataclass
class _Layers:
    kinds: list[LayerKind]
    settings: dict[str, Any]
    experts: list[ExpertLayer]
    drafting: Drafting | None = None


def runner_in_this_process(executor: Any) -> Any:
    wrapper = getattr(executor, "driver_worker", None)
    return wrapper.worker.model_runner if wrapper else None


def describe(executor: Any, journal: Journal) -> None:
    answers: list[_Facts] = executor.collective_rpc(_facts_of, args=(journal.is_simulated,))
    found, first = journal.found, answers[0]
    found.implementation = first.implementation
    found.backends = {
        kind: sorted(set().union(*(each.backends.get(kind, ()) for each in answers)))
        for kind in dict.fromkeys(kind for each in answers for kind in each.backends)
    }
    for name, size in first.sizes.items():
        if size is not None:
            vars(found)[name] = round(size / GIB, 2)
    note_kernels(sum((each.kernels for each in answers), Counter()), journal)


def describe_layers(executor: Any, journal: Journal) -> None:
    """Call it before the profile run, after which vLLM may replace the block size."""
    answers = executor.collective_rpc(_layers_of)
    if all(answers):
        found, config = journal.deployment, executor.vllm_config
        found.settings["streaming_input"] = vllm_model.takes_streams(config)
        kinds = dict.fromkeys(kind for each in answers for kind in each.kinds)
        vllm_model.note_layers(found, list(kinds))
        settings = (each.settings for each in answers)
        found.settings |= max(settings, key=lambda each: each["trtllm_attention"])
        found.sampling, found.drafting = swept_parts.sampling_of(config), answers[-1].drafting
        found.experts = list(dict.fromkeys(kind for each in answers for kind in each.experts))


def _layers_of(worker: Any) -> _Layers | None:
    runner, config = worker.model_runner, worker.vllm_config
    model, every_layer = runner.get_model(), vllm_model.attention_layers(config)
    own = set(model.modules())
    try:
        layers = [each for each in every_layer if each in own]
        found = _Layers(
            vllm_model.layer_kinds(layers, config.model_config),
            vllm_model.cache_settings(config, layers),
            swept_parts.experts_of(model, config),
        )
        proposer = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        if hasattr(drafter := getattr(proposer, "model", None), "modules"):
            others = [each for each in every_layer if each not in own]
            found.drafting = swept_parts.drafting_of(config, others, drafter)
    except Exception:  # the engine goes on, and a check then judges the layers
        traceback.print_exc()
        return None
    return found


def note_kernels(kernels: Counter[ledger.Kernel], journal: Journal) -> None:
    journal.found.kernels = [
        KernelUse(it.name, launches, it.evidence, it.origin, it.role, **it.definition._asdict())
        for it, launches in kernels.most_common()
    ]


def count_launches(executor: Any) -> int:
    return sum(executor.collective_rpc(lambda _: ledger.count_launches()))


def take_compiled(executor: Any) -> list[str]:
    answers = executor.collective_rpc(lambda _: ledger.take_compiled())
    return [name for names in answers for name in names]


def _facts_of(worker: Any, is_simulated: bool) -> _Facts:
    runner = worker.model_runner
    model = runner.get_model()
    backends: dict[str, set[str]] = defaultdict(set)
    for kind, name in (*_layer_backends(worker.vllm_config, model), *_communicators()):
        backends[kind].add(name)
    # Such a cache gets its final size from what the warm-up has left.
    extensible = getattr(runner, "extensible_kv_cache", None)
    sizes = {
        "kv_available_gib": extensible.physical_bytes if extensible else None,
        "weights_gib": runner.model_memory_usage,
        "activations_gib": getattr(worker, "peak_activation_memory", None),
        "non_torch_gib": getattr(worker, "non_torch_memory", None),
        "allowance_gib": allowance.charged_bytes() if is_simulated else None,
    }
    facts = _Facts(f"{type(model).__module__}.{type(model).__name__}", dict(backends), sizes)
    if is_simulated:
        facts.kernels = ledger.tally()
    return facts


def _layer_backends(config: Any, model: Any) -> Iterator[tuple[str, str]]:
    for layer in vllm_model.attention_layers(config):
        yield "attention", vllm_model.backend_name(layer)
    for module in model.modules():
        if method := getattr(module, "quant_method", None):
            names = " ".join(each.__name__ for each in type(method).__mro__)
            if "MoEMethod" in names:
                yield "moe", _computing(module, method)
            elif "LinearMethod" in names:
                yield "gemm", _computing(module, method)


def _computing(module: Any, method: Any) -> str:
    def inner(owner: Any, name: str) -> Any:
        found = getattr(owner, name, None)
        return owner if found is None or not hasattr(found, "__dict__") else found

    chosen = type(functools.reduce(inner, _INNER, getattr(module, "scheme", None) or method))
    return str(type(method).__name__ if chosen.__module__ == "builtins" else chosen.__name__)


def _communicators() -> Iterator[tuple[str, str]]:
    experts = getattr(parallel_state._EP, "device_communicator", None)
    if manager := getattr(experts, "all2all_manager", None):
        yield "all_to_all", type(manager).__name__
    tensors = parallel_state.get_tp_group().device_communicator
    for name in _ALL_REDUCES:
        if (each := getattr(tensors, name, None)) and not each.disabled:
            yield "all_reduce", type(each).__name__
