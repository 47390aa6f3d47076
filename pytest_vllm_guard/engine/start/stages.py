"""Follows the stages of an engine's start, in the process of its core."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.judgements import GIB
from pytest_vllm_guard.engine.start import workers
from pytest_vllm_guard.engine.start.first_start import FirstStart

_STAGES = {
    "determine_available_memory": "profile",
    "initialize_from_config": "KV cache",
    "compile_or_warm_up_model": "warm-up",
}


def follow(executor_class: type, journal: Journal, first: FirstStart | None = None) -> None:
    def load(original: Callable[[Any], None], executor: Any) -> None:
        original(executor)
        workers.describe(executor, journal)
        if runner := workers.runner_in_this_process(executor):
            seams.around("start.capture", capture, on=runner)

    def call(original: Callable[..., Any], executor: Any, method: Any, *a: Any, **k: Any) -> Any:
        if stage := _STAGES.get(method):
            journal.begin(stage)
        if stage == "profile" and not journal.deployment.miniature:
            workers.describe_layers(executor, journal)
        if stage == "profile" and first:
            first.before_profile(executor)
        result = original(executor, method, *a, **k)
        if stage == "profile":
            if first:
                first.after_profile(executor)
            workers.describe(executor, journal)
            journal.found.kv_available_gib = round(result[0] / GIB, 2)
            journal.begin("KV cache")
        return result

    def compile_(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with journal.interrupted_by("compile"):
            return original(*arguments, **options)

    def capture(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with journal.interrupted_by("graph capture"):
            size = original(*arguments, **options)
        if isinstance(size, int):
            journal.found.graphs_gib = round(size / GIB, 2)
        return size

    seams.around("start.load", load, on=executor_class)
    seams.around("start.calls", call, on=executor_class)
    seams.around("start.compile", compile_)
