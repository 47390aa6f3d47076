"""Parses one line of a log, and removes what Docker, Kubernetes, journald or Ray added."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_vllm_guard.triage.records import Record, records_in

# On its way, a colour's escape character may have been spelt out, or lost.
COLOUR = (
    r"\x1b\[[0-9;?]*[A-Za-z]"
    r"|(?:#033|\\033|\\x1[bB]|\\u001[bB]|\^\[|␛|�)?\[\d{1,2}(?:;\d{1,3}){0,4}m"
)
BOX = ("│", "┃", "║")
STAMP = r"\d\d-\d\d \d\d:\d\d:\d\d"

_COLOUR = re.compile(COLOUR)
_JSON_TEXT = re.compile(r'"(?:log|MESSAGE|message|msg|textPayload|line)":\s*"((?:[^"\\]|\\.)*)')
_TAGS = re.compile(r"(?:\((?P<name>[\w:.-]+(?: rank=\d+)?) pid=(?P<pid>\d{1,9})[^()]*\) ?)+")
_LEVEL = re.compile(
    r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL) "
    rf"(?:({STAMP})[\d.,]*|[\d-]+ [\d:.,]+) \[?[^\s\]]+:\d+\] ?"
)
# Other libraries' notices: NCCL's, glog's, Python's warnings, and the default form of `logging`.
_ROUTINE = re.compile(
    r" NCCL INFO |^\[?[IW]\d{3,4} \d\d:|^\[[IW] |^\S+:\d+: \w*Warning: |^ *warnings\.warn\("
    r"|^(DEBUG|INFO|WARNING)[: ]| - (INFO|WARNING) - "
)
_TRANSPORTS = {
    "kubectl": r"\[pod/(\S+)\] ",
    "journald": r"(?:[A-Z][a-z]{2} [ \d]\d [\d:.]+|\d{4}-[\d-]+T\S+) "
    r"[\w.-]+ [\w.@/-]+(?:\[\d+\])?: ",
    "a timestamp": r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]?[ \t]",
    "Grafana's text": r"\d{10,19}\t",
    "Kaggle": r"\d+\.\ds[ \t]\d+[ \t]",
    "containerd": r"std(?:out|err) [FP] ",
    "docker compose": r"([\w.-]+) +\| ",
    "logcli": r'\{(?:[^{}]*?\bpod="([^"]*)")?(?:[^{}]*="[^{}]*)?\} ',
    "a terminal's box": f"[{''.join(BOX)}] ?",
    "torch": r"\[rank\d+\]: ?",
    "srun": r" *\d+: ",
}
_TRANSPORT = re.compile(f"(?:{'|'.join(_TRANSPORTS.values())})*")
_RANK = re.compile(r"_TP(\d{1,9})|rank=(\d{1,9})|Worker-(\d{1,9})")
_LONGEST_PREFIX = 600


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str
    """Reports quote this form of the line."""
    message: str
    """This is the line without any prefix."""
    process: str | None = None
    pid: int | None = None
    level: str | None = None
    pod: str = ""
    """In a file of several pods or containers, this names the line's."""
    stamp: str = ""
    """This is vLLM's own time stamp, as `MM-DD HH:MM:SS`."""

    @property
    def is_routine(self) -> bool:
        """A routine line is no error, though it may quote a prompt or an error that was handled."""
        if self.level:
            return self.level in ("DEBUG", "INFO", "WARNING")
        return bool(_ROUTINE.search(self.message, 0, _LONGEST_PREFIX))


def rank_in(text: str | None) -> int | None:
    found = _RANK.search(text or "")
    return int(found[found.lastindex or 0]) if found else None


def parse(text: str, file: str, number: int, pod: str = "") -> Iterator[Line]:
    """Yields the lines in `text`, of which a JSON record may hold several."""
    start = _TRANSPORT.match(text, 0, _LONGEST_PREFIX)
    assert start
    pod = next(filter(None, start.groups()), pod)
    if not (records := records_of(text[start.end() :])):
        yield _plain(text, file, number, pod)
    for record in records:
        fields = record.fields
        whole = _COLOUR.sub("", f"{record.message}\n{fields.get('exc_info') or ''}")
        for part in filter(None, re.split(r"[\r\n]+", whole)):
            if is_vllms_own(record):
                name, pid = fields.get("processName"), fields.get("process")
                writer = name and str(name), pid if isinstance(pid, int) else None
                yield Line(file, number, part.strip(), part, *writer, fields["levelname"], pod)
            else:
                yield from parse(part, file, number, record.pod or pod)


def is_vllms_own(record: Record) -> bool:
    return isinstance(record.fields.get("levelname"), str)


def records_of(text: str) -> list[Record]:
    if not text.startswith(('{"', '[{"', '{ "')):
        return []
    with contextlib.suppress(ValueError, RecursionError):
        return list(records_in(json.loads(text)))
    if text[0] == "{" and (found := _JSON_TEXT.search(text)):  # it was cut off
        with contextlib.suppress(ValueError):
            return [Record(json.loads(f'"{found[1]}"'))]
    return []


def _plain(text: str, file: str, number: int, pod: str) -> Line:
    if text.endswith(BOX):
        text = text[:-1].rstrip()
    level = _LEVEL.search(text, 0, _LONGEST_PREFIX)
    # A progress bar may stand in front of the tags, and a message may quote some.
    tags = [*_TAGS.finditer(text, 0, level.start() if level else _LONGEST_PREFIX)][-1:]
    process, pid = (tags[0]["name"], int(tags[0]["pid"])) if tags else (None, None)
    prefix = level or _TRANSPORT.match(text, tags[0].end() if tags else 0, _LONGEST_PREFIX)
    message = text[prefix.end() if prefix else 0 :].rstrip()
    name, stamp = (level[1], level[2] or "") if level else (None, "")
    return Line(file, number, text.strip(), message, process, pid, name, pod, stamp)
