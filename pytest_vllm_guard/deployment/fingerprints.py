"""Fingerprints what a run's results depend on, so that a resumed run notices any change.

Each fingerprint has a name, which completes the sentence "... has changed".
"""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.code_state import state_of_file
from pytest_vllm_guard.core.files import MIB
from pytest_vllm_guard.core.outputs import RECORD
from pytest_vllm_guard.core.secret_names import is_secret
from pytest_vllm_guard.core.secrets import hide_in_text, hide_secrets
from pytest_vllm_guard.deployment.description import ServeCommand

_DECIDING = re.compile(
    r"(VLLM(?!_GUARD_)|HF|HUGGING\w*|TRANSFORMERS|FLASHINFER|TRITON|(PY)?TORCH\w*|CUDA|CUBLAS|CUDNN"
    r"|NCCL|NVCC|DG)_\w+|LD_(PRELOAD|LIBRARY_PATH)|GUARD_NO_PTX|CC|CXX"
)
_PIECES = (r"""[^\s"',=:\[\]{}]+""", r'"([^"\n]+)"', r"'([^'\n]+)'", r"(?:=|: )(.+)")
_NAMES_OTHERS = (".yaml", ".yml", ".json")
_OF_A_MODEL = re.compile(r".*config\.json|params\.json|tokenizer.*|.*\.(gguf|safetensors)")
_READ_BY_VLLM = re.compile(
    r"[^.].*\.(json|jinja|py|txt|model|tiktoken|safetensors|bin|pt|pth|gguf|tensors)(\.v\d+)?"
)
_ON_THE_HUB = re.compile(r"[\w.-]+/[\w.-]+")
_CACHED = "the downloaded revision of "


def of_shell(variables: Mapping[str, str]) -> dict[str, str]:
    found = {
        f"the variable {name}": fingerprint(is_secret(name) or hide_in_text(value))
        for name, value in variables.items()
        if _DECIDING.fullmatch(name)
    }
    return {
        **found,
        "the nvcc on PATH": fingerprint(shutil.which("nvcc", path=variables.get("PATH"))),
    }


def of_command(command: ServeCommand) -> dict[str, str]:
    """Covers its words and variables, and each file, model or adapter that they name."""
    words = [*command.arguments, *(f"{name}={value}" for name, value in command.variables.items())]
    rest = dataclasses.replace(command, arguments=[], variables={})
    held = (line for text in command.files.values() for line in text.splitlines())
    names = _names_in([*words, *held, command.model or ""])
    command = dataclasses.replace(command, files={})  # each run has them at another path
    for path in _paths(names, command):
        if path.suffix in _NAMES_OTHERS and path.is_file() and path.stat().st_size <= MIB:
            names |= _names_in(_lines_of(path))
    files = {str(path): _state(path) for path in _paths(names, command)}
    return {
        "the deployment": fingerprint(hide_secrets(words), rest),
        **{path: fingerprint(state) for path, state in files.items() if state},
        **dict(_revisions(names, {**os.environ, **command.variables})),
    }


def changes(was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A model that the earlier run itself may have downloaded is no change."""
    names = {*was, *without_downloads(now)}
    return sorted(name for name in names if was.get(name) != now.get(name))


def without_downloads(found: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the revisions, which the first run of a model brings into being."""
    return {name: value for name, value in found.items() if not name.startswith(_CACHED)}


def with_downloads(was: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Adds the revisions that were downloaded since, so that a later one is noticed."""
    return {**{name: now[name] for name in now if name.startswith(_CACHED)}, **was}


def _names_in(texts: Iterable[str]) -> set[str]:
    """Flags, their JSON and vLLM's YAML all name files, so every piece of text is tried."""
    return {
        piece.strip()
        for text in texts
        for piece in (text, *(each for form in _PIECES for each in re.findall(form, text)))
    } - {""}


def _paths(names: Iterable[str], command: ServeCommand) -> Iterator[Path]:
    for name in sorted(names):
        if os.path.exists(path := Path(command.folder, command.local(name))):  # noqa: PTH110
            yield path


def _lines_of(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _state(path: Path) -> object:
    """Other folders than a model's are the server's caches and logs, which change all the time."""
    if not path.is_dir():
        return path.is_file() and state_of_file(path)
    if not any(_OF_A_MODEL.fullmatch(each.name) for each in path.glob("*")):
        return None
    return [
        (str(each.relative_to(path)), state_of_file(each))
        for each in sorted([*path.glob("*"), *path.glob("[!.]*/*")])
        if _READ_BY_VLLM.fullmatch(each.name) and not RECORD.is_of(each)
    ]


def _revisions(names: Iterable[str], variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    caches = variables.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    home = variables.get("HF_HOME") or Path(caches, "huggingface")
    hub = Path(variables.get("HF_HUB_CACHE") or Path(home, "hub"))
    for name in filter(_ON_THE_HUB.fullmatch, names):
        if state := state_of_file(hub / f"models--{name.replace('/', '--')}" / "refs" / "main"):
            yield _CACHED + name, fingerprint(state)
