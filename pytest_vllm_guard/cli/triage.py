"""Names the cause of a crash from server logs, and from dmesg or the journal."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.text import show_lines
from pytest_vllm_guard.triage import output, sources
from pytest_vllm_guard.triage.diagnosis import diagnose
from pytest_vllm_guard.triage.formats import CHOICES, Format


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is no version, such as 0.17.1") from None


def _format(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if name not in CHOICES:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(CHOICES)}")
    return name, path


def main(words: list[str]) -> int:
    parser = Parser("vllm-guard triage", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help="`-`, or none, is standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--vllm", type=_version, metavar="VERSION", help="the release, if the log does not say"
    )
    parser.add_argument(
        "--format",
        type=_format,
        action="append",
        default=[],
        metavar="NAME[=FILE]",
        help=f"how the files, or that one, were saved: {', '.join(CHOICES)}; it may be repeated",
    )
    options = parser.parse_intermixed_args(words)
    if not options.files and sys.stdin.isatty():
        raise SetupError("give it log files, or pipe a log into it")
    paths = list(dict.fromkeys(options.files or [sources.STANDARD_INPUT]))
    if others := [path for _, path in options.format if path not in ("", *paths)]:
        raise SetupError(f"--format names {others[0]}, which is not among the files")
    empty: list[sources.EmptyLog] = []

    def blocks(path: str) -> Iterator[bytes]:
        told = {CHOICES[name]: name for name, file in options.format if file in ("", path)}
        try:
            yield from sources.blocks_of(path, Format(**told))
        except sources.EmptyLog as error:
            empty.append(error)

    found = diagnose({sources.name_of(path): blocks(path) for path in paths}, options.vllm)
    if len(empty) == len(paths):
        raise empty[0]
    found.notes += [f"{error}." for error in empty]
    if options.json:
        print(output.as_json(found), flush=True)
    else:
        show_lines(output.as_text(found))
    return found.status
