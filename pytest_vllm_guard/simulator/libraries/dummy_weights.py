"""Has every engine of vLLM in this process use the dummy loader, so that it needs no weights."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams


def install(_arg_utils: ModuleType) -> None:
    seams.around("simulator.load_config", _creating)


def use_in(load_config: Any) -> None:
    load_config.load_format, load_config.model_loader_extra_config = "dummy", {}


def _creating(create: Any, *arguments: Any) -> Any:
    use_in(load_config := create(*arguments))
    return load_config
