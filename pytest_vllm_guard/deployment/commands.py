"""Takes a deployment as people have it: as words, as a file, or as a stream.

`server` chooses one of an input's several servers, by its number or its name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import read_text
from pytest_vllm_guard.core.secrets import hide_in_text, hide_secrets
from pytest_vllm_guard.deployment import texts
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.formats.detection import Format, format_of
from pytest_vllm_guard.deployment.held_files import remove_old_copies
from pytest_vllm_guard.deployment.launchers import FORMS
from pytest_vllm_guard.deployment.limits import LARGEST_FILE, LARGEST_MANIFESTS

_HELD = "/the-input/config.yaml"


def from_words(words: Sequence[str], server: str | None = None) -> ServeCommand:
    """Reads the words after `--`, which a shell has already expanded."""
    from pytest_vllm_guard.deployment import inputs

    if len(words) == 1:
        return from_text(words[0], server)
    if len(words) == 2 and Path(words[0]).name in ("bash", "sh"):
        return from_file(Path(words[1]), server)
    return inputs.read_words(list(words), repr(" ".join(hide_secrets(list(words)))[:80]), server)


def from_text(text: str, server: str | None = None) -> ServeCommand:
    """Reads a path, or a whole command line in one string."""
    from pytest_vllm_guard.deployment import inputs

    if os.path.exists(text) or not re.search(r"\s", text):  # noqa: PTH110  # Path minds a long one
        return from_file(Path(text), server)
    name = "the command line"
    return inputs.read_script(texts.checked(text, name), name, Path.cwd() / "-", server)


def from_file(path: Path, server: str | None = None) -> ServeCommand:
    from pytest_vllm_guard.deployment import inputs

    name = str(path)
    if is_stream := texts.is_stream(name):
        text, name, path = texts.stream_text(name), "the input", Path("-")
    elif os.path.exists(path):  # noqa: PTH110
        text = texts.text_of(path, LARGEST_MANIFESTS)
    else:
        raise SetupError(f"there is no file {hide_in_text(name)[:200]}; {FORMS}")
    if is_stream and not text.strip():
        raise SetupError("the input is empty; look at the error of the command that writes it")
    form = format_of(text, name)
    if form is not Format.KUBERNETES:
        texts.limit_size(text, name)
    if form is Format.SCRIPT:
        return inputs.read_script(text, name, path.absolute(), server)
    if form is not Format.CONFIG:
        return inputs.read_containers(form, text, name, path.absolute(), server)
    if is_stream or path.suffix.lower() not in (".yaml", ".yml"):  # vLLM goes by the name
        remove_old_copies()
        return ServeCommand(["--config", _HELD], str(Path.cwd()), files={_HELD: text})
    return from_yaml(path)


def from_yaml(path: Path) -> ServeCommand:
    remove_old_copies()
    read_text(path, LARGEST_FILE)  # vLLM would call a missing file a fault of the command line
    return ServeCommand(["--config", str(path)], str(Path.cwd()))
