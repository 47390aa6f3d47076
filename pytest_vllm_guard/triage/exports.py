"""Turns an export or a wrapped paste back into a log, with its oldest line first.

Such a file must be held whole. A plain log, or JSON lines in order, streams past untouched.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator

import yaml

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import MIB
from pytest_vllm_guard.triage import lines
from pytest_vllm_guard.triage.formats import Format, Unclear
from pytest_vllm_guard.triage.order import (
    LEADING_TIME,
    NUMBER,
    is_newest_first,
    leading_times,
    moment,
    turned_round,
)
from pytest_vllm_guard.triage.records import Record, has_a_message, records_in

_LARGEST = 256 * MIB
_SAMPLE_BYTES = 1 << 20
_DOCUMENT = re.compile(r'\s*(\[\s*){0,3}(\{|\[\s*\[)\s*"')
_YAML = re.compile(r"\s*---\r?\n\w+:\s")
_EXCELS_HEADING = re.compile(r"\A\s*(sep=.\r?\n)?")
_COLUMN = re.compile(r'[\w@.\[\]() /":-]{0,200}')
_STARTS_A_LINE = re.compile(
    r"\([\w\s=]+pid=|(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b|\s\sFile\s|Traceb"
)
_NOT_BLANK = re.compile(r"\S")
_WIDTHS = range(70, 400)
_REMEDY = "export its messages as plain text"


def as_a_log(blocks: Iterator[bytes], name: str, form: Format) -> Iterator[bytes]:
    first = next(blocks, b"")
    blocks = itertools.chain([first], blocks)
    if (mend := _mender(first[:_SAMPLE_BYTES].decode(errors="replace"), form)) is None:
        yield from blocks
        return
    whole = bytearray()
    for block in blocks:
        whole += block
        if len(whole) > _LARGEST:
            raise SetupError(
                f"{name} is an export past the limit of {_LARGEST // MIB} MiB; export a shorter "
                "time, or plain text with the oldest line first"
            )
    try:
        yield mend(whole.decode(errors="replace")).encode(errors="replace")
    except (csv.Error, RecursionError, ValueError, yaml.YAMLError) as error:
        why = str(error).partition("\n")[0]
        raise SetupError(f"{name} is an export that cannot be read ({why}); {_REMEDY}") from None


def _mender(sample: str, form: Format) -> Callable[[str], str] | None:
    """JSON and YAML declare themselves by their syntax, and CSV by its heading."""
    rows = [each.removesuffix("\r") for each in sample.lstrip().split("\n")]
    width = max(map(len, rows))
    if form.wrapping == "wrapped":
        return lambda text: _upright(_unwrapped(text, width), form)
    if _DOCUMENT.match(sample):
        return (
            (lambda text: _in_order(_of_json(text), form)) if _needs_holding(rows, form) else None
        )
    if _YAML.match(sample) and has_a_message(re.findall(r"(?m)^ *(\w+): ", sample)):
        return lambda text: _in_order(_of_yaml(text), form)
    heading = _EXCELS_HEADING.sub("", sample).partition("\n")[0].removesuffix("\r")
    for delimiter in ",;\t":
        names = heading.split(delimiter)
        if len(names) > 1 and all(map(_COLUMN.fullmatch, names)) and has_a_message(names):
            return lambda text: _in_order(_of_csv(text, delimiter), form)
    pairs = itertools.pairwise(rows)
    cut = {NUMBER.sub("", row) for row, rest in pairs if len(row) == width and _goes_on(row, rest)}
    if width in _WIDTHS and len(cut) > 1 and not form.wrapping:
        raise Unclear(f"lines that a console wrapped at {width} columns", "wrapped", "unwrapped")
    return turned_round if is_newest_first(leading_times(rows), rows, form.order) else None


def _upright(text: str, form: Format) -> str:
    rows = text[:_SAMPLE_BYTES].lstrip().split("\n")
    return turned_round(text) if is_newest_first(leading_times(rows), rows, form.order) else text


def _needs_holding(rows: list[str], form: Format) -> bool:
    """Only JSON lines that are in order, with one message each, can be searched as they are."""
    if rows[0].strip() in ("[", "{") or len(rows) == 1:
        return True
    each_row = [lines.records_of(row) for row in rows[:500]]
    if not any(each_row):  # a plain log may begin with a line of JSON
        return not (_is_json(rows[0]) and any(map(str.strip, rows[1:])))
    if rows[0].startswith("[") or any(len(each) > 1 for each in each_row):
        return True
    return _descend([record for each in each_row for record in each], form)


def _is_json(text: str) -> bool:
    with contextlib.suppress(RecursionError, ValueError):
        return bool(json.loads(text))
    return False


def _of_json(text: str) -> Iterator[Record]:
    """A tool that pages through a log writes several documents, one after another."""
    decoder, position, values = json.JSONDecoder(), 0, []
    while start := _NOT_BLANK.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return records_in(values)


def _of_csv(text: str, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(_LARGEST)
    rows = csv.DictReader(
        io.StringIO(_EXCELS_HEADING.sub("", text), newline=""), delimiter=delimiter
    )
    return records_in(list(rows))


def _of_yaml(text: str) -> Iterator[Record]:
    """gcloud writes a document for each record. Only its scalars are read, so no alias expands."""
    documents: list[dict[str, str]] = []
    name = None
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.DocumentStartEvent):
            documents.append({})
        if not isinstance(event, yaml.ScalarEvent):
            name = None
        elif name is None:
            name = event.value
        else:
            documents[-1][name], name = event.value, None
    return records_in(documents)


def _descend(records: list[Record], form: Format) -> bool:
    rows = [row for each in records for row in each.message.rstrip("\r\n").split("\n")]
    return is_newest_first((each.time for each in records), rows, form.order)


def _in_order(found: Iterator[Record], form: Format) -> str:
    if not (records := list(found)):
        raise ValueError("no record of it has a field such as message, log or line")
    if _descend(records, form):  # then records of one time are backwards too
        records.reverse()
    if all(each.time for each in records):
        records.sort(key=lambda each: moment(each.time))
    return "".join(
        f"[pod/{'_'.join(record.pod.split())}] {line}\n" if record.pod else f"{line}\n"
        for record in records
        for line in _lines_of(record)
    )


def _lines_of(record: Record) -> list[str]:
    if lines.is_vllms_own(record):
        return [json.dumps(record.fields)]
    return record.message.rstrip("\r\n").split("\n")


def _goes_on(row: str, following: str) -> bool:
    is_boxed = row.endswith(lines.BOX)
    return (
        bool(following)
        and not is_boxed
        and following[:8] != row[:8]
        and not (_STARTS_A_LINE.match(following) or LEADING_TIME.match(following))
    )


def _unwrapped(text: str, width: int) -> str:
    """A console that wraps its lines leaves each full one to go on in the next."""
    rows = text.replace("\r\n", "\n").split("\n")
    return "".join(
        row if len(row) == width and _goes_on(row, following) else f"{row}\n"
        for row, following in itertools.pairwise([*rows, ""])
    )
