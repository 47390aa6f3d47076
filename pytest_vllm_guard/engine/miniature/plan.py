"""Turns a deployment's options into those of its miniature, and writes the files that they name."""

from __future__ import annotations

from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import Miniature
from pytest_vllm_guard.engine.miniature import (
    architectures,
    checkpoints,
    fitting,
    itself,
    media,
    moved_memory,
    pair,
    ranks,
    tokenizer,
)
from pytest_vllm_guard.engine.miniature.adapters import Adapters
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.tokenizer import parsers
from pytest_vllm_guard.engine.server import options as server_options
from pytest_vllm_guard.engine.start import nodes
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.engine.start.missing_files import Lacks


class Plan:
    def __init__(
        self, order: Order, full_size: Any, lacks: Lacks, journal: Journal, found: Miniature
    ) -> None:
        """`full_size` is vLLM's configuration of the deployment itself."""
        self._order, self._full_size, self._lacks, self._journal = order, full_size, lacks, journal
        self.options = options = lacks.options
        model, hf_quant_config, drafter = fitting.describe_model(full_size)
        kind = media.class_for(full_size.model_config, order.without != "media")
        self.media = kind(model, full_size, lacks, order.gpu, journal)
        self.is_known = architectures.is_known(model)
        """transformers has its architecture."""
        chosen = ranks.Ranks.chosen(full_size.parallel_config, order, self.is_known)
        if self.is_known:
            self.checkpoint = checkpoints.build(
                self.media.config, hf_quant_config, drafter, shares=chosen.shares
            )
        else:
            self.checkpoint = itself.without_weights(model, drafter, full_size)
        found.reference = "transformers" if self.is_known else "itself"
        found.weights, found.features = self.checkpoint.digest, fitting.features_of(full_size)
        if chosen.count > 1:
            found.features.append("further ranks")
        of_the_server = self._fit_the_server(model)
        made = self._cut_tokenizer(model)
        found.has_its_tokenizer = made.is_own
        found.differs = [*self.checkpoint.differs, *made.differs, *chosen.fit(options)]
        found.differs += [*fitting.fit(options, full_size, self.checkpoint), *of_the_server]
        if not self.is_known:
            options.load_format, options.quantization = itself.LOAD_FORMAT, None
            seams.note_use("miniature.dummy_loader")
        if order.without:
            fitting.turn_off(order.without, options)
        if not order.gpu.simulated:
            nodes.fit_to_rehearse(options, order.gpu.count, journal)
        found.differs += self.media.fit(self.checkpoint, made)
        found.features += ["media"] if self.media.can_be_left_out else []
        found.differs.append(fitting.describe_limits(options))
        self.config = lacks.configure()

    def _fit_the_server(self, model: Config) -> list[str]:
        options, judgements = self.options, self._journal.deployment.judgements
        unusable = {each.subject for each in judgements if each.outcome != "passed"}
        has_a_key = "VLLM_API_KEY" in self._order.command.variables
        differs = list(server_options.fit(options, unusable, has_a_key))
        self.adapters = Adapters(options, self._journal)
        if options.enable_lora:
            differs += self.adapters.shrink(model, self.checkpoint)
        moved_memory.fit(options)
        return [*differs, *pair.fit(options, self._order.gpu.simulated)]

    def _cut_tokenizer(self, model: Config) -> tokenizer.Tokenizer:
        options, full_size = self.options, self._full_size
        source = None if options.skip_tokenizer_init else options.tokenizer or options.model
        revision = options.tokenizer_revision or options.revision
        template = seams.get("start.load_template")(options.chat_template)
        options.reasoning_parser = self._lacks.reasoning_parser
        reasoning = options.reasoning_parser or full_size.structured_outputs_config.reasoning_parser
        self.parsers = parsers.classes_of(options, reasoning)
        markers = [*self.media.markers, *parsers.markers_of(self.parsers)]
        trusts = options.trust_remote_code
        made = tokenizer.build(source, revision, model, trusts, template, markers)
        options.tokenizer, options.skip_tokenizer_init = str(made.folder), False
        self.has_its_template = made.is_own or bool(template)
        whole = full_size.model_config
        made.differs.extend(parsers.do_without_the_unfit(options, self.parsers, whole, made.is_own))
        return made
