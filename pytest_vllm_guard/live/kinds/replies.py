"""Reads the reply of each API, streamed or not, into one form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

COMPLETION, CHAT, RESPONSE = "/v1/completions", "/v1/chat/completions", "/v1/responses"
STOP, LENGTH, CALLS = "stop", "length", "tool_calls"

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """The responses API gives neither these nor the prompt's."""
    counted: tuple[int, int] | None = None
    """Its usage has so many tokens of the prompt and of the answer."""
    tables: list[dict[int, float]] = field(default_factory=list)
    has_lumps: bool = False
    """An event of its stream had several tokens."""


def read(path: str, events: Iterable[Any], is_streamed: bool) -> Reply:
    """A reply that is not streamed is one event."""
    if path != RESPONSE:
        return _of_choices(events, is_streamed)
    return _of_response_events(events) if is_streamed else _of_response(*events)


def _of_choices(events: Iterable[Any], is_streamed: bool) -> Reply:
    reply, calls = Reply(), dict[int, Call]()
    for event in events:
        if usage := event.get("usage"):
            reply.counted = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in event["choices"]:
            said = choice.get("message") or choice.get("delta") or choice
            reply.text += said.get("text") or said.get("content") or ""
            reply.reasoning += said.get("reasoning") or said.get("reasoning_content") or ""
            for place, piece in enumerate(said.get("tool_calls") or ()):
                call = calls.setdefault(piece["index"] if is_streamed else place, Call())
                function = piece.get("function") or {}
                call.name += function.get("name") or ""
                call.arguments += function.get("arguments") or ""
            reply.finish = choice.get("finish_reason") or reply.finish
            prompt = choice.get("prompt_token_ids") or event.get("prompt_token_ids")
            reply.prompt = prompt or reply.prompt
            reply.tokens += (tokens := choice.get("token_ids") or [])
            reply.has_lumps |= is_streamed and len(tokens) > 1
            reply.tables += _tables_of(choice.get("logprobs") or {})
    reply.calls = [calls[place] for place in sorted(calls)]
    return reply


def _tables_of(logprobs: dict[str, Any]) -> list[dict[int, float]]:
    tables = logprobs.get("top_logprobs") or [
        {each["token"]: each["logprob"] for each in (step, *step["top_logprobs"])}
        for step in logprobs.get("content") or ()
    ]
    return [{int(k.removeprefix("token_id:")): v for k, v in table.items()} for table in tables]


def _of_response(response: Any) -> Reply:
    reply = Reply(finish={"completed": STOP, "incomplete": LENGTH}.get(response["status"]))
    reply.counted = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    for item in response["output"]:
        text = "".join(each.get("text") or "" for each in item.get("content") or ())
        if item["type"] == "function_call":
            reply.calls.append(Call(item["name"], item["arguments"]))
        elif item["type"] == "reasoning":
            reply.reasoning += text
        else:
            reply.text += text
    return reply


def _of_response_events(events: Iterable[Any]) -> Reply:
    """What was said is taken from the deltas, as a client shows it, and not from the last event."""
    reply = Reply(has_lumps=True)  # it does not say how many tokens an event has
    for event in events:
        match event:
            case {"type": "response.output_text.delta", "delta": delta}:
                reply.text += delta
            case {"type": "response.reasoning_text.delta", "delta": delta}:
                reply.reasoning += delta
            case {"type": "response.output_item.added", "item": {"type": "function_call"} as item}:
                reply.calls.append(Call(item["name"]))
            case {"type": "response.function_call_arguments.delta", "delta": delta}:
                reply.calls[-1].arguments += delta
            case {"type": kind, "response": response} if kind in _LAST_EVENTS:
                whole = _of_response(response)
                reply.finish, reply.counted = whole.finish, whole.counted
                break  # no [DONE] follows
    return reply
