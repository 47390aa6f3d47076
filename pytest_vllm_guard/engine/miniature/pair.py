"""Has a second server prefill the prompts that a deployment decodes, or the other way round."""

from __future__ import annotations

import argparse
import copy
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.drivers.server import free_port
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.server.running import NO_TIMEOUT, RunningServer
from pytest_vllm_guard.live.client import RequestFailed

_PART = "a prefill and decode pair"
_OTHER_ROLE = {"kv_producer": "kv_consumer", "kv_consumer": "kv_producer", "kv_both": "kv_both"}
# A router sends this to the prefilling server, and passes its reply's on to the decoding one.
_FOR_A_DECODER = {"do_remote_decode": True, "do_remote_prefill": False}
_WITHOUT_CUDA = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
_THROUGH_THE_HOST = (
    "NIXL moves its KV cache through the host's memory, and only for prompts of one chunk."
)


def is_one_half(settings: Any) -> bool:
    """It takes the options, or the configuration."""
    transfer = settings.kv_transfer_config
    return bool(transfer and (transfer.kv_role != "kv_both" or "Nixl" in repr(transfer)))


def fit(options: argparse.Namespace, is_simulated: bool) -> Iterator[str]:
    if not (is_simulated and "Nixl" in repr(transfer := options.kv_transfer_config)):
        return
    os.environ.update(_WITHOUT_CUDA)
    if transfer.kv_buffer_device != "cpu":
        transfer.kv_buffer_device = "cpu"
        for inner in transfer.kv_connector_extra_config.get("connectors", ()):
            inner["kv_buffer_device"] = "cpu"
        yield _THROUGH_THE_HOST


def serve(
    options: argparse.Namespace,
    player: MiniaturePlayer,
    journal: Journal,
    judge: Callable[[], None],
) -> None:
    """`judge` compares the answers that the player has kept."""
    journal.begin("the other server of a pair")
    own, theirs = options.kv_transfer_config, copy.deepcopy(options)
    theirs.nnodes = 1
    theirs.kv_transfer_config.kv_role = _OTHER_ROLE[own.kv_role]
    theirs.kv_transfer_config.engine_id = str(uuid.uuid4())
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    ours = player.server
    other = RunningServer(theirs, len(ours.cores), journal, names_its_stages=False)
    prefiller, decoder = (ours, other) if own.kv_role == "kv_producer" else (other, ours)
    hits = decoder.history.totals["prefix hits"]

    def hand_over(longest: int) -> None:
        part = player.traffic.twice(_PART)[0]
        journal.begin(f"serve: {_PART}")
        for request in part.waves[0]:
            del request.arguments[1][longest:]
            if parameters := _prefill(prefiller, request):
                request.options["kv_transfer_params"] = parameters
        player.server = decoder
        player.play_parts([part])
        player.server = ours
        prefiller.require_rest()
        judge()

    hand_over(prefiller.limits.chunk - 3)
    if decoder.history.totals["prefix hits"] == hits:
        journal.add_gap("The decoding server of a pair got no KV cache", "no_transfer")
        return
    journal.note_check("pair")
    # Longer prompts would meet vllm_nixl_host_chunks, which a deployment on GPUs' memory cannot.
    if journal.deployment.miniature and _THROUGH_THE_HOST in journal.deployment.miniature.differs:
        return
    try:
        hand_over(prefiller.limits.length)
    except CheckFailed as failure:
        if own.kv_buffer_device != "cpu":
            raise
        words = "prompts of one chunk pass through the host's buffer rightly"
        raise failure.with_clue("cut_in_the_host_buffer", words) from None


def _prefill(server: RunningServer, request: Action) -> Any:
    body = {"model": server.model, "prompt": request.arguments[1], "max_tokens": 1}
    body["kv_transfer_params"] = _FOR_A_DECODER
    try:
        reply = server.run(lambda: server.client.ask("/v1/completions", body, NO_TIMEOUT))
    except RequestFailed as error:
        message = f"a request to prefill, which is valid, got {error}"
        raise CheckFailed("requests", message, "failed", status=error.status) from None
    return reply.get("kv_transfer_params")
