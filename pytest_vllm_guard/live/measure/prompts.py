"""Reads the user's prompts from a JSONL file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import MIB, read_text

Prompt = dict[str, Any]
"""This is a request for /tokenize, with `prompt` or `messages`."""

_MOST_PROMPTS = 100
_FORMS = 'write each as {"prompt": "..."} or {"messages": [...]}, on one line'


def read_prompts(path: Path) -> list[Prompt]:
    lines = enumerate(read_text(path, 16 * MIB).split("\n"), 1)
    filled = [(number, line) for number, line in lines if line.strip()]
    if not filled:
        raise SetupError(f"{path} has no prompt; {_FORMS}")
    if len(filled) > _MOST_PROMPTS:
        raise SetupError(f"{path} has more than the limit of {_MOST_PROMPTS} prompts; give a part")
    return [_prompt_in(line, f"{path}:{number}") for number, line in filled]


def _prompt_in(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        raise SetupError(f"{place} is not JSON; {_FORMS}") from None
    if isinstance(value, dict):
        value = value.get("body", value)  # as in a file for the batch API
    match value:
        case str(text) | {"prompt": str(text)} if text:
            return {"prompt": text}
        case {"messages": [dict(), *_] as messages}:
            if any(map(_has_media, messages)):
                raise SetupError(f"{place} has more than text, and only text is measured; omit it")
            return {"messages": messages} | {name: value[name] for name in {"tools"} & {*value}}
    raise SetupError(f"{place} has no prompt; {_FORMS}")


def _has_media(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, dict) else None
    return isinstance(parts, list) and any(
        isinstance(part, dict) and part.get("type") != "text" for part in parts
    )
