"""Tells the errors of other programs from the server's, as a job's log often holds both."""

from __future__ import annotations

import re

from pytest_vllm_guard.triage import stacks
from pytest_vllm_guard.triage.tracebacks import Raised

_VLLMS_CLIENTS = re.compile(r"^vllm/(benchmarks/serve|entrypoints/cli/openai)\.py in (?!<)", re.M)
_NAMES_THE_SERVER = re.compile(r"(?<![\w/.-])vllm\b(?! bench)|api_server|serve\.py|bin/vllm\b")
_LOST_THE_SERVER = re.compile(
    r"Connect\w*Error|Timeout|timed out|RemoteProtocolError|Disconnected|Connection refused"
    r"|InternalServerError|\b50[0234]\b"
)


def is_anonymous(raised: Raised) -> bool:
    """Says whether nothing ties the error to vLLM: no frame, no prefix and no word."""
    line = raised.line
    if line.level or line.process:
        return False
    if _VLLMS_CLIENTS.search(raised.stack):
        return True
    return not (stacks.is_vllms(raised) or names_the_server(raised.message))


def has_ended_another_program(raised: Raised) -> bool:
    """Only such a traceback is whole. Any other may be a link of a chain that ends in vLLM."""
    return is_anonymous(raised) and stacks.has_ended_its_process(raised)


def names_the_server(text: str) -> bool:
    return bool(_NAMES_THE_SERVER.search(text))


def has_lost_the_server(raised: Raised) -> bool:
    return bool(_LOST_THE_SERVER.search(raised.message))
