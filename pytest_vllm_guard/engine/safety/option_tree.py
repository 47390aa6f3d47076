"""Walks vLLM's parsed options, down into the settings that a JSON flag holds."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]
    """The option's name comes first, and then each key below it."""
    owner: MutableMapping[str, Any]

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def value(self) -> Any:
        return self.owner[self.key]

    def change(self, value: Any) -> None:
        self.owner[self.key] = value

    def __str__(self) -> str:
        return ".".join((f"--{self.path[0].replace('_', '-')}", *self.path[1:]))


def settings_in(options: argparse.Namespace) -> Iterator[Setting]:
    """Yields each setting that has a value, before those that it holds."""
    return _below(options, ())


def _below(value: Any, path: tuple[str, ...]) -> Iterator[Setting]:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_instance or isinstance(value, argparse.Namespace):
        value = getattr(value, "__dict__", None)
    if isinstance(value, list):
        for each in value:
            yield from _below(each, path)
    elif isinstance(value, dict):
        for key, each in list(value.items()):
            if isinstance(key, str) and each is not None:
                yield Setting((*path, key), value)
                yield from _below(value[key], (*path, key))
