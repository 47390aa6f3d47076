"""Holds one flat table of a script's variables, and says how sure each value is."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.limits import DEEPEST, EXPANDED, MOST_STEPS

# No real word has a NUL, so this can stand for text that is not known. It numbers the reason.
UNKNOWN = re.compile(r"\x00(\d+)\x00")
# What a branch can change is kept like a variable, under a name that no variable has.
FOLDER, EXPORTS_ALL, ARGUMENTS = "The folder", "`set -a`", "$@"
ISOLATED = "The container"
"""This is set where our own environment would not reach."""
JUDGED = ("VLLM_", "CUDA_VISIBLE_DEVICES")

_CHARACTERS_A_STEP = 100
_MOST_NOTES = 20
_NOT_SET = " is not set"
_TOO_MANY = f"More was left out than can be listed; {EXPANDED}."
_BASHS_OWN = re.compile(
    r"BASH\w*|E?UID|PPID|S?RANDOM|SECONDS|EPOCH\w+|LINENO|FUNCNAME|PIPESTATUS|GROUPS|OLDPWD|_|"
    r"DIRSTACK|SHLVL|SHELLOPTS|OPT(?:IND|ERR)|(?:HOST|OS|MACH)TYPE|HOSTNAME|PS4"
)
_NAMED = re.compile(r"[A-Za-z_]\w*")
_SET = re.compile(r"\$\{(!?\w+)(?:\[[^\]]{0,99}\])?:?=|\A(?:for|select)\s+(\w+)")
_ARITHMETIC = re.compile(r"\(\(|\$\[|\$\{[#!]?\w+(?:\[|:[^-=+?])|\A\[\[.* -(?:eq|ne|[lg][te]) ")
_COMPUTED = re.compile(
    r"(?<![\w$])(\$?\w+)\}?(?:\[[^\]\[]*\])?\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?![=~])|\+\+|--)|"
    r"(?:\+\+|--)\s*(\$?\w+)"
)


@dataclass(frozen=True)
class Variable:
    words: tuple[str, ...] | None = None
    """This is None if it is not set."""
    doubts: tuple[str, ...] = ()
    """These notes say why bash may have another value. What is made from a value inherits them."""
    is_exported: bool = False
    place: str = ""
    """This is empty for a variable of our own environment."""


def is_known(word: str) -> bool:
    return "\0" not in word


def joined(*notes: Iterable[str]) -> tuple[str, ...]:
    kept = tuple(dict.fromkeys(itertools.chain(*notes)))
    return kept if len(kept) <= _MOST_NOTES else (*kept[:_MOST_NOTES], _TOO_MANY)


class Variables:
    def __init__(self) -> None:
        self.table: dict[str, Variable] = {}
        self.changes: list[tuple[str, Variable]] = []
        """Each change has a name and its former value. A mark is a length of this list."""
        self.read: set[str] = set()
        self.place = ""
        self.notes: tuple[str, ...] = ()
        """These say what was not followed, and may have changed anything."""
        self._reasons: list[str] = []
        self._steps = 0.0

    def __getitem__(self, name: str) -> Variable:
        if name in self.table:
            return self.table[name]
        if _BASHS_OWN.fullmatch(name):
            return Variable((self.unknown(f"only a running shell knows ${name}"),))
        return Variable((os.environ[name],), is_exported=True) if name in os.environ else Variable()

    def __setitem__(self, name: str, variable: Variable) -> None:
        self.spend(1, sum(len(word) + 1 for word in variable.words or ()))
        self.changes.append((name, self[name]))
        self.table[name] = variable

    @property
    def folder(self) -> str:
        return "".join(self[FOLDER].words or ())

    def set(self, name: str, words: Iterable[str] | None, doubts: Iterable[str] = ()) -> None:
        exports_all, given = self[EXPORTS_ALL], None if words is None else tuple(words)
        is_exported = given is not None and (self[name].is_exported or bool(exports_all.words))
        self[name] = Variable(given, joined(doubts, exports_all.doubts), is_exported, self.place)

    def forget(self, name: str) -> None:
        self.set(name, [self.unknown(f"only running {self.place} gives the value of {name}")])

    def forget_what_is_set(self, text: str) -> None:
        """Takes a test, arithmetic or the like, which runs no command but may set a variable."""
        found = _SET.findall(text)
        if _ARITHMETIC.search(text):  # it also evaluates the text of each variable that it names
            values = (word for name in set(_NAMED.findall(text)) for word in self[name].words or ())
            text = ";".join([text, *values])
            found += _COMPUTED.findall(text.replace("${", "$"))
        self.spend(1, len(text))
        for name in map("".join, found):
            if name.isidentifier():
                self.forget(name)
            elif not name.isdigit():
                self.note(f"{self.place} may set any variable, and was left out.")

    def undo(self, mark: int) -> None:
        self.table.update(reversed(self.changes[mark:]))
        del self.changes[mark:]

    def doubt(self, mark: int, where: str) -> None:
        """Keeps what was set since the mark, though bash may not have set it, or not for long."""
        self.spend(len(self.changes) - mark)
        for name, old in dict(reversed(self.changes[mark:])).items():
            new = self[name]
            if (new.words, new.is_exported) == (old.words, old.is_exported):
                self.table[name] = replace(new, doubts=joined(old.doubts, new.doubts))
                continue
            is_lost = old.words is not None and not is_known("".join(new.words or ()))
            fate = "is not known" if is_lost else "was taken"
            doubt = f"{name} is set {where}, and the value at {new.place} {fate}."
            taken = old if is_lost else new
            has_one = any(each.startswith(f"{name} is set") for each in taken.doubts)
            doubts = taken.doubts if has_one else joined([doubt], taken.doubts)
            self.table[name] = replace(new, words=taken.words, doubts=doubts)
            if old.is_exported != new.is_exported and name.startswith(JUDGED):
                self.note(doubt)  # whether it is exported outlasts this value

    def note(self, *notes: str) -> None:
        self.notes = joined(self.notes, notes)

    def unknown(self, why: str) -> str:
        self._reasons.append(why)
        return f"\0{len(self._reasons) - 1}\0"

    def reason(self, word: str) -> str:
        found = UNKNOWN.search(word)
        return self._reasons[int(found[1])] if found else ""

    def unset(self, name: str) -> str:
        return self.unknown(f"${name}{_NOT_SET}")

    def with_unset_as_empty(self, word: str) -> str:
        return UNKNOWN.sub(lambda each: "" if _NOT_SET in self.reason(each[0]) else each[0], word)

    def exported(self, name: str, notes: list[str]) -> str | None:
        """Returns what a program would see, and adds the doubts about it to the notes."""
        variable = self[name]
        notes += variable.doubts
        return variable.words[0] if variable.words and variable.is_exported else None

    def spend(self, steps: int = 1, characters: int = 0, depth: int = 0) -> None:
        self._steps += steps + characters / _CHARACTERS_A_STEP
        if self._steps > MOST_STEPS:
            raise SetupError(f"{self.place} is past the limit of {MOST_STEPS:,} steps; {EXPANDED}")
        if depth > DEEPEST:
            problem = f"is nested too deeply, past {DEEPEST} levels"
            raise SetupError(f"{self.place} {problem}; {EXPANDED}")
