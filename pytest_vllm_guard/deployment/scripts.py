"""Finds the `vllm serve` in a shell script by reading it. Nothing of it is executed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import read_text
from pytest_vllm_guard.core.secrets import HIDDEN, is_secret
from pytest_vllm_guard.deployment.commands import FORMS, recognise
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.expansion import Expanded, Scope, is_known, text_of

_BRANCHES = ("if_statement", "case_statement", "for_statement", "while_statement")
_EXPANDED = "give the expanded command line after `--`"
_DEEPEST_SOURCE = 8


def read_script(text: str, name: str, path: Path) -> ServeCommand:
    reader = _Reader(path)
    try:
        found = list(reader.read(text, name))
    except RecursionError:
        raise SetupError(f"{name} is nested too deeply; {_EXPANDED}") from None
    if not found:
        raise SetupError(f"{name} starts no vLLM server; {FORMS}")
    if len({str(command) for _, command in found}) > 1:
        places = " and ".join(place for place, _ in found)
        raise SetupError(f"there are several servers, at {places}; {_EXPANDED}")
    return found[0][1]


class _Reader:
    def __init__(self, path: Path) -> None:
        self._scope = Scope()
        self._scope.values.update(
            {"0": Expanded([str(path)]), "BASH_SOURCE": Expanded([str(path)])}
        )
        self._script = path
        self._folder = Path.cwd()
        self._exported: set[str] = set()
        self._exports_all = False
        self._conditional: dict[str, str] = {}
        self._assumptions: list[str] = []
        self._names: list[str] = []

    def read(self, text: str, name: str) -> Iterator[tuple[str, ServeCommand]]:
        if "\0" in text:
            raise SetupError(
                f"{name} has NUL bytes, so it is binary, UTF-32, or UTF-16 with no byte order "
                "mark; save it as UTF-8"
            )
        self._names.append(name)
        root = Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node
        if root.has_error:
            while not root.is_error and (bad := [c for c in root.children if c.has_error]):
                root = bad[0]
            raise SetupError(f"{self._place(root)} is not shell syntax; mend it, or {_EXPANDED}")
        yield from self._walk(root, False)
        self._names.pop()

    def _place(self, node: Node) -> str:
        return f"{self._names[-1]}:{node.start_point[0] + 1}"

    def _walk(self, node: Node, is_conditional: bool) -> Iterator[tuple[str, ServeCommand]]:
        if node.type == "variable_assignment":
            self._assign(node, is_conditional)
        elif node.type == "declaration_command":
            self._declare(node, is_conditional)
        elif node.type == "unset_command":
            self._scope.values.update({text_of(each): None for each in node.named_children})
        elif node.type == "command":
            yield from self._command(node)
        else:
            for index, child in enumerate(node.named_children):
                is_branch = node.type in _BRANCHES or (
                    node.type == "list" and index > 0 and _is_test(node.named_children[0])
                )
                yield from self._walk(child, is_conditional or is_branch)

    def _assign(self, node: Node, is_conditional: bool) -> str:
        name, value = self._assignment(node)
        self._scope.values[name] = value
        self._conditional.pop(name, None)
        if is_conditional:
            self._conditional[name] = self._place(node)
        if self._exports_all:
            self._exported.add(name)
        return name

    def _assignment(self, node: Node) -> tuple[str, Expanded]:
        name, given = text_of(node.children[0]), node.child_by_field_name("value")
        value = self._scope.value(given)
        if node.children[1].type == "+=" and (old := self._scope.get(name)):
            words = old.words + value.words
            is_array = given is not None and given.type == "array"
            value = Expanded(words if is_array else ["".join(words)], old.unknown or value.unknown)
        return name, value

    def _declare(self, node: Node, is_conditional: bool) -> None:
        names = [
            self._assign(each, is_conditional)
            if each.type == "variable_assignment"
            else text_of(each)
            for each in node.named_children
        ]
        if node.children[0].type == "export" or "-x" in names:
            self._exported.update(names)

    def _command(self, node: Node) -> Iterator[tuple[str, ServeCommand]]:
        front = dict(
            self._assignment(each)
            for each in node.named_children
            if each.type == "variable_assignment"
        )
        self._scope.read, read_before = set(), self._scope.read
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        expanded = self._scope.words(nodes)
        used = self._scope.read
        self._scope.read = read_before | used
        words, place = expanded.words, self._place(node)
        if words[:1] == ["cd"] and len(words) == 2:
            # An unknown folder is nearly always `"$(dirname "$0")"`, so assume that.
            self._folder = self._folder / words[1] if is_known(words[1]) else self._script.parent
        elif words[:1] == ["set"]:
            self._exports_all = ("-a" in words or self._exports_all) and "+a" not in words
        elif words[:1] in (["source"], ["."]) and len(words) > 1:
            yield from self._source(words[1], place)
        elif words[:1] == ["eval"] or (words[1:2] == ["-c"] and words[0].endswith("sh")):
            code = " ".join(words[1 if words[0] == "eval" else 2 :])
            if "vllm" in code and not is_known(code):
                raise SetupError(f"{place}: {expanded.unknown}; {_EXPANDED}")
            if "vllm" in code and len(self._names) < _DEEPEST_SOURCE:
                yield from self.read(code, place)
        elif command := self._server(expanded, front, used, place):
            yield place, command

    def _source(self, name: str, place: str) -> Iterator[tuple[str, ServeCommand]]:
        if name.endswith("/activate"):
            return
        if is_known(name) and len(self._names) < _DEEPEST_SOURCE:
            for folder in (self._folder, self._script.parent):
                if (folder / name).is_file():
                    yield from self.read(read_text(folder / name), name)
                    return
        self._assumptions.append(f"The file that {place} sources was not found, and was left out.")

    def _server(
        self, expanded: Expanded, front: dict[str, Expanded], used: set[str], place: str
    ) -> ServeCommand | None:
        exported = {name: self._scope.get(name) for name in sorted(self._exported)} | front
        variables = {name: " ".join(value.words) for name, value in exported.items() if value}
        command = recognise(expanded.words, variables, os.path.normpath(self._folder))
        if command is None:
            return None
        for index, word in enumerate(command.arguments):
            if is_known(word):
                continue
            flag, equals, _ = word.rpartition("=")
            if not is_secret(flag if equals else command.arguments[index - 1]):
                remedy = f"set the variable here, or {_EXPANDED}"
                raise SetupError(f"{place}: {expanded.unknown}; {remedy}")
            command.arguments[index] = flag + equals + HIDDEN
        command.assumptions = list(self._assumptions)
        for name, value in list(command.variables.items()):
            if not is_known(value):
                del command.variables[name]
                if name.startswith("VLLM_") and not is_secret(name):
                    command.assumptions.append(f"{name} was left out, as its value is not known.")
        relevant = used | {name for name in command.variables if name.startswith("VLLM_")}
        command.assumptions += [
            f"{name} is set under a condition, and the value at {where} was taken."
            for name, where in self._conditional.items()
            if name in relevant
        ]
        command.own_variables = sorted(self._scope.read & command.variables.keys())
        return command


def _is_test(node: Node) -> bool:
    return node.type in ("test_command", "negated_command") or text_of(node).startswith("test ")
