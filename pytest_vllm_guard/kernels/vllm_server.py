"""Gives one of vLLM's layers what it has in a server: a configuration, ranks, and a step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from vllm import ModelRegistry
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.seams.signatures import call_with_known
from pytest_vllm_guard.simulator.ranks.cluster import join_absent_ranks


class StandIn:
    """Has those attributes of one of vLLM's objects that a call reads."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        """Raised from our own code, this is a harness error and no fault of vLLM's."""
        raise AttributeError(f"vLLM reads `{name}`, which we do not give it")


def engine_variables() -> dict[str, str | None]:
    """Without these, the process could turn to vLLM's old engine."""
    return {} if seams.find("kernels.engine_switch") is None else {"VLLM_USE_V1": "1"}


def engine_config(
    model: dict[str, Any],
    dtype: torch.dtype,
    drafts: int = 0,
    hf_quant_config: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`model` is the config.json of a model that has the size of one rank's share."""
    name = str(dtype).removeprefix("torch.")
    options |= {"skip_tokenizer_init": True, "dtype": name, "swap_space": 0}
    if drafts:  # this method needs no second model, and a builder reads only the number
        options["speculative_config"] = {
            "method": "ngram",
            "prompt_lookup_max": 3,
            "num_speculative_tokens": drafts,
        }
    register(*model["architectures"])
    with tempfile.TemporaryDirectory() as folder, changed_variables(engine_variables()):
        # Without its type, vLLM asks the hub.
        Path(folder, "config.json").write_text(json.dumps({**model, "torch_dtype": name}))
        if hf_quant_config:
            Path(folder, "hf_quant_config.json").write_text(json.dumps(hf_quant_config))
        try:
            optional = ("swap_space", "disable_cascade_attn", "moe_backend")
            arguments = call_with_known(EngineArgs, *optional, model=folder, **options)
            return arguments.create_engine_config()
        except NotImplementedError as error:
            if not seams.pattern("kernels.old_engine_only").search(str(error)):
                raise
            raise NotChecked(f"only vLLM's old engine takes this: {error}") from error


def warm_up() -> None:
    """Does the seconds of work that come with a process's first configuration and first kernel."""
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    seams.get("kernels.triton_fingerprint")()
    engine_config(llama, torch.float16, enforce_eager=True)


def runner_of(config: Any) -> Literal["v1", "v2"]:
    """Asks vLLM which model runner a worker builds for this configuration."""
    is_second = getattr(config, "use_v2_model_runner", None)
    if is_second is None:
        is_second = seams.find("kernels.runner_switch") or not seams.find("kernels.first_sampler")
    return "v2" if is_second else "v1"


@functools.cache
def register(architecture: str) -> None:
    """Registers the class itself. Given only its name, vLLM starts a process to inspect it."""
    if architecture not in ModelRegistry.models:
        raise NotChecked(f"this vLLM has no {architecture}")
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def become_the_only_rank(device: torch.device) -> None:
    """Call it under the layer's configuration. vLLM keeps the groups for the process's life."""
    if not parallel_state.model_parallel_is_initialized():
        join_absent_ranks(1)
        parallel_state.initialize_model_parallel()
    if start := seams.find("kernels.workspace_manager"):
        start(device)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def describe_step(
    query_lens: Sequence[int],
    kv_lens: Sequence[int],
    block_table: torch.Tensor,
    slots: torch.Tensor,
    is_prefilling: Sequence[bool],
    positions: torch.Tensor | None = None,
) -> Any:
    """A request with no keys is padding. It has no queries, yet its rows count."""
    device, tokens = slots.device, sum(query_lens)
    queries = [new if kv else 0 for new, kv in zip(query_lens, kv_lens, strict=True)]
    starts = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32)
    lengths = torch.tensor(kv_lens, dtype=torch.int32)
    return call_with_known(
        seams.get("kernels.step"),
        *("seq_lens_cpu", "num_computed_tokens_cpu", "seq_lens_cpu_upper_bound", "is_prefilling"),
        "positions",
        positions=positions,
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_computed_tokens_cpu=lengths - starts.diff(),
        num_reqs=len(kv_lens),
        num_actual_tokens=tokens,
        max_query_len=max(queries),
        max_seq_len=max(kv_lens),
        block_table_tensor=block_table[: len(kv_lens)].to(device),
        slot_mapping=slots[:tokens],
        is_prefilling=torch.tensor(is_prefilling),
    )
