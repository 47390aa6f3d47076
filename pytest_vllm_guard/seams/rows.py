"""Reads the table. Its files have sections such as `[patch.machine]`, with a row on each line."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_vllm_guard.core.toml import read_toml


@dataclass(frozen=True)
class Seam:
    id: str
    form: Literal["patch", "name", "message"]
    kind: Literal["machine", "observer", "substitute"]
    """A substitute replaces code under test, so a result names it."""
    at: str | list[str]
    """This is `module:attribute`, or the file of a message. Of several, one must exist."""
    why: str
    names: Sequence[str] = ()
    """The row is of these attributes of `at`, which must all exist."""
    takes: Sequence[str] = ()
    """We rely on these parameters of `at`."""
    releases: str = ""
    """Only releases that meet this requirement, such as `vllm>=0.26`, must have the target."""
    pattern: str = ""
    sample: str = ""
    """This real message matches `pattern`."""
    source: str = ""
    """The file of a message holds this text."""

    @property
    def places(self) -> list[str]:
        return [self.at] if isinstance(self.at, str) else self.at

    @property
    def is_required(self) -> bool:
        if not self.releases:
            return True
        from importlib import metadata

        from packaging.requirements import Requirement

        from pytest_vllm_guard.core.installed import versions

        wanted = Requirement(self.releases)
        if version := versions().get(wanted.name):  # each forked test inherits these
            return wanted.specifier.contains(version, prereleases=True)
        found = metadata.distributions(name=wanted.name)
        return any(wanted.specifier.contains(each.version, prereleases=True) for each in found)


@functools.cache
def table() -> dict[str, Seam]:
    """A row's id is its file's name and its key, such as `torch.allocator`."""
    return {
        f"{path.stem}.{key}": Seam(f"{path.stem}.{key}", form, kind, **fields)  # type: ignore[arg-type]
        for path in sorted(Path(__file__).with_name("table").glob("*.toml"))
        for form, kinds in read_toml(path).items()
        for kind, rows in kinds.items()
        for key, fields in rows.items()
    }


def pattern(seam_id: str) -> re.Pattern[str]:
    return re.compile(table()[seam_id].pattern)
