"""Takes a command line as people have it: as words, as a script, or as vLLM's YAML."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import read_text
from pytest_vllm_guard.deployment.description import ServeCommand

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MODULES = {
    "vllm.entrypoints.openai.api_server": [],
    "vllm.entrypoints.cli.main": ["serve"],
}
_IMAGE = re.compile(r"(^|/)vllm-openai([:@]|$)")
_NOT_LAUNCHERS = ("echo", "printf", "pkill", "pgrep", "grep", ":")
FORMS = "give `vllm serve MODEL ...`, a shell script that runs it, or a YAML file for --config"


def from_words(words: Sequence[str]) -> ServeCommand:
    """Reads the words after `--`, which a shell has already expanded."""
    if len(words) == 1:
        return from_text(words[0])
    if len(words) == 2 and Path(words[0]).name in ("bash", "sh"):
        return from_file(Path(words[1]))
    command = recognise(words, {}, str(Path.cwd()))
    if command is None:
        raise SetupError(f"{' '.join(words)[:80]!r} starts no vLLM server; {FORMS}")
    return command


def from_text(text: str) -> ServeCommand:
    """Reads a path, or a whole command line in one string."""
    from pytest_vllm_guard.deployment.scripts import read_script

    if os.path.exists(text) or not re.search(r"\s", text):  # noqa: PTH110  # Path minds a long one
        return from_file(Path(text))
    return read_script(text, "the command line", Path.cwd() / "-")


def from_file(path: Path) -> ServeCommand:
    from pytest_vllm_guard.deployment.scripts import read_script

    if path.suffix in (".yaml", ".yml"):
        return from_yaml(path)
    if not path.exists():
        raise SetupError(f"there is no file {path}; {FORMS}")
    return read_script(read_text(path), str(path), path.absolute())


def from_yaml(path: Path) -> ServeCommand:
    read_text(path)  # vLLM would call a missing file a fault of the command line
    return ServeCommand(["--config", str(path)], str(Path.cwd()))


def recognise(words: Sequence[str], exported: dict[str, str], folder: str) -> ServeCommand | None:
    """Looks past whatever launches the server, such as `env`, `nohup` or `docker run`."""
    if not words or words[0] in _NOT_LAUNCHERS:
        return None
    for index, word in enumerate(words):
        rest = list(words[index + 1 :])
        expected = ["serve"] if Path(word).name == "vllm" else _MODULES.get(word)
        if is_image := bool(_IMAGE.search(word)) and "run" in words[:index]:
            expected = []
        if expected is None or rest[: len(expected)] != expected:
            continue
        front = words[:index]
        if is_image:  # a container has only the variables that it is given
            exported = {name: value for name, value in exported.items() if name in front}
        given = (_ASSIGNMENT.fullmatch(each.removeprefix("--env=")) for each in front)
        variables = {**exported, **{match[1]: match[2] for match in given if match}}
        return ServeCommand(rest[len(expected) :], folder, variables)
    return None
