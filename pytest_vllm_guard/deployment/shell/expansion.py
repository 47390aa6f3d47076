"""Turns a script's words into strings as bash would, or marks them as not known."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from pytest_vllm_guard.deployment.limits import LONGEST_COMMAND
from pytest_vllm_guard.deployment.shell import arithmetic
from pytest_vllm_guard.deployment.shell.grammar import Source
from pytest_vllm_guard.deployment.shell.variables import (
    ARGUMENTS,
    ISOLATED,
    Variables,
    is_known,
    joined,
)

_Piece = tuple[str, bool]
"""A piece is some text, and whether it is quoted. Spaces that are not quoted part the words."""

_OWN_PATH = r'"?\$(?:0|\{0\}|BASH_SOURCE|\{BASH_SOURCE(?:\[0\])?\})"?'
_DIRNAME = rf'\$\( ?dirname (?:-- )?(?:"?\$\((?:realpath|readlink -f) )?{_OWN_PATH}(?:\)"?)? ?\)'
_OWN_FOLDER = re.compile(
    rf'{_DIRNAME}|\$\( ?cd (?:-- )?"?{_DIRNAME} ?"?(?: ?&?> ?/dev/null(?: 2>&1)?)? ?&& ?pwd ?\)'
)
_NAME = r"[A-Za-z_]\w*|[@*]"
_VARIABLE = re.compile(
    rf"\$(?:({_NAME}|\d)|\{{({_NAME}|\d{{1,9}})(\[[@*0]\])?(?:\}}|(:?[-=+?])))", re.ASCII
)
_IN_ARITHMETIC = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-(\d+))?\})")
_GOES_ON = re.compile(r"\\\n\w")
_OTHER_EXPANSION = re.compile(r"\$[#?$!({\[-]|`")
_PLAIN = re.compile(r"""[ \t\n]+|[^ \t\n\\'"$`};&|<>()]+|.""")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_COMMENT = re.compile(r"(?<=[\s(])#.*")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.).*\}")


class Expansion:
    """Expands the words of one command, and gathers the doubts about them."""

    def __init__(self, source: Source, variables: Variables) -> None:
        self.doubts: tuple[str, ...] = ()
        self._source, self._variables = source, variables
        self._position = self._end = 0

    def value(self, start: int, end: int) -> str:
        """Expands the right side of an assignment, which is not split into words."""
        self._position, self._end = start, end
        text = "".join(text for text, _ in self._scan("", False, 0))
        if len(text) > LONGEST_COMMAND:
            return self._variables.unknown("a value is longer than a command line can be")
        return text

    def words(self, start: int, end: int) -> list[str]:
        self._position, self._end = start, end
        fields: list[list[_Piece]] = [[]]
        for text, is_quoted in self._scan("", False, 0):
            for index, part in enumerate([text] if is_quoted else re.split(r"[ \t\n]+", text)):
                self._variables.spend()
                fields += [[]] if index else []
                fields[-1] += [(part, is_quoted)] if part or is_quoted else []
        return [self._word(field) for field in fields if field]

    def _word(self, field: list[_Piece]) -> str:
        word = "".join(text for text, _ in field)
        bare = "".join(text for text, is_quoted in field if not is_quoted)
        if _BRACES.search(bare[:1000]):
            return self._variables.unknown("bash would expand the braces, unless they are quoted")
        # A URL or a list such as [1,2] is a pattern too, but bash keeps it if no file matches.
        if re.search(r"[*?\[]", bare) and "://" not in word:
            self._variables.spend(100)
            is_list = re.fullmatch(r"[^*?/\0]{1,255}", word)
            if not is_list or any(glob.iglob(word, root_dir=self._variables.folder)):  # noqa: PTH207
                self._doubt("A pattern of file names")
        return word

    def _doubt(self, what: str) -> None:
        self.doubts = joined(self.doubts, [f"{what} at {self._variables.place} was left out."])

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source.text, self._position, self._end):
            self._position = found.end()
        return found

    def _scan(self, closer: str, is_quoted: bool, depth: int) -> Iterator[_Piece]:
        text, starts_word = self._source.text, not is_quoted
        while (start := self._position) < self._end:
            self._variables.spend(depth=depth)
            first, second = text[start], text[start + 1 : start + 2]
            if first == closer:
                self._position += 1
                return
            if first == "\\":
                self._position += 2
                if second == "\n":
                    continue
                is_kept = is_quoted and second not in f'$`"\\{closer}'
                yield (first + second if is_kept else second), True
            elif first == '"' or (first + second == '$"' and not is_quoted):
                self._position = text.index('"', start) + 1
                yield from list(self._scan('"', True, depth + 1)) or [("", True)]
            elif not is_quoted and (found := self._take(_SINGLE_QUOTED)):
                yield found[1], True
            elif found := self._take(_VARIABLE):
                yield from self._variable(found, is_quoted, depth)
            elif _OTHER_EXPANSION.match(text, start) or (
                not is_quoted and start in self._source.ends
            ):
                yield from self._other_expansion(start, is_quoted)
            elif not (starts_word and not closer and self._take(_COMMENT)):
                yield from self._plain(is_quoted, starts_word, closer)
            starts_word = not is_quoted and first in " \t\n"
        if closer:
            raise self._source.unreadable(self._end)

    def _plain(self, is_quoted: bool, starts_word: bool, closer: str) -> Iterator[_Piece]:
        found = self._take(_PLAIN)
        if found is None or (not closer and found[0] in "';&|<>()"):
            raise self._source.unreadable(self._position)
        text, ends_word = found[0], self._source.text[found.end() : found.end() + 1] in " \t\n;)"
        if starts_word and (text.startswith("~/") or (text == "~" and ends_word)):
            yield "".join(self._lookup("HOME") or ()), True
            text = text[1:]
        elif (not is_quoted and re.search(r":~|^\w+=~", text)) or (starts_word and text[0] == "~"):
            self._doubt("A tilde")
        yield text, is_quoted

    def _other_expansion(self, start: int, is_quoted: bool) -> Iterator[_Piece]:
        if start not in self._source.ends and self._source.text[start + 1] not in "#?$!-":
            raise self._source.unreadable(start)
        self._position = self._source.ends.get(start, start + 2)
        text = self._source.text[start : self._position]
        if text in ("$(pwd)", "`pwd`"):
            yield "".join(self._lookup("PWD") or ()), is_quoted
        elif (number := self._computed(text)) is not None:
            yield number, is_quoted
        elif _OWN_FOLDER.fullmatch(text):
            path = "".join(self._lookup("BASH_SOURCE" if "BASH" in text else "0") or ())
            yield os.path.dirname(path) or ".", is_quoted  # noqa: PTH120
        else:
            if not re.match(r"[`<>]|\$\((?!\()", text):  # those run in a subshell
                self._variables.forget_what_is_set(text)
            # A command's arguments may hold a secret under any name.
            shown = text if re.fullmatch(r"\S{,24}", text) else f"{text[:24].split()[0]} ..."
            yield self._variables.unknown(f"only running `{shown}` gives its value"), True

    def _computed(self, text: str) -> str | None:
        if not re.fullmatch(r"\$\(\(.{1,200}\)\)", text):
            return None

        def value_of(name: str) -> str:
            return "".join((self._lookup(name) or ())[:1])

        inner = _IN_ARITHMETIC.sub(lambda it: value_of(it[1] or it[2]) or it[3] or "?", text[3:-2])
        return arithmetic.computed(inner, value_of)

    def _variable(self, found: re.Match[str], is_quoted: bool, depth: int) -> list[_Piece]:
        name, index, operator = found[1] or found[2], (found[3] or "")[1:-1], found[4] or ""
        form = name if name in "@*" else index
        words, action = self._lookup(name), operator[-1:]
        words = words if words is None or form in ("@", "*") else words[:1] or None
        operand = list(self._scan("}", is_quoted, depth + 1)) if operator else []
        is_set = bool(" ".join(words or ()) if ":" in operator else words)
        if found[1] and _GOES_ON.match(self._source.text, found.end()):
            self._doubt("A line break inside a variable's name")
        if action == "+" and not is_known("".join(words or ())):
            self._doubt(f"Whether ${name} is set")
        if action == "=" and (not is_set or self.doubts):
            words = words if is_set else ("".join(text for text, _ in operand),)
            if depth > is_quoted or index:
                self._doubt(f"The default of ${name}")
            self._variables.set(name, words, self.doubts)
        if action in ("-", "+") and is_set == (action == "+"):
            return operand or [("", is_quoted)]
        if action == "+":
            return [("", is_quoted and (form != "@" or bool(words)))]
        if words is None:
            return [(self._variables.unset(name), True)]
        if self._variables["IFS"].place and (form == "*" or not is_quoted):
            self._doubt("The effect of IFS")
        if form != "@":
            return [(" ".join(words), is_quoted)]
        pieces = [each for word in words for each in ((" ", False), (word, is_quoted))]
        return pieces[1:] or [("", False)]

    def _lookup(self, name: str) -> tuple[str, ...] | None:
        position = int(name) if name.isdigit() else 0
        variable = self._variables[ARGUMENTS if position or name in "@*" else name]
        self._variables.read.add(name)
        self.doubts, words = joined(self.doubts, variable.doubts), variable.words or ()
        is_ours = variable.is_exported and not variable.place
        if is_ours and self._variables[ISOLATED].words:
            self.doubts = joined(self.doubts, [f"${name} was taken from this shell."])
        self._variables.spend(len(words), sum(map(len, words)))
        if not position:
            return variable.words
        # A word that is not known may be any number of words.
        unknown = tuple(word for word in words[: position - 1] if not is_known(word))
        return unknown[:1] or words[position - 1 : position] or None
