"""Keeps asking a server's engine cores for nothing, so that a worker's silence shows at once.

A core answers between two steps. One that cannot, while every process rests, has lost a worker.
"""

from __future__ import annotations

import contextlib
import threading
import time

from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.simulator.ranks.switch import Switch

_SECONDS_BETWEEN = 1.0


def keep_taking(server: RunningServer, switch: Switch) -> None:
    def taking() -> None:
        with contextlib.suppress(Exception):  # the server has ended, which its own watch explains
            while True:
                with switch.awaiting("an engine core or its worker does not answer"):
                    server.ask(lambda _: None)
                time.sleep(_SECONDS_BETWEEN)

    threading.Thread(target=taking, daemon=True).start()
