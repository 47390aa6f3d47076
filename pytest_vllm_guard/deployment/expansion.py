"""Turns the words of a shell script's syntax tree into strings, and runs nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tree_sitter import Node

_QUOTED_ESCAPE = re.compile(r'\\([$`"\\])|\\\n')
_BARE_ESCAPE = re.compile(r"\\\n|\\(.)")
_EXPANSIONS = ("simple_expansion", "expansion")
_LITERALS = ("word", "number", "variable_name", "$", "==", "=~")
_LONGEST_VALUE = 1 << 20
# No real word has a NUL, so these can mark a word break and text that cannot be known.
_BREAK, _UNKNOWN = "\0 ", "\0?"


@dataclass(frozen=True)
class Expanded:
    words: list[str]
    unknown: str | None = None
    """This says why some part of the words is not known."""


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def is_known(word: str) -> bool:
    return _UNKNOWN not in word


class Scope:
    """Holds the script's variables. One that it does not set comes from our own environment."""

    def __init__(self) -> None:
        self.values: dict[str, Expanded | None] = {}
        self.read: set[str] = set()
        self._unknown: str | None = None

    def get(self, name: str) -> Expanded | None:
        inherited = Expanded([os.environ[name]]) if name in os.environ else None
        return self.values.get(name, inherited)

    def words(self, nodes: Iterable[Node]) -> Expanded:
        self._unknown = None
        pieces = (piece for node in nodes for piece in self._expand(node).split(_BREAK))
        return Expanded([piece.replace("\0q", "") for piece in pieces if piece], self._unknown)

    def value(self, node: Node | None) -> Expanded:
        """Expands the right side of an assignment, which is not split into words."""
        if node is not None and node.type == "array":
            return self.words(each for each in node.named_children if each.type != "comment")
        self._unknown = None
        text = self._expand(node, quoted=True) if node else ""
        return Expanded([text.replace("\0q", "").replace(_BREAK, " ")], self._unknown)

    def _expand(self, node: Node, quoted: bool = False) -> str:
        """Expands a node, and marks quotes with `\\0q` so that an empty string stays a word."""
        text = text_of(node)
        if node.type in _LITERALS:
            return _BARE_ESCAPE.sub(lambda match: match[1] or "", os.path.expanduser(text))  # noqa: PTH111
        if node.type == "raw_string":
            return f"\0q{text[1:-1]}"
        if node.type == "string":
            return self._string(node)
        if node.type in ("concatenation", "command_name"):
            return "".join(self._expand(child, quoted) for child in node.children)
        if node.type in _EXPANSIONS:
            return self._variable(node, quoted)
        return self._give_up(f"only running `{text}` gives its value")

    def _string(self, node: Node) -> str:
        source, parts, position = node.text or b"", [], 1
        inner = [each for each in node.named_children if each.type != "string_content"]
        for child in [*inner, None]:
            end = len(source) - 1 if child is None else child.start_byte - node.start_byte
            if child is not None:  # the grammar counts the space in front as part of it
                end += len(child.text or b"") - len((child.text or b"").lstrip())
            literal = source[position:end].decode(errors="replace")
            parts.append(_QUOTED_ESCAPE.sub(lambda match: match[1] or "", literal))
            if child is not None:
                parts.append(
                    self._variable(child, True)
                    if child.type in _EXPANSIONS
                    else self._expand(child)
                )
                position = child.end_byte - node.start_byte
        is_list = len(inner) == 1 and "@" in text_of(inner[0]) and not parts[0] + parts[-1]
        return "".join(parts) if is_list else "\0q" + "".join(parts)

    def _variable(self, node: Node, quoted: bool) -> str:
        text = text_of(node).strip()
        form = re.fullmatch(
            r"\$(\w+|[@*])|\$\{(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?\}", text, re.DOTALL
        )
        if form is None:
            return self._give_up(f"`{text}` is a form of expansion that is not read")
        name, index, operator = form[1] or form[2], form[3], form[4] or ""
        if name in "@*":  # the script is taken to be run with no arguments
            return ""
        self.read.add(name)
        found = self.get(name)
        is_set = found is not None and (any(found.words) or not operator.startswith(":"))
        if operator[-1:] in ("-", "=", "+") and is_set == operator.endswith("+"):
            other = self._operand(node.children[3:-1], quoted)
            if operator.endswith("="):
                self.values[name] = Expanded([other.replace("\0q", "")], self._unknown)
            return other
        if operator.endswith("+"):
            return ""
        if found is None:
            return self._give_up(f"${name} is not set")
        self._unknown = self._unknown or found.unknown
        words = found.words if index else found.words[:1]
        if sum(map(len, words)) > _LONGEST_VALUE:
            return self._give_up(f"${name} is longer than a command line can be")
        if quoted:
            return _BREAK.join(f"\0q{word}" for word in words)
        return re.sub(r"\s+", _BREAK, " ".join(words))

    def _operand(self, nodes: list[Node], quoted: bool) -> str:
        """Expands what follows an operator such as `:-`, where a word may contain spaces."""
        parts = []
        for node in nodes:
            if node.type == "concatenation":
                parts.append(self._operand(node.children, quoted))
                continue
            text = text_of(node)
            space = "" if node.type == "word" else text[: len(text) - len(text.lstrip())]
            before = node.prev_sibling
            space += " " * (node.start_byte - before.end_byte) if before else ""
            expanded = self._expand(node, quoted)
            if node.type == "word":
                space, expanded = space + expanded, ""
            parts.append((space if quoted else space.replace(" ", _BREAK)) + expanded)
        return "".join(parts)

    def _give_up(self, why: str) -> str:
        self._unknown = self._unknown or why
        return _UNKNOWN
