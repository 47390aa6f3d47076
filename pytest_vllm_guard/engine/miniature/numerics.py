"""Plays the traffic that tests a miniature's numbers, and finds the layer of a wrong one."""

from __future__ import annotations

from typing import Any

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import COMPARISON, IN_A_LAYER, OUTSIDE_THE_LAYERS, Miniature
from pytest_vllm_guard.engine.miniature import itself, muting, staleness
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.miniature.judge import INFINITE, Judge
from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.hardware.variables import is_batch_invariant


class Numbers:
    def __init__(
        self,
        order: Order,
        player: MiniaturePlayer,
        judge: Judge,
        journal: Journal,
        found: Miniature,
    ) -> None:
        self._order, self._player, self._judge = order, player, judge
        self._server, self._journal, self._found = player.server, journal, found
        self._answers: dict[int, list[Answer]] = {}
        """This has them by their seed."""

    def check(self, config: Any) -> None:
        self._play(config)
        if self._journal.found.is_in_doubt:
            return
        self._compare()
        if is_batch_invariant():
            self._journal.begin("serve: the same requests alone")
            self._player.repeat_alone(self._answers[self._order.all_seeds[-1]])
        if config.speculative_config and not self._server.history.totals["accepted"]:
            gap = "The miniature accepted no draft, so none was checked"
            self._journal.add_gap(gap, "no_draft")

    def _play(self, config: Any) -> None:
        player, model = self._player, config.model_config
        if type(window := model.get_sliding_window()) is int:
            player.window = window
            if not model.is_hybrid:  # its states share the memory of the caches
                self._server.ask_workers(staleness.fill)
        if self._found.reference == "itself" and config.speculative_config:
            player.sure_draft = itself.SURE_DRAFT
        for seed in self._order.all_seeds:
            if self._answers:
                player.forget_prefixes()
            try:
                player.serve(seed)
            except CheckFailed as failure:
                raise self._in_seed(failure, seed) from None
            self._answers[seed] = player.take_answers()
        self._server.describe()

    def _compare(self) -> None:
        self._journal.begin(COMPARISON)
        # Each seed has its own limits, as it would in a start of its own.
        by_seed = {seed: self._judge.compared(each) for seed, each in self._answers.items()}
        for seed, each in by_seed.items():
            self._judge.count(each, self._answers[seed])
        seed, compared = max(by_seed.items(), key=lambda each: each[1].share_of_a_limit)
        self._judge.of_the_traffic = compared
        probe = self._answers[seed][0]
        if len(probe.tables) == len(probe.tokens) - 1:  # vLLM scored its prompt
            scored = list(zip(probe.tokens[1:], probe.tables, strict=True))[:-2]
            self._found.probe = [round(max(-INFINITE, table[token]), 4) for token, table in scored]
        if failure := compared.failure():
            self._player.last_part = compared.first_wrong_part
            failure = self._in_seed(failure, seed)
            raise self._with_its_layer(failure, seed) if self._order.finds_the_layer else failure

    def _in_seed(self, failure: CheckFailed, seed: int) -> CheckFailed:
        if self._order.seeds == 1:
            return failure
        return failure.with_clue("in_a_seed", f"the seed is {seed}")

    def _with_its_layer(self, failure: CheckFailed, seed: int) -> CheckFailed:
        """No hook sees into a graph, so we silence layers. Only one that fails alone is named.

        That a fault goes with a layer says little, as the layer may only have enlarged it.
        """
        layers = set(range(self._judge.reference.layers))
        with self._journal.looking_into(failure):
            if self._fails_without(layers, seed):
                words = "they part with every layer silenced"
                return failure.with_clue(OUTSIDE_THE_LAYERS, words)
            for layer in sorted(layers):
                if self._fails_without(layers - {layer}, seed):
                    self._found.first_layer = layer
                    return failure.with_clue(IN_A_LAYER, f"the first layer that parts is {layer}")
        return failure

    def _fails_without(self, layers: set[int], seed: int) -> bool:
        if missing := set.intersection(*self._server.ask_workers(muting.silence, layers)):
            raise NotChecked(f"we cannot tell the layers {missing} by their names")
        self._judge.silence(layers)
        self._player.forget_prefixes()
        self._player.serve(seed)
        if self._journal.found.is_in_doubt:
            raise NotChecked("a gap arose with some layers silenced")
        return bool(self._judge.compared(self._player.take_answers()).failure())
