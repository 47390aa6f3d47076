"""Keeps keys and passwords out of records, reports and logs, because those get passed around."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, unquote

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.secret_names import is_secret
from pytest_vllm_guard.core.secret_patterns import (
    Span,
    ends_values,
    secret_spans,
    takes_one_value,
)

__all__ = ["HIDDEN", "hide_in_log", "hide_in_text", "hide_secrets", "is_secret", "remember_secrets"]

HIDDEN = "HIDDEN"

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*\+?")
_NAMED = re.compile(r"(?:--env=|-e(?=[A-Z]))?([\w.-]+)\+?=")
# Hiding such a value wherever it occurs would mangle other text, and would give it away.
_COMMON = re.compile(
    r".{0,4}|[a-z]{0,7}|[A-Z]{0,7}|[A-Z][a-z]{0,6}|[\d.]{0,7}|\W*|"
    r"(?i:password|disabled|required|optional|anonymous|placeholder)",
    re.DOTALL,
)
_UNMISTAKABLE_LENGTH = 12
_MOST_REMEMBERED = 2000
# pytest and pydantic shorten a long value in its middle.
_CUT = re.compile(r"(?<![\w-])([\w-]{6,})(?=\.\.\.)|(?<=\.\.\.)([\w-]{6,})")

_remembered: set[str] = set()
_seen_variables: set[tuple[str, str]] = set()


def hide_secrets(words: list[str]) -> list[str]:
    """Hides the secrets in a command line, of which a word may be a command line itself."""
    _learn_variables()
    return [_hide(word, [*spans, *_remembered_spans(word)]) for word, spans in _in_words(words)]


def hide_in_text(text: str) -> str:
    """Hides what looks like a secret, and every value that is known to be one."""
    _learn_variables()
    return _hide(text, [*secret_spans(text, is_command=False), *_remembered_spans(text)])


def hide_in_log(record: logging.LogRecord) -> bool:
    """As a filter, this keeps secrets out of another library's log."""
    record.msg, record.args = hide_in_text(record.getMessage()), ()
    return True


def remember_secrets(words: Iterable[str]) -> None:
    """Learns the secrets of a command line, to hide them wherever they are quoted later."""
    _remember(words, _MOST_REMEMBERED)


def _remember(words: Iterable[str], most: float) -> None:
    for word, spans in _in_words(words):
        for value in (word[start:end] for start, end in spans):
            for each in {value, value.strip(), unquote(value), *re.split(r"[,\n]", value)}:
                if not _COMMON.fullmatch(each) and not os.path.isfile(each):  # noqa: PTH113
                    escaped = quote(each, safe="", errors="replace")
                    _remembered.update((each, escaped, repr(each)[1:-1], json.dumps(each)[1:-1]))
                if len(_remembered) > most:  # each one is looked for in every text
                    raise SetupError(
                        f"there are more secrets than the limit of {most:,}; leave out those "
                        "that the check does not need"
                    )


def _learn_variables() -> None:
    new = set(os.environ.items()) - _seen_variables
    _seen_variables.update(new)
    secrets = (
        f"{name}={value}"
        for name, value in new
        if is_secret(name) or "://" in value or name.endswith(("HEADERS", "CONNECTION_STRING"))
    )
    _remember(secrets, math.inf)


def _in_words(words: Iterable[str]) -> Iterator[tuple[str, list[Span]]]:
    flag = None
    for word in words:
        named = _NAMED.match(word)
        if flag and not (word.startswith("-") and ends_values(word)):
            yield word, [(0, len(word))]
            flag = None if takes_one_value(flag) else flag
            continue
        flag = word if _FLAG.fullmatch(word) and is_secret(word) else None
        # `HF_TOKEN=x vllm serve m` in one word is a command line, and no assignment.
        if named and is_secret(named[1]) and not re.search(r"\svllm|/vllm\s", word):
            yield word, [(named.end(), len(word))]
        else:
            yield word, list(secret_spans(word, is_command=True))


def _remembered_spans(text: str) -> Iterator[Span]:
    for value in tuple(_remembered):
        end = 0
        while (start := text.find(value, end)) >= 0:
            end = start + len(value)
            is_inside_a_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if len(value) >= _UNMISTAKABLE_LENGTH or not is_inside_a_word:
                yield start, end
    if _remembered and "..." in text:
        for cut in _CUT.finditer(text):
            has = str.startswith if cut[1] else str.endswith
            if any(has(value, cut[0]) for value in tuple(_remembered)):
                yield cut.span()


def _hide(text: str, spans: list[Span]) -> str:
    parts: list[str] = []
    position = 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > position or not parts:
            parts += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(parts) + text[position:]
