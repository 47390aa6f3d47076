"""Turns each model of a configuration of Ray Serve LLM into the command for the same engine."""

# msgspec copies an empty default
from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.deployment.container import Container, Refusal, Unknown
from pytest_vllm_guard.deployment.formats.documents import documents_in, shaped
from pytest_vllm_guard.deployment.front_ends import NOT_JUDGED
from pytest_vllm_guard.deployment.other_programs import other_engine

_ROLES = {"llm_config": "", "prefill_config": "prefill", "decode_config": "decode"}
# These are off by default, and have no flag that turns them off.
_ONLY_ON = ("disable_log_stats", "disable_log_requests", "aggregate_engine_logging")


class _Environment(msgspec.Struct):
    env_vars: dict[str, Any] = {}


class _Source(msgspec.Struct):
    model_id: str
    model_source: str | dict[str, Any] | None = None


class _Model(msgspec.Struct):
    model_loading_config: _Source
    engine_kwargs: dict[str, Any] = {}
    runtime_env: _Environment = msgspec.field(default_factory=_Environment)
    llm_engine: str = ""
    server_cls: str = ""


class _Application(msgspec.Struct):
    import_path: str = ""
    args: dict[str, Any] = {}
    runtime_env: _Environment = msgspec.field(default_factory=_Environment)


class _Config(msgspec.Struct):
    applications: list[_Application] = []


def containers_in(text: str, name: str, _: Path, __: Unknown) -> Iterator[Container]:
    for config in documents_in(text, name, is_typed=True):
        yield from engines_of(config, name)


def engines_of(config: dict[str, Any], place: str) -> Iterator[Container]:
    """Takes the configuration of Serve, or that of one model."""
    if "model_loading_config" in config:
        config = {"applications": [{"args": {"llm_config": config}}]}
    for application in shaped(config, _Config, place).applications:
        given, listed = application.args, application.args.get("llm_configs")
        models = [(role, given[key]) for key, role in _ROLES.items() if key in given]
        models += [("", each) for each in listed] if isinstance(listed, list) else []
        if not models:
            text = f"{place} leaves any engine to the code of {application.import_path[:200]}"
            remedy = "give the engine's settings as `vllm serve MODEL ...`"
            yield Container(place, refusal=Refusal(f"{text}; {remedy}"))
        for role, fields in models:
            if isinstance(fields, str):
                text = f"{place} takes a model from the file {fields[:200]}; give that file"
                yield Container(place, refusal=Refusal(text, is_a_server=True))
            else:
                yield _engine(shaped(fields, _Model, place), role, application, place)


def _engine(model: _Model, role: str, application: _Application, place: str) -> Container:
    name, source = model.model_loading_config.model_id, model.model_loading_config.model_source
    engine = Container(place, role or name)
    if "sglang" in (model.llm_engine + model.server_cls).lower():
        engine.refusal = other_engine(place, "SGLang")
        return engine
    if isinstance(source, dict):
        source = str(source.get("bucket_uri"))
    settings = model.engine_kwargs
    if any(key.endswith("_parallel_size") and size != 1 for key, size in settings.items()):
        settings = {"distributed_executor_backend": "ray"} | settings
    else:  # so that it can be judged where Ray is not installed
        engine.notes.append("For its one GPU, vLLM's own executor stood in for Ray's.")
    engine.entrypoint = ["vllm", "serve", source or name, f"--served-model-name={name}"]
    engine.arguments = [word for each in settings.items() for word in _words_of(*each)]
    variables = application.runtime_env.env_vars | model.runtime_env.env_vars
    engine.variables = {key: _text_of(value) for key, value in variables.items()}
    engine.notes.append(NOT_JUDGED.format("Ray Serve"))
    return engine


def _words_of(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if value is None or (value is False and name in _ONLY_ON):
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [f"--{flag}", *map(_text_of, value)] if value else []
    return [f"--{flag}={_text_of(value)}"]


def _text_of(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, skipkeys=True)
