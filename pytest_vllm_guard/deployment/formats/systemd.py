"""Finds what a systemd unit runs. No parser of INI files keeps a key that is given twice."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_guard.deployment import variable_files
from pytest_vllm_guard.deployment.container import Container, Unknown
from pytest_vllm_guard.deployment.formats.interpolation import split
from pytest_vllm_guard.deployment.limits import limit_length
from pytest_vllm_guard.deployment.shell.grammar import STRAY_SPACE, stray_space
from pytest_vllm_guard.deployment.texts import text_of

_VARIABLE = re.compile(r"\$\$|\$\{(\w+)\}")
_Settings = dict[str, list[tuple[str, str]]]
"""This has each value of a key, with its place."""


def containers_in(text: str, name: str, folder: Path, unknown: Unknown) -> Iterator[Container]:
    settings: _Settings = {}
    _read(text, name, settings)
    for drop_in in sorted((folder / f"{Path(name).name}.d").glob("*.conf")):
        _read(text_of(drop_in), str(drop_in), settings)

    def specified(value: str) -> str:
        return re.sub(r"%([%a-zA-Z])", lambda each: _specifier(each[1], unknown), value)

    for line, place in settings.get("ExecStart", []):
        service = Container(place, Path(name).stem)
        for value, at in settings.get("Environment", []):
            pairs = (specified(each).partition("=") for each in split(value, at))
            for key, equals, given in pairs:
                if equals:
                    service.variables[key] = given
                else:
                    service.notes.append(f"systemd ignores a word at {at}, for lack of quotes.")
        for value, _ in settings.get("EnvironmentFile", []):
            _add_file(service, value, folder)
        for value, _ in settings.get("UnsetEnvironment", []):
            service.variables = {
                k: v for k, v in service.variables.items() if k not in value.split()
            }
        for value, _ in settings.get("WorkingDirectory", []):
            service.folder = value.removeprefix("-")
        command = line.lstrip("-@:+!")
        prefixes, words = line[: -len(command)], list(map(specified, split(command, place)))
        words = words[:1] + words[2 if "@" in prefixes else 1 :]
        service.entrypoint = words if ":" in prefixes else _expanded(words, service, unknown)
        yield service


def _read(text: str, name: str, settings: _Settings) -> None:
    section, joined, place = "", "", ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.lstrip().startswith(("#", ";")):
            continue
        place = place if joined else f"{name}:{number}"
        joined += line
        if joined.lstrip().startswith(("ExecStart", "Environment")) and STRAY_SPACE.search(line):
            raise stray_space(f"{name}:{number}")
        if line.endswith("\\"):
            joined = f"{joined[:-1]} "
            continue
        key, equals, value = (each.strip() for each in joined.partition("="))
        section, joined = key if key.startswith("[") else section, ""
        if section == "[Service]" and equals:  # an empty value resets the list
            settings[key] = [*settings.get(key, []), (value, place)] if value else []


def _specifier(letter: str, unknown: Unknown) -> str:
    return "%" if letter == "%" else unknown(f"only systemd knows %{letter}")


def _add_file(service: Container, value: str, folder: Path) -> None:
    name = value.removeprefix("-")
    path = variable_files.first_file(name, [folder])
    if not path and (path := variable_files.first_file(Path(name).name, [folder])):
        service.notes.append(f"{path} was taken for {name}.")
    if not path:
        service.lack(name)
    for key, text in variable_files.systemd_settings(path) if path else ():
        if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            service.variables[key] = text
        else:
            service.notes.append(f"systemd ignores `{key[:80]}` in {name}, which is not a name.")


def _expanded(words: list[str], service: Container, unknown: Unknown) -> list[str]:
    length = 0

    def value_of(name: str | None) -> str:
        nonlocal length
        if name is None:
            return "$"
        service.own_variables.add(name)
        if name not in service.variables and name in os.environ:
            service.notes.append(f"${name} was taken from this shell.")
        value = service.variables.get(name, os.environ.get(name))
        length += len(value or "")
        limit_length(length)
        return unknown(f"${name} is not set") if value is None else value

    expanded = []
    for word in words:
        if re.fullmatch(r"\$\w+", word):  # only this form is split into words
            expanded += split(value_of(word[1:]), service.place)
        else:
            expanded.append(_VARIABLE.sub(lambda each: value_of(each[1]), word))
    return expanded
