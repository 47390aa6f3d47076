"""Makes text from a test, a log or a record safe to show."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence

from pytest_vllm_guard.core.secrets import hide_in_text

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Besides control characters: line separators, overrides of the direction, and lone surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def fit_to_show(text: str) -> str:
    """Hides secrets, drops colours, and blanks all else that could steer a terminal."""
    return hide_in_text(_UNPRINTABLE.sub(" ", _COLOUR.sub("", text)))


def in_a_row(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


def show_lines(lines: Iterable[str]) -> None:
    """Text from a log or a record must not steer the terminal, or give a secret away."""
    print(fit_to_show("\n".join(lines)), flush=True)


def say(text: str) -> None:
    """Tells the user of a command's progress, on standard error."""
    print(fit_to_show(f"vllm-guard: {text}"), file=sys.stderr, flush=True)
