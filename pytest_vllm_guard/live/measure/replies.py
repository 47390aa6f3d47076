"""Reduces a reply's text to what a record may keep of it."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from pytest_vllm_guard.live.measurement import EMPTY, GARBLED, Text

_BROKEN_CHARACTER = "\ufffd"
# These are what byte-level BPE and SentencePiece write for a space, a newline or a byte.
_UNDECODED = re.compile(r"[\u0120\u010a\u2581\ufffd\x00]|<0x[0-9A-F]{2}>|token_id:\d")
_FIELDS = ("text", "reasoning", "content")


def text_of(text: str, tokens: list[Any], key: bytes = b"") -> Text:
    """A prompt or a reply may end within a character, which front ends show in different ways."""
    whole = text.strip(_BROKEN_CHARACTER)
    is_garbled = _UNDECODED.search(whole) or (text and not whole)
    flaw = GARBLED if is_garbled else None if whole.strip() else EMPTY
    return Text(_hash(whole, key), _hash(tokens, key), flaw)


def text_in(replies: list[Any]) -> Text:
    """Takes the reply to a completion or a chat, or the events of its stream."""
    choices = [choice for reply in replies for choice in reply["choices"]]
    if not choices:
        raise LookupError("choices")
    text = ""
    tokens: list[Any] = []
    for choice in choices:
        said = choice.get("message") or choice.get("delta") or choice
        text += "".join(said.get(name) or "" for name in _FIELDS)
        logprobs = choice.get("logprobs") or {}
        tokens += logprobs.get("tokens") or [e["token"] for e in logprobs.get("content") or ()]
    return text_of(text, tokens)


def _hash(value: object, key: bytes) -> str:
    return hashlib.blake2s(json.dumps(value).encode(), key=key, digest_size=8).hexdigest()
