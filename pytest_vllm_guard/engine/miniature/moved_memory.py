"""Checks that answers stay right when the KV cache or the weights leave the GPU and come back."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature.pair import is_one_half
from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.server.running import NO_TIMEOUT
from pytest_vllm_guard.live.client import RequestFailed

_HOST_BYTES = 256 << 20


def fit(options: argparse.Namespace) -> None:
    if size := getattr(options, "kv_offloading_size", None):
        options.kv_offloading_size = min(size, _HOST_BYTES / 2**30)
    if options.kv_transfer_config:
        _cut_sizes(options.kv_transfer_config.kv_connector_extra_config)
    if options.enable_sleep_mode:
        os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # only such a server has the routes


def _cut_sizes(settings: Any) -> None:
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        if isinstance(value, dict | list):
            _cut_sizes(value)
        elif "bytes_to_use" in str(key):
            settings[key] = min(int(float(value)), _HOST_BYTES)


def serve(
    config: Any, player: MiniaturePlayer, journal: Journal, judge: Callable[[], None]
) -> None:
    """`judge` compares the answers that the player has kept."""
    if config.kv_transfer_config and not is_one_half(config):
        _from_the_connector(player, journal)
        judge()
    if config.model_config.enable_sleep_mode:
        _after_a_sleep(player, journal)
        judge()


def _from_the_connector(player: MiniaturePlayer, journal: Journal) -> None:
    first, again = player.traffic.twice("prompts whose KV cache left the GPU")
    player.play_parts([first])
    player.forget_prefixes()
    hits = player.server.history.totals["prefix hits"]
    player.play_parts([again])
    if player.server.history.totals["prefix hits"] > hits:
        journal.note_check("offloading")
    else:
        journal.leave_out("The KV connector gave no request its cache back.")


def _after_a_sleep(player: MiniaturePlayer, journal: Journal) -> None:
    (first, again), server = player.traffic.twice("prompts before and after a sleep"), player.server

    def post(path: str) -> None:
        try:
            server.client.ask(path, {}, NO_TIMEOUT)
        except RequestFailed as error:
            if error.status != 200:  # its reply is empty
                raise CheckFailed("requests", f"{path} got {error}", "failed", path=path) from None

    player.play_parts([first])
    for path in ("/sleep?level=1", "/wake_up"):
        server.run(lambda path=path: post(path))  # type: ignore[misc]
    player.play_parts([again])
    journal.note_check("sleep")
