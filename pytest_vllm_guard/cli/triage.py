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


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is no version, such as 0.17.1") from None


def main(words: list[str]) -> int:
    parser = Parser("vllm-guard triage", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help="`-`, or none, is standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--vllm", type=_version, metavar="VERSION", help="the release, if the log does not say"
    )
    options = parser.parse_intermixed_args(words)
    if not options.files and sys.stdin.isatty():
        raise SetupError("give it log files, or pipe a log into it")
    paths = list(dict.fromkeys(options.files or [sources.STANDARD_INPUT]))
    empty: list[sources.EmptyLog] = []

    def blocks(path: str) -> Iterator[bytes]:
        try:
            yield from sources.blocks_of(path)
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
