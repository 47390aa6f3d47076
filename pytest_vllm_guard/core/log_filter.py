"""Keeps secrets out of another library's log."""

from __future__ import annotations

import logging

from pytest_vllm_guard.core.secrets import hide_in_text


def hide_in_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide_in_text(record.getMessage()), ()
    return True
