"""Describes a `vllm serve` command line."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field

from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.deployment.held_files import hold_as

_PATH = re.compile(r"""^/.*|(?<=[="])/[^"]*""")
_LONGEST_PATH = 4096

UNKNOWN_VALUE = "{} was left out, as its value is not known."


@dataclass(frozen=True)
class Allotment:
    """A platform gives the server at most this many GPUs on one node, or bytes of /dev/shm."""

    size: int
    source: str


@dataclass
class ServeCommand:
    arguments: list[str]
    """These follow `vllm serve`."""
    folder: str
    """The command runs in this folder, which relative paths depend on."""
    variables: dict[str, str] = field(default_factory=dict)
    own_variables: list[str] = field(default_factory=list)
    """The script reads these variables itself, so vLLM need not know them."""
    assumptions: list[str] = field(default_factory=list)
    """These notes say what had to be assumed in reading the script."""
    model: str | None = None
    """This folder replaces the model that the arguments name."""
    unset_variables: list[str] = field(default_factory=list)
    """Our environment has these variables, and the command takes them away."""
    unknown_variables: list[str] = field(default_factory=list)
    """The command sets these variables to values that are not known."""
    left_behind: list[str] = field(default_factory=list)
    """The script sets these variables of vLLM, and they do not reach the server."""
    image: str = ""
    mounts: dict[str, str] = field(default_factory=dict)
    """This gives the path on this machine of each path that is mounted in the container."""
    missing: dict[str, str] = field(default_factory=dict)
    """This has a sentence for each file of variables that could not be read, by its name."""
    cards: str | None = None
    """With this for CUDA_VISIBLE_DEVICES, a process on the host has the cards that it chooses."""
    trusts_code: bool = False
    """Whoever runs us has consented to running the code that the deployment names."""
    files: dict[str, str] = field(default_factory=dict)
    """The input itself holds these texts, by the paths that the command knows them by."""
    module: str = ""
    """The command runs this module with `python -m`, in place of `vllm serve`."""
    front_end: str = ""
    """This program runs the engine, so a flag that vLLM does not know may be the program's."""
    release: str = ""
    """The input installs this release of vLLM, whatever its image has."""
    gpus: Allotment | None = None
    shared_memory: Allotment | None = None

    def local(self, word: str) -> str:
        """Turns each path of the container in a word into the path here, if that exists."""

        def mapped(path: re.Match[str]) -> str:
            if path[0] in self.files:
                return str(hold_as(path[0].rpartition("/")[2], self.files[path[0]]))
            mount = path[0][:_LONGEST_PATH]
            while mount and mount not in self.mounts:
                mount = mount.rpartition("/")[0]
            if not mount:
                return path[0]
            here = self.mounts[mount] + path[0][len(mount) :]
            return here if os.path.exists(here) else path[0]  # noqa: PTH110

        return _PATH.sub(mapped, word) if self.mounts or self.files else word

    @property
    def local_arguments(self) -> list[str]:
        return list(map(self.local, self.arguments))

    def __str__(self) -> str:
        ours = [f"{name}={value}" for name, value in self.variables.items() if name[:5] == "VLLM_"]
        return shlex.join(hide_secrets([*ours, "vllm", "serve", *self.arguments]))
