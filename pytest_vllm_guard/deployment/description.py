"""Describes a `vllm serve` command line, and what the installed vLLM makes of it."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.deployment.held_files import hold_as
from pytest_vllm_guard.deployment.manifest import Rehearsal

GIB = 1 << 30
MISSING = "missing "
"""The subject of a judgement begins so if it is of a file that this machine lacks."""
NO_TOKENIZER, NO_CODE = f"{MISSING}tokenizer", f"{MISSING}remote code"
_PATH = re.compile(r"""^/.*|(?<=[="])/[^"]*""")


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
    gpus: Allotment | None = None
    shared_memory: Allotment | None = None

    def local(self, word: str) -> str:
        """Turns each path of the container in a word into the path here, if that exists."""

        def mapped(path: re.Match[str]) -> str:
            if path[0] in self.files:
                return str(hold_as(path[0].rpartition("/")[2], self.files[path[0]]))
            above = (each for each in self.mounts if f"{path[0]}/".startswith(f"{each}/"))
            if (mount := max(above, key=len, default=None)) is None:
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


@dataclass(frozen=True)
class Judgement:
    """Holds the result of checking one flag, one variable or one stage of a start."""

    subject: str
    outcome: Literal["passed", "failed", "not_checked"]
    text: str = ""


@dataclass(frozen=True)
class LayerKind:
    """Describes layers whose attention is alike. The head counts are for one rank."""

    name: str
    backend: str
    is_plain: bool = False
    """Plain attention is causal, over keys and values, with at most a window and a soft cap."""
    query_heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    window: int | None = None
    """A query sees this many keys before its own."""
    soft_cap: float | None = None
    has_only_sinks: bool = False
    """It would be plain, but for its sinks."""
    form: str = ""
    """This is `mla` or a RecurrentCase's layer, if those families know such a layer."""
    key_size: int = 0
    value_size: int = 0
    """A layer that has a `form` has heads of these sizes."""

    @property
    def can_be_swept(self) -> bool:
        return self.is_plain or self.has_only_sinks or bool(self.form)


@dataclass(frozen=True)
class MemoryEstimate:
    """Sizes are in GiB, for the fullest GPU."""

    usable: float
    weights: float
    overhead: float
    kv_available: float
    kv_needed: float
    """One request of `max_model_len` tokens needs this much."""
    longest_length: int
    unknowns: list[str] = field(default_factory=list)
    """These also take memory, and only a start can tell how much."""


@dataclass
class Deployment:
    """docs/run-record.md describes the fields."""

    command: str
    gpu_class: str = ""
    judgements: list[Judgement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    layers: list[LayerKind] = field(default_factory=list)
    memory: MemoryEstimate | None = None
    flag_defaults: dict[str, str] = field(default_factory=dict)
    known_variables: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rehearsal: Rehearsal | None = None
    unexercised: list[str] = field(default_factory=list)
    """vLLM parsed these flags, and nothing that ran acted on them."""

    @property
    def flags(self) -> list[str]:
        """These are all the flags that vLLM's parser took."""
        passed = [each.subject for each in self.those("passed") if each.subject.startswith("-")]
        return passed + self.unexercised

    def those(self, outcome: str) -> list[Judgement]:
        return [each for each in self.judgements if each.outcome == outcome]
