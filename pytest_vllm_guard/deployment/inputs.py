"""Finds the servers that an input starts, by reading it. Nothing of it is executed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.formats import detection
from pytest_vllm_guard.deployment.held_files import remove_old_copies
from pytest_vllm_guard.deployment.launchers import FORMS
from pytest_vllm_guard.deployment.roles import NoServerChosen
from pytest_vllm_guard.deployment.server_choice import MOST_ROLES, choose
from pytest_vllm_guard.deployment.shell import slurm
from pytest_vllm_guard.deployment.shell.reader import Reader

# Each pair says whether conditions are evaluated, and whether a script's scripts are read.
_ATTEMPTS = ((True, False), (True, True), (False, True))
_MOST_DEAD_ENDS = 3


def read_script(text: str, name: str, path: Path, server: str | None) -> ServeCommand:
    def start(reader: Reader) -> None:
        reader.programs.job_gpus = slurm.gpus_of_job(text)
        reader.read(text, name)

    return _read(start, path, f"{name} starts no vLLM server when it is given no arguments", server)


def read_words(words: list[str], name: str, server: str | None) -> ServeCommand:
    def start(reader: Reader) -> None:
        reader.variables.place = "the command line"
        reader.programs.start(words, ())

    return _read(start, Path.cwd() / "-", f"{name} starts no vLLM server", server)


def read_containers(
    form: detection.Format, text: str, name: str, path: Path, server: str | None
) -> ServeCommand:
    module = importlib.import_module(f"{detection.__package__}.{form.name.lower()}")

    def start(reader: Reader) -> None:
        for container in module.containers_in(text, name, path.parent, reader.variables.unknown):
            reader.programs.contain(container)

    try:
        return _read(start, path, f"{name} starts no vLLM server", server, _ATTEMPTS[1:])
    except SetupError as error:
        if not isinstance(error, NoServerChosen) and detection.GIVE_THE_POD not in str(error):
            detection.refuse_template(text, name)
        raise


def _read(
    start: Callable[[Reader], None],
    path: Path,
    problem: str,
    server: str | None,
    attempts: tuple[tuple[bool, bool], ...] = _ATTEMPTS,
) -> ServeCommand:
    remove_old_copies()
    for evaluates, follows_scripts in attempts:
        start(reader := Reader(path, evaluates, follows_scripts))
        dead_ends = {hide_in_text(each.text): each for each in reader.programs.dead_ends}
        if reader.programs.servers:
            doubtful = [text for text, each in dead_ends.items() if each.hints_at_vllm]
            notes = [f"There may be another server: {each}." for each in doubtful[:MOST_ROLES]]
            return choose(reader.programs.servers, server, notes)
    if dead_ends:
        lines = sorted(dead_ends, key=lambda each: "vllm" not in each.lower())
        raise SetupError(
            f"{problem}, as far as can be read:"
            + "".join(f"\n  {each}" for each in lines[:_MOST_DEAD_ENDS])
        )
    raise SetupError(f"{problem}; {FORMS}")
