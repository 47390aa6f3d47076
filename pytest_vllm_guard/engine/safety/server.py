"""Runs vLLM's own `vllm serve`, with a private place for all that the deployment names."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.safety.private_places import describe_moves, move_to_private_places
from pytest_vllm_guard.engine.start import nodes
from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted
from pytest_vllm_guard.fence.inside import trusts_code

# With these, it answers plain HTTP on its port, and has metrics.
_REACHABLE = {
    **dict.fromkeys(("uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")),
    **dict.fromkeys(("enable_ssl_refresh", "disable_log_stats"), False),
    "ssl_cert_reqs": 0,
}


def main() -> None:
    """Its arguments are the number of GPUs here, and then all that follows `vllm serve`.

    If the server cannot be tried, the status is HARNESS_EXIT_STATUS and the last line says why.
    """
    from vllm.entrypoints.cli.main import main as run_vllm

    gpus = int(sys.argv[1])

    def parse(parse_args: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        options = parse_args(*arguments, **keywords)
        if getattr(options, "subparser", None) == "serve":
            _make_safe(options, gpus)
        return options

    seams.around("start.servers_parser", parse)
    sys.argv[:2] = ["vllm", "serve"]
    run_vllm()


def _make_safe(options: argparse.Namespace, gpus: int) -> None:
    obstacle = nodes.obstacle(options, gpus) or _other_obstacle(options, gpus)
    if not trusts_code() and (code := consent.withhold_code(options)):
        obstacle = f"{', '.join(code)} names code; {consent.REMEDY}"
    if obstacle:
        print(obstacle, file=sys.stderr)
        sys.exit(HARNESS_EXIT_STATUS)
    vars(options).update({name: _REACHABLE[name] for name in _REACHABLE.keys() & vars(options)})
    if options.trust_remote_code and not trusts_code():
        options.trust_remote_code = False
        print(f"vllm-guard: No code of the model's own ran; {consent.REMEDY}.", file=sys.stderr)
    for sentence in (nodes.gather_here(options), describe_moves(move_to_private_places(options))):
        if sentence:
            print(f"vllm-guard: {sentence}", file=sys.stderr)


def _other_obstacle(options: argparse.Namespace, gpus: int) -> str | None:
    """With no GPU, vLLM may have another platform."""
    total, _ = gpus_wanted(options)
    if 0 < gpus < total:
        return f"it needs {total} GPUs, and {gpus} of this machine's are open to it"
    return "it serves gRPC, and only HTTP is measured" if getattr(options, "grpc", False) else None
