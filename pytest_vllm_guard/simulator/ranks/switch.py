"""Runs the switch, through which the real ranks among this process's descendants meet.

It reports ranks that part or stall to the log, so call log.start_afresh() first.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Client

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator.ranks.calls import ADDRESS_VARIABLE

# With -c, Python would import from the present folder, which may be a model's.
_START = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"


class Switch:
    def __init__(self, seed: int) -> None:
        """Start the ranks after this. The seed sets how much slower each is than the others.

        It lasts as long as this process, unless it is closed.
        """
        self._folder = tempfile.mkdtemp()
        os.environ[ADDRESS_VARIABLE] = address = f"{self._folder}/switch"
        start = _START.format(f"{__package__}.switchboard")
        words = [sys.executable, "-c", start, address, str(seed)]
        self._process = subprocess.Popen(words, stdout=subprocess.PIPE)
        if not (self._process.stdout and self._process.stdout.readline()):
            raise HarnessError("the switch between the ranks did not start")
        self._connection, self._lock = Client(address), threading.Lock()
        self._connection.send(("orders", os.getpid(), ""))
        self._lack = ""

    def close(self) -> None:
        shutil.rmtree(self._folder)  # which ends its process
        self._process.communicate()

    def compared(self) -> int:
        """Returns the number of collectives and transfers on which all their ranks have agreed."""
        with self._lock:
            self._connection.send(self._lack)
            return int(self._connection.recv())

    @contextlib.contextmanager
    def awaiting(self, lack: str) -> Iterator[None]:
        """Within this, it is a fault if all come to rest, even with no rank in a collective.

        `lack` says what then went wrong, such as `no answer comes`.
        """
        self._lack = lack
        self.compared()
        try:
            yield
        finally:
            self._lack = ""
            self.compared()
