"""Writes the generated parts of the manual: the options, the known bugs and the trials."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard import cli
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.known_bugs import KnownBug, catalogue
from pytest_vllm_guard.plugin.options import add_options
from pytest_vllm_guard.upgrade.installer import TITLES

DOCS = CHECKOUT / "docs"
TRIALS = Path(__file__).with_name("trials.toml")
_TRIALS_OPENING = """\
# Trials and benchmarks

This page is generated from `ci/maintain/trials.toml`. None of these trials used a GPU; see
[what has run on hardware](hardware.md#what-has-run-on-hardware). Run the scripts that it names as
`$(ci/stack vllm) -m ci.maintain.SCRIPT`.
"""


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [[str(cell).replace("|", r"\|") for cell in row] for row in (heading, *rows)]
    lines = [f"| {' | '.join(row)} |\n" for row in cells]
    return "".join([lines[0], "|---" * len(cells[0]) + "|\n", *lines[1:]])


def _with_parts(name: str, **parts: str) -> str:
    page = (DOCS / name).read_text()
    for part, text in parts.items():
        before, start, rest = page.partition(f"<!-- {part} -->\n")
        page = before + start + text + rest[rest.index("<!-- end -->\n") :]
    return page


def _name_of(bug: KnownBug) -> str:
    return f"[`{bug.id}`]({bug.links[0]})" if bug.links else f"`{bug.id}`"


def _unfixed(bug: KnownBug) -> str:
    if (CHECKOUT / (report := f"reports/{bug.id}/report.md")).exists():
        return f"- [`{bug.id}`](../{report}): {bug.title}.\n"
    return f"- {_name_of(bug)} ({bug.seen_in}): {bug.trigger}. {bug.effect}.\n"


def _fix_of(bug: KnownBug) -> str:
    owner = "" if bug.package.startswith(bug.id.partition("_")[0]) else f"{TITLES[bug.package]} "
    if bug.is_bisected:
        return f"{owner}{bug.fixed_in}"
    return f"{owner}{bug.last_failing} to {bug.fixed_in}"


def _lists_of_bugs() -> dict[str, str]:
    bugs = catalogue().values()
    unfixed = (_unfixed(each) for each in bugs if not each.fixed_in)
    fixed = (f"- {_name_of(e)} ({_fix_of(e)})\n" for e in bugs if e.fixed_in)
    return {
        "unfixed": "".join(unfixed),
        "fixed": "".join(fixed),
    }


def _options_of(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in parser._actions:
        if action.option_strings and action.dest != "help" and action.help != argparse.SUPPRESS:
            value = (
                action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
            )
            name = ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
            meaning = (action.help or "") % vars(action)
            meaning = meaning.replace(", ".join(PROFILES), "[the classes](hardware.md#gpu-classes)")
            yield f"`{name}`", meaning


def _list_of_plugin_options() -> str:
    parser = argparse.ArgumentParser()
    group = SimpleNamespace(addoption=parser.add_argument)
    recorder: Any = SimpleNamespace(getgroup=lambda _: group)
    add_options(recorder)
    return "".join(f"- {name}: {meaning}.\n" for name, meaning in _options_of(parser))


def _parser_of(*words: str) -> argparse.ArgumentParser:
    """A command builds its parser as it starts, so this catches the one that answers --help."""
    with (
        mock.patch.object(Parser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*words, "--help"])
    parser: Parser = print_help.call_args.args[0]
    return parser


def _lists_of_command_options() -> str:
    takers: dict[tuple[str, str], list[str]] = {}
    for command in (name for name in cli.COMMANDS if name != "run"):  # `run` takes pytest's
        for option in _options_of(_parser_of(command)):
            takers.setdefault(option, []).append(command)
    lists: dict[str, str] = {}
    for (name, meaning), commands in sorted(takers.items(), key=lambda each: -len(each[1])):
        heading = ", ".join(f"`{each}`" for each in commands)
        lists[heading] = lists.get(heading, f"\n{heading}:\n\n") + f"- {name}: {meaning}.\n"
    return "".join(lists.values())


def _page_of_trials() -> str:
    blocks = [_TRIALS_OPENING]
    for trial in read_toml(TRIALS).values():
        blocks += [f"## {trial['title']}\n", f"{trial['method']}\n"]
        if "rows" in trial:
            width = len(trial["columns"])  # further cells are for the script that wrote the row
            blocks.append(table(trial["columns"], (row[:width] for row in trial["rows"])))
        if "remark" in trial:
            blocks.append(f"{trial['remark']}\n")
    return "\n".join(blocks)


def generated() -> dict[Path, str]:
    options = {"plugin": _list_of_plugin_options(), "commands": _lists_of_command_options()}
    return {
        DOCS / "known-bugs.md": _with_parts("known-bugs.md", **_lists_of_bugs()),
        DOCS / "options.md": _with_parts("options.md", **options),
        DOCS / "trials.md": _page_of_trials(),
    }


def write_pages() -> None:
    for path, text in generated().items():
        path.write_text(text)


def rows_of(trial: str) -> list[list[str]]:
    rows: list[list[str]] = read_toml(TRIALS)[trial]["rows"]
    return rows


def store_rows(trial: str, rows: Iterable[list[str]]) -> None:
    lines = "".join(f"  {json.dumps(row, ensure_ascii=False)},\n" for row in rows)
    old_rows = re.compile(rf"(?ms)(^\[{trial}\]$.*?^rows = \[\n).*?^\]$")
    TRIALS.write_text(old_rows.sub(lambda found: f"{found[1]}{lines}]", TRIALS.read_text(), 1))


if __name__ == "__main__":
    write_pages()
