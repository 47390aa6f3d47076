"""Follows a command into whatever it starts: a server, another shell, a script or a container."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import entrypoints, launchers, other_programs, texts
from pytest_vllm_guard.deployment.container import Container, Refusal, names_vllm
from pytest_vllm_guard.deployment.description import Allotment, ServeCommand
from pytest_vllm_guard.deployment.shell import slurm
from pytest_vllm_guard.deployment.shell.container_commands import container_of
from pytest_vllm_guard.deployment.shell.flow import LOOP, SUBSHELL, Flow
from pytest_vllm_guard.deployment.shell.servers import place_in, server_in
from pytest_vllm_guard.deployment.shell.variables import (
    ARGUMENTS,
    FOLDER,
    ISOLATED,
    UNKNOWN,
    Variable,
    is_known,
    joined,
)
from pytest_vllm_guard.deployment.variable_files import first_file

_SHELL = re.compile(r"(\S*/)?(ba|da|a)?sh")
_SHELLS_OPTION = re.compile(r"[-+][a-zA-Z]+|--(login|noprofile|norc|posix)|--|pipefail|errexit")
_SCRIPT = re.compile(r"[^=]*\.(sh|bash|sbatch|slurm)|[^=]*entrypoint")
_MAY_SERVE = re.compile(rf"vllm|\$[{{]?[@*0-9]|\.sh\b|entrypoint|{other_programs.MAY_NAME_ONE}")
_ONLY_STARTS_RAY = "/multi-node-serving.sh"  # it is in vLLM's image
_MOST_IN_FRONT = 100


@dataclass(frozen=True)
class Server:
    place: str
    name: str
    command: ServeCommand | SetupError
    """An error is raised only if this server is the one that is chosen."""


class Programs:
    def __init__(self, flow: Flow, input_folder: Path, follows_scripts: bool) -> None:
        self.servers: list[Server] = []
        self.dead_ends: list[Refusal] = []
        self.written: dict[str, str] = {}
        """This says where the script may have written a file, by the file's name."""
        self.job_gpus: Allotment | None = None
        """Slurm gives these to the job, or to the step that is being read."""
        self._flow, self._variables = flow, flow.variables
        self._input_folder, self._follows_scripts = input_folder, follows_scripts
        self._container: Container | None = None
        self._outer_folder = ""

    def start(self, words: list[str], doubts: Sequence[str]) -> bool:
        """Returns whether the command starts a server."""
        count, of_the_job = len(self.servers), self.job_gpus
        if launchers.may_launch(words):
            server_at = launchers.start_of_server(words)
            for index in range(min(server_at, _MOST_IN_FRONT)):
                self.job_gpus = slurm.gpus_of_step(words[: index + 1], of_the_job)
                if self._follow(words[:index], words[index:], doubts):
                    break
            else:
                if server_at < len(words):
                    self._serve(words, doubts)
                elif refusal := other_programs.refusal_of(self._variables.place, words):
                    self.dead_ends.append(refusal)
                elif self._follows_scripts:
                    self._look_for_an_engine(words)
        self.job_gpus = of_the_job
        return len(self.servers) > count

    def contain(self, container: Container, doubts: Sequence[str] = ()) -> None:
        variables = self._variables
        variables.place = container.place
        given = [*(container.entrypoint or ()), *container.arguments, *container.variables.values()]
        variables.spend(0, sum(map(len, given)))
        words = [] if container.refusal else entrypoints.command_of(container)
        if not words:
            self._refuse(container, container.refusal or entrypoints.dead_end(container))
            return
        names = len(variables.table)
        outside = self._container, self._outer_folder, variables.notes, variables.read
        self._container, self._outer_folder = container, self._variables.folder
        with self._flow.block(SUBSHELL):
            self._enter(container)
            variables.note(*doubts, *container.notes)
            self.start(words, ())
        self._container, self._outer_folder, variables.notes, variables.read = outside
        while len(variables.table) > names:  # each later container would walk through them
            variables.table.popitem()

    def text_of(self, name: str) -> tuple[str, Path] | None:
        """Finds a file that a script names, through the mounts if it runs in a container."""
        if container := self._container:
            path = posixpath.normpath(posixpath.join(self._variables.folder, name))
            if path in container.files:
                return texts.checked(container.files[path], path), Path(path)
            if (here := ServeCommand([], "", mounts=container.mounts).local(path)) != path:
                name = here
            elif container.image and not container.inherits_variables:
                return None
        found = first_file(name, [self._variables.folder, self._input_folder])
        return (texts.text_of(found), found) if found else None

    def _refuse(self, container: Container, refusal: Refusal) -> None:
        if refusal.is_a_server:
            self.servers.append(Server(container.place, container.name, SetupError(refusal.text)))
        else:
            self.dead_ends.append(refusal)

    def _look_for_an_engine(self, words: list[str]) -> None:
        script = next((each for each in words if each.endswith(".py")), None)
        if script and all(map(is_known, words)):
            with contextlib.suppress(SetupError):  # a script that cannot be read tells nothing
                text, _ = self.text_of(script) or ("", None)
                self._variables.spend(1, len(text))
                if other_programs.builds_an_engine(text):
                    advice = other_programs.advice_on_a_script(words)
                    self.dead_ends.append(Refusal(f"{script} {advice}"))

    def _follow(self, front: list[str], words: list[str], doubts: Sequence[str]) -> bool:
        """Returns whether the words, which the front launches, need no more reading."""
        variables, count = self._variables, len(self.servers)
        is_shell = bool(_SHELL.fullmatch(words[0]))
        folders: list[str | Path] = [self._variables.folder, self._input_folder]
        if not (is_shell or _SCRIPT.fullmatch(words[0]) or launchers.is_container_tool(words[0])):
            return False
        with self._flow.block(SUBSHELL):
            for name, text in launchers.assignments_in(front).items():
                variables[name] = Variable((text,), (), True, variables.place)
            doubts = joined(doubts, launchers.notes_on(front))
            if container := container_of(words, variables, folders):
                self.contain(container, doubts)
                return True
            first = 1 if is_shell else 0
            while is_shell and first < len(words) and _SHELLS_OPTION.fullmatch(words[first]):
                first += 1
            if first == len(words) or launchers.is_container_tool(words[0]):
                return False
            if any(re.fullmatch(r"-[a-z]*c[a-z]*", each) for each in words[1:first]):
                self._run_code(words[first], words[first + 1 :], doubts)
                return True
            if self._container or self._follows_scripts:
                self._run_script(words[first], words[first + 1 :], doubts)
        return len(self.servers) > count

    def _run_code(self, code: str, words: list[str], doubts: Sequence[str]) -> None:
        place = self._variables.place
        if UNKNOWN.fullmatch(code):
            why = self._variables.reason(code)  # it quotes the variable or the command
            self.dead_ends.append(Refusal(f"{place}: {why}", hints_at_vllm=names_vllm(why)))
        elif _MAY_SERVE.search(code) and (self._container or "vllm" in " ".join([code, *words])):
            self._new_shell(words[1:], doubts, words[0] if words else "sh")
            self._flow.read(code, f"{place}, command")
            if words[1:2] and not re.search(r"\$\{?[@*0-9]", code) and self.servers:
                self._note_lost_words(place)

    def _note_lost_words(self, place: str) -> None:
        if isinstance(command := self.servers[-1].command, ServeCommand):
            note = f"The words after the shell's command at {place} do not reach the server."
            command.assumptions.append(note)

    def _run_script(self, name: str, words: list[str], doubts: Sequence[str]) -> None:
        variables = self._variables
        found = self.text_of(name)
        shown = UNKNOWN.sub("...", name)[:200]
        if not found and (found := self._namesake(posixpath.basename(name))):
            doubts = joined(doubts, [f"{found[1]} was taken for the script {shown}."])
        if not found:
            text = f"{variables.place} runs {shown}, which is not on this machine; give that script"
            hints = names_vllm(shown) and not shown.endswith(_ONLY_STARTS_RAY)
            self.dead_ends.append(Refusal(text, hints_at_vllm=hints))
        elif str(found[1]) not in self._flow.inside and _MAY_SERVE.search(found[0]):
            self._new_shell(words, doubts, str(found[1].absolute()))
            with self._flow.block(None, str(found[1])):
                self._flow.read(found[0], name)

    def _namesake(self, name: str) -> tuple[str, Path] | None:
        """A script is often copied before it is run, out of a ConfigMap or into an image."""
        for path in self._container.files if self._container else ():
            self._variables.spend(0, len(path))
            if posixpath.basename(path) == name:
                return self.text_of(path)
        beside = first_file(name, [self._input_folder])
        return (texts.text_of(beside), beside) if beside else None

    def _new_shell(self, arguments: list[str], doubts: Sequence[str], script: str) -> None:
        variables = self._variables
        for name, each in list(variables.table.items()):
            is_kept = name in (FOLDER, ISOLATED, "PWD") or (
                each.is_exported and name.isidentifier()
            )
            if not is_kept:
                variables[name] = Variable(doubts=each.doubts, place=each.place)
        variables.set(ARGUMENTS, arguments)
        variables["0"] = variables["BASH_SOURCE"] = Variable((script,))
        variables.note(*doubts)

    def _enter(self, container: Container) -> None:
        variables, place = self._variables, container.place
        for name, each in list(variables.table.items()):
            if name in (FOLDER, "PWD") or not each.place:
                continue
            if not (container.inherits_variables and each.is_exported):
                variables[name] = Variable()
                if name.startswith("VLLM_") and each.words and name not in variables.read:
                    variables[name] = replace(each, is_exported=False)  # so that it is named
        if not container.inherits_variables:
            variables.set(ISOLATED, ["on"])
        variables.read = set(container.own_variables)
        for name, text in container.variables.items():
            doubts: tuple[str, ...] = ()
            if not is_known(text) and name in os.environ and name != "HOSTNAME":
                text, doubts = os.environ[name], (f"${name} was taken from this shell.",)
            variables[name] = Variable((text,), doubts, True, place)
        if container.folder:
            for name in (FOLDER, "PWD"):
                variables.set(name, [posixpath.join(self._variables.folder, container.folder)])

    def _serve(self, words: list[str], doubts: Sequence[str]) -> None:
        place, container = self._variables.place, self._container
        name = container.name if container and is_known(container.name) else ""
        try:
            command = server_in(words, doubts, self._variables, self.written)
        except SetupError as error:
            self.servers.append(Server(place, name, error))
            return
        # Docker's daemon is outside the job. Only some clusters keep a job from others' cards.
        if command.cards is None and (container is None or container.inherits_variables):
            command.gpus = self.job_gpus
        if container:
            place_in(container, command, self._outer_folder)
        if LOOP in self._flow.inside:
            command.assumptions.append(f"Of the loop at {place}, one round was read.")
        self.servers.append(Server(place, name, command))
