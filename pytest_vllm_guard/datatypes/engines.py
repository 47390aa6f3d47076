"""Describes an engine's set-up, and the actions of a scenario."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_type_hints

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.gpus import GpuTarget

BLOCK_SIZE = 16
PROCESS_VARIABLES = {
    "PYTHONHASHSEED": "0",  # the scheduler keeps request ids in sets
    "NUMBA_THREADING_LAYER": "workqueue",  # for ngram; its OpenMP layer refuses a fork
    "VLLM_LOGGING_COLOR": "0",
}
"""These must be set before an engine's Python starts, and are the same for every set-up."""


Driver = Literal["stepped", "async_llm", "server"]
Model = Literal["tiny", "dense", "moe", "mla", "hybrid", "deployment"]
Speculation = Literal[None, "ngram", "accepted", "rejected", "mixed", "eagle", "mtp"]


@dataclass(frozen=True)
class EngineSetup:
    """docs/writing-tests.md describes the fields."""

    driver: Driver = "stepped"
    scheduling: Literal["async", "sync"] = "async"
    speculation: Speculation = None
    drafts: int = 3
    token_budget: int = 16
    max_requests: int = 8
    max_model_len: int = 128
    prefix_caching: bool = False
    kv_blocks: int | None = None
    runner: Literal[None, "v1", "v2"] = None
    random_ids: bool = True
    tensor_parallel: int = 1
    cuda_graphs: bool = False
    fp8: bool = False
    model: Model = "tiny"
    pipeline_parallel: int = 1
    windowed: bool = False
    adapters: bool = False
    quantised: bool = False
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> EngineSetup:
        """Builds a set-up from a marker's arguments."""
        if unknown := fields.keys() - _FIELDS.keys():
            raise SetupError(f"{min(unknown)!r} is no setting; use {', '.join(_FIELDS)}")
        return cls(**fields)

    def check(self) -> None:
        for name, kind in _FIELDS.items():
            value = getattr(self, name)
            if name == "arguments":
                if not isinstance(value, dict):
                    raise SetupError(f"arguments is {value!r}; use a dict of vLLM's arguments")
            elif kind in (int, int | None):
                if not ((type(value) is int and value > 0) or (value is None and kind is not int)):
                    raise SetupError(f"{name} is {value!r}; use a whole number above 0")
            elif value not in (choices := get_args(kind) or (False, True)):
                raise SetupError(f"{name} is {value!r}; use one of {choices}")
        if self.is_miniature and (self.driver == "server" or self.windowed or self.fp8):
            raise SetupError("a miniature takes no server, window or fp8; use the tiny model")
        if not self.is_miniature and (self.adapters or self.quantised):
            raise SetupError("adapters and quantised weights need a miniature; name a `model`")
        if self.windowed and self.speculation == "mtp":
            raise SetupError("the windowed model has no MTP layer")
        has_no_drafter = self.is_miniature and self.model != "deployment"
        if has_no_drafter and self.speculation in ("accepted", "rejected", "mixed"):
            raise SetupError("a miniature has no draft model; use 'ngram', 'eagle' or 'mtp'")
        if self.driver != "server" and self.fp8:
            raise SetupError("fp8 tokens differ from the reference's; use `server`")

    @property
    def is_miniature(self) -> bool:
        return self.model != "tiny"

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def id(self) -> str:
        parts = (
            self.is_miniature and self.model,
            self.driver if self.driver == "async_llm" else None,
            self.scheduling,
            self.speculation and f"{self.speculation}{self.drafts}",
            f"budget{self.token_budget}",
            self.max_model_len != EngineSetup.max_model_len and f"len{self.max_model_len}",
            self.prefix_caching and "cached",
            self.kv_blocks and f"blocks{self.kv_blocks}",
            self.runner,
            not self.random_ids and "ownids",
            self.tensor_parallel > 1 and f"tp{self.tensor_parallel}",
            self.pipeline_parallel > 1 and f"pp{self.pipeline_parallel}",
            self.cuda_graphs and "graphs",
            *(name for name in ("fp8", "windowed", "adapters", "quantised") if getattr(self, name)),
            self.arguments and next(iter(self.arguments)).rpartition(".")[2],
        )
        return "-".join(part for part in parts if part)

    def is_forked_on(self, target: GpuTarget) -> bool:
        """Says whether tests fork a started engine. Real CUDA and subprocesses cannot."""
        return self.driver == "stepped" and target.simulated and self.ranks == 1

    def facts(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def as_marker(self) -> str:
        changed = {k: v for k, v in self.facts().items() if v != getattr(EngineSetup(), k)}
        return _call("@pytest.mark.guard_engine", (), changed)


_FIELDS = get_type_hints(EngineSetup)


@dataclass(frozen=True)
class Action:
    """Holds one line of a scenario: a method of the `engine` fixture, and its arguments."""

    verb: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return _call(f"engine.{self.verb}", self.arguments, self.options)


def _call(function: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    words = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in options.items())]
    return f"{function}({', '.join(words)})"
