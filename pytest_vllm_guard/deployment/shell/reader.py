"""Reads a script's commands: bash's own change its variables, and others may start a server."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tree_sitter import Node

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.limits import EXPANDED
from pytest_vllm_guard.deployment.shell.assignments import Assignment, declare, follow
from pytest_vllm_guard.deployment.shell.expansion import Expansion
from pytest_vllm_guard.deployment.shell.flow import CONDITION, FUNCTION, LOOP, Flow
from pytest_vllm_guard.deployment.shell.grammar import STRAY_SPACE, Source, stray_space
from pytest_vllm_guard.deployment.shell.programs import Programs
from pytest_vllm_guard.deployment.shell.variables import (
    ARGUMENTS,
    FOLDER,
    Variable,
    is_known,
    joined,
)

# A program cannot change the shell that runs it. These commands are bash's own, and can.
_BUILTINS = re.compile(
    r"alias|bind|builtin|coproc|declare|enable|export|fc|getopts|let|local|mapfile|popd|pushd|"
    r"read|readarray|readonly|set|shift|shopt|typeset|unset|printf -v.*|wait -p.*|"
    r"trap .* (?!(SIG)?(EXIT|ERR|HUP|INT|QUIT|TERM)$)\D\S*|command (?!-[vV] |\S*(vllm|python)).*",
    re.DOTALL,
)
_MISTAKEN = re.compile(r"\w+\+?=|[{!]$|(if|for|while|until|case)$")
_OF_A_SERVER = re.compile(r"vllm\b.*(serve|--)|(docker|podman|apptainer) ", re.DOTALL)
_SERVER_FIRST = re.compile(r"(exec )?vllm serve ")
_ACTIVATION = re.compile(r"/activate$|/etc/profile\.d/(conda|mamba)\.sh$")


class Reader(Flow):
    def __init__(self, script: Path, evaluates: bool, follows_scripts: bool) -> None:
        super().__init__(evaluates)
        self.programs = Programs(self, script.parent, follows_scripts)
        self._script = script
        self._functions: list[tuple[Source, Node]] = []
        self._was_inert = False
        """The last command could change nothing, as in `echo >&2 words`."""
        here = str(Path.cwd())
        first = {"0": str(script), "BASH_SOURCE": str(script), "PWD": here, FOLDER: here}
        self.variables.table.update({name: Variable((text,)) for name, text in first.items()})
        self.variables.table[ARGUMENTS] = Variable(())

    def _aside(self, source: Source, node: Node) -> None:
        for each in node.named_children:
            if each.type != "heredoc_content":
                self.variables.forget_what_is_set(source.text_of(each))
        targets = node.children_by_field_name("destination")
        if targets and ">" in source.text_of(node):
            self._may_write([source.text_of(targets[0]).strip("\"'")])
        is_argument = not node.type.endswith(("_redirect", "_body", "file_descriptor"))
        if (len(targets) > 1 or is_argument) and not self._was_inert:
            place = source.place(node.start_byte)
            raise SetupError(f"{place} has words after a redirection; put them before it")

    def _simple(self, source: Source, node: Node) -> None:
        variables, kind, children = self.variables, node.type, node.children
        self._was_inert = False
        if kind == "function_definition":
            variables.set(
                f"{source.text_of(node.named_children[0])}()", [str(len(self._functions))]
            )
            self._functions.append((source, node))
        elif kind == "declaration_command":
            if not declare(node, source, variables, self._is_in_function()):
                self._leave_out(children[0].type)
        else:
            self._command(source, [node] if kind == "variable_assignment" else children)

    def _command(self, source: Source, nodes: list[Node]) -> None:
        variables, expansion = self.variables, Expansion(source, self.variables)
        front = [each for each in nodes if each.type == "variable_assignment"]
        asides = [each for each in nodes if each.type.endswith("_redirect")]
        rest = [each for each in nodes if not each.type.endswith(("_assignment", "_redirect"))]
        words = expansion.words(rest[0].start_byte, rest[-1].end_byte) if rest else []
        if words[:1] == ["time"]:  # the grammar takes it for a program
            words = words[2 if words[1:2] == ["-p"] else 1 :]
        if rest:
            self._mind_backslashes(source, rest[0].start_byte, rest[-1].end_byte)
        for each in asides:
            self._aside(source, each)
        function = variables[f"{words[0]}()"] if words else Variable()
        runs_here = bool(function.words) or not words or words[0] in ("source", ".", "eval")
        mark = len(variables.changes)
        for each in front:
            Assignment.of(each, source, variables).apply(variables, exports=bool(words))
        if not runs_here:
            self._program(words, expansion.doubts, mark)
        elif words:
            if front:
                variables.note(f"The variables in front of {variables.place} were taken to last.")
            self._enter(words, joined(expansion.doubts, function.doubts))
            self._was_inert = False

    def _mind_backslashes(self, source: Source, start: int, end: int) -> None:
        if stray := STRAY_SPACE.search(source.text, start, end + 1):
            place = source.place(stray.start())
            if _OF_A_SERVER.search(source.text, start, min(end, start + 2000)):
                raise stray_space(place)
            self.variables.note(f"{place} has a space after a backslash.")

    def _enter(self, words: list[str], doubts: tuple[str, ...]) -> None:
        variables, (name, *arguments) = self.variables, words
        function, place = variables[f"{name}()"], variables.place
        if function.words and f"{name}()" not in self.inside:
            variables.note(*function.doubts)
            source, node = self._functions[int(function.words[0])]
            outer = variables[ARGUMENTS]
            with self.block(FUNCTION, f"{name}()"):
                variables[ARGUMENTS] = Variable(tuple(arguments), doubts)
                self._statements(source, node.named_children[1:])
                variables[ARGUMENTS] = outer
            return
        variables.note(*doubts)
        if name == "eval" and is_known(code := " ".join(arguments)):
            self.read(code, place)
        elif name == "eval" and _SERVER_FIRST.match(code):  # as in the pods of KServe
            variables.note(f"What is not known in the `eval` at {place} was taken for plain words.")
            self.read(code, place)
        elif name in ("source", ".") and len(arguments) == 1 and not function.words:
            self._source(arguments[0])
        elif "vllm" in " ".join(arguments) and not function.words:
            raise SetupError(f"{place}: {variables.reason(' '.join(arguments))}; {EXPANDED}")
        else:
            self._leave_out(name)

    def _program(self, words: list[str], doubts: tuple[str, ...], mark: int) -> None:
        """The variables that were set since the mark stand in front of the command."""
        variables, (name, *arguments) = self.variables, words
        is_server, servers = self.programs.start(words, doubts), self.programs.servers
        variables.undo(mark)
        if name == "cd":
            self._change_folder(arguments, doubts)
        elif _BUILTINS.fullmatch(name) or _BUILTINS.fullmatch(" ".join(words)):
            variables.note(*(doubts if name != "shift" else ()))
            if not follow(name, arguments[:2] if name == "printf" else arguments, variables):
                self._leave_out(name)
        elif name == "return" and not self._is_in_function():
            self._leave_out(name)
        elif name.startswith("--") and servers and isinstance(servers[-1].command, ServeCommand):
            note = f"{variables.place} starts with a flag, so bash does not give it to the server."
            servers[-1].command.assumptions.append(note)
        elif is_server:
            return
        elif (not is_known(name) and "/" not in name) or _MISTAKEN.match(name):
            variables.note(f"The command at {variables.place} is not known, and was left out.")
        else:
            self._was_inert = True
            self._may_write(() if name in ("cat", "echo", "grep", "ls") else arguments)

    def _change_folder(self, arguments: list[str], doubts: Sequence[str]) -> None:
        variables, old = self.variables, self.variables[FOLDER]
        given = [each for each in arguments if each not in ("--", "-L", "-P")]
        if len(given) == 1 and is_known(given[0]) and not given[0].startswith("-"):
            folder = os.path.normpath(Path(*old.words or (), given[0]))
            doubts = joined(doubts, () if given[0].startswith("/") else old.doubts)
        else:
            folder = str(self._script.parent)
            doubts = [f"The `cd` at {variables.place} was taken to go to the script's folder."]
        variables.set(FOLDER, [folder], doubts)
        variables.set("PWD", [folder], doubts)

    def _source(self, name: str) -> None:
        variables, folder = self.variables, self.variables[FOLDER]
        text, path = self.programs.text_of(name) or ("", None)
        variables.spend(1, len(text))
        if _ACTIVATION.search(name) and "VLLM_" not in text:
            return
        if path is None or str(path) in self.inside:
            fate = "sources itself" if path else "sources was not found"
            variables.note(f"The file that {variables.place} {fate}, and was left out.")
            return
        variables.note(*(() if name.startswith("/") else folder.doubts))
        if writer := self.programs.written.get(path.name):
            variables.note(f"{writer} may write {path.name}, which was read as it is now.")
        outer, variables["BASH_SOURCE"] = variables["BASH_SOURCE"], Variable((str(path),))
        with self.block(None, str(path)):
            self.read(text, name)
        variables["BASH_SOURCE"] = outer

    def _is_in_function(self) -> bool:
        """A file that a function sources is not in it, as far as `return` goes."""
        calls = [each for each in self.inside if each and each not in (CONDITION, LOOP)]
        return bool(calls) and calls[-1].endswith("()")

    def _leave_out(self, name: str) -> None:
        self.variables.note(f"The `{name}` at {self.variables.place} was left out.")

    def _may_write(self, paths: Sequence[str]) -> None:
        self.programs.written |= {each.rpartition("/")[2]: self.variables.place for each in paths}
