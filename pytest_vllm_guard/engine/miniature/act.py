"""Runs the second act of a rehearsal: it starts the miniature's server, and sends it each kind of
request that the deployment takes."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import COMPARISON, Miniature
from pytest_vllm_guard.engine.miniature import moved_memory, pair, ranks
from pytest_vllm_guard.engine.miniature.judge import Judge
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.numerics import Numbers
from pytest_vllm_guard.engine.miniature.plan import Plan
from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.miniature.puppet import Puppet
from pytest_vllm_guard.engine.server import keys, pulse
from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.engine.start import configuration
from pytest_vllm_guard.engine.start.checks import Checks
from pytest_vllm_guard.engine.start.errors import Explained
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.simulator.ranks.switch import Switch

_HIDDEN_TOOLS = (
    "The chat template does not show the model its tools, so we scripted calls in a common form. "
    "Give one that does with --chat-template."
)
_STRANGER = "a client without the key"


class Act:
    def __init__(self, order: Order, full_size: Any, checks: Checks, journal: Journal) -> None:
        """`full_size` is vLLM's configuration of the deployment itself."""
        self._order, self._checks, self._journal = order, checks, journal
        self._found = found = journal.deployment.miniature = Miniature()
        configuration.note_what_is_withheld(checks.lacks, journal)
        journal.begin("shrinking")
        # On tensors this small, more threads only wait for each other. A fork would wait for ever.
        torch.set_num_threads(1)
        self._plan = Plan(order, full_size, checks.lacks, journal, found)
        self._untried: dict[str, str] = {}
        self._judge = Judge(self._plan, checks.lacks, order.gpu.capability, journal, found)

    def run(self) -> None:
        self._start()
        found = self._journal.found
        for serve in self._kinds():
            serve()
            if found.is_in_doubt or any(e.name == self._order.last_stage for e in found.stages):
                break
        self._checks.pass_the_servers_flags(but=self._untried)
        self._server.describe()
        if self._switch and len(found.ranks) > 1:
            self._found.collectives = self._switch.compared()
            self._journal.note_check("collectives")

    def _start(self) -> None:
        journal, options = self._journal, self._plan.options
        parallel = self._plan.config.parallel_config
        journal.note_start()
        journal.found.ranks = list(range(parallel.world_size_across_dp))
        journal.begin("load")
        self._switch = Switch(self._order.seed) if journal.is_simulated else None
        replicas, others = parallel.data_parallel_size, ranks.other_nodes(options)
        try:
            self._server = server = RunningServer(options, replicas, journal, others)
        except Explained as error:
            raise self._plan.adapters.blame(error) from None
        if self._switch:
            pulse.keep_taking(server, self._switch)
        server.describe()
        journal.found.checks += ["progress", "invariants"]
        gc.freeze()  # transformers collects garbage, and would search all of vLLM for it
        self._player = MiniaturePlayer(server, journal)

    def _kinds(self) -> Iterator[Callable[[], None]]:
        """The plain numbers come first, so that a later wrong answer is its own feature's fault."""
        plan = self._plan
        if self._server.key:
            yield self._serve_strangers
        if not plan.media.generates_from_text:
            if plan.adapters.merged:
                self._journal.leave_out("No request named an adapter, since it generates no text.")
            yield self._serve_media
            return
        numbers = Numbers(self._order, self._player, self._judge, self._journal, self._found)
        yield lambda: numbers.check(plan.config)
        yield self._serve_text
        yield self._serve_media
        if plan.adapters.merged:
            yield self._serve_adapters
        if pair.is_one_half(plan.options):
            yield lambda: pair.serve(plan.options, self._player, self._journal, self._judge_latest)
        yield lambda: moved_memory.serve(
            plan.config, self._player, self._journal, self._judge_latest
        )
        yield self._serve_a_load

    def _serve_strangers(self) -> None:
        self._journal.begin(f"serve: {_STRANGER}")
        self._found.requests.append(_STRANGER)
        self._server.run(lambda: keys.require_the_key(self._server))

    def _serve_text(self) -> None:
        plan, found = self._plan, self._found
        puppet = Puppet(self._server, self._journal, plan.options.tokenizer)
        subject = puppet.subject(plan.options, plan.config, plan.parsers.get("tool"))
        puppet.play(subject, self._order.all_seeds, found.kinds)
        found.requests += [each.kind for each in found.kinds if each.cases]
        self._untried = puppet.untried(subject)
        notes = self._journal.deployment.notes
        notes += self._untried.values()
        if plan.has_its_template and puppet.hides_tools(subject):
            notes.append(_HIDDEN_TOOLS)
        if puppet.answers:
            self._journal.begin(COMPARISON)
            self._judge.require_right_text(puppet.answers)

    def _serve_media(self) -> None:
        journal, media = self._journal, self._plan.media
        player = MediaPlayer(self._server, journal)
        for seed in self._order.all_seeds:
            for check, answers in media.serve(player, random.Random(seed)):
                if journal.found.is_in_doubt:
                    return
                journal.begin(COMPARISON)
                journal.note_check(check)
                self._judge.require_right(answers, media.expected_by(self._judge.reference))

    def _serve_adapters(self) -> None:
        player, adapters = self._player, self._plan.adapters
        player.play_parts([player.traffic.with_adapters(self._server.model, [*adapters.merged])])
        adapters.judge(player.take_answers_by_model(), self._judge.require_right_text)
        self._journal.note_check("adapters")

    def _serve_a_load(self) -> None:
        for round_, seed in enumerate(self._order.all_seeds):
            self._player.apply_load([*self._plan.adapters.merged], seed, round_)
            self._judge_latest()

    def _judge_latest(self) -> None:
        for model, answers in self._player.take_answers_by_model().items():
            self._judge.require_right_text(answers, self._plan.adapters.merged.get(model))
