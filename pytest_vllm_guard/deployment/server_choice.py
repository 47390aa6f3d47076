"""Chooses one of the servers that an input starts, or lists them for the user to choose."""

from __future__ import annotations

import textwrap

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.shell.programs import Server
from pytest_vllm_guard.deployment.shell.variables import joined

_MOST_LISTED = 20
_HOW = "choose one with --server NUMBER, or in pytest with --guard-server"


class NoServerChosen(SetupError):
    """The input has servers, and the user must say which is meant."""


def choose(servers: list[Server], wanted: str | None) -> ServeCommand:
    """Servers are one if their arguments, image, variables of vLLM and allotments are the same."""
    alike: dict[object, list[Server]] = {}
    for server in servers:
        alike.setdefault(_identity(server), []).append(server)
    groups = list(alike.values())
    chosen = [
        group
        for number, group in enumerate(groups, 1)
        if wanted in (None, str(number)) or any(wanted in _names(each) for each in group)
    ]
    if len(chosen) == 1:
        command = _merged(chosen[0])
        if len(groups) > 1:
            note = f"Of {len(groups)} servers, only that at {chosen[0][0].place} was judged."
            command.assumptions.append(note)
        return command
    places = " and ".join(group[0].place for group in groups[:2])
    problem = f"there are several servers, at {places}{' and more' if len(groups) > 2 else ''}"
    if wanted is not None:
        problem = f"{wanted[:80]!r} is not the number or the name of exactly one server"
    lines = [_line(number, group[0]) for number, group in enumerate(groups[:_MOST_LISTED], 1)]
    lines += [f"  and {len(groups) - _MOST_LISTED} more"] if len(groups) > _MOST_LISTED else []
    raise NoServerChosen("\n".join([f"{problem}; {_HOW}:", *lines]))


def _identity(server: Server) -> object:
    if isinstance(command := server.command, SetupError):
        return str(command)
    ours = sorted(each for each in command.variables.items() if each[0].startswith("VLLM_"))
    paths = (*sorted(command.mounts.items()), *sorted(command.files.items()))
    given = (each and each.size for each in (command.gpus, command.shared_memory))
    return (*command.arguments, command.image, *ours, *paths, *given)


def _names(server: Server) -> list[str]:
    return list(filter(None, [server.name, *server.name.split("/")]))


def _line(number: int, server: Server) -> str:
    return f"  {number}. {server.place}: {textwrap.shorten(str(server.command)[:1000], 200)}"


def _merged(servers: list[Server]) -> ServeCommand:
    if isinstance(first := servers[0].command, SetupError):
        raise first
    commands = [each.command for each in servers if isinstance(each.command, ServeCommand)]
    notes = [note for each in commands for note in each.assumptions]
    if any((each.folder, each.variables) != (first.folder, first.variables) for each in commands):
        notes.append(f"Of the server's starts, the one at {servers[0].place} was taken.")
    first.assumptions = list(joined(notes))
    return first
