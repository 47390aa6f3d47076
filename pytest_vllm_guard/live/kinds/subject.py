"""Describes the server that gets the kinds of request, and what came of each kind."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.live.client import ServerClient


class Puppet(Protocol):
    """Only a miniature can be made to say what we choose."""

    @property
    def tokenizer(self) -> Any: ...

    def script(self, request_id: str, tokens: list[int], favourites: Sequence[int] = ()) -> None:
        """Pushes the answer towards `tokens`, and else towards the first of the `favourites`.

        A grammar's mask still overrules both.
        """

    def compare(self, name: str, tokens: list[int], tables: list[dict[int, float]]) -> None:
        """Takes a prompt with its answer, and the log-probabilities of its last tokens."""


@dataclass(frozen=True)
class Subject:
    server: ServerClient
    model: str
    context: int
    seed: int = 0
    at_once: int = 16
    seconds: float = 300
    """This is the time limit of a request."""
    reaches_the_edge: bool = True
    """A prompt may be as long as the context."""
    has_other_traffic: bool = False
    sending: Callable[[], contextlib.AbstractContextManager[float]] | None = None
    """This surrounds each request that the model has to answer, and gives its time limit."""

    # Nobody tells us the rest about a live server.
    puppet: Puppet | None = None
    lacks_chat: str = ""
    """This says why it can have no chat."""
    has_template: bool = False
    """It has a chat template, so that it is at fault if it refuses a chat."""
    tool_parser: str = ""
    has_reasoning_parser: bool = False
    has_grammar_of_calls: bool | None = None
    """Its tool parser gives a grammar. This is None if no parser of its release does."""
    can_force_a_call: bool = True
    """Some parsers declare that they leave a required or a named call to the model."""
    takes_any_schema: bool = False
    """vLLM chooses the backend for each schema, so it has no reason to refuse one."""
    sends_lumps: bool = False
    """A stream's events have several tokens by design, as with drafts."""
    stop_tokens: Sequence[int] = ()
    """These end a turn, as the tokenizer's own token does."""
    template_arguments: dict[str, Any] = field(default_factory=dict)

    def ask(self, path: str, body: dict[str, Any]) -> Any:
        """This is for what the front end answers alone."""
        return self.server.ask(path, {"model": self.model, **body}, self.seconds)

    def encode(self, text: str) -> list[int]:
        if self.puppet:
            return list(self.puppet.tokenizer.encode(text, add_special_tokens=False))
        return list(self.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])

    def decode(self, tokens: Sequence[int], skips_special: bool = False) -> str:
        if self.puppet:
            backend = self.puppet.tokenizer.backend_tokenizer
            return str(backend.decode(list(tokens), skip_special_tokens=skips_special))
        return str(self.ask("/detokenize", {"tokens": list(tokens)})["prompt"])

    @property
    def end(self) -> list[int]:
        """This has the token that ends an answer, if we know one."""
        token = self.puppet.tokenizer.eos_token_id if self.puppet else None
        return [] if token is None else [token]


@dataclass
class Outcome:
    """docs/run-record.md describes the fields."""

    kind: str
    requests: int = 0
    cases: list[str] = field(default_factory=list)
    faults: list[Symptom] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def add(self, other: Outcome) -> None:
        self.requests += other.requests
        for name in ("cases", "faults", "left_out", "gaps"):
            vars(self)[name] = list(dict.fromkeys(vars(self)[name] + vars(other)[name]))
