"""Runs the second act of a rehearsal, in the process of its start."""

from __future__ import annotations

import functools
import gc
import random
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import COMPARISON, Miniature, add_new
from pytest_vllm_guard.engine.miniature import (
    architectures,
    checkpoints,
    fitting,
    itself,
    media,
    moved_memory,
    muting,
    pair,
    ranks,
    staleness,
    tokenizer,
)
from pytest_vllm_guard.engine.miniature.adapters import Adapters
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer, Comparison, Logprobs
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.player import MiniaturePlayer
from pytest_vllm_guard.engine.miniature.puppet import Puppet
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.miniature.tokenizer import parsers
from pytest_vllm_guard.engine.server import keys, pulse
from pytest_vllm_guard.engine.server import options as server_options
from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.engine.start import configuration, nodes
from pytest_vllm_guard.engine.start.checks import Checks
from pytest_vllm_guard.engine.start.errors import Explained
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.hardware.variables import is_batch_invariant
from pytest_vllm_guard.simulator.ranks.switch import Switch

_INFINITE = 1e9  # JSON has no infinity
_COMPANY = 2


class Act:
    def __init__(self, order: Order, full_size: Any, checks: Checks, journal: Journal) -> None:
        """`full_size` is vLLM's configuration of the deployment itself."""
        self._order, self._full_size = order, full_size
        self._checks, self._journal = checks, journal
        self._options = checks.lacks.options
        self._found = journal.deployment.miniature = Miniature()
        self._nearest = 0.0

    def run(self) -> None:
        self._shrink()
        self._start()
        player = self._play_traffic() if self._media.generates_from_text else None
        if player and not self._journal.found.is_in_doubt:
            self._judge_traffic(player)
        if player and not self._journal.found.is_in_doubt:
            self._send_the_kinds()
        if not self._journal.found.is_in_doubt:
            self._serve_media()
        if not self._journal.found.is_in_doubt:
            self._serve_what_is_on(player)
        self._server.describe()
        if self._switch:
            self._found.collectives = self._switch.compared()
            self._journal.note_check("collectives")

    def _shrink(self) -> None:
        found, options, gpu = self._found, self._options, self._order.gpu
        full_size, lacks = self._full_size, self._checks.lacks
        configuration.note_what_is_withheld(lacks, self._journal)
        self._journal.begin("shrinking")
        # On tensors this small, more threads only wait for each other. A fork would wait for ever.
        torch.set_num_threads(1)
        model, hf_quant_config, drafter = fitting.describe_model(full_size)
        kind = media.class_for(full_size.model_config)
        self._media = kind(model, full_size, lacks, gpu, self._journal)
        is_known = architectures.is_known(model)
        chosen = ranks.Ranks.chosen(full_size.parallel_config, self._order, is_known)
        if is_known:
            self._checkpoint = checkpoints.build(
                self._media.config, hf_quant_config, drafter, shares=chosen.shares
            )
        else:
            self._checkpoint = itself.without_weights(model, drafter, full_size)
        found.reference = "transformers" if is_known else "itself"
        found.weights, found.features = self._checkpoint.digest, fitting.features_of(full_size)
        if chosen.count > 1:
            found.features.append("further ranks")
        unusable = {e.subject for e in self._journal.deployment.judgements if e.outcome != "passed"}
        has_a_key = "VLLM_API_KEY" in self._order.command.variables
        of_the_server = list(server_options.fit(options, unusable, has_a_key))
        self._adapters = Adapters(options, self._journal)
        if options.enable_lora:
            of_the_server += self._adapters.shrink(model, self._checkpoint)
        moved_memory.fit(options)
        of_the_server += pair.fit(options, gpu.simulated)
        self._tokenizer = self._cut_tokenizer(model)
        found.differs = [*self._checkpoint.differs, *self._tokenizer.differs, *chosen.fit(options)]
        found.differs += [*fitting.fit(options, full_size, self._checkpoint), *of_the_server]
        if not is_known:
            options.load_format, options.quantization = itself.LOAD_FORMAT, None
            seams.note_use("miniature.dummy_loader")
        if self._order.without:
            fitting.turn_off(self._order.without, options)
        if not gpu.simulated:
            nodes.fit_to_rehearse(options, gpu.count, self._journal)
        found.differs += self._media.fit(self._checkpoint, self._tokenizer)
        found.differs.append(fitting.describe_limits(options))
        self._config = lacks.configure()
        if not is_known:
            layers = self._config.model_config.hf_text_config.num_hidden_layers
            self._reference = itself.Itself(lacks, self._journal, layers)

    def _cut_tokenizer(self, model: dict[str, Any]) -> tokenizer.Tokenizer:
        options = self._options
        source = None if options.skip_tokenizer_init else options.tokenizer or options.model
        revision = options.tokenizer_revision or options.revision
        template = seams.get("start.load_template")(options.chat_template)
        options.reasoning_parser = self._checks.lacks.reasoning_parser
        grammars = self._full_size.structured_outputs_config
        self._parsers = parsers.classes_of(
            options, options.reasoning_parser or grammars.reasoning_parser
        )
        markers = [*self._media.markers, *parsers.markers_of(self._parsers)]
        made = tokenizer.build(
            source, revision, model, options.trust_remote_code, template, markers
        )
        options.tokenizer, options.skip_tokenizer_init = str(made.folder), False
        whole = self._full_size.model_config
        made.differs.extend(
            parsers.do_without_the_unfit(options, self._parsers, whole, made.is_own)
        )
        return made

    def _start(self) -> None:
        journal, parallel = self._journal, self._config.parallel_config
        journal.note_start()
        journal.found.ranks = list(range(parallel.world_size_across_dp))
        journal.begin("load")
        is_joined = journal.is_simulated and len(journal.found.ranks) > 1
        self._switch = Switch(self._order.seed) if is_joined else None
        replicas, others = parallel.data_parallel_size, ranks.other_nodes(self._options)
        try:
            self._server = RunningServer(self._options, replicas, journal, others)
        except Explained as error:
            raise self._adapters.blame(error) from None
        if self._switch:
            pulse.keep_taking(self._server, self._switch)
        self._checks.pass_the_servers_flags()
        self._server.describe()
        journal.found.checks += ["progress", "invariants"]
        gc.freeze()  # transformers collects garbage, and would search all of vLLM for it

    def _play_traffic(self) -> MiniaturePlayer:
        player, model = MiniaturePlayer(self._server, self._journal), self._config.model_config
        if type(window := model.get_sliding_window()) is int:
            player.window = window
            if not model.is_hybrid:  # its states share the memory of the caches
                self._server.ask_workers(staleness.fill)
        if self._found.reference == "itself" and self._config.speculative_config:
            player.sure_draft = itself.SURE_DRAFT
        self._answers: dict[int, list[Answer]] = {}
        for seed in range(self._order.seed, self._order.seed + self._order.seeds):
            if self._answers:
                player.forget_prefixes()
            try:
                player.serve(seed)
            except CheckFailed as failure:
                if self._order.seeds == 1:
                    raise
                raise _in_seed(failure, seed) from None
            self._answers[seed] = player.answers
        self._found.requests = list(dict.fromkeys(each.part for each in player.answers))
        self._server.describe()
        return player

    def _judge_traffic(self, player: MiniaturePlayer) -> None:
        journal, found = self._journal, self._found
        journal.begin(COMPARISON)
        # Each seed has its own limits, as it would in a start of its own.
        by_seed = {seed: self._compared(answers) for seed, answers in self._answers.items()}
        seed, compared = max(by_seed.items(), key=lambda each: each[1].share_of_a_limit)
        found.compared = sum(each.count for each in by_seed.values())
        self._note_errors(compared)
        probe = player.answers[0]
        if len(probe.tables) == len(probe.tokens) - 1:  # vLLM scored its prompt
            scored = list(zip(probe.tokens[1:], probe.tables, strict=True))[:-2]
            found.probe = [round(max(-_INFINITE, table[token]), 4) for token, table in scored]
        if failure := compared.failure():
            player.last_part = compared.first_wrong_part
            if len(by_seed) > 1:
                failure = _in_seed(failure, seed)
            if self._order.finds_the_layer:
                failure = self._with_its_layer(failure, player, seed)
            raise failure
        if is_batch_invariant():
            journal.begin("serve: the same requests alone")
            player.repeat_alone()
        if self._config.speculative_config and not self._server.history.totals["accepted"]:
            journal.add_gap("The miniature accepted no draft, so none was checked", "no_draft")

    def _send_the_kinds(self) -> None:
        puppet = Puppet(self._server, self._journal, self._options.tokenizer)
        subject = puppet.subject(self._options, self._config, self._parsers.get("tool"))
        seeds = range(self._order.seed, self._order.seed + self._order.seeds)
        puppet.play(subject, seeds, self._found.kinds)
        self._found.requests += [each.kind for each in self._found.kinds if each.cases]
        if puppet.answers:
            self._journal.begin(COMPARISON)
            # They are too few for limits of their own, so they join some that have been counted.
            others = self._answers[seeds[0]][:_COMPANY]
            self._require_right([*others, *puppet.answers])
            self._found.compared -= sum(len(table) for each in others for table in each.tables)

    def _note_errors(self, compared: Comparison) -> None:
        """The record has those of the comparison that comes nearest to a limit."""
        self._journal.note_check("numbers")
        self._found.ranks = len(self._journal.found.ranks)
        if compared.share_of_a_limit >= self._nearest:
            self._nearest = compared.share_of_a_limit
            for name in ("largest_error", "limit", "mean_error", "mean_limit"):
                vars(self._found)[name] = round(min(getattr(compared, name), _INFINITE), 5)

    def _serve_media(self) -> None:
        journal, player = self._journal, MediaPlayer(self._server, self._journal)
        for seed in range(self._order.seed, self._order.seed + self._order.seeds):
            for check, answers in self._media.serve(player, random.Random(seed)):
                if journal.found.is_in_doubt:
                    return
                journal.begin(COMPARISON)
                journal.note_check(check)
                self._judge(answers, self._media.expected_by(self._reference), notes_errors=True)

    def _serve_what_is_on(self, player: MiniaturePlayer | None) -> None:
        """These parts follow the comparison, so a wrong answer in one is that feature's fault."""
        journal, server = self._journal, self._server
        if server.key:
            journal.begin("serve: a client without the key")
            server.run(lambda: keys.require_the_key(server))
        if not player:
            if self._adapters.merged:
                journal.leave_out("No request named an adapter, since it generates no text.")
            return
        player.answers = []
        if names := list(self._adapters.merged):
            player.play_parts([player.traffic.with_adapters(server.model, names)])
            self._adapters.judge(player.take_answers_by_model(), self._require_right)
            journal.note_check("adapters")
        if pair.is_one_half(self._options):
            pair.serve(self._options, player, journal, lambda: self._judge_latest(player))
        for _ in moved_memory.serve(self._config, player, journal):
            self._judge_latest(player)
        for seed in range(self._order.seed, self._order.seed + self._order.seeds):
            player.apply_load(names, seed)
            self._judge_latest(player)

    def _judge_latest(self, player: MiniaturePlayer) -> None:
        for model, answers in player.take_answers_by_model().items():
            self._require_right(answers, self._adapters.merged.get(model))

    def _require_right(self, answers: list[Answer], adapted: Checkpoint | None = None) -> None:
        self._journal.raise_refusal()
        if self._journal.found.is_in_doubt:
            return
        capability = self._order.gpu.capability
        reference = adapted and Reference.for_engine(adapted, self._config, capability)
        self._judge(answers, reference.logprobs if reference else None)

    def _judge(
        self, answers: list[Answer], expected: Logprobs | None, notes_errors: bool = False
    ) -> None:
        compared = self._compared(answers, expected)
        if notes_errors:
            self._note_errors(compared)
        self._found.compared += compared.count
        for each in answers:
            add_new(self._found.requests, each.part)
        if failure := compared.failure():
            raise failure

    def _compared(self, answers: list[Answer], expected: Logprobs | None = None) -> Comparison:
        def logprobs(tokens: list[int], first: int, **inputs: Any) -> tuple[Any, Any]:
            self._journal.show_life()
            return (expected or self._reference.logprobs)(tokens, first, **inputs)

        try:
            return Comparison(answers, logprobs)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise NotChecked(f"transformers could not compute the reference: {error}") from error

    @functools.cached_property
    def _reference(self) -> Reference | itself.Itself:
        return Reference.for_engine(self._checkpoint, self._config, self._order.gpu.capability)

    def _with_its_layer(
        self, failure: CheckFailed, player: MiniaturePlayer, seed: int
    ) -> CheckFailed:
        """No hook sees into a graph, so we silence layers. Only one that fails alone is named.

        That a fault goes with a layer says little, as the layer may only have enlarged it.
        """
        layers = set(range(self._reference.layers))
        with self._journal.looking_into(failure):
            if self._fails_without(layers, player, seed):
                words = "they part with every layer silenced"
                return failure.with_clue("outside_the_layers", words)
            for layer in sorted(layers):
                if self._fails_without(layers - {layer}, player, seed):
                    self._found.first_layer = layer
                    return failure.with_clue("in_a_layer", f"the first layer that parts is {layer}")
        return failure

    def _fails_without(self, layers: set[int], player: MiniaturePlayer, seed: int) -> bool:
        if not all(self._server.ask_workers(muting.silence, layers)):
            raise NotChecked("we cannot tell this model's layers by their names")
        if isinstance(self._reference, itself.Itself):
            self._reference.silence(layers)
        else:
            del self._reference  # a new one has all of its weights again
            for layer in layers:
                self._reference.mute(layer)
        player.forget_prefixes()
        player.serve(seed)
        if self._journal.found.is_in_doubt:
            raise NotChecked("a gap arose with some layers silenced")
        return bool(self._compared(player.answers).failure())


def _in_seed(failure: CheckFailed, seed: int) -> CheckFailed:
    return failure.with_clue("in_a_seed", f"the seed is {seed}")
