"""Looks at all that vLLM will read for a command, to learn its secrets and to apply our limits."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import read_text
from pytest_vllm_guard.core.secrets import hide_in_text, remember_secrets
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.limits import (
    LARGEST_FILE,
    LARGEST_MODEL_CONFIG,
    OF_A_COMMAND,
    limit_depth,
)
from pytest_vllm_guard.deployment.yaml_extents import limit_yaml

_PIECE = re.compile(r"""(?:\w+://(?=/))?([^"',=\s]+)""")
_PATH = re.compile(r"(?=[^\0]{1,1000}$)([^\"{:]*/[^\"]*|[\w.-]+\.py)")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([\]}])', re.DOTALL)


def screen(command: ServeCommand) -> None:
    arguments = command.local_arguments
    OF_A_COMMAND.apply("the command line", len(arguments), sum(map(len, arguments)))
    remember_secrets(f"{name}={text}" for name, text in command.variables.items())
    remember_secrets(arguments)
    if re.search(r"[\ud800-\udfff]", "".join([*arguments, *command.variables.values()])):
        raise SetupError("the command line has bytes that are not UTF-8; type it again")
    words = _values_of(command)
    for flag in (word.partition("=")[0] for word in arguments if word.startswith("-")):
        limit_depth("a flag with dots", flag.count("."))
    for word in words:
        if word.lstrip().startswith(("[", "{")):
            _limit_json("a flag's JSON value", word)
    configs = (
        Path(command.folder, word, "config.json") for word in [*words, command.model] if word
    )
    for config in {os.path.realpath(each) for each in configs if os.path.isfile(each)}:  # noqa: PTH113
        _limit_json(config, read_text(Path(config), LARGEST_MODEL_CONFIG))


def named_paths(command: ServeCommand) -> list[Path]:
    """Lists what looks like a path in the flags, in vLLM's YAML and in vLLM's variables."""
    variables = (text for name, text in command.variables.items() if name.startswith("VLLM_"))
    words = [*_values_of(command), *map(command.local, variables), command.model or ""]
    pieces = {piece for word in words for piece in (word, *_PIECE.findall(word))}
    return [
        Path(command.folder, os.path.expanduser(piece))  # noqa: PTH111  # Path raises for ~nobody
        for piece in sorted(pieces)
        if _PATH.fullmatch(piece) and hide_in_text(piece) == piece
    ]


def _values_of(command: ServeCommand) -> list[str]:
    arguments = command.local_arguments
    words = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
    files = [
        value if before == "--config" else word.removeprefix("--config=")
        for before, word, value in zip(["", *arguments], arguments, words, strict=False)
        if before == "--config" or word.startswith("--config=")
    ]
    for path in (Path(command.folder, name) for name in files[:1]):  # vLLM refuses a second one
        words += _scalars_of(path, command.assumptions) if os.path.exists(path) else []  # noqa: PTH110
    return words


def _scalars_of(path: Path, notes: list[str]) -> Iterator[str]:
    text = read_text(path, LARGEST_FILE)
    remember_secrets([text])
    is_mapping = False
    with contextlib.suppress(yaml.YAMLError):  # that is for vLLM to judge
        limit_yaml(text, str(path), yaml.SafeLoader, OF_A_COMMAND)
        events = list(yaml.parse(text, yaml.SafeLoader))
        is_mapping = any(isinstance(each, yaml.MappingStartEvent) for each in events[:3])
        yield from (each.value for each in events if isinstance(each, yaml.ScalarEvent))
    # vLLM's own error would be about a missing attribute.
    note = f"{path} does not begin with a `flag: value`; look for a stray line or a no-break space."
    notes += [] if is_mapping or note in notes else [note]


def _limit_json(name: str, text: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token.lastindex:
            depth += 1 if token[1] else -1
            limit_depth(name, depth)
