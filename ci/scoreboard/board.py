"""Reads the scoreboard's bugs, and the numbers that were drawn and set aside."""

from __future__ import annotations

import hashlib
import json
import re
import tarfile
from pathlib import Path
from typing import Any, Literal

import msgspec

from ci.maintain.suite_runs import source_distribution_of
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.datatypes import model_configs

FOLDER = Path(__file__).parent
SIZE = 60
RELEASES = ("0.17.1", "0.21.0", "0.26.0", "0.30.0", "0.36.0")

Kind = Literal[
    "a start",
    "the engine's state",
    "numbers",
    "a valid request",
    "a parser",
    "an invalid request",
    "speed or metrics",
]
Reason = Literal["no_bug", "other_hardware", "no_server", "no_release", "duplicate"]


class Bug(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    title: str
    kind: Kind
    trigger: str
    effect: str
    bad: str
    """This is the last of RELEASES that has it. The next is its good release."""
    cause: str
    """This says where the bad release's source has it, and what the good one changed."""
    command: str
    """It runs in the folder that has `files`, and vLLM's own chat templates in `examples`."""
    files: dict[str, str | dict[str, Any]]
    """A table becomes JSON. Its `base` names one of our small models, which it changes."""
    gpu: str = "h100"

    @property
    def good(self) -> str:
        return RELEASES[RELEASES.index(self.bad) + 1]

    def write(self, folder: Path) -> Path:
        """Returns the deployment's script."""
        for name, contents in {**self.files, "serve.sh": self.command}.items():
            if isinstance(contents, dict):
                base = getattr(model_configs, contents["base"]) if "base" in contents else {}
                contents = json.dumps(base | {k: v for k, v in contents.items() if k != "base"})
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(contents)
        for name in re.findall(r"examples/\S+\.jinja", self.command):
            with tarfile.open(source_distribution_of(f"vllm-{self.good}")) as archive:
                template = archive.extractfile(f"vllm-{self.good}/{name}")
                assert template
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(template.read())
        return folder / "serve.sh"


def place_of(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()


def bugs() -> dict[int, Bug]:
    found = {int(path.stem): read_toml(path) for path in FOLDER.glob("bugs/*.toml")}
    return {n: msgspec.convert(found[n], Bug) for n in sorted(found, key=place_of)}


def set_aside() -> dict[int, Reason]:
    groups = msgspec.convert(read_toml(FOLDER / "set_aside.toml"), dict[Reason, dict[str, str]])
    return {int(number): reason for reason, own in groups.items() for number in own}
