"""Changes a deployment's options so that they serve its miniature, and says what differs."""

from __future__ import annotations

import argparse
import copy
from pathlib import Path
from typing import Any, get_args

from vllm.config import CUDAGraphMode

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.manifest import Feature
from pytest_vllm_guard.engine.miniature import ranks
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint, Drafter
from pytest_vllm_guard.engine.miniature.shrinking import CONTEXT

FEATURES: tuple[Feature, ...] = get_args(Feature)
_MOST_LOGPROBS = 8
_MOST_REQUESTS = 6
_CACHE_BYTES = 48 << 20
# A prompt must span several blocks. A hybrid's block grows until it is as large as a state.
_BLOCK, _HYBRID_BLOCK = 32, 144

_OF_THE_CHECKPOINT: dict[str, Any] = {
    **dict.fromkeys(("revision", "code_revision", "tokenizer_revision")),
    **dict.fromkeys(("hf_config_path", "download_dir", "model_tag")),
    **{"config_format": "hf", "load_format": "safetensors", "tokenizer_mode": "auto"},
    **{"hf_overrides": {}, "model_loader_extra_config": {}, "override_generation_config": {}},
    **{
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "max_logprobs": _MOST_LOGPROBS,
    },
}
_SIZES_OF_GRAPHS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "compile_sizes")
_OF_THE_DRAFTERS_CHECKPOINT = ("revision", "max_model_len")


def describe_model(config: Any) -> tuple[dict[str, Any], dict[str, Any] | None, Drafter | None]:
    """Returns its config.json, its hf_quant_config.json and its drafter."""
    model, speculation = config.model_config, config.speculative_config
    if not (own := file_of(model, "config.json")):
        raise NotChecked(f"a miniature is made from a config.json, and {model.model} has none")
    own = _merged(own, model.hf_overrides if isinstance(model.hf_overrides, dict) else {})
    drafter, draft = None, speculation and speculation.draft_model_config
    if draft and draft is not model:
        is_inside = draft.model == model.model and "mtp" in speculation.method
        drafter = Drafter(speculation.method, None if is_inside else file_of(draft, "config.json"))
    return own, file_of(model, "hf_quant_config.json"), drafter


def file_of(model: Any, name: str) -> dict[str, Any] | None:
    source = model.hf_config_path or model.model
    if Path(source).is_dir() and not Path(source, name).is_file():  # vLLM would ask the hub next
        return None
    found: dict[str, Any] | None = seams.get("miniature.files")(name, source, model.revision)
    return found


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """vLLM changes a nested configuration field by field, and replaces any other value."""
    nested = {k for k in overrides if k.endswith("_config") and "model_type" in config.get(k, ())}
    return config | overrides | {k: _merged(config[k], overrides[k]) for k in nested}


def features_of(config: Any) -> list[Feature]:
    compilation = config.compilation_config
    is_on: dict[Feature, object] = {
        "drafts": config.speculative_config,
        "the prefix cache": config.cache_config.enable_prefix_caching,
        "graphs": compilation.cudagraph_mode != CUDAGraphMode.NONE,
        "compilation": compilation.mode,
        "batching": config.scheduler_config.max_num_seqs > 1,
    }
    return [name for name, value in is_on.items() if value]


def fit(options: argparse.Namespace, config: Any, checkpoint: Checkpoint) -> list[str]:
    """`config` is that of the full size. Returns sentences on what now differs from it."""
    given, differs = vars(options), []
    options.served_model_name = options.served_model_name or [options.model]
    if given.get("ec_transfer_config"):
        differs.append("Its encoder's cache is not transferred.")
    if options.override_generation_config or options.generation_config not in ("auto", "vllm"):
        differs.append("It has vLLM's defaults for sampling, and not your generation config.")
    changes = {
        **copy.deepcopy(_OF_THE_CHECKPOINT),
        **dict.fromkeys((*_SIZES_OF_GRAPHS, "ec_transfer_config", "num_gpu_blocks_override")),
        **_limits(config, options.enable_auto_tool_choice),
        "model": str(checkpoint.folder),
    }
    given |= {name: value for name, value in changes.items() if name in given}
    vars(options.compilation_config).update(dict.fromkeys(_SIZES_OF_GRAPHS))
    if speculation := options.speculative_config:
        if speculation.get("draft_tensor_parallel_size") != 1:
            speculation.pop("draft_tensor_parallel_size", None)
        for name in _OF_THE_DRAFTERS_CHECKPOINT:
            speculation.pop(name, None)
        if checkpoint.drafter_folder or speculation.get("model") == config.model_config.model:
            speculation["model"] = str(checkpoint.drafter_folder or checkpoint.folder)
    return differs


def describe_limits(options: argparse.Namespace) -> str:
    return (
        f"Its context is {options.max_model_len} tokens, and a step has at most "
        f"{options.max_num_batched_tokens} tokens of {options.max_num_seqs} requests."
    )


def _limits(config: Any, has_tools: bool) -> dict[str, int]:
    scheduler, is_hybrid = config.scheduler_config, config.model_config.is_hybrid
    block = _HYBRID_BLOCK if is_hybrid else max(_BLOCK, config.cache_config.block_size or 0)
    # A chat template explains tools at length.
    length = min(config.model_config.max_model_len, max(4 * block + 256, CONTEXT * has_tools))
    requests = min(scheduler.max_num_seqs, _MOST_REQUESTS)
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    chunk = max(2 * block + 32, 2 * requests * (1 + drafts))
    return {
        "max_model_len": length,
        "max_num_seqs": requests,
        "max_num_batched_tokens": chunk if scheduler.enable_chunked_prefill else length,
        "long_prefill_token_threshold": min(scheduler.long_prefill_token_threshold or 0, block),
        "kv_cache_memory_bytes": _CACHE_BYTES,
    }


def turn_off(feature: Feature, options: argparse.Namespace) -> None:
    match feature:
        case "drafts":
            options.speculative_config = None
        case "the prefix cache":
            options.enable_prefix_caching = False
        case "graphs":
            vars(options.compilation_config)["cudagraph_mode"] = CUDAGraphMode.NONE
        case "compilation":
            vars(options.compilation_config)["mode"] = seams.get("miniature.uncompiled")
        case "batching":
            options.max_num_seqs = 1
        case "further ranks":
            ranks.turn_off(options)
