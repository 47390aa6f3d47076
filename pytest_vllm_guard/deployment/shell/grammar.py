"""Gets a script's tree from tree-sitter, and makes up for the ways in which its grammar errs."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.limits import EXPANDED

COMMANDS = re.compile(r"(declaration_|unset_)?command|variable_assignments?")
STRAY_SPACE = re.compile(r"(?<!\\)\\[ \t]+(?=\n|\Z)|(?<=\s)\\[ \t]+(?=#|--[a-z])")

_SUBSTITUTIONS = ("command_substitution", "process_substitution", "arithmetic_expansion")
_GROUPINGS = re.compile(r"list|pipeline|redirected_statement|negated_command|heredoc_redirect")
# The grammar gets one byte for each character, and nothing that it is known to misread: an escaped
# space or dollar, a line break inside a word, or a `#` that starts a value.
_MISREAD = re.compile(r"\\[\\ \t$]|(?<=[^\s;&|()<>])\\\n(?=[^\s;&|()<>])|(?<==)#|[^\t\n -~]")
_COMMENT = re.compile(r"(?<![^\s;&|()])#.*")
_CHUNK = 256
_MOST_READS_OF_A_CHUNK = 64
_MOST_PARSES = 3


class Source:
    """The offsets of its nodes are those of `text`."""

    def __init__(self, text: str, name: str) -> None:
        # bash lets the last line end with a backslash, and the grammar does not.
        text = (
            text.rstrip("\n")[:-1]
            if text.endswith("\n") and text.rstrip("\n").endswith(" \\")
            else text
        )
        self.text, self.name = text, name
        self._line_ends = [each.start() for each in re.finditer("\n", text)]
        plain = _MISREAD.sub(lambda each: "%" * len(each[0]), text)
        given = bytearray(re.sub(r"!(?= \{\s)", " ", plain).encode())
        for _ in range(_MOST_PARSES):
            nodes = list(_outside_substitutions(root := self._parse(bytes(given))))
            if not (missed := [end for node in nodes for end in self._missed_ends(node)]):
                break
            for end in missed:
                given[end] = ord(";")
        if root.has_error or missed:
            while not root.is_error and (bad := [each for each in root.children if each.has_error]):
                root = bad[0]
            raise self.unreadable(root.start_byte)
        for node in nodes:
            if node.type == "comment" and not _COMMENT.fullmatch(text, *node.byte_range):
                raise self.unreadable(node.start_byte)
        self.root = root
        self.ends = {
            node.end_byte - len(self.text_of(node).lstrip()): node.end_byte
            for node in nodes
            if node.type in (*_SUBSTITUTIONS, "expansion", "ansi_c_string")
        }
        """This says where each `$(...)` and its like ends, by its start."""

    def text_of(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def place(self, offset: int) -> str:
        return f"{self.name}:{bisect.bisect_left(self._line_ends, offset) + 1}"

    def unreadable(self, offset: int) -> SetupError:
        problem = "is not shell syntax that can be read"
        return SetupError(f"{self.place(offset)} {problem}; mend it, or {EXPANDED}")

    def _parse(self, given: bytes) -> Node:
        reads_left = _MOST_READS_OF_A_CHUNK * (len(given) // _CHUNK + 100)

        def read(offset: int, _: object) -> bytes:
            nonlocal reads_left  # on some texts the grammar scans to the end again and again
            reads_left -= 1
            return given[offset : offset + _CHUNK] if reads_left > 0 else b""

        root = Parser(Language(tree_sitter_bash.language())).parse(read).root_node
        if reads_left <= 0:
            raise self.unreadable(0)
        return root

    def _missed_ends(self, node: Node) -> Iterator[int]:
        """After `A=1 B=2`, or after a long pipeline, the grammar may read on into the next line."""
        if COMMANDS.fullmatch(node.type) or node.type == "file_redirect":
            words = (each for each in node.children if each.type != "comment")
            for first, second in itertools.pairwise(words):
                if "\n" in self.text[first.end_byte : second.start_byte].replace("\\\n", ""):
                    yield first.end_byte


def stray_space(place: str) -> SetupError:
    return SetupError(
        f"{place} has a space after a backslash, so the command does not go on to the next line; "
        "delete the space, or the backslash if YAML's `>` joins the lines"
    )


def flattened(nodes: list[Node]) -> Iterator[Node]:
    """Yields commands and their operators, since the grammar groups `a && b >log | c` wrongly."""
    waiting = nodes[::-1]
    while waiting:
        node = waiting.pop()
        if _GROUPINGS.fullmatch(node.type):
            waiting += node.children[::-1]
        else:
            yield node


def _outside_substitutions(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += [] if node.type in _SUBSTITUTIONS else node.children
