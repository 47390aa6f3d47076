"""The texts that a miniature's tokenizer should spell in few tokens."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from pytest_vllm_guard.live.kinds import words

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null", "enum")
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in zip(words.KEYS, _TYPES, strict=False)},
    "required": list(words.KEYS),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": _SCHEMA}}
    for name in words.TOOLS
]
# Half of the wide characters stay in pieces, so that a token may end within one.
_WORDS = (*words.PLAIN, *words.WIDE[::2], "true", "false", "name", "arguments")
OURS = [*_WORDS, *(" ".join(_WORDS),) * 4, json.dumps(_TOOLS)]


def texts(tokenizer: Any, template: str | None) -> list[str]:
    asked = {"role": "user", "content": words.PLAIN[0]}
    function = {"name": words.TOOLS[0], "arguments": {words.KEYS[0]: words.PLAIN[1]}}
    call = {"type": "function", "id": "a" * 9, "function": function}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    rendered = []
    for messages, tools in (([asked], None), ([asked], _TOOLS[:1]), ([asked, called], _TOOLS[:1])):
        # A template raises what it likes. If it is broken, the server will say so.
        with contextlib.suppress(Exception):
            rendered.append(
                tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=len(messages) == 1,
                )
            )
    return [*OURS, *rendered]
