"""Finds which tokens a deployment's parsers need, by watching them look those up."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.miniature.tokenizer import making


class _Vocabulary(dict[str, int]):
    """It has any token that is asked for."""

    def __missing__(self, token: str) -> int:
        self[token] = len(self)
        return self[token]

    def __contains__(self, token: object) -> bool:
        return isinstance(token, str) and self[token] >= 0

    def get(self, token: str, default: Any = None) -> Any:
        return self[token] if token else default


def classes_of(options: argparse.Namespace, reasoning_parser: str) -> dict[str, Any]:
    """A plugin's parser is left out, since only the server may import it."""
    found = {}
    with contextlib.suppress(KeyError):
        if options.enable_auto_tool_choice and (name := options.tool_call_parser):
            found["tool"] = seams.get("start.tool_parsers").get_tool_parser(name)
    with contextlib.suppress(KeyError):
        if reasoning_parser:
            manager = seams.get("start.reasoning_parsers")
            found["reasoning"] = manager.get_reasoning_parser(reasoning_parser)
    return found


def markers_of(classes: dict[str, Any]) -> list[str]:
    if not classes:
        return []
    tokenizer = making.make([], None, ())[0]
    vocabulary = _Vocabulary(known := tokenizer.get_vocab())
    tokenizer.get_vocab = lambda: vocabulary
    for each in classes.values():
        _takes(each, lambda: tokenizer)
    return [token for token in vocabulary if token not in known]


def do_without_the_unfit(
    options: argparse.Namespace, classes: dict[str, Any], model_config: Any, is_own: bool
) -> Iterator[str]:
    """A parser that refuses the model's own tokenizer too stays, for the server to refuse."""

    def whole() -> Any:
        return seams.get("miniature.tokenizer")(model_config)

    for kind, each in classes.items():
        if _takes(each, lambda: transformers.AutoTokenizer.from_pretrained(options.tokenizer)):
            continue
        if not is_own or _takes(each, whole):
            if kind == "tool":
                options.enable_auto_tool_choice, options.tool_call_parser = False, None
            else:
                options.reasoning_parser = options.structured_outputs_config.reasoning_parser = ""
            yield f"Its {kind} parser is off, since that needs the model's whole tokenizer."


def _takes(parser: Any, tokenizer: Callable[[], Any]) -> bool:
    try:
        parser(tokenizer())
    except Exception:  # each parser refuses in its own way
        return False
    return True
