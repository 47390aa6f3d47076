"""Chooses one of the servers that an input starts, or says which roles they have."""

from __future__ import annotations

import functools
import re
import textwrap

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.roles import NoServerChosen, Role, SeveralRoles
from pytest_vllm_guard.deployment.shell.programs import Server
from pytest_vllm_guard.deployment.shell.variables import joined

MOST_ROLES = 20
_HOW = "choose one with --server NUMBER, or in pytest with --guard-server"
_TWINS = "servers that differ only in port or rank"
_PLACE_IN_A_GROUP = re.compile(r"((?:--port|[-_]rank|_PORT)[=\0])\d+")


def choose(servers: list[Server], wanted: str | None, notes: list[str]) -> ServeCommand:
    """Servers are one if their arguments, image, variables of vLLM and allotments are the same."""
    alike: dict[str, list[Server]] = {}
    for server in servers:
        alike.setdefault(_identity(server), []).append(server)
    groups = dict(enumerate(alike.values(), 1))

    def merged(number: int) -> ServeCommand:
        which = (
            f"This verdict is of server {number} of {len(groups)}, at {groups[number][0].place}."
        )
        return _merged(groups[number], [which, *notes] if len(groups) > 1 else notes)

    chosen = [
        number
        for number, group in groups.items()
        if wanted in (None, str(number)) or any(wanted in _names(each) for each in group)
    ]
    if len(chosen) == 1:
        return merged(chosen[0])
    if wanted is not None:
        problem = f"{wanted[:80]!r} is not the number or the name of exactly one server"
        raise NoServerChosen(_listing(problem, groups))
    places = f"{groups[1][0].place} and {groups[2][0].place}{' and more' * (len(groups) > 2)}"
    message = _listing(f"there are several servers, at {places}", groups)
    by_role: dict[str, list[int]] = {}
    for number, identity in enumerate(alike, 1):
        by_role.setdefault(_PLACE_IN_A_GROUP.sub(r"\1", identity), []).append(number)
    if len(by_role) == 1:
        return _merged(groups[1], [f"It stands for {len(groups)} {_TWINS}.", *notes])
    if len(by_role) > MOST_ROLES:
        raise NoServerChosen(message)
    names, roles = _names_of({each[0]: groups[each[0]] for each in by_role.values()}), []
    for first, *twins in by_role.values():
        place = ", and ".join(dict.fromkeys(each.place for each in groups[first][:3]))
        place += f", for {len(twins) + 1} {_TWINS}" * bool(twins)
        roles.append(Role(first, names[first], place, functools.partial(merged, first)))
    raise SeveralRoles(message, roles)


def _identity(server: Server) -> str:
    if isinstance(command := server.command, SetupError):
        return str(command)
    ours = sorted(f"{k}={v}" for k, v in command.variables.items() if k.startswith("VLLM_"))
    paths = (*sorted(command.mounts.items()), *sorted(command.files.items()))
    given = [each and each.size for each in (command.gpus, command.shared_memory)]
    rest = command.image, command.release, paths, given, sorted(command.missing)
    return "\0".join([*command.arguments, "", *ours, repr(rest)])


def _names(server: Server) -> list[str]:
    return list(filter(None, [server.name, *server.name.split("/")]))


def _names_of(groups: dict[int, list[Server]]) -> dict[int, str]:
    """A name is made of the parts that not all roles share, such as `decode` of `llm/decode`."""
    parts = {number: group[0].name.split("/") for number, group in groups.items()}
    shared = set.intersection(*map(set, parts.values()))
    names = {
        number: re.sub(r"[^\w.]+", "-", "-".join(it for it in each if it not in shared), flags=re.A)
        for number, each in parts.items()
    }
    names = {number: name[-60:].strip(".-") for number, name in names.items()}
    if len({name.lower() for name in names.values() if name}) < len(names):
        return {number: f"{name or 'server'}-{number}" for number, name in names.items()}
    return names


def _listing(problem: str, groups: dict[int, list[Server]]) -> str:
    lines = [
        f"  {number}. {first.place}: {textwrap.shorten(str(first.command)[:1000], 200)}"
        for number, (first, *_) in list(groups.items())[:MOST_ROLES]
    ]
    lines += [f"  and {len(groups) - MOST_ROLES} more"] if len(groups) > MOST_ROLES else []
    return "\n".join([f"{problem}; {_HOW}:", *lines])


def _merged(servers: list[Server], more_notes: list[str]) -> ServeCommand:
    if isinstance(first := servers[0].command, SetupError):
        raise first
    commands = [each.command for each in servers if isinstance(each.command, ServeCommand)]
    notes = [note for each in commands for note in each.assumptions]
    if any((each.folder, each.variables) != (first.folder, first.variables) for each in commands):
        notes.append(f"Of the server's starts, the one at {servers[0].place} was taken.")
    first.assumptions = [*joined(notes), *more_notes]
    return first
