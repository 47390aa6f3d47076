"""Describes a process with an environment of its own, whichever file or command starts it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_guard.deployment.allotments import Devices
from pytest_vllm_guard.deployment.description import Allotment

Unknown = Callable[[str], str]
"""Given the reason, this returns the text that stands for a value that is not known."""

VLLMS_IMAGE = re.compile(r"(^|/)vllm-openai([:@]|$)")


@dataclass(frozen=True)
class Refusal:
    """Says where a server may have been, and why its command cannot be known."""

    text: str
    is_a_server: bool = False
    """It runs vLLM. Otherwise it may run anything."""
    hints_at_vllm: bool = False
    """Something in it is named after vLLM, so it is worth a note beside another server."""


@dataclass
class Container:
    """A systemd service is one too, though it has no image."""

    place: str
    name: str = ""
    image: str = ""
    release: str = ""
    entrypoint: list[str] | None = None
    """This is None if the image's own is used."""
    arguments: list[str] = field(default_factory=list)
    added_arguments: list[str] = field(default_factory=list)
    """The platform puts these behind the server's own, even inside a script."""
    variables: dict[str, str] = field(default_factory=dict)
    own_variables: set[str] = field(default_factory=set)
    """The file put these variables into other values."""
    inherits_variables: bool = False
    folder: str = ""
    mounts: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """The input itself holds these texts, by their paths in the container."""
    notes: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    devices: Devices | None = None
    shared_memory: Allotment | None = None
    downloads: dict[str, str] = field(default_factory=dict)
    """The platform fetches each of these models from the hub to its path, as `name:revision`."""
    refusal: Refusal | None = None

    def mount(self, source: str, target: str, folder: str | Path) -> None:
        here = os.path.normpath(Path(folder, os.path.expanduser(source)))  # noqa: PTH111
        self.mounts[posixpath.normpath(target)] = here

    def bind(self, volume: str, folder: str | Path) -> None:
        """Takes `source:target:options`. A named volume is on the server's machine alone."""
        source, _, target = volume.partition(":")
        if target and source.startswith(("/", ".", "~")) and "\0" not in volume:
            self.mount(source, target.partition(":")[0], folder)

    def lack(self, name: str, where: str = "on this machine") -> None:
        self.missing[name] = f"{name} is not {where}, so the variables that it sets are not known."


def names_vllm(name: str) -> bool:
    return "vllm" in name.lower().replace("vllm-guard", "")
