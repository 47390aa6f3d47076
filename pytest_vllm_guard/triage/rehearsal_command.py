"""Writes the `rehearse` command for the arguments that vLLM logs at its start."""

from __future__ import annotations

import ast
import json
import re
import shlex
from typing import Any

_ENUM = re.compile(r"<(?P<type>\w+)\.(?P<name>\w+): (?P<value>[^<>]+)>")
_LEFT_OUT = {"model", "model_tag", "subparser", "api_key", "hf_token", "host", "port", "config"}
_LONGEST = 1 << 15


def step_for(launch: str) -> str | None:
    try:
        given = ast.parse(_ENUM.sub(_as_it_is_given, launch[:_LONGEST]), mode="eval").body
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        return None
    if not isinstance(given, ast.Dict):
        return None
    values, unread = {}, []
    for key, node in zip(given.keys, given.values, strict=True):
        if isinstance(key, ast.Constant) and re.fullmatch(r"\w+", name := str(key.value)):
            try:
                values[name] = json.loads(json.dumps(ast.literal_eval(node)))
            except (RecursionError, TypeError, ValueError):
                unread.append(_flag(name))
    if not isinstance(model := values.get("model_tag") or values.get("model"), str):
        return None
    flags = [
        w for name, value in values.items() if name not in _LEFT_OUT for w in _words(name, value)
    ]
    command = shlex.join(["vllm-guard", "rehearse", "--", "vllm", "serve", model, *flags])
    lacking = f" Add your {', '.join(unread)}, which the log does not spell out." if unread else ""
    return (
        f"Reproduce it, and try a remedy, with no weights: `{command}`. Off the server's machine, "
        f"name its GPU with `--gpu CLASS`.{lacking}"
    )


def _as_it_is_given(member: re.Match[str]) -> str:
    """A flag takes a graph mode or a backend by its name, and any other member by its value."""
    is_named = member["type"].endswith(("GraphMode", "Enum"))
    return repr(member["name"]) if is_named else member["value"]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        return [_flag(name if value else f"no_{name}")]
    parts = value if isinstance(value, list) else [value]
    return [_flag(name), *(json.dumps(e) if isinstance(e, dict) else str(e) for e in parts)]
