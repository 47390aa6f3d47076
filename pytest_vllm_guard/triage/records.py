"""Finds the message, time and pod in a log's record of JSON or CSV, whichever tool wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# A field's name is compared without its case and punctuation. The first that is present counts.
_MESSAGES = ["log", "message", "msg", "textpayload", "line", "body", "content", "text", "raw"]
_MESSAGES += ["logmessage", "logentry", "logline", "jsonpayloadmessage"]
_TIMES = ["timestamp", "time", "ts", "date", "datetime", "realtimetimestamp", "timegenerated"]
_TIMES += ["timeunixnano", "asctime"]
_PODS = ["pod", "podname", "kubernetespodname", "k8spodname", "resourcelabelspodname"]
_PODS += ["logstream", "logstreamname", "containername"]
_MOST_LEVELS = 12


class Record(NamedTuple):
    message: str
    time: str = ""
    pod: str = ""
    fields: Mapping[str, Any] = {}


def plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def has_a_message(names: list[str]) -> bool:
    return not {*map(plain_name, names)}.isdisjoint(_MESSAGES)


def records_in(value: Any, time: str = "", pod: str = "", levels: int = 0) -> Iterator[Record]:
    """A record takes the time and the pod of what encloses it, if it has none of its own."""
    if levels > _MOST_LEVELS:
        return
    match value:
        case [str(moment), str(message), *_] if moment.isdecimal():
            yield Record(message, moment, pod)
        case [{"field": str(), "value": _}, *_] if all(isinstance(each, dict) for each in value):
            row = {each.get("field"): each.get("value") for each in value if "field" in each}
            yield from records_in(row, time, pod, levels + 1)
        case list():
            for each in value:
                yield from records_in(each, time, pod, levels + 1)
        case dict():
            fields = {plain_name(str(name)): each for name, each in value.items()}
            time = next((str(fields[name]) for name in _TIMES if fields.get(name)), time)
            pod = _pod_in(fields, 3) or pod
            texts = [_as_text(fields[name]) for name in _MESSAGES if name in fields]
            if any(each is not None for each in texts):
                yield Record(next(filter(None, texts), ""), time, pod, value)
            else:
                yield from records_in([*filter(_is_nested, value.values())], time, pod, levels + 1)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _as_text(value: Any) -> str | None:
    """journald gives a message that has colours as a list of bytes."""
    if isinstance(value, list) and value and all(type(e) is int and 0 <= e < 256 for e in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else None


def _pod_in(fields: Mapping[str, Any], levels: int) -> str:
    own = (fields[name] for name in _PODS if isinstance(fields.get(name), str))
    below = (
        _pod_in({plain_name(name): each for name, each in value.items()}, levels - 1)
        for value in fields.values()
        if levels and isinstance(value, dict)
    )
    return next(own, "") or next(filter(None, below), "")
