"""Names the optional packages that a deployment needs and this machine lacks."""

from __future__ import annotations

import os
from typing import Any

from pytest_vllm_guard.core.installed import is_installed
from pytest_vllm_guard.engine.start.refusals import says

# vLLM imports these only once its workers start, which a check never reaches.
# Each has the beginning of the setting's value, and the package's name and module.
_ALL_TO_ALL = {
    "deepep": ("DeepEP", "deep_ep"),
    "mooncake": ("Mooncake", "mooncake"),
    "moonep": ("MoonEP", "moonep"),
    "mori": ("MoRI", "mori"),
    "nixl": ("NIXL EP", "nixl_ep"),
    "pplx": ("pplx-kernels", "pplx_kernels"),
}
_CONNECTORS = {
    "LMCache": ("LMCache", "lmcache"),
    "Mooncake": ("Mooncake", "mooncake"),
    "Nixl": ("NIXL", "nixl"),
}
_LOADERS = {
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "fastsafetensors": ("fastsafetensors", "fastsafetensors"),
    "instanttensor": ("InstantTensor", "instanttensor"),
    "runai": ("Run:ai Model Streamer", "runai_model_streamer"),
    "tensorizer": ("tensorizer", "tensorizer"),
}
_ADVICE = "install it here, and make sure that the server has it"


def absent_for(config: Any) -> dict[str, str]:
    """Returns a sentence for each package that this VllmConfig needs, by the package's name."""
    transfer = config.kv_transfer_config
    inner = transfer.kv_connector_extra_config.get("connectors", ()) if transfer else ()
    connectors = [transfer and transfer.kv_connector, *(each.get("kv_connector") for each in inner)]
    found = _absent_for_experts(config)
    found |= _absent("load format", config.load_config.load_format, _LOADERS)
    for connector in connectors:
        found |= _absent("KV connector", connector, _CONNECTORS)
    return found


def _absent_for_experts(config: Any) -> dict[str, str]:
    if not _exchanges_tokens(config):
        return {}
    given = os.environ.get("VLLM_ALL2ALL_BACKEND")
    backend = getattr(config.parallel_config, "all2all_backend", given)
    return _absent("all-to-all backend", backend, _ALL_TO_ALL)


def _exchanges_tokens(config: Any) -> bool:
    """Whether ranks send each other the tokens of their experts."""
    parallel = config.parallel_config
    is_spread = getattr(parallel, "use_all2all", parallel.data_parallel_size > 1)
    return bool(
        is_spread and getattr(config.model_config, "is_moe", parallel.enable_expert_parallel)
    )


def _absent(setting: str, value: object, table: dict[str, tuple[str, str]]) -> dict[str, str]:
    return {
        name: f"The {setting} {value} needs {name} ({module}), which is not installed; {_ADVICE}."
        for start, (name, module) in table.items()
        if str(value).startswith(start) and not is_installed(module)
    }


def asked_for(error: BaseException) -> str | None:
    """Says which package is absent, if that is what the error is about."""
    cause: BaseException | None = error
    while cause:
        module = (cause.name or "") if isinstance(cause, ModuleNotFoundError) else ""
        if (top := module.partition(".")[0]) and not is_installed(top):
            return f"the package {top} is not installed; {_ADVICE}"
        cause = cause.__cause__ if cause.__cause__ is not error else None
    # Where an ImportError asks for another version, the stack itself is at fault.
    text = str(error)
    if says(text, "start.asks_for_a_package") and not says(
        text.split(". ")[0], "start.asks_for_a_version"
    ):
        return None if "transformers" in text.lower() else "a package is not installed"
    return None
