"""Notes which fields the completion and chat APIs reply with, streamed or not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.measure.replies import text_in
from pytest_vllm_guard.live.measure.session import COMPLETIONS, Session
from pytest_vllm_guard.live.measurement import Measurement

NULL = "null"

_QUESTION = "Name three things that a ship may carry."
# After a whole sentence, a chat model may end its turn, which has no text.
_BEGINNING = "Three things that a ship may carry are"
_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "completion": (COMPLETIONS, {"prompt": _BEGINNING, "logprobs": 1}),
    "chat": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "logprobs": True, "top_logprobs": 1},
    ),
}
_TYPES = {type(None): NULL, bool: "boolean", str: "string", dict: "object", list: "array"}
_KEYED_BY_TOKEN = "choices[].logprobs.top_logprobs[]"


def note_all(session: Session, measurement: Measurement) -> Iterator[str]:
    for name, (path, request) in _REQUESTS.items():
        yield f"a {name}"
        body = {**request, "max_tokens": 3}
        try:
            reply = session.ask(path, body)
        except RequestFailed as failure:
            if name != "chat" or not (failure.status in (400, 404) or lacks_a_template(failure)):
                raise
            measurement.notes.append(f"The server has no chat API: it gave {failure}.")
            measurement.refusals[name] = str(failure)
            continue
        _note(measurement, name, [reply])
        _note(measurement, f"streamed {name}", list(session.stream(path, body)))


def lacks_a_template(failure: RequestFailed) -> bool:
    """vLLM's Rust front end says so with the status of a fault, and its Python one with 400."""
    return failure.status == 500 and bool(
        seams.pattern("live.no_chat_template").search(failure.body)
    )


def _note(measurement: Measurement, name: str, replies: list[Any]) -> None:
    measurement.texts[name] = text_in(replies)
    measurement.shapes[name] = _shape_of(replies)


def _shape_of(replies: list[Any]) -> dict[str, str]:
    shape: dict[str, str] = {}
    for path, kind in (each for reply in replies for each in _fields(reply, "")):
        if path and shape.get(path, NULL) == NULL:
            shape[path] = kind
    return shape


def _fields(value: Any, path: str) -> Iterator[tuple[str, str]]:
    yield path, _TYPES.get(type(value), "number")
    if isinstance(value, list):
        for each in value:
            yield from _fields(each, f"{path}[]")
    elif isinstance(value, dict) and path != _KEYED_BY_TOKEN:
        for name, each in value.items():
            yield from _fields(each, f"{path}.{hide_in_text(name)}".removeprefix("."))
