"""Runs at the start of each Python below an isolated test, so that a crash has a stack trace.

That Python may be of any version, and may have none of our packages.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import a dozen modules
import faulthandler
import os
import sys

_PYTHON_STACKS_SIGNAL = _signal.SIGRTMIN + 8


def _prepare() -> None:
    faulthandler.register(_PYTHON_STACKS_SIGNAL, 2)
    # Output for the test's report must not be lost in a buffer when the process crashes.
    if os.fstat(1).st_nlink == 0:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _run_the_one_that_we_hide() -> None:
    folder = __file__.rpartition("/")[0]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


try:
    _prepare()
except (AttributeError, OSError, RuntimeError):
    pass  # it has no standard output, or is too old
finally:
    _run_the_one_that_we_hide()
