"""Checks the fields of a case, and writes them into its id."""

from __future__ import annotations

import itertools
from typing import Any, Literal, get_args

DataType = Literal["bf16", "fp16"]


def require_choices(case: object, **kinds: Any) -> None:
    """Each keyword names a field, and gives the Literal of its values."""
    for name, kind in kinds.items():
        if getattr(case, name) not in get_args(kind):
            raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}")


def require_positive(case: object, *names: str) -> None:
    for name in names:
        if not getattr(case, name) > 0:
            raise ValueError(f"{name} must be positive")


def id_of(*parts: object) -> str:
    """Joins the parts that are text, so a part may be written `condition and "text"`."""
    return "-".join(part for part in parts if isinstance(part, str))


def abbreviate(lengths: tuple[int, ...]) -> str:
    runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
    if len(runs) > 5:
        return f"{min(lengths)}to{max(lengths)}x{len(lengths)}"
    return "+".join(f"{length}x{count}" if count > 1 else str(length) for length, count in runs)
