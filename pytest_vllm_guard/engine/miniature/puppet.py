"""Sends the miniature each kind of request of `live.kinds`, and makes it say what they need."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import transformers

from pytest_vllm_guard.core.evidence import Check
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.miniature.comparison import Answer
from pytest_vllm_guard.engine.server import scripts
from pytest_vllm_guard.engine.server.running import RunningServer
from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds import cases, tools, workload
from pytest_vllm_guard.live.kinds.subject import Outcome, Subject

_CHECKS: dict[str, Check] = {
    "completions": "HTTP",
    "reasoning": "reasoning",
    "structured output": "schemas",
    "tool calls": "tools",
}
_HARMONY = "vLLM writes this model's chats in tokens that a miniature lacks, so it got none."
_SECONDS = 3600.0
"""The server's own watch ends a stall long before. A step may take minutes to compile a kernel."""


class Puppet:
    def __init__(self, server: RunningServer, journal: Journal, folder: str) -> None:
        self._server, self._journal = server, journal
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.answers: list[Answer] = []
        """These are still to be compared with the reference."""

    def script(self, request_id: str, tokens: list[int], favourites: Sequence[int] = ()) -> None:
        self._server.ask_workers(scripts.give, request_id, scripts.Script(tokens, favourites))

    def compare(self, name: str, tokens: list[int], tables: list[dict[int, float]]) -> None:
        self.answers.append(Answer(name, str(len(self.answers)), tokens, tables))

    def subject(self, options: argparse.Namespace, config: Any, tool_parser: Any) -> Subject:
        model, grammars = config.model_config, config.structured_outputs_config
        ends = getattr(model.hf_text_config, "eos_token_id", None)
        grammar_of_calls = getattr(tool_parser, "structural_tag_model", ...)
        interval = getattr(config.scheduler_config, "stream_interval", 1)
        return Subject(
            self._server.client,
            self._server.model,
            model.max_model_len,
            seconds=_SECONDS,
            puppet=self,
            lacks_chat=_HARMONY * (model.hf_config.model_type == "gpt_oss"),
            has_template=bool(options.chat_template or self.tokenizer.chat_template),
            tool_parser=options.tool_call_parser if options.enable_auto_tool_choice else "",
            has_reasoning_parser=bool(grammars.reasoning_parser),
            has_grammar_of_calls=None if grammar_of_calls is ... else bool(grammar_of_calls),
            can_force_a_call=isinstance(grammar_of_calls, str)
            or getattr(tool_parser, "supports_required_and_named", True),
            takes_any_schema=grammars.backend == "auto",
            sends_lumps=bool(config.speculative_config) or interval > 1,
            stop_tokens=[ends] if isinstance(ends, int) else ends or (),
            template_arguments=getattr(options, "default_chat_template_kwargs", None) or {},
        )

    def play(self, subject: Subject, seeds: range, outcomes: list[Outcome]) -> None:
        """A wrong reply is only added to `outcomes`. A fault of the engine is raised."""
        for seed in seeds:
            for kind, send in workload.parts(replace(subject, seed=seed)):
                self._journal.begin(f"serve: {kind}")
                outcome = self._server.run(functools.partial(_sent, kind, send))
                self._server.require_rest()
                if earlier := next((each for each in outcomes if each.kind == kind), None):
                    earlier.add(outcome)
                else:
                    outcomes.append(outcome)
                has_its_case = kind != "tool calls" or tools.PLAIN_CALL in outcome.cases
                if outcome.cases and has_its_case and kind in _CHECKS:
                    self._journal.note_check(_CHECKS[kind])
                for sentence in outcome.left_out:
                    self._journal.leave_out(sentence)
                for sentence in outcome.gaps:
                    self._journal.add_gap(sentence, "unscripted")

    def untried(self, subject: Subject) -> dict[str, str]:
        """Has a note for each option whose parser got nothing to parse."""
        wanted = {
            "tool_call_parser": ("tools", subject.tool_parser),
            "reasoning_parser": ("reasoning", subject.has_reasoning_parser),
        }
        return {
            option: f"--{option.replace('_', '-')} got nothing to parse; the miniature says why."
            for option, (check, is_on) in wanted.items()
            if is_on and check not in self._journal.found.checks
        }

    def hides_tools(self, subject: Subject) -> bool:
        return bool(subject.tool_parser) and self._server.run(lambda: tools.are_hidden(subject))


def _sent(kind: str, send: Callable[[], Outcome]) -> Outcome:
    try:
        return send()
    except RequestFailed as failure:
        error = cases.error_of(failure)
        message = f"the server failed a request among the {kind}: {error}"
        raise CheckFailed("progress", message, "failed", error=error) from None
