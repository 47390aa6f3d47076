"""Runs `vllm serve`'s own parser and configuration, without the server."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import inspect
import multiprocessing
import re
import typing
from collections.abc import Iterator
from enum import Enum
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.judgements import NO_PLAIN_DEFAULT, Judgement
from pytest_vllm_guard.engine.start import successors

_Flexible = seams.get("start.parser")
_FLAG = re.compile(r"--?[A-Za-z][^=\s]*")
_PARALLEL_FLAGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
)
PARSER_PLUGINS = {
    "tool-call": ("tool_parser_plugin", "tool_call_parser"),
    "reasoning": ("reasoning_parser_plugin", "reasoning_parser"),
}
"""Each kind of parser has an option for its plugin, and one for its name."""


class Rejected(Exception):
    """The parser rejected the command line."""


class _Parser(_Flexible):  # type: ignore[misc, valid-type]
    words: list[str] | None = None
    """argparse was given these words, after vLLM had merged its YAML and its dotted flags."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.words = list(args)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise Rejected(message)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise Rejected("it prints help, and starts no server")


class ServeParser:
    def __init__(self) -> None:
        seams.get("start.set_up")()  # `vllm serve` begins with this
        # vLLM keeps a random default once it has drawn it, so another process must draw too.
        theirs, ours = multiprocessing.Pipe()
        other = multiprocessing.get_context("fork").Process(target=self._send, args=[theirs])
        with ours:
            with theirs:
                other.start()
            self._build()
            self._other_defaults: dict[str, str] = ours.recv()
        other.join()
        self.judgements: list[Judgement] = []
        """These are of the flags that it rejected."""
        self.parsed: dict[str, str] = {}
        """This has each flag that it took, with the option that the flag sets."""

    def _build(self) -> None:
        self._command = ServeSubcommand()
        self._root = _Parser(prog="vllm")
        serve = self._command.subparser_init(self._root.add_subparsers(dest="subparser"))
        self._actions: dict[str, argparse.Action] = serve._option_string_actions

    def _send(self, pipe: Connection) -> None:
        self._build()
        pipe.send(self._defaults())

    def _defaults(self) -> dict[str, str]:
        def shown(default: object) -> str:
            values = default if isinstance(default, list) else [default]
            is_plain = all(isinstance(each, int | float | str | Enum | None) for each in values)
            return str(default) if is_plain else NO_PLAIN_DEFAULT

        return {flag: shown(it.default) for flag, it in self._actions.items() if flag[:2] == "--"}

    def flag_defaults(self) -> dict[str, str]:
        others, defaults = self._other_defaults, self._defaults().items()
        return {flag: text if others[flag] == text else NO_PLAIN_DEFAULT for flag, text in defaults}

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Drops each flag that is rejected and goes on, so that one run finds them all."""
        words, parse = ["serve", *arguments], self._root.parse_args
        while True:
            try:
                options: argparse.Namespace = parse(words)
                break
            except Rejected as rejection:
                words = self._drop_rejected(self._root.words or words, str(rejection))
                parse = functools.partial(argparse.ArgumentParser.parse_args, self._root)
        self.parsed = {flag: self._option_of(flag) for _, flag in _flags_in(self._root.words)}
        options.model = getattr(options, "model_tag", None) or options.model
        return options

    def _option_of(self, flag: str) -> str:
        """argparse takes an abbreviation too."""
        names = (
            [flag] if flag in self._actions else [n for n in self._actions if n.startswith(flag)]
        )
        return self._actions[names[0]].dest if names else ""

    def names_a_model(self, options: argparse.Namespace) -> bool:
        return bool(getattr(options, "model_tag", None)) or "model" in self.parsed.values()

    def _drop_rejected(self, words: list[str], message: str) -> list[str]:
        reasons, code = {}, "bad_value"
        if named := seams.pattern("start.bad_argument").match(message):
            reasons = {flag: _with_nearest_choice(named[2]) for flag in named[1].split("/")}
        elif ambiguous := seams.pattern("start.ambiguous").match(message):
            reasons, code = {ambiguous[1]: message}, "unknown_flag"
        elif seams.pattern("start.unrecognized").match(message):
            code = "unknown_flag"
            for _, flag in _flags_in(message.split()):
                remedy = _remedy(flag, [name for name in self._actions if name[:2] == "--"])
                reasons[flag] = f"this vLLM has no such flag; {remedy}"
        rejected: dict[str, str] = {}
        kept, is_dropping = [], False
        flags = dict(_flags_in(words))
        for index, word in enumerate(words):
            if index in flags:
                flag = flags[index]
                is_dropping = flag in reasons
                rejected |= {flag: reasons[flag]} if is_dropping else {}
            kept += [] if is_dropping else [word]
        if not rejected:
            raise Rejected(message)
        self.judgements += [Judgement(flag, "failed", why, code) for flag, why in rejected.items()]
        return kept

    def validate(self, options: argparse.Namespace) -> None:
        self._command.validate(options)
        self.find_parsers(options)

    def find_parsers(self, options: argparse.Namespace) -> None:
        # Only a plugin's own code could say which parsers it adds.
        for kind, (plugin, _) in PARSER_PLUGINS.items():
            if not getattr(options, plugin, None):
                require_parser(kind, options)


def engines_options() -> set[str]:
    """Names the options that the engine acts on. Only the API server acts on the others."""
    of_the_server = dataclasses.fields(seams.get("start.servers_options"))
    return {each.name for each in dataclasses.fields(AsyncEngineArgs)} - {
        each.name for each in of_the_server
    }


def require_parser(kind: str, options: argparse.Namespace) -> None:
    """A server looks its parsers up only once it has a tokenizer."""
    name = getattr(options, PARSER_PLUGINS[kind][1])
    if not name or (kind == "tool-call" and not options.enable_auto_tool_choice):
        return
    manager = seams.get("start.tool_parsers" if kind == "tool-call" else "start.reasoning_parsers")
    eager = getattr(manager, "tool_parsers", None) or getattr(manager, "reasoning_parsers", {})
    names = [*eager, *getattr(manager, "lazy_parsers", ())]
    if name not in names:
        remedy = successors.nearest_value(name, names) or f"it has {', '.join(sorted(names))}"
        raise ValueError(f"this vLLM has no {kind} parser {name!r}; {remedy}")


def _flags_in(words: list[str] | None) -> Iterator[tuple[int, str]]:
    for index, word in enumerate(words or ()):
        if flag := _FLAG.match(word):
            yield index, flag[0]


def _remedy(name: str, flags: list[str]) -> str:
    valid = [*flags, *known_variables()]
    for option in dataclasses.fields(AsyncEngineArgs):
        flag = f"--{option.name.replace('_', '-')}"
        for kind in filter(dataclasses.is_dataclass, (option.type, *typing.get_args(option.type))):
            valid += [f"{flag}.{each.name}" for each in dataclasses.fields(kind) if flag in flags]
    return successors.advice(name, valid) or "remove it, as we know of no successor"


def _with_nearest_choice(message: str) -> str:
    invalid = seams.pattern("start.invalid_choice").match(message)
    choices = re.findall(r"[^', ]+", invalid[2]) if invalid else []
    near = invalid and successors.nearest_value(invalid[1], choices)
    return f"{message}; {near}" if near else message


def known_variables() -> list[str]:
    return sorted(name for name in envs.environment_variables if name.startswith("VLLM_"))


def variable_problem(name: str, flags: list[str]) -> str | None:
    if hint := (seams.find("start.removed_variables") or {}).get(name):
        return f"it has been removed. {hint}"
    if name not in envs.environment_variables:
        return f"this vLLM does not know it, and ignores it; {_remedy(name, flags)}"
    try:
        envs.environment_variables[name]()
    except (AssertionError, ValueError) as error:
        return f"vLLM cannot use its value: {error}"
    return None


def gpus_wanted(options: argparse.Namespace) -> tuple[int, int | None]:
    """Counts the GPUs needed in all, and on this machine. The second is None under Ray."""
    total = 1
    for name in _PARALLEL_FLAGS:
        total *= max(getattr(options, name, None) or 1, 1)
    replicas = max(options.data_parallel_size or 1, 1)
    if "ray" in (options.distributed_executor_backend, options.data_parallel_backend):
        return total * replicas, None
    if (nodes := getattr(options, "nnodes", 1)) > 1:
        return total * replicas, total * replicas // nodes
    if options.data_parallel_size_local is not None:
        return total * replicas, total * options.data_parallel_size_local
    is_one_replica = getattr(options, "data_parallel_external_lb", False)
    if is_one_replica or options.data_parallel_rank is not None:
        return total * replicas, total
    return total * replicas, total * replicas


def configure(options: argparse.Namespace) -> Any:
    arguments = AsyncEngineArgs.from_cli_args(options)
    config = arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    current_platform.check_if_supports_dtype(config.model_config.dtype)  # the worker's first check
    return config


def settings_of(config: Any) -> dict[str, Any]:
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    parallel, speculation = config.parallel_config, config.speculative_config
    dtype = str(model.dtype).removeprefix("torch.")
    graphs, media = config.compilation_config.cudagraph_mode, model.multimodal_config
    return {
        "architecture": model.architecture,
        "dtype": dtype,
        "quantization": model.quantization,
        "kv_cache_dtype": dtype if cache.cache_dtype == "auto" else cache.cache_dtype,
        "max_model_len": model.max_model_len,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "model_heads": config.model_config.get_num_attention_heads(config.parallel_config),
        "max_num_seqs": scheduler.max_num_seqs,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "data_parallel_size": parallel.data_parallel_size,
        "gpu_memory_utilization": getattr(cache, "resolved_gpu_memory_utilization", None)
        or cache.gpu_memory_utilization,
        "prefix_caching": bool(cache.enable_prefix_caching),
        "chunked_prefill": bool(scheduler.enable_chunked_prefill),
        "async_scheduling": bool(scheduler.async_scheduling),
        "cascade_attention": not getattr(model, "disable_cascade_attn", True),
        "cuda_graphs": getattr(graphs, "name", "NONE"),
        "takes_media": model.is_multimodal_model and not getattr(media, "language_model_only", 0),
        "speculation": speculation and speculation.method,
        "speculative_tokens": speculation.num_speculative_tokens if speculation else 0,
    }


def metric_names(config: Any) -> list[str]:
    """Lists the metrics that the engine's logger registers for this configuration."""
    from prometheus_client import REGISTRY

    logger = seams.get("start.metrics")
    logger(config, *([[0]] if "engine_indexes" in inspect.signature(logger).parameters else []))
    return sorted({each.name for each in REGISTRY.collect() if each.name.startswith("vllm:")})
