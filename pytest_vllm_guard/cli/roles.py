"""Has a command judge each role of a deployment, such as its prefill and its decode servers."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.outputs import is_stream
from pytest_vllm_guard.deployment.roles import Role, SeveralRoles
from pytest_vllm_guard.report.document import Paragraph, Report, Section
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.verdict import Verdict

Judge = Callable[[argparse.Namespace, list[str]], Verdict]
"""It takes the options, and the words that would give the same run."""

_MORE = Paragraph("Each role has a whole report of its own, with its name in the path.", "Note:")
# The worst comes first. Each has a tone, and words for the roles that ended with it.
_ENDINGS = {
    Status.FOUND: ("bad", "Failed"),
    Status.BAD_INPUT: ("unchecked", "Could not be judged"),
    Status.NOT_CHECKED: ("unchecked", "Not fully checked"),
    Status.NOTHING_FOUND: ("good", "No problem found"),
}


def judge_each(
    judge: Judge, options: argparse.Namespace, words: list[str], usual: ReportFiles | None = None
) -> int:
    """With several roles, the reports that are named, or else the `usual` ones, sum them up."""
    try:
        return judge(options, words).status
    except SeveralRoles as several:
        roles = several.roles
    runs = {role.name: _options_of(role, options) for role in roles}
    for each in runs.values():  # an interruption must leave no earlier report of a later role
        arguments.cleared_report_files(each, options.file)
    lines, sections, names = [], [], {status: list[str]() for status in _ENDINGS}
    for name, each in runs.items():
        terminal.show(Paragraph(each.role.place, f"Role {name} (--server {each.server}):"))
        try:
            verdict = judge(each, [f"--server={each.server}", *words])
            status, headline, facts = verdict.status, verdict.headline, report_of(verdict).facts
        except SetupError as error:
            status, headline, facts = Status.BAD_INPUT, str(error), []
            terminal.show(Paragraph(headline, "Not judged:"))
        print(flush=True)
        names[status].append(name)
        lines.append(Paragraph(headline, f"Role {name}:"))
        sections.append(Section(f"Role {name}", [Paragraph(headline), *facts]))
    met = [status for status in _ENDINGS if names[status]]
    headline = " ".join(f"{_ENDINGS[each][1]}: {', '.join(names[each])}." for each in met)
    usual = usual or ReportFiles(None, None)
    files = ReportFiles(options.html or usual.html, options.markdown or usual.markdown)
    files.write(Report(headline, _ENDINGS[met[0]][0], [], [_MORE], sections))
    terminal.show(*lines, Paragraph(headline, f"Verdict on {len(roles)} roles:"))
    return met[0]


def _options_of(role: Role, options: argparse.Namespace) -> argparse.Namespace:
    """Its files go beside those that are named: `run.json` becomes `run.decode.json`."""

    def beside(path: Path | None) -> Path | None:
        is_file = path and not is_stream(path)
        return path.with_name(f"{path.stem}.{role.name}{path.suffix}") if path and is_file else None

    given = vars(options)
    if given.get("json") and is_stream(options.json):
        raise SetupError("each role has a record of its own; give --json a file, or add --server")
    files = {name: beside(given.get(name)) for name in ("json", "html", "markdown")}
    return argparse.Namespace(**given | files | {"server": str(role.number), "role": role})
