"""Defines the ways in which a check can end other than by passing."""

import enum
from typing import NamedTuple

from pytest_vllm_guard.datatypes.errors import NotChecked


class Status(enum.IntEnum):
    """The exit status of every command but `run`."""

    NOTHING_FOUND = 0
    FOUND = 1
    BAD_INPUT = 2
    NOT_CHECKED = 3


class SetupError(Exception):
    """The machine or the options cannot serve this run. The message is one line, with a remedy."""


class HarnessError(Exception):
    """This package has a gap. The error says nothing about vLLM or FlashInfer."""


class Gap(NamedTuple):
    """Something that this package could not do. The text is for people, and the code for code."""

    text: str
    code: str = ""


class NoPtx(NotChecked):
    """A kernel exists only as machine code, which cannot be executed without a GPU."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


# Our native code exits with this status where it cannot raise a harness error.
HARNESS_EXIT_STATUS = 86
