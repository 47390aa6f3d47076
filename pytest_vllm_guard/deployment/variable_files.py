"""Reads files of variables. Docker, systemd and Compose each have a syntax of their own."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dotenv.parser import parse_stream

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.texts import text_of

Setting = tuple[str, str | None]
"""A name with no value takes that of the environment around it."""

_QUOTED = r"""'[^']*'?|"(?:[^"\\]|\\.)*"?"""
# systemd heeds quotes only at the start of a value, and knows no comment after one.
_SYSTEMDS_LINE = re.compile(
    rf"[#;][^\n]*|([^\s=][^\n=]*)(?:=[ \t]*((?:(?:{_QUOTED})[ \t]*)*)((?:[^\n\\]|\\.)*))?",
    re.DOTALL,
)


def first_file(name: str, folders: Iterable[str | Path]) -> Path | None:
    paths = (Path(folder, name) for folder in folders)
    return next((each for each in paths if os.path.isfile(each)), None)  # noqa: PTH113


def literal_settings(path: Path) -> Iterator[Setting]:
    for number, line in enumerate(text_of(path).split("\n"), 1):
        name, equals, value = line.lstrip().partition("=")
        if not (name or equals) or name.startswith("#"):
            continue
        if not re.fullmatch(r"\S+", name):
            raise SetupError(
                f"{path}:{number} is not NAME=value, and Docker refuses it; take out any `export`, "
                "and any space before the `=`"
            )
        yield name, value if equals else None


def systemd_settings(path: Path) -> Iterator[tuple[str, str]]:
    """A name may be anything here, such as `export A`. systemd ignores one that is not valid."""
    for line in _SYSTEMDS_LINE.finditer(text_of(path)):
        if line[2] is not None:
            quoted = map(_unquoted, re.findall(_QUOTED, line[2], re.DOTALL))
            rest = line[3].rstrip(" \t")
            rest = line[3][: len(rest) + (len(rest) - len(rest.rstrip("\\"))) % 2]
            yield line[1].rstrip(), "".join(quoted) + re.sub(r"\\\n|\\(.)", r"\1", rest)


def _unquoted(text: str) -> str:
    inside = text[1:].removesuffix(text[0])
    return inside if text[0] == "'" else re.sub(r'\\\n|\\(["\\`$])', r"\1", inside)


def quoted_settings(path: Path, expand: Callable[[str], str] = str) -> Iterator[Setting]:
    """`expand` gets each value that is not in single quotes."""
    for each in parse_stream(io.StringIO(text_of(path))):
        text = each.original.string
        if each.error:
            number = each.original.line + text[: -len(text.lstrip())].count("\n")
            raise SetupError(f"{path}:{number} is not NAME=value; mend it, or make it a comment")
        if each.key:
            is_literal = text.partition("=")[2].lstrip().startswith("'")
            yield each.key, each.value if is_literal or not each.value else expand(each.value)
