"""Writes the commands that a report offers for running something again."""

from __future__ import annotations

import re
import shlex
import sys

from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.simulator.environment import variables_outside

_RELEASE = re.compile(r"\d+(\.\d+)+(\.post\d+)?")
_OF_ONE_RUN = ("--json", "--html", "--markdown", "--gpu", "--guard-gpu", "--only", "--source")


def in_this_python(words: list[str]) -> str:
    """Returns the shell command that runs a module, with its arguments, in this Python."""
    search_path = variables_outside().get("PYTHONPATH")
    prefix = f"PYTHONPATH={shlex.quote(search_path)} " if search_path else ""
    return prefix + shlex.join([sys.executable, "-m", *hide_secrets(words)])


def on_its_deployment(command: list[str], record: RunRecord) -> str:
    """Adds the words that gave the deployment, without those that chose a GPU or a report."""
    is_known = record.arguments[:1] == ["rehearse"]
    kept, words = [], iter(record.arguments[1:] if is_known else ["--", "FILE"])
    for word in words:
        if word == "--":
            rest = list(words)
            kept += rest if len(rest) == 1 else [word, *rest]
        elif word in _OF_ONE_RUN:
            next(words, None)
        elif word.partition("=")[0] not in (*_OF_ONE_RUN, "--no-diagnosis"):
            kept.append(word)
    return shlex.join(["vllm-guard", *command, *kept])


def bisection(old: RunRecord, new: RunRecord, failure: str) -> str | None:
    """Only releases can be installed, so a build of one's own gives no command."""
    was, now = (each.stack.get("vllm", "").partition("+")[0] for each in (old, new))
    if was == now or not all(map(_RELEASE.fullmatch, (was, now))) or not new.deployment:
        return None
    options = ["--from", was, "--to", now, "--gpu", new.deployment.gpu_class]
    if all(any(e.outcome == "failed" and e.of_deployment for e in r.results) for r in (old, new)):
        options += ["-k", failure]  # or it might seek the other stack's failure
    return on_its_deployment(["bisect", *options], new)
