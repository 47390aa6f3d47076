"""Looks past whatever launches the server, such as `env`, `nohup` or `srun`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from pytest_vllm_guard.deployment import front_ends
from pytest_vllm_guard.deployment.description import ServeCommand

FORMS = (
    "give `vllm serve MODEL ...`, or a file that runs it: a script, Kubernetes manifests, a "
    "compose file, a systemd unit, a Dockerfile, a task of SkyPilot, or the YAML of Ray Serve or "
    "vLLM"
)

_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MODULES = {
    "vllm.entrypoints.openai.api_server": [],
    "vllm.entrypoints.cli.main": ["serve"],
}
_NOT_LAUNCHERS = ("echo", "printf", "pkill", "pgrep", "grep", ":", "cat", "chmod", "cp", "ls")
_CONTAINERS = ("docker", "nvidia-docker", "podman", "nerdctl")
# These pass on the arguments, the variables and the folder, unless they have one of these options.
_LAUNCHERS = {
    "env": r"-|-[a-zA-Z]*[iuCS].*|--(?:ignore-env|unset|chdir|split).*",
    "exec": r"-[a-z]*c.*",
    "srun": r"-D.*|--(?:chdir|container|multi-prog|task-prolog).*|--export(?!=ALL$).*",
    "uv": r"--(?:env-file|directory).*",
    "conda": r"--cwd.*",
    **dict.fromkeys(_CONTAINERS, r"-w.*|--(?:env-file|env-host|entrypoint|workdir).*"),
}
# These pass them on, whatever their options.
_PLAIN_LAUNCHER = re.compile(
    r"chrt|command|dumb-init|ionice|nice|nohup|numactl|poetry|python[\d.]*|sbatch|setsid|stdbuf|"
    r"taskset|time|timeout|tini"
)
_PLAIN_WORD = re.compile(r"run|[\d.,-]+[smhd]?")
_NO_OPTIONS_VALUE = re.compile(r"sudo|su|ssh|xargs|parallel|watch|.*\.(?:sh|py)")


def may_launch(words: Sequence[str]) -> bool:
    return bool(words) and words[0] not in _NOT_LAUNCHERS


def is_container_tool(word: str) -> bool:
    return word.rpartition("/")[2] in (*_CONTAINERS, "apptainer", "singularity")


def start_of_server(words: Sequence[str]) -> int:
    """Returns the number of words if none of them starts a server."""
    for index, word in enumerate(words):
        if word in front_ends.BY_MODULE and index and words[index - 1] == "-m":
            return index
        expected = _words_after(word)
        if expected is not None and list(words[index + 1 : index + 1 + len(expected)]) == expected:
            return index
    return len(words)


def _words_after(word: str) -> list[str] | None:
    return ["serve"] if word.rpartition("/")[2] == "vllm" else _MODULES.get(word)


def assignments_in(front: Sequence[str]) -> dict[str, str]:
    return {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, front) if match}


def recognise(words: Sequence[str], exported: dict[str, str], folder: str) -> ServeCommand:
    """Takes words that start a server."""
    index = start_of_server(words)
    front, arguments = words[:index], words[index + 1 + len(_words_after(words[index]) or ()) :]
    if set(front) & set(_CONTAINERS):  # `docker exec` has only the variables that it is given
        known = {**os.environ, **exported}
        named = (each.removeprefix("--env=") for each in front)
        exported = {name: known[name] for name in named if name in known}
    variables = exported | assignments_in(front)
    command = ServeCommand(list(arguments), folder, variables, assumptions=list(notes_on(front)))
    command.module = words[index] if _MODULES.get(words[index]) == [] else ""
    if front_end := front_ends.BY_MODULE.get(words[index]):
        front_end.take_out(command)
    return command


def notes_on(front: Sequence[str]) -> Iterator[str]:
    launcher = ""
    for before, word in zip(["", *front], front, strict=False):
        name = word.rpartition("/")[2]
        is_value = before.startswith("-") and before != "--" and "=" not in before
        if re.fullmatch(r"\x00\d+\x00", word):
            yield "A word in front of the server is not known, and was left out."
        elif (name in _LAUNCHERS or _PLAIN_LAUNCHER.fullmatch(name)) and not word.startswith("-"):
            launcher = name
        elif launcher and word.startswith("-"):
            if launcher in _LAUNCHERS and re.fullmatch(_LAUNCHERS[launcher], word):
                yield f"The option {_shown(word)} of `{launcher}` was left out."
        elif not (
            _ASSIGNMENT.fullmatch(word)
            or _PLAIN_WORD.fullmatch(word)
            or (is_value and not _NO_OPTIONS_VALUE.fullmatch(name))
        ):
            yield f"`{_shown(word)}` was taken to pass on the arguments and variables as they are."
            return


def _shown(word: str) -> str:
    return re.sub(r"\x00\d+\x00", "...", word).partition("=")[0][:80]
