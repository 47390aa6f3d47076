"""Keeps a deployment's paths, hosts and names out of a text that is meant for the public."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.core.secrets import HIDDEN, hide_secrets
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.upgrade.way_round.options import Option, Options, parsed

_SIZE = re.compile(r"\d+\.\d+(e-?\d+|[A-Za-z]{1,3})")
_NUMBER = re.compile(r"-?\d*\.?\d+")
_WORD = re.compile(r"(?:[\w+,-]|::)*")
_ON_THE_HUB = re.compile(r"\w[\w-]*/[\w.-]+")
_NAMES_SOMETHING = re.compile(
    r"(name|host|addr|address|_ip|_id|modules|endpoint|url|origin|path|dir|file|root|template)s?$"
    r"|_extra_|(key|token)$"
)
_HOST = re.compile(r"(?:://|@|^)([A-Za-z][\w.-]+)(?=:\d+(?:/|$))|(?:://|@)([\w.-]+)(?=[/?]|$)")
_URL = re.compile(
    r"(?<![\w+])(?!https://(?:docs\.vllm\.ai|(?:docs\.)?pytorch\.org|docs\.nvidia\.com)/)"
    r"[a-z][\w+]*://[^\s\"'<>]+"
)
_PATH = re.compile(r"(?<![\w.:/)\]<-])(?:~|\.\.?)?(?:/[\w.@+=%~-]+)+|transformers_modules/[\w./-]+")
_OF_THE_SYSTEM = re.compile(r"/(dev/shm$|lib(64)?/|usr/(lib|include|local/cuda)|v1/|tokenize$)")
_OF_A_LIBRARY = re.compile(
    r".*(?:-packages/|/(?=(?:vllm|flashinfer|csrc|pytest_vllm_guard)/.*\.(?:py|cuh?|h)$))(.+)"
)
_SOURCE = re.compile(r"/[^/]+\.(py|so[.\d]*|cuh?|cc|cpp|h|hpp)$")
_ADDRESS = re.compile(
    r"(?<![\w.])(?!127\.0\.0\.1|0\.0\.0\.0)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)|"
    r"\[[\da-f]*:[\da-f]+:[\da-f]*:[\da-f:]+\]"
)


class Privacy:
    """Only a number, a plain word or a name on the hub stays. Any other value gets a stand-in."""

    def __init__(self, command: ServeCommand, given: Options) -> None:
        self._command = command
        self._stand_ins = {socket.gethostname(): "YOUR_HOST"}
        self._public: set[str] = set()
        self.options(given)  # a text may quote a flag that the smallest command lacks
        for name, value in command.variables.items():
            self._value(name, value)
        if command.model:
            self._value("model", command.model)

    def options(self, options: Options) -> Options:
        return Options(tuple(map(self._option, options.all)))

    def text(self, text: str) -> str:
        text = _URL.sub("YOUR_URL", fit_to_show(text))
        for value in sorted(self._stand_ins.keys() - self._public, key=len, reverse=True):
            # A server that is named `vllm` must not cost the stack its files.
            whole = rf"(?<![\w./-]){re.escape(value)}(?![\w-]|\.\w{'|/' * value.isalpha()})"
            text = re.sub(whole, self._stand_ins[value], text)
        return _ADDRESS.sub("YOUR_ADDRESS", _PATH.sub(_public_part, text))

    def _option(self, option: Option) -> Option:
        option = replace(option, words=tuple(hide_secrets(list(option.words))))
        if not option.name:
            return replace(option, words=tuple(self._value("model", e) for e in option.words))
        key = f"{option.name}.{option.spelling.partition('.')[2]}"
        values = [self._value(key, each) for each in option.values]
        if "=" in option.words[0]:
            return replace(option, words=(f"{option.spelling}={values[0]}", *values[1:]))
        return replace(option, words=(option.words[0], *values))

    def _value(self, key: str, text: str) -> str:
        if isinstance(value := parsed(text), dict | list):
            return json.dumps(self._json(key, value))
        key = re.sub(r"\W+", "_", key).strip("_").lower()
        if not self._is_private(key, text):
            self._public.add(text)
            return text
        stand_in = f"YOUR_{key.removeprefix('vllm_').replace('_config_', '_')}".upper()
        for each in self._forms_of(text):
            self._stand_ins.setdefault(each, stand_in)
        return stand_in

    def _json(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._json(f"{key}_{name}", each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._json(key, each) for each in value]
        return self._value(key, value) if isinstance(value, str) else value

    def _is_private(self, key: str, text: str) -> bool:
        if text in ("", HIDDEN, "127.0.0.1", "0.0.0.0", "localhost") or _NUMBER.fullmatch(text):
            return False
        if key.endswith("alloc_conf"):
            return False
        if _NAMES_SOMETHING.search(key) or (key.endswith("model") and "/" not in text):
            return True
        if _ON_THE_HUB.fullmatch(text):
            is_of_a_model = key.endswith(("model", "tokenizer"))
            return not is_of_a_model or os.path.exists(os.path.join(self._command.folder, text))  # noqa: PTH110, PTH118
        return not (_WORD.fullmatch(text) or _SIZE.fullmatch(text))

    def _forms_of(self, text: str) -> Iterator[str]:
        """vLLM may quote a path as it is here, or only a part of a value."""
        yield text
        yield self._command.local(text)
        yield from (each[1] or each[2] for each in _HOST.finditer(text))
        if "=" in text:  # as in an adapter's `name=path`
            yield from filter(None, text.split("=", 1))
        if "/" in text and re.search(r"[\d_-]", last := text.rstrip("/").rpartition("/")[2]):
            yield from [] if _NUMBER.fullmatch(last) else [last]


def _public_part(path: re.Match[str]) -> str:
    if library := _OF_A_LIBRARY.fullmatch(path[0]):
        return library[1]
    if _OF_THE_SYSTEM.match(path[0]):
        return path[0]
    return "YOUR_PATH" + (source[0] if (source := _SOURCE.search(path[0])) else "")
