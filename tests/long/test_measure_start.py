"""`measure --start` with vLLM's own parser, on deployments that it must not start."""

import select
import socket

import pytest

from pytest_vllm_guard.simulator import cpu_platform
from tests.support.helpers import NEWEST


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp=16 --nnodes=2 --master-addr=127.0.0.1 --master-port={port}", "on several nodes"),
        ("-tp=16 --distributed-executor-backend=ray", "on several nodes"),
        ("--worker-cls=theirs.Worker", "--trust-code"),
    ],
    ids=["nodes", "ray", "code"],
)
def test_what_cannot_be_tried_here_is_not_started(vllm_guard, write, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as other_node:
        script = write(f"vllm serve m {flags.format(port=other_node.getsockname()[1])}", "a.sh")
        run = vllm_guard(
            "measure",
            "--start",
            "--json=a.json",
            script,
            stack=NEWEST,
            env=cpu_platform.variables(),
        )
        assert select.select([other_node], [], [], 0)[0] == []
    assert (run.status, words in run.output) == (3, True)
