"""Keeps keys and passwords out of records and reports."""

from __future__ import annotations

import re

HIDDEN = "HIDDEN"

_SECRET_NAME = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(r"(?i)((?:key|token|secret|password)(?:=|\s+(?!-)))\S+")


def is_secret(name: str) -> bool:
    """Says whether a flag or a variable with this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def hide_secrets(words: list[str]) -> list[str]:
    """Hides the secrets in a command line, because records and reports get passed around."""
    shown, is_value = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        if " " in word:  # a whole command line, as --guard-deployment takes one
            word, is_value = _SECRET_IN_TEXT.sub(rf"\1{HIDDEN}", word), False
        elif equals and is_secret(name):
            word, is_value = f"{name}={HIDDEN}", False
        elif word.startswith("-"):
            is_value = is_secret(word)
        elif is_value:
            word = HIDDEN
        shown.append(word)
    return shown
