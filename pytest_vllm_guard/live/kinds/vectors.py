"""Writes requests for scores, and reads the numbers in a pooling model's reply."""

from __future__ import annotations

import array
import base64
from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed

_FIELDS = ("embedding", "probs", "score", "relevance_score", "data")


def scoring(path: str, query: str, documents: list[str]) -> dict[str, Any]:
    names = ("query", "documents") if "rerank" in path else ("text_1", "text_2")
    return dict(zip(names, (query, documents), strict=True))


def outputs_in(reply: Any, count: int) -> list[list[list[float]]]:
    """Returns the rows of each text's output, in the order of the request."""
    try:
        entries = reply["results" if "results" in reply else "data"]
        rows = {each["index"]: _rows(each) for each in entries}
    except (LookupError, StopIteration, TypeError, ValueError):
        raise CheckFailed("answers", f"a reply cannot be read: {reply!r:.200}", "shape") from None
    if sorted(rows) != list(range(count)) or len(entries) != count:
        message = f"a request for {count} outputs got those numbered {sorted(rows)}"
        raise CheckFailed("answers", message, "shape")
    if "results" in reply and list(rows.values()) != sorted(rows.values(), reverse=True):
        raise CheckFailed("answers", "a reranking is not in the order of its scores", "unsorted")
    return [rows[index] for index in range(count)]


def _rows(entry: dict[str, Any]) -> list[list[float]]:
    value = next(entry[name] for name in _FIELDS if name in entry)
    if isinstance(value, str):
        value = array.array("f", base64.b64decode(value)).tolist()
    value = value if isinstance(value, list) else [value]
    rows = value if isinstance(value[0], list) else [value]
    return [[float("nan" if each is None else each) for each in row] for row in rows]
